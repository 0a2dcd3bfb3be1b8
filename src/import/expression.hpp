// Constants that cross from one stage to another as the expressions that make them, so that weights stay
// weights.
#pragma once

#include <memory>
#include <vector>

#include "ir/graph.hpp"

namespace castiron {

// For each node, whether it depends on no input and no symbol.
std::vector<bool> constant_nodes(const Graph& graph);

// A graph with just the nodes that make this constant, which is the last of them.
std::shared_ptr<const Graph> extract_expression(Value constant);
Value insert_expression(Graph& graph, const Graph& expression);
bool same_expression(const Graph& a, const Graph& b);

}  // namespace castiron
