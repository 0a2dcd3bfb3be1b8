// The builder's ops. They broadcast as NumPy's do. An axis may count from the end, and a size may be
// symbolic.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "castiron/builder.hpp"

namespace castiron {
inline namespace v1 {

using Integers = std::vector<int64_t>;
using Values = std::vector<Value>;

namespace detail {

inline Value unary(const char* op, const Value& x) { return Value::op(op, {x}, {}, 0, 1)[0]; }
inline Value binary(const char* op, const Value& a, const Value& b) {
  return Value::op(op, {a, b}, {}, 0, 2)[0];
}
inline Value reduce(const char* function, const Value& x, const Integers& axes, bool keepdims) {
  return Value::op("reduce", {x}, {{"function", function}, {"axes", axes}, {"keepdims", keepdims}})[0];
}
inline Values joined(Values first, const Values& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

}  // namespace detail

// Element by element. On integers, / and % truncate as they do in C++, and give 0 for a zero divisor.

inline Value operator+(const Value& a, const Value& b) { return detail::binary("add", a, b); }
inline Value operator-(const Value& a, const Value& b) { return detail::binary("subtract", a, b); }
inline Value operator*(const Value& a, const Value& b) { return detail::binary("multiply", a, b); }
inline Value operator/(const Value& a, const Value& b) { return detail::binary("divide", a, b); }
inline Value operator%(const Value& a, const Value& b) { return detail::binary("remainder", a, b); }
inline Value operator&(const Value& a, const Value& b) { return detail::binary("and", a, b); }
inline Value operator|(const Value& a, const Value& b) { return detail::binary("or", a, b); }
inline Value operator^(const Value& a, const Value& b) { return detail::binary("xor", a, b); }
inline Value operator<<(const Value& a, const Value& b) { return detail::binary("shift_left", a, b); }
inline Value operator>>(const Value& a, const Value& b) { return detail::binary("shift_right", a, b); }
inline Value operator==(const Value& a, const Value& b) { return detail::binary("equal", a, b); }
inline Value operator<(const Value& a, const Value& b) { return detail::binary("less", a, b); }
inline Value operator<=(const Value& a, const Value& b) { return detail::binary("less_equal", a, b); }
inline Value operator>(const Value& a, const Value& b) { return detail::binary("less", b, a); }
inline Value operator>=(const Value& a, const Value& b) { return detail::binary("less_equal", b, a); }
inline Value operator-(const Value& x) { return detail::unary("negate", x); }
inline Value operator~(const Value& x) { return detail::unary("not", x); }
inline Value operator!=(const Value& a, const Value& b) { return ~(a == b); }
inline Value floor_divide(const Value& a, const Value& b) { return detail::binary("floor_divide", a, b); }
inline Value modulo(const Value& a, const Value& b) { return detail::binary("modulo", a, b); }
inline Value power(const Value& a, const Value& b) { return detail::binary("power", a, b); }
inline Value atan2(const Value& a, const Value& b) { return detail::binary("atan2", a, b); }
inline Value minimum(const Value& a, const Value& b) { return detail::binary("minimum", a, b); }
inline Value maximum(const Value& a, const Value& b) { return detail::binary("maximum", a, b); }
inline Value abs(const Value& x) { return detail::unary("abs", x); }
inline Value sign(const Value& x) { return detail::unary("sign", x); }
inline Value floor(const Value& x) { return detail::unary("floor", x); }
inline Value ceil(const Value& x) { return detail::unary("ceil", x); }
inline Value round(const Value& x) { return detail::unary("round", x); }
inline Value trunc(const Value& x) { return detail::unary("trunc", x); }
inline Value is_nan(const Value& x) { return detail::unary("is_nan", x); }
inline Value sqrt(const Value& x) { return detail::unary("sqrt", x); }
inline Value exp(const Value& x) { return detail::unary("exp", x); }
inline Value expm1(const Value& x) { return detail::unary("expm1", x); }
inline Value log(const Value& x) { return detail::unary("log", x); }
inline Value log1p(const Value& x) { return detail::unary("log1p", x); }
inline Value log2(const Value& x) { return detail::unary("log2", x); }
inline Value log10(const Value& x) { return detail::unary("log10", x); }
inline Value sin(const Value& x) { return detail::unary("sin", x); }
inline Value cos(const Value& x) { return detail::unary("cos", x); }
inline Value tan(const Value& x) { return detail::unary("tan", x); }
inline Value asin(const Value& x) { return detail::unary("asin", x); }
inline Value acos(const Value& x) { return detail::unary("acos", x); }
inline Value atan(const Value& x) { return detail::unary("atan", x); }
inline Value sinh(const Value& x) { return detail::unary("sinh", x); }
inline Value cosh(const Value& x) { return detail::unary("cosh", x); }
inline Value tanh(const Value& x) { return detail::unary("tanh", x); }
inline Value asinh(const Value& x) { return detail::unary("asinh", x); }
inline Value acosh(const Value& x) { return detail::unary("acosh", x); }
inline Value atanh(const Value& x) { return detail::unary("atanh", x); }
inline Value erf(const Value& x) { return detail::unary("erf", x); }
inline Value erfc(const Value& x) { return detail::unary("erfc", x); }
inline Value lgamma(const Value& x) { return detail::unary("lgamma", x); }
inline Value sigmoid(const Value& x) { return detail::unary("sigmoid", x); }
inline Value silu(const Value& x) { return detail::unary("silu", x); }
inline Value gelu(const Value& x) { return detail::unary("gelu", x); }
inline Value gelu_tanh(const Value& x) { return detail::unary("gelu_tanh", x); }
inline Value relu(const Value& x) { return maximum(x, 0); }
inline Value where(const Value& condition, const Value& if_true, const Value& if_false) {
  return Value::op("where", {condition, if_true, if_false}, {}, 1, 3)[0];
}
inline Value cast(const Value& x, castiron_dtype dtype) {
  return Value::op("cast", {x}, {Attribute::like(dtype)})[0];
}
inline Value bitcast(const Value& x, castiron_dtype dtype) {
  return Value::op("bitcast", {x}, {Attribute::like(dtype)})[0];
}

// Movement and indexing

// 0, 1, and so on up to a size, as int64.
inline Value iota(const Value& count) { return Value::op("iota", {count})[0]; }
// One size may be -1.
inline Value reshape(const Value& x, const Values& shape) {
  return Value::op("reshape", detail::joined({x}, shape))[0];
}
inline Value broadcast_to(const Value& x, const Values& shape) {
  return Value::op("broadcast_to", detail::joined({x}, shape))[0];
}
inline Value tile(const Value& x, const Values& repeats) {
  return Value::op("tile", detail::joined({x}, repeats))[0];
}
inline Value transpose(const Value& x, const Integers& axes) {
  return Value::op("transpose", {x}, {{"axes", axes}})[0];
}
// By Python's rules. A bound of {} is open.
inline Value slice(const Value& x, int axis, const Value& start, const Value& stop = {}, int64_t step = 1) {
  return Value::op("slice", {x, start, stop}, {{"axis", axis}, {"step", step}})[0];
}
inline Values split(const Value& x, int axis, const Values& lengths) {
  return Value::op("split", detail::joined({x}, lengths), {{"axis", axis}});
}
inline Values split_evenly(const Value& x, int axis, int sections) {
  return Value::op("split", {x}, {{"axis", axis}, {"sections", sections}});
}
inline Value concatenate(const Values& parts, int axis) {
  return Value::op("concatenate", parts, {{"axis", axis}})[0];
}
// The modes are constant, edge, reflect and wrap.
inline Value pad(const Value& x, const Values& before, const Values& after,
                 const std::string& mode = "constant", const Value& fill = 0) {
  return Value::op("pad", detail::joined(detail::joined({x, fill}, before), after), {{"mode", mode}}, 0,
                   2)[0];
}
inline Value take(const Value& x, const Value& indices, int axis = 0) {
  return Value::op("take", {x, indices}, {{"axis", axis}})[0];
}
inline Value take_along_axis(const Value& x, const Value& indices, int axis) {
  return Value::op("take_along_axis", {x, indices}, {{"axis", axis}})[0];
}
// A copy of x with x[indices...] = updates. `combine` may be add, multiply, minimum or maximum.
inline Value scatter(const Value& x, const Values& indices, const Value& updates,
                     const std::string& combine = "") {
  std::vector<Attribute> attributes;
  if (!combine.empty()) attributes.emplace_back("function", combine);
  return Value::op("scatter", detail::joined({x, updates}, indices), attributes, 0, 2)[0];
}
// The positions, along each axis, of the elements that are not zero.
inline Values nonzero(const Value& x) { return Value::op("nonzero", {x}); }

// Reductions and order

inline Value sum(const Value& x, const Integers& axes, bool keepdims = false) {
  return detail::reduce("add", x, axes, keepdims);
}
inline Value product(const Value& x, const Integers& axes, bool keepdims = false) {
  return detail::reduce("multiply", x, axes, keepdims);
}
inline Value min(const Value& x, const Integers& axes, bool keepdims = false) {
  return detail::reduce("minimum", x, axes, keepdims);
}
inline Value max(const Value& x, const Integers& axes, bool keepdims = false) {
  return detail::reduce("maximum", x, axes, keepdims);
}
inline Value mean(const Value& x, const Integers& axes, bool keepdims = false) {
  return Value::op("mean", {x}, {{"axes", axes}, {"keepdims", keepdims}})[0];
}
inline Value argmin(const Value& x, int axis, bool keepdims = false) {
  return Value::op("argmin", {x}, {{"axis", axis}, {"keepdims", keepdims}})[0];
}
inline Value argmax(const Value& x, int axis, bool keepdims = false) {
  return Value::op("argmax", {x}, {{"axis", axis}, {"keepdims", keepdims}})[0];
}
inline Value cumulative(const Value& x, int axis, const std::string& function = "add") {
  return Value::op("cumulative", {x}, {{"function", function}, {"axis", axis}})[0];
}
// These give the values, then their positions.
inline Values sort(const Value& x, int axis = -1, bool descending = false) {
  return Value::op("sort", {x}, {{"axis", axis}, {"descending", descending}});
}
inline Values top_k(const Value& x, const Value& k, int axis = -1) {
  return Value::op("sort", {x, k}, {{"axis", axis}, {"descending", 1}});
}

// Layers. Images are [batch, channels, space...].

inline Value matmul(const Value& a, const Value& b) { return Value::op("matmul", {a, b})[0]; }
inline Value einsum(const std::string& equation, const Values& operands) {
  return Value::op("einsum", operands, {{"equation", equation}})[0];
}
inline Value softmax(const Value& x, const Integers& axes = {-1}) {
  return Value::op("softmax", {x}, {{"axes", axes}})[0];
}
// The norms have no scale or shift.
inline Value layer_norm(const Value& x, const Integers& axes = {-1}, double epsilon = 1e-5) {
  return Value::op("layer_norm", {x}, {{"axes", axes}, {"epsilon", epsilon}})[0];
}
inline Value rms_norm(const Value& x, const Integers& axes = {-1}, double epsilon = 1e-5) {
  return Value::op("rms_norm", {x}, {{"axes", axes}, {"epsilon", epsilon}})[0];
}
// Of [batch, heads, length, size]. A bool mask says which keys count; a float one is added to the scores.
inline Value attention(const Value& q, const Value& k, const Value& v, double scale, const Value& mask = {},
                       bool causal = false) {
  return Value::op("attention", {q, k, v, mask}, {{"scale", scale}, {"causal", causal}})[0];
}
// Filters are [count, channels / groups, window...]. A list of one number serves every spatial axis.
inline Value conv(const Value& x, const Value& filters, const Integers& strides = {1},
                  const Integers& padding = {0}, const Integers& dilations = {1}, int groups = 1) {
  return Value::op(
      "conv", {x, filters},
      {{"strides", strides}, {"padding", padding}, {"dilations", dilations}, {"groups", groups}})[0];
}
inline Value max_pool(const Value& x, const Integers& window, const Integers& strides,
                      const Integers& padding = {0}) {
  return Value::op("max_pool", {x}, {{"window", window}, {"strides", strides}, {"padding", padding}})[0];
}
// Padding counts as zeros.
inline Value average_pool(const Value& x, const Integers& window, const Integers& strides,
                          const Integers& padding = {0}) {
  return Value::op("average_pool", {x}, {{"window", window}, {"strides", strides}, {"padding", padding}})[0];
}
// Of the last axes. The modes are nearest, linear and cubic.
inline Value resize(const Value& x, const Values& sizes, const std::string& mode = "nearest",
                    bool align_corners = false) {
  return Value::op("resize", detail::joined({x}, sizes),
                   {{"mode", mode}, {"align_corners", align_corners}})[0];
}

}  // namespace v1
}  // namespace castiron
