#include "builder/quantization.hpp"

#include <cmath>

#include "builder/pointwise.hpp"

namespace castiron {

Value saturate(Value whole, DType dtype) {
  const int bits = bit_width(dtype);
  const bool is_signed = Scalar::from_integer(dtype, -1).real() < 0;
  const double limit = std::ldexp(1, is_signed ? bits - 1 : bits);
  // The largest int32 is no float32.
  return cast(
      clamp(bits > 16 ? cast(whole, DType::Float64) : widen(whole), is_signed ? -limit : 0, limit - 1),
      dtype);
}

Value centred(Value x, Value zero_point) {
  const Value real = cast(x, DType::Float32);
  return zero_point ? real - cast(zero_point, DType::Float32) : real;
}

// Sums of whole numbers are exact in float32 up to 2^24. Where they could pass that, `a` is split into
// digits.
Value exact_product(Value a, Value b, const Dim& depth, const std::function<Value(Value, Value)>& multiply) {
  for (const int bits : {8, 4, 2}) {
    const int base = 1 << bits;
    if (!a.graph().assumptions().decide(at_most(depth * base * 255, 1 << 24), true)) continue;
    Value total;
    for (int shift = 0; shift < 8; shift += bits) {
      const Value higher = unary(Function::Floor, a * (1.0 / base));
      const Value digit = shift + bits < 8 ? a - higher * base : a;
      // A library may convolve by a transform, whose results are only nearly whole.
      const Value part = cast(unary(Function::Round, multiply(digit, b)), DType::Int32) * (1 << shift);
      total = total ? total + part : part;
      a = higher;
    }
    return total;
  }
  return multiply(cast(a, DType::Int32), cast(b, DType::Int32));
}

}  // namespace castiron
