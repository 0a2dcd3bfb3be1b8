// The floats of 8 bits and fewer, as the Open Compute Project's and ONNX's specifications define them.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/dtype.hpp"

namespace castiron {

// A code is a sign bit, if there is one, above an exponent and a mantissa.
struct NarrowFloat {
  int mantissa_bits;
  int bias;
  int sign_bit;  // as a mask; 0 if there is none
  int largest;   // the code of the largest finite number
  std::optional<int> infinity;
  std::optional<int> nan;  // if it is the sign bit, there is no negative zero

  // Of the smallest normal number. The format that is all exponent has no subnormal ones.
  int lowest_exponent() const { return mantissa_bits == 0 ? -bias : 1 - bias; }
  // What a number that is too large becomes.
  int overflow() const { return infinity.value_or(nan.value_or(largest)); }

  double decode(int code) const;
  // Rounds to nearest, with ties to even. With no code for it, NaN becomes 0.
  int encode(double value) const;
};

const NarrowFloat& narrow_float(DType dtype);

}  // namespace castiron
