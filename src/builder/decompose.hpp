#pragma once

#include "ir/graph.hpp"

namespace castiron {

constexpr bool is_decomposable(Op op) { return op >= Op::MatMul; }

// Spells a decomposable value in simpler ops, some of which may be decomposable in turn.
Value decompose(Value value);

}  // namespace castiron
