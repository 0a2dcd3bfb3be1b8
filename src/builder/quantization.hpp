// Arithmetic on quantized values.
#pragma once

#include <functional>

#include "ir/graph.hpp"

namespace castiron {

// A whole float as an integer dtype, with whatever lies beyond its range at the nearest end.
Value saturate(Value whole, DType dtype);

// x - zero_point as floats, which is exact for up to 24 bits. `zero_point` may be no value.
Value centred(Value x, Value zero_point);

// The exact int32 result of a product or convolution that sums `depth` terms, from float32 operands that hold
// whole numbers of at most 255 in magnitude. It runs on the float32 kernels.
Value exact_product(Value a, Value b, const Dim& depth, const std::function<Value(Value, Value)>& multiply);

}  // namespace castiron
