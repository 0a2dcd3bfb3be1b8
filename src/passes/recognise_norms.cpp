#include "builder/reduction.hpp"
#include "ir/indexing.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

struct Reduced {
  Value operand;
  Axes axes;
};

// Reductions of halves are built between a widening cast and a narrowing one.
Value uncast(Value value) {
  const bool resizes = value.is(Op::Cast) && widened(value.input(0).dtype()) == widened(value.dtype());
  return resizes ? value.input(0) : value;
}

std::optional<Reduced> as_reduction(Value value, Function function) {
  value = uncast(unbroadcast(value));
  if (!value.is(Op::Reduce) || value->get<Reduction>().function != function) return std::nullopt;
  return Reduced{value.input(0), value->get<Reduction>().axes};
}

std::optional<Reduced> as_mean(Value value) {
  value = uncast(unbroadcast(value));
  const auto total = value.is(Function::Divide) ? as_reduction(value.input(0), Function::Add) : std::nullopt;
  if (!total) return std::nullopt;
  const Dim count = product(permuted(total->operand.shape(), total->axes));
  return count.is_constant() && number_in(value.input(1)) == static_cast<double>(count.constant())
             ? total
             : std::nullopt;
}

bool reduces(const std::optional<Reduced>& reduced, Value x) {
  return reduced && (reduced->operand == x || uncast(reduced->operand) == x);
}

// `x / divisor`, where the divisor is sqrt(mean(x * x) + epsilon).
Value recognise_norm(Rewriter& rewriter, Value x, Value divisor) {
  divisor = unbroadcast(divisor);
  const auto shifted =
      divisor.is(Function::Sqrt) ? with_number(divisor.input(0), Function::Add) : std::nullopt;
  const auto variance = shifted ? as_mean(shifted->value) : std::nullopt;
  if (!variance || other_operand(uncast(variance->operand), Function::Multiply, x) != x) return {};
  const auto centre = x.is(Function::Subtract) ? as_mean(x.input(1)) : std::nullopt;
  if (centre && reduces(centre, x.input(0)) && centre->axes == variance->axes) {
    return normalise(Op::LayerNorm, rewriter[x.input(0)], variance->axes, shifted->number);
  }
  return normalise(Op::RmsNorm, rewriter[x], variance->axes, shifted->number);
}

// `weights / total`, where the weights are exp(x - max(x)).
Value recognise_softmax(Rewriter& rewriter, Value weights, Value total) {
  const auto summed = as_reduction(total, Function::Add);
  if (!reduces(summed, weights) || !weights.is(Function::Exp) || !weights.input(0).is(Function::Subtract))
    return {};
  const Value x = weights.input(0).input(0);
  const auto largest = as_reduction(weights.input(0).input(1), Function::Maximum);
  return reduces(largest, x) && largest->axes == summed->axes ? softmax(rewriter[x], summed->axes) : Value();
}

Value recognise_quotient(Rewriter& rewriter, Value x, Value divisor) {
  const Value norm = recognise_norm(rewriter, x, divisor);
  return norm ? norm : recognise_softmax(rewriter, x, divisor);
}

Value recognise(Rewriter& rewriter, Value old) {
  if (!is_float(old.dtype())) return {};
  if (old.is(Function::Divide)) return recognise_quotient(rewriter, old.input(0), old.input(1));
  for (int side = 0; side < 2 && old.is(Function::Multiply); ++side) {
    const Value reciprocal = unbroadcast(old.input(side));
    if (reciprocal.is(Function::Divide) && number_in(reciprocal.input(0)) == 1) {
      return recognise_quotient(rewriter, old.input(1 - side), reciprocal.input(1));
    }
  }
  return {};
}

}  // namespace

GraphPtr recognise_norms(const Graph& graph) { return rewrite(graph, recognise); }

}  // namespace castiron
