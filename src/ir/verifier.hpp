#pragma once

#include "ir/graph.hpp"

namespace castiron {

// Raises InternalError unless the node obeys its op's typing rule. Graph::add calls it on every node, so
// a converter's or a pass's mistake surfaces where it is made.
void verify(const Node& node);

}  // namespace castiron
