// The matmuls and the convolution of quantized operands, and their decompositions. ir/op.hpp has their types.
#pragma once

#include "builder/window.hpp"

namespace castiron {

// Codes of int8 or uint8, with a zero point of the same dtype, or no value for 0.
struct Codes {
  Value values;
  Value zero_point;
};

// `b` is [n, k], and neither operand is empty.
Value integer_matmul(const Codes& a, const Codes& b);
// The result has this shape. One spatial axis gets a second, of size 1.
Value integer_conv(const Codes& x, const Codes& filters, Window window, const Shape& shape);

// `x` and `weights` are codes. With a window it is a convolution, in which one spatial axis gets a second,
// unless that window is one pixel.
Value scaled_product(Value x, Value weights, Value scales, Value offsets, const Window* window,
                     const Type& result);

struct BlockWeights {
  BlockAttributes blocks;
  Value codes;
  Value scales;
  Value zero_points;  // may be no value
};
// `a` is of any float dtype up to float32, which the result has too. It is not empty.
Value quantized_matmul(Value a, const BlockWeights& weights);
// By 4-bit codes whose blocks run from `low` to `high`, which are bfloat16 [n, blocks].
Value quantized_matmul(Value a, BlockAttributes blocks, Value codes, Value low, Value high);

struct NibbleGrid {
  Value scales;
  Value zero_points;
};
// On which code 0 stands for `low` and 15 for `high`. Where those are equal, only code 0 may occur.
NibbleGrid grid_between(Value low, Value high);

// With float32 scales, even if the product has ends.
BlockWeights weights_of(Value quantized_matmul);
// As float32 [n, depth].
Value expand(const BlockWeights& weights, const Dim& depth);

// Joins each pair of uint8 along the last axis of a matrix into one, with the first in the low bits.
Value pack_nibbles(Value codes);

Value decompose_integer_matmul(Value value);
Value decompose_integer_conv(Value value);
Value decompose_quantized_matmul(Value value);
Value decompose_scaled_product(Value value);

}  // namespace castiron
