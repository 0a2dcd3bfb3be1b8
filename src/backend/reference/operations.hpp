#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace castiron::reference {

// The value of any node but an Input or a composite.
Tensor evaluate_node(const Node& node, const std::vector<Tensor>& operands, const Binding& binding);

}  // namespace castiron::reference
