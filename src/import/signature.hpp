// Ties a call's inputs to symbols.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "import/source_graph.hpp"
#include "ir/graph.hpp"

namespace castiron {

// What an import may know of one input of a call.
struct InputExample {
  Extents shape;
  // Reads its elements on the host. Called only for small inputs that decide shapes.
  std::function<Tensor()> read;
};
using CallExample = std::span<const InputExample>;

// The symbolic inputs of one variant. Each free axis starts with a symbol of its own; the import solves some
// in terms of others, and a call must then agree with every solution.
class Signature {
 public:
  // Throws ExampleNeeded if a rank is unknown and there is no example.
  Signature(const std::vector<SourcePort>& inputs, std::optional<CallExample> example);

  void solve(const Dim& symbol, const Dim& value);
  // Makes an input's elements part of the signature: symbols if they are integers, else fixed values.
  void read_on_host(int position, const InputExample& example);

  // Adds the graph's inputs, and gives the value that stands for each.
  std::vector<Value> add_inputs(Graph& graph) const;
  std::vector<std::string> origins() const;

  // The symbols' values, or nothing if the call needs another variant.
  std::optional<Binding> bind(CallExample call) const;

 private:
  struct Input {
    std::string name;
    Type type;
    std::optional<Shape> elements;
    std::optional<Tensor> fixed;
  };
  struct Symbol {
    int input;
    int position;  // an axis, or an element if is_element
    bool is_element;
    Range range;
  };

  Dim new_symbol(std::string name, Symbol symbol);

  std::vector<Input> inputs_;
  std::vector<Symbol> symbols_;
};

}  // namespace castiron
