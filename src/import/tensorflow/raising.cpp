// Freezing lowers If, Case and While. A branch's inputs then pass through a Switch each, and its results
// through a Merge. A loop's variable goes Enter, Merge, Switch, and from there to an Exit, or through the
// body and a NextIteration back to the Merge.
#include <algorithm>
#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "import/tensorflow/graph_def.hpp"
#include "support/error.hpp"

namespace castiron::tensorflow {
namespace {

bool is_switch(const NodeDef& node) { return node.op == "Switch" || node.op == "_SwitchN"; }

class Raiser {
 public:
  Raiser(const FunctionDef& function, Library& library, int64_t& budget)
      : function_(function), library_(library), budget_(budget), nodes_(index_nodes(function.nodes)) {
    for (const NodeDef& node : function.nodes) depths_[node.name] = depth_of(node);
  }

  std::vector<NodeDef> raised() {
    std::vector<NodeDef> result;
    std::unordered_set<std::string> frames;
    for (const NodeDef& node : function_.nodes) {
      if (depths_[node.name] != 0) continue;
      if (node.op == "Merge") {
        result.push_back(branch(node));
      } else if (node.op == "Exit") {
        const NodeDef& merge = input(input(node, 0, "Switch"), 0, "Merge");
        const std::string frame = frame_of(merge);
        const std::vector<const NodeDef*> variables = variables_of(frame);
        const NodeDef& test = input(input(node, 0, "Switch"), 1, "LoopCond");
        if (frames.insert(frame).second) result.push_back(loop(test, variables));
        const auto position = static_cast<int>(std::ranges::find(variables, &merge) - variables.begin());
        result.push_back({node.name, "Identity", {{test.name, position}}});
      } else {
        result.push_back(node);
      }
    }
    return result;
  }

 private:
  // The argument that an edge into a region stands for, or nothing if the edge lies inside.
  using Boundary = std::function<std::optional<std::string>(const Edge&)>;

  [[noreturn]] static void refuse(const NodeDef& node) {
    fail(Fault::Unsupported,
         "node {} ({}) is control flow that neither tf.cond nor tf.while_loop would make. Freeze the graph "
         "with lower_control_flow=False",
         quote(node.name), node.op);
  }

  const NodeDef* producer(const NodeDef& node, size_t position, std::string_view op) const {
    const auto found = position < node.inputs.size() ? nodes_.find(node.inputs[position].node) : nodes_.end();
    return found != nodes_.end() && found->second->op == op ? found->second : nullptr;
  }

  const NodeDef& input(const NodeDef& node, size_t position, std::string_view op) const {
    const NodeDef* found = producer(node, position, op);
    if (found == nullptr) refuse(node);
    return *found;
  }

  static const Edge& edge(const NodeDef& node, size_t position) {
    if (position >= node.inputs.size()) refuse(node);
    return node.inputs[position];
  }

  // How many branches and loops a node's outputs lie in.
  int depth_of(const NodeDef& node) {
    int depth = 0;
    for (const Edge& input : node.inputs) depth = std::max(depth, depths_[input.node]);
    for (const std::string& control : node.controls) depth = std::max(depth, depths_[control]);
    if (node.op == "Enter" || (is_switch(node) && producer(node, 1, "LoopCond") == nullptr)) ++depth;
    if (node.op == "Exit" || (node.op == "Merge" && producer(node, 1, "NextIteration") == nullptr)) --depth;
    if (depth < 0) refuse(node);
    return depth;
  }

  std::string frame_of(const NodeDef& merge) const {
    const auto& attributes = input(merge, 0, "Enter").attributes;
    const auto found = attributes.find("frame_name");
    if (found == attributes.end() || !std::holds_alternative<std::string>(found->second)) refuse(merge);
    return std::get<std::string>(found->second);
  }

  std::vector<const NodeDef*> variables_of(const std::string& frame) {
    std::vector<const NodeDef*> merges;
    for (const NodeDef& node : function_.nodes) {
      const bool is_variable = node.op == "Merge" && producer(node, 1, "NextIteration") != nullptr;
      if (is_variable && depths_[node.name] == 1 && frame_of(node) == frame) merges.push_back(&node);
    }
    return merges;
  }

  // The nodes that lead from a boundary to the results. What they await outside, `owner` does in their place.
  FunctionDef region(NodeDef& owner, std::vector<Edge> results, std::vector<std::string> controls,
                     const Boundary& boundary, const std::function<bool(const NodeDef&)>& is_border) {
    FunctionDef inner{.results = std::move(results), .controls = std::move(controls)};
    std::vector<std::string> pending;
    const auto follow = [&](std::vector<Edge>& edges, std::vector<std::string>& waits) {
      for (Edge& one : edges) {
        const auto argument = boundary(one);
        argument ? void(one = {*argument}) : pending.push_back(one.node);
      }
      std::erase_if(waits, [&](const std::string& name) {
        if (depths_[name] == 0) owner.controls.push_back(name);
        return depths_[name] == 0 || is_border(*nodes_.at(name));
      });
      pending.insert(pending.end(), waits.begin(), waits.end());
    };
    follow(inner.results, inner.controls);
    std::map<const NodeDef*, NodeDef> taken;
    while (!pending.empty()) {
      const NodeDef* node = nodes_.at(pending.back());
      pending.pop_back();
      const auto [entry, is_new] = taken.try_emplace(node, *node);
      if (!is_new) continue;
      spend(budget_);
      follow(entry->second.inputs, entry->second.controls);
    }
    for (auto& [original, node] : taken) inner.nodes.push_back(std::move(node));
    return inner;
  }

  // The argument that passes an outer value to the node's functions. The first `skipped` inputs are not such.
  static std::string argument_for(NodeDef& node, const Edge& outer, size_t skipped) {
    auto found = std::find(node.inputs.begin() + static_cast<int64_t>(skipped), node.inputs.end(), outer);
    if (found == node.inputs.end()) found = node.inputs.insert(found, outer);
    return argument(node, found - node.inputs.begin());
  }

  static std::string argument(const NodeDef& node, int64_t position) {
    return text("{} input {}", node.name, position);
  }

  void attach(NodeDef& node, const std::string& role, FunctionDef inner, int64_t first_argument) {
    for (int64_t i = first_argument; i < std::ssize(node.inputs); ++i)
      inner.arguments.push_back(argument(node, i));
    node.functions[role] = text("{} {}", role, library_.size());
    library_[node.functions[role]] = std::move(inner);
  }

  // Each Merge becomes an If or a Case of its own. What several share is merged again as the graph is built.
  NodeDef branch(const NodeDef& merge) {
    if (merge.inputs.empty()) refuse(merge);
    NodeDef node{merge.name, "If", {Edge()}};
    node.types.resize(1);
    const auto is_gate = [&](const NodeDef& one) { return is_switch(one) && depths_[one.name] == 1; };
    int side = -1;
    const auto boundary = [&](const Edge& one) -> std::optional<std::string> {
      if (depths_[one.node] == 0) return argument_for(node, one, 1);
      const NodeDef& gate = *nodes_.at(one.node);
      if (!is_gate(gate)) return std::nullopt;
      side = one.output;
      node.op = gate.op == "Switch" ? "If" : "Case";
      node.inputs[0] = edge(gate, 1);
      node.controls.insert(node.controls.end(), gate.controls.begin(), gate.controls.end());
      return argument_for(node, edge(gate, 0), 1);
    };
    // Which output of the gates a value or a node comes from.
    const auto side_of = [&](std::vector<Edge> results, std::vector<std::string> controls) {
      side = -1;
      region(node, std::move(results), std::move(controls), boundary, is_gate);
      return side;
    };
    std::map<int, FunctionDef> sides;
    for (const Edge& result : merge.inputs) sides[side_of({result}, {})].results = {result};
    const int count = static_cast<int>(merge.inputs.size());
    if (std::ssize(sides) != count || sides.contains(-1) || sides.rbegin()->first != count - 1 ||
        (node.op == "If" && count != 2))
      refuse(merge);
    for (const std::string& control : merge.controls)
      sides[side_of({}, {control})].controls.push_back(control);
    for (int one = 0; one < count; ++one)
      sides[one] = region(node, sides[one].results, sides[one].controls, boundary, is_gate);
    for (int one = 0; one < count; ++one) {
      const std::string role = node.op == "Case" ? text("branches_{}", one)
                               : one == 0        ? "else_branch"
                                                 : "then_branch";
      attach(node, role, std::move(sides[one]), 1);
    }
    return node;
  }

  // It takes the name of the LoopCond.
  NodeDef loop(const NodeDef& test, const std::vector<const NodeDef*>& variables) {
    NodeDef node{test.name, "While"};
    std::vector<Edge> next;
    std::vector<std::string> waits;
    for (const NodeDef* merge : variables) {
      const NodeDef& enter = input(*merge, 0, "Enter");
      node.inputs.push_back(edge(enter, 0));
      node.controls.insert(node.controls.end(), enter.controls.begin(), enter.controls.end());
      const NodeDef& back = input(*merge, 1, "NextIteration");
      next.push_back(edge(back, 0));
      waits.insert(waits.end(), back.controls.begin(), back.controls.end());
    }
    const auto variable_at = [&](const NodeDef& one) {
      const NodeDef* merge =
          one.op == "Switch" && edge(one, 1).node == test.name ? producer(one, 0, "Merge") : &one;
      return std::ranges::find(variables, merge);
    };
    const auto is_entry = [&](const NodeDef& one) { return one.op == "Enter" && depths_[one.name] == 1; };
    const auto is_border = [&](const NodeDef& one) {
      return &one == &test || is_entry(one) || variable_at(one) != variables.end();
    };
    const auto boundary = [&](const Edge& one) -> std::optional<std::string> {
      if (depths_[one.node] == 0) return argument_for(node, one, variables.size());
      const NodeDef& from = *nodes_.at(one.node);
      if (is_entry(from)) return argument_for(node, edge(from, 0), variables.size());
      const auto variable = variable_at(from);
      if (variable == variables.end()) return std::nullopt;
      return argument(node, variable - variables.begin());
    };
    FunctionDef condition = region(node, {edge(test, 0)}, test.controls, boundary, is_border);
    FunctionDef body = region(node, next, waits, boundary, is_border);
    for (int64_t i = std::ssize(variables); i < std::ssize(node.inputs); ++i)
      body.results.push_back({argument(node, i)});
    node.types.resize(node.inputs.size());
    attach(node, "cond", std::move(condition), 0);
    attach(node, "body", std::move(body), 0);
    return node;
  }

  const FunctionDef& function_;
  Library& library_;
  int64_t& budget_;
  NodesByName nodes_;
  std::unordered_map<std::string, int> depths_;
};

}  // namespace

void raise_control_flow(FunctionDef& function, Library& library, int64_t& budget) {
  if (std::ranges::count(function.nodes, "Merge", &NodeDef::op) == 0) return;
  function.nodes = Raiser(function, library, budget).raised();
  // An effect that lay inside a branch or a loop is now that one's own.
  const NodesByName remaining = index_nodes(function.nodes);
  std::erase_if(function.controls, [&](const std::string& name) { return !remaining.contains(name); });
  sort_nodes(function);
}

}  // namespace castiron::tensorflow
