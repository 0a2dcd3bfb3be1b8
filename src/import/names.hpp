// Which names a source graph reads, and where.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "import/source_graph.hpp"

namespace castiron {

template <class Visit>
void for_each_subgraph(const SourceNode& node, const Visit& visit) {
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* subgraph = std::get_if<std::shared_ptr<const SourceGraph>>(&attribute)) visit(**subgraph);
  }
}

// Its inputs, and what its subgraphs capture.
std::vector<std::string> names_read(const SourceNode& node);
// The names that it reads from the graphs around it, in the order in which it first does.
std::vector<std::string> captured_names(const SourceGraph& graph);
// Its inputs' names, and then those.
std::vector<std::string> parameter_names(const SourceGraph& graph);

// The last node that reads each name. For an output, it is one past the last node.
using LastReads = std::unordered_map<std::string, int>;
LastReads last_reads(const SourceGraph& graph);

// As `quote`, without the quotes.
std::string escaped(std::string_view name);

// Puts each node after those that it reads, and otherwise keeps their order. A cycle is left for the import
// to report.
void sort_nodes(SourceGraph& source);

// Drops the nodes that no output needs. A node with no outputs is a check, and stays.
void prune(SourceGraph& source);

}  // namespace castiron
