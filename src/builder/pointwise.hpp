// Element-by-element ops. They broadcast, but never change an operand's dtype.
#pragma once

#include "builder/sources.hpp"
#include "ir/graph.hpp"

namespace castiron {

Value unary(Function function, Value x);
Value binary(Function function, Value a, Value b);
Value select(Value condition, Value if_true, Value if_false);
Value cast(Value x, DType dtype);
// The same bits as another dtype of the same width.
Value bitcast(Value x, DType dtype);
// A cast to a narrow float that gives its largest finite value to whatever lies beyond, infinity too.
Value saturating_cast(Value x, DType dtype);
Value power(Value base, Value exponent);

inline Value widen(Value x) { return cast(x, widened(x.dtype())); }
inline Value size_as(Graph& graph, const Dim& size, DType dtype) {
  return cast(size_scalar(graph, size), dtype);
}

inline Value operator-(Value x) { return unary(Function::Negate, x); }
inline Value operator+(Value a, Value b) { return binary(Function::Add, a, b); }
inline Value operator-(Value a, Value b) { return binary(Function::Subtract, a, b); }
inline Value operator*(Value a, Value b) { return binary(Function::Multiply, a, b); }
inline Value operator/(Value a, Value b) { return binary(Function::Divide, a, b); }
inline Value operator+(Value a, double b) { return a + scalar_like(a, b); }
inline Value operator-(Value a, double b) { return a - scalar_like(a, b); }
inline Value operator*(Value a, double b) { return a * scalar_like(a, b); }
inline Value operator/(Value a, double b) { return a / scalar_like(a, b); }
inline Value minimum(Value a, Value b) { return binary(Function::Minimum, a, b); }
inline Value maximum(Value a, Value b) { return binary(Function::Maximum, a, b); }
inline Value equal(Value a, Value b) { return binary(Function::Equal, a, b); }
inline Value less(Value a, Value b) { return binary(Function::Less, a, b); }
inline Value less_equal(Value a, Value b) { return binary(Function::LessEqual, a, b); }
inline Value relu(Value x) { return maximum(x, scalar_like(x, 0)); }
inline Value clamp(Value x, double low, double high) {
  return minimum(maximum(x, scalar_like(x, low)), scalar_like(x, high));
}

// The same pointwise op on other operands. Only a Cast keeps its dtype.
Value repeat_pointwise(const Node& node, const std::vector<Value>& operands);

}  // namespace castiron
