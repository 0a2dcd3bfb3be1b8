// Converters turn one source op into builder calls. The registry maps (dialect, op) to them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "import/source_graph.hpp"
#include "ir/graph.hpp"
#include "support/error.hpp"

namespace castiron {

// One source node as its converter sees it.
class Call {
 public:
  using Inliner = std::function<std::vector<Value>(const SourceGraph&)>;

  Call(Graph& graph, const SourceNode& node, std::vector<Value> inputs, Inliner inliner)
      : graph_(graph), node_(node), inputs_(std::move(inputs)), inliner_(std::move(inliner)) {}

  Graph& graph() const { return graph_; }
  int version() const { return node_.version; }
  int output_count() const { return static_cast<int>(node_.outputs.size()); }

  // No value if the input is omitted.
  Value optional_input(size_t position) const {
    return position < inputs_.size() ? inputs_[position] : Value();
  }
  Value input(size_t position) const;
  // At least one, with none omitted.
  const std::vector<Value>& inputs() const;

  template <class T>
  std::optional<T> optional_attribute(std::string_view name) const {
    const auto found = node_.attributes.find(name);
    if (found == node_.attributes.end()) return std::nullopt;
    if (const T* value = std::get_if<T>(&found->second)) return *value;
    reject_attribute(name, found->second);
  }
  template <class T>
  T attribute(std::string_view name) const {
    auto value = optional_attribute<T>(name);
    if (!value) fail(Fault::Model, "the attribute '{}' is missing", name);
    return std::move(*value);
  }
  int64_t integer(std::string_view name, int64_t usual) const {
    return optional_attribute<int64_t>(name).value_or(usual);
  }
  double real(std::string_view name, double usual) const {
    return optional_attribute<double>(name).value_or(usual);
  }
  bool flag(std::string_view name, bool usual = false) const { return integer(name, usual ? 1 : 0) != 0; }

  // The meaning of a string attribute. The first choice is the default.
  template <class T>
  T choice(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const auto chosen = optional_attribute<std::string>(name);
    std::vector<std::string_view> known;
    for (const auto& [word, meaning] : choices) {
      if (!chosen || *chosen == word) return meaning;
      known.push_back(word);
    }
    fail(Fault::Unsupported, "the attribute '{}' is {}, which is not among {}", name,
         quote(chosen.value_or("")), known);
  }

  // Builds a subgraph without inputs in place, and gives its outputs.
  std::vector<Value> inline_graph(const SourceGraph& subgraph) const { return inliner_(subgraph); }

 private:
  [[noreturn]] static void reject_attribute(std::string_view name, const SourceAttribute& found);

  Graph& graph_;
  const SourceNode& node_;
  std::vector<Value> inputs_;
  Inliner inliner_;
};

// What a converter returns: one value or several.
struct Results {
  Results(Value value) : values{value} {}                      // NOLINT(google-explicit-constructor)
  Results(std::vector<Value> all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
  std::vector<Value> values;
};

struct Converter {
  DTypeSet dtypes;                           // accepted for the first input
  std::vector<std::string_view> attributes;  // a node with any other is refused
  std::function<Results(const Call&)> convert;
};

class Registry {
 public:
  void add(std::string dialect, std::string op, Converter converter);
  const Converter* find(const SourceNode& node) const;

  // Why the node is refused, judged without building anything.
  std::optional<std::string> objection(const SourceNode& node) const;

  const std::map<std::pair<std::string, std::string>, Converter>& converters() const { return converters_; }

 private:
  std::map<std::pair<std::string, std::string>, Converter> converters_;
};

// The converters of every dialect.
const Registry& registry();

}  // namespace castiron
