#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "import/converter.hpp"

namespace castiron::native {

// Writes a source graph in our own dialect. Each node is typed as it is added, so misuse raises at once and
// adds nothing. Values are numbered.
class Draft {
 public:
  static constexpr int omitted = -1;
  using Attributes = decltype(SourceNode::attributes);

  // What is known of a value whatever the inputs' sizes. A size that might vary is symbolic.
  struct Item {
    std::string name;
    Type type;
    std::optional<Shape> elements;
    std::optional<Tensor> constant;
  };

  // It needs a dtype and a shape.
  int add_input(const SourcePort& port);
  // For a converter, whose inputs are values of the graph that is being built.
  int add_input_like(Value value);
  int add_constant(const Tensor& tensor);
  std::vector<int> add_node(const std::string& op, const std::vector<int>& inputs,
                            Attributes attributes = {});
  void add_output(const std::string& name, int value);

  const Item& item(int value) const;
  const SourceGraph& source() const { return source_; }
  // The name of the nodes added from here on. If empty, each gets its own.
  void set_node_name(std::string name) { node_name_ = std::move(name); }

 private:
  Dim symbol(const std::string& name, int64_t lowest);
  std::string new_name() const { return text("%{}", items_.size()); }
  int add_item(Item item);
  void claim_name(const std::string& name);
  Item item_of(Value value);
  std::vector<Item> try_node(const SourceNode& node, const std::vector<int>& inputs);

  SourceGraph source_;
  std::vector<Item> items_;
  std::map<std::string, Dim> symbols_;
  std::set<std::string> port_names_;
  std::string node_name_;
};

}  // namespace castiron::native
