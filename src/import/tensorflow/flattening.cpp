// Makes a function one ordered list of nodes.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "import/tensorflow/graph_def.hpp"
#include "ir/limits.hpp"
#include "support/error.hpp"

namespace castiron::tensorflow {
namespace {

// The names of what a node reads or waits for.
std::vector<std::string> predecessors(const std::vector<Edge>& edges, std::vector<std::string> controls) {
  for (const Edge& edge : edges) controls.push_back(edge.node);
  return controls;
}

// With a stack of its own, since a graph can be deeper than a thread's.
class Sorter {
 public:
  explicit Sorter(const FunctionDef& function) : function_(function), nodes_(index_nodes(function.nodes)) {}

  std::vector<const NodeDef*> sorted() {
    std::unordered_set<const NodeDef*> needed;
    std::vector<std::string> pending = predecessors(function_.results, function_.controls);
    while (!pending.empty()) {
      const NodeDef* node = find(pending.back());
      pending.pop_back();
      if (node == nullptr || !needed.insert(node).second) continue;
      std::ranges::move(predecessors(node->inputs, node->controls), std::back_inserter(pending));
    }
    for (const NodeDef& node : function_.nodes) {
      if (needed.contains(&node)) place(&node);
    }
    return order_;
  }

 private:
  // Null for an argument.
  const NodeDef* find(const std::string& name) const {
    if (const auto found = nodes_.find(name); found != nodes_.end()) return found->second;
    if (std::ranges::count(function_.arguments, name) == 0)
      fail(Fault::Model, "the graph refers to {}, but has no node of that name", quote(name));
    return nullptr;
  }

  void place(const NodeDef* last) {
    std::vector<std::pair<const NodeDef*, std::vector<std::string>>> stack;
    const auto enter = [&](const NodeDef* node) {
      const auto [state, is_new] = is_placed_.emplace(node, false);
      if (is_new) return void(stack.emplace_back(node, predecessors(node->inputs, node->controls)));
      if (!state->second) fail(Fault::Model, "node {} depends on itself", quote(node->name));
    };
    enter(last);
    while (!stack.empty()) {
      auto& [node, waiting] = stack.back();
      if (waiting.empty()) {
        is_placed_[node] = true;
        order_.push_back(node);
        stack.pop_back();
        continue;
      }
      const NodeDef* before = find(waiting.back());
      waiting.pop_back();
      // The back edge of a lowered loop has no say in the order.
      if (before != nullptr && before->op != "NextIteration") enter(before);
    }
  }

  const FunctionDef& function_;
  NodesByName nodes_;
  std::unordered_map<const NodeDef*, bool> is_placed_;
  std::vector<const NodeDef*> order_;
};

class Inliner {
 public:
  Inliner(const Library& library, int64_t& budget) : library_(library), budget_(budget) {}

  std::vector<NodeDef> expand_all(std::vector<NodeDef> nodes, int depth = 0) {
    for (const NodeDef& node : nodes) names_.insert(node.name);
    std::vector<NodeDef> flat;
    for (NodeDef& node : nodes) {
      spend(budget_, 1 + std::ssize(node.inputs) / 8 + std::ssize(node.controls) / 8);
      if (const FunctionDef* callee = callee_of(node)) {
        if (depth == limits::nesting)
          fail(Fault::Model, "functions call themselves, or each other more than {} deep", limits::nesting);
        std::ranges::move(expand_all(expand(node, *callee), depth + 1), std::back_inserter(flat));
      } else {
        flat.push_back(std::move(node));
      }
    }
    return flat;
  }

 private:
  const FunctionDef* callee_of(const NodeDef& node) const {
    if (node.op.ends_with("PartitionedCall") && node.functions.contains("f"))
      return &find_function(library_, node.functions.at("f"));
    return library_.contains(node.op) ? &library_.at(node.op) : nullptr;
  }

  // The function's nodes under the call's name, and then a node that stands for the call.
  std::vector<NodeDef> expand(const NodeDef& call, const FunctionDef& callee) const {
    if (call.inputs.size() != callee.arguments.size()) {
      fail(Fault::Model, "node {} gives {} inputs to a function that takes {}", quote(call.name),
           call.inputs.size(), callee.arguments.size());
    }
    std::string prefix = call.name + "/";
    const auto is_taken = [&](const NodeDef& node) { return names_.contains(prefix + node.name); };
    while (std::ranges::any_of(callee.nodes, is_taken)) prefix += "_/";
    std::map<std::string, Edge> given;
    for (size_t i = 0; i < call.inputs.size(); ++i) given[callee.arguments[i]] = call.inputs[i];
    const auto outside = [&](const Edge& edge) {
      return given.contains(edge.node) ? given[edge.node] : Edge{prefix + edge.node, edge.output};
    };
    std::vector<NodeDef> nodes = callee.nodes;
    for (NodeDef& node : nodes) node.name = prefix + node.name;
    nodes.push_back({call.name, "IdentityN", callee.results, callee.controls});
    nodes.back().types.resize(callee.results.size());
    for (NodeDef& node : nodes) {
      for (Edge& input : node.inputs) input = outside(input);
      for (std::string& control : node.controls) control = outside({control}).node;
      node.controls.insert(node.controls.end(), call.controls.begin(), call.controls.end());
    }
    return nodes;
  }

  const Library& library_;
  int64_t& budget_;
  std::unordered_set<std::string> names_;
};

}  // namespace

void spend(int64_t& budget, int64_t nodes) {
  budget -= nodes;
  if (budget < 0) fail(Fault::Model, "the graph expands to more than {} nodes", limits::source_nodes);
}

void sort_nodes(FunctionDef& function) {
  std::vector<NodeDef> sorted;
  for (const NodeDef* node : Sorter(function).sorted())
    sorted.push_back(std::move(function.nodes[node - function.nodes.data()]));
  function.nodes = std::move(sorted);
}

void inline_calls(FunctionDef& function, const Library& library, int64_t& budget) {
  function.nodes = Inliner(library, budget).expand_all(std::move(function.nodes));
}

}  // namespace castiron::tensorflow
