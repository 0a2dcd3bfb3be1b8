// Small matchers that the recognising passes share.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "ir/graph.hpp"
#include "ir/indexing.hpp"

namespace castiron {

// The number that fills a float value.
inline std::optional<double> number_in(Value value) {
  const auto number = is_float(value.dtype()) ? uniform_value(value) : std::nullopt;
  return number ? std::optional(number->real()) : std::nullopt;
}

// The other operand, if `value` applies `function` to `known` and something else, in either order.
inline Value other_operand(Value value, Function function, Value known) {
  if (!value.is(function)) return {};
  return value.input(0) == known ? value.input(1) : value.input(1) == known ? value.input(0) : Value();
}

struct WithNumber {
  Value value;
  double number;
};

// For x + c or c + x, and likewise for another commutative function.
inline std::optional<WithNumber> with_number(Value value, Function function) {
  for (int side = 0; side < 2 && value.is(function); ++side) {
    if (const auto number = number_in(value.input(side))) return WithNumber{value.input(1 - side), *number};
  }
  return std::nullopt;
}

// For x * c, c * x or x / c. A half may be scaled in float32, so that c keeps its precision.
inline std::optional<WithNumber> as_scaled(Value value) {
  if (value.is(Op::Cast) && is_half(value.dtype())) {
    const auto wide = as_scaled(value.input(0));
    const bool returns = wide && wide->value.is(Op::Cast) && wide->value.input(0).dtype() == value.dtype();
    return returns ? std::optional(WithNumber{wide->value.input(0), wide->number}) : std::nullopt;
  }
  if (!value.is(Function::Divide)) return with_number(value, Function::Multiply);
  const auto divisor = number_in(value.input(1));
  return divisor && *divisor != 0 ? std::optional(WithNumber{value.input(0), 1 / *divisor}) : std::nullopt;
}

inline Value unbroadcast(Value value) { return value.is(Op::Broadcast) ? value.input(0) : value; }

// Also steps over the leading axes that broadcasting adds, so the result may have a lower rank.
inline Value before_broadcasting(Value value) {
  value = unbroadcast(value);
  const bool prepends =
      value.is(Op::Reshape) && value.input(0).rank() < value.rank() &&
      std::equal(value.input(0).shape().rbegin(), value.input(0).shape().rend(), value.shape().rbegin());
  return prepends ? before_broadcasting(value.input(0)) : value;
}

// False if the element of `x` at `index` is plainly the same for every value of the variable.
inline bool may_vary(Value x, Index index, const Dim& variable, int depth = 8) {
  for (; is_view(x->op) && !is_intricate(index); x = x.input(0)) index = operand_index(*x, index);
  if (!flatten(index, x.shape()).mentions(variable)) return false;
  return depth == 0 || !is_pointwise(x->op) || std::ranges::any_of(x->inputs, [&](Value input) {
           return may_vary(input, index, variable, depth - 1);
         });
}

}  // namespace castiron
