// The activations that are spelled in simpler functions.
#pragma once

#include "builder/pointwise.hpp"

namespace castiron {

inline Value below_zero(Value x, Value negative_part) {
  return select(less(x, scalar_like(x, 0)), negative_part, x);
}

inline Value leaky_relu(Value x, double slope) { return below_zero(x, x * slope); }
inline Value elu(Value x, double alpha) { return below_zero(x, unary(Function::Expm1, x) * alpha); }
inline Value softsign(Value x) { return x / (unary(Function::Abs, x) + 1.0); }

// Split at zero, so that the exponential cannot overflow.
inline Value softplus(Value x) {
  return relu(x) + unary(Function::Log1p, unary(Function::Exp, -unary(Function::Abs, x)));
}

}  // namespace castiron
