// Python's numbers, where they are made from sizes.
#pragma once

#include "ir/graph.hpp"

namespace castiron::aten {

// Applies Floor, Ceil or Trunc to a float64 scalar. The result stays symbolic if the scalar is a fraction of
// sizes, and otherwise holds for this variant alone.
Dim round_to_size(Function rounding, Value x);

}  // namespace castiron::aten
