#include "import/names.hpp"

#include <algorithm>
#include <unordered_set>

#include "support/text.hpp"

namespace castiron {

std::vector<std::string> names_read(const SourceNode& node) {
  std::vector<std::string> names = node.inputs;
  std::erase(names, "");
  for_each_subgraph(node, [&](const SourceGraph& subgraph) {
    for (std::string& name : captured_names(subgraph)) names.push_back(std::move(name));
  });
  return names;
}

std::vector<std::string> captured_names(const SourceGraph& graph) {
  std::vector<std::string> captured;
  std::unordered_set<std::string> known;
  const auto read = [&](const std::string& name) {
    if (!graph.weights.contains(name) && known.insert(name).second) captured.push_back(name);
  };
  for (const SourcePort& input : graph.inputs) known.insert(input.name);
  for (const SourceNode& node : graph.nodes) {
    for (const std::string& name : names_read(node)) read(name);
    known.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const SourcePort& output : graph.outputs) read(output.name);
  return captured;
}

std::vector<std::string> parameter_names(const SourceGraph& graph) {
  std::vector<std::string> names;
  for (const SourcePort& input : graph.inputs) names.push_back(input.name);
  for (std::string& name : captured_names(graph)) names.push_back(std::move(name));
  return names;
}

LastReads last_reads(const SourceGraph& graph) {
  LastReads last;
  const int count = static_cast<int>(graph.nodes.size());
  for (int node = 0; node < count; ++node) {
    for (const std::string& name : names_read(graph.nodes[node])) last[name] = node;
  }
  for (const SourcePort& output : graph.outputs) last[output.name] = count;
  return last;
}

std::string escaped(std::string_view name) {
  const std::string quoted = quote(name);
  return quoted.substr(1, quoted.size() - 2);
}

// With a stack of its own, since a graph can be deeper than a thread's.
void sort_nodes(SourceGraph& source) {
  std::vector<SourceNode>& nodes = source.nodes;
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (const std::string& name : nodes[node].outputs) producers.emplace(name, node);
  }
  std::vector<bool> is_seen(nodes.size());
  std::vector<std::pair<size_t, std::vector<std::string>>> stack;
  const auto enter = [&](size_t node) {
    if (is_seen[node]) return;
    is_seen[node] = true;
    stack.emplace_back(node, names_read(nodes[node]));
  };
  std::vector<size_t> order;
  for (size_t last = 0; last < nodes.size(); ++last) {
    for (enter(last); !stack.empty();) {
      auto& [node, waiting] = stack.back();
      if (waiting.empty()) {
        order.push_back(node);
        stack.pop_back();
        continue;
      }
      const auto producer = producers.find(waiting.back());
      waiting.pop_back();
      if (producer != producers.end()) enter(producer->second);
    }
  }
  if (std::ranges::is_sorted(order)) return;
  std::vector<SourceNode> sorted;
  sorted.reserve(nodes.size());
  for (const size_t node : order) sorted.push_back(std::move(nodes[node]));
  nodes = std::move(sorted);
}

void prune(SourceGraph& source) {
  std::unordered_set<std::string> needed;
  for (const SourcePort& output : source.outputs) needed.insert(output.name);
  std::vector<SourceNode> kept;
  for (auto node = source.nodes.rbegin(); node != source.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
    if (!node->outputs.empty() && std::ranges::none_of(node->outputs, is_needed)) continue;
    for (std::string& name : names_read(*node)) needed.insert(std::move(name));
    kept.push_back(std::move(*node));
  }
  source.nodes.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

}  // namespace castiron
