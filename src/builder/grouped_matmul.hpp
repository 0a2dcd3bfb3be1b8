// The matmul of a mixture of experts. No size in it depends on the routing, so it needs no stage.
#pragma once

#include "ir/graph.hpp"

namespace castiron {

// `rows` is [count, depth], sorted by group, and `weights` is [groups, depth, width]. Group i has the rows
// from ends[i - 1], or 0, up to ends[i]. Gives [count, width], with zeros for the rows after the last group.
Value grouped_matmul(Value rows, Value weights, Value ends);

Value decompose_grouped_matmul(Value value);

}  // namespace castiron
