// Choosing scales, and rounding floats to codes.
#pragma once

#include "builder/quantized_products.hpp"
#include "ir/quantization.hpp"

namespace castiron {

struct RoundedWeights {
  BlockWeights weights;
  // As in PackedWeight.
  Value low;
  Value high;
};
// Rounds a float32 [n, depth] to the nearest codes. 4-bit ones span each block's range, and 8-bit ones are
// symmetric. import/iron/packed_weights.cpp is the inverse.
RoundedWeights quantize_weights(Value matrix, const BlockAttributes& blocks);

// It stands for (codes - zero_point) * scale.
struct RoundedActivations {
  Codes codes;
  Value scale;
};
// Both take float32 and give uint8: over a range that calibration found, or over that of each row.
RoundedActivations quantize_in_range(Value x, const ActivationRange& range);
RoundedActivations quantize_rows(Value x);

// For a scaled product. It stands for (codes - zero_point) * scale.
struct ScaledActivations {
  Value codes;
  double zero_point = 0;
  double scale = 1;
};
// From float32 to uint8, on the grid of quantize_in_range; to int8, symmetrically; or to float8_e4m3fn, which
// needs no smoothing.
ScaledActivations scale_to_range(Value x, const ActivationRange& range, DType dtype);

// The float32 list of factor * 2^(sign * exponent).
Value powers_of_two(Graph& graph, const Extents& exponents, int sign, double factor = 1);

}  // namespace castiron
