#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace castiron::reference {

// The value of any node but an Input or a composite.
Tensor evaluate_node(const Node& node, const std::vector<Tensor>& operands, const Binding& binding);

// Fills the result of a Scan, Sort or Scatter.
void evaluate_ordered(const Node& node, const std::vector<Tensor>& operands, Tensor& result);

}  // namespace castiron::reference
