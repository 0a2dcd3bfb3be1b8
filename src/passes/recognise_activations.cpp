// Exporters order and group these products in many ways, so they are matched as algebra, not as trees.
#include <array>
#include <cmath>
#include <numbers>

#include "builder/pointwise.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

using Cubic = std::array<double, 4>;

struct Product {
  double coefficient = 1;
  std::vector<Value> factors;
};

// Scales are taken out of the whole product, but not out of an `x` that the caller names.
void collect_factors(Value value, Value x, int depth, Product& product) {
  const bool may_split = value != x && depth > 0;
  if (const auto scaled = may_split ? as_scaled(value) : std::nullopt) {
    product.coefficient *= scaled->number;
    collect_factors(scaled->value, x, depth - 1, product);
  } else if (may_split && value.is(Function::Multiply)) {
    for (const Value input : value->inputs) collect_factors(input, x, depth - 1, product);
  } else {
    product.factors.push_back(value);
  }
}

std::optional<Cubic> as_cubic(Value value, Value x, int depth = 6) {
  if (value == x) return Cubic{0, 1, 0, 0};
  if (const auto number = number_in(value)) return Cubic{*number, 0, 0, 0};
  if (const auto scaled = value.is(Op::Cast) && depth > 0 ? as_scaled(value) : std::nullopt) {
    auto cubic = as_cubic(scaled->value, x, depth - 1);
    for (int i = 0; i < 4 && cubic; ++i) (*cubic)[i] *= scaled->number;
    return cubic;
  }
  if (depth > 0 && value.is(Function::Negate)) {
    auto negated = as_cubic(value.input(0), x, depth - 1);
    for (int i = 0; i < 4 && negated; ++i) (*negated)[i] = -(*negated)[i];
    return negated;
  }
  if (depth == 0 || !value.is(Op::Binary)) return std::nullopt;
  const auto a = as_cubic(value.input(0), x, depth - 1);
  auto b = as_cubic(value.input(1), x, depth - 1);
  if (!a || !b) return std::nullopt;
  Cubic result{};
  if (value.is(Function::Add)) {
    for (int i = 0; i < 4; ++i) result[i] = (*a)[i] + (*b)[i];
    return result;
  }
  if (value.is(Function::Divide) && number_in(value.input(1))) {
    (*b)[0] = 1 / (*b)[0];
  } else if (!value.is(Function::Multiply)) {
    return std::nullopt;
  }
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 4; ++j) {
      if ((*a)[i] == 0 || (*b)[j] == 0) continue;
      if (i + j > 3) return std::nullopt;
      result[i + j] += (*a)[i] * (*b)[j];
    }
  }
  return result;
}

// Whether the argument is this cubic of x, to within the rounding of its constants.
bool has_argument(Value call, Value x, const Cubic& expected) {
  const auto found = as_cubic(call.input(0), x);
  const double tolerance = x.dtype() == DType::BFloat16 ? 8e-3 : is_half(x.dtype()) ? 1e-3 : 1e-6;
  for (int i = 0; i < 4 && found; ++i) {
    if (!(std::abs((*found)[i] - expected[i]) <= tolerance * std::abs(expected[i]))) return false;
  }
  return found.has_value();
}

std::optional<Function> activation_of(Value value, Value x) {
  Product product;
  collect_factors(value, x, 3, product);
  if (product.factors.size() != 2 || (product.factors[0] != x && product.factors[1] != x))
    return std::nullopt;
  const Value gate = product.factors[product.factors[0] == x ? 1 : 0];
  if (product.coefficient == 1 && gate.is(Function::Sigmoid) && gate.input(0) == x) return Function::Silu;
  if (product.coefficient != 0.5 || x.dtype() == DType::Float64) return std::nullopt;
  if (gate.is(Function::Erfc) && has_argument(gate, x, {0, -1 / std::numbers::sqrt2, 0, 0}))
    return Function::Gelu;
  const auto shifted = with_number(gate, Function::Add);
  if (!shifted || shifted->number != 1) return std::nullopt;
  const Value call = shifted->value;
  const double slope = std::sqrt(2 / std::numbers::pi);
  if (call.is(Function::Erf) && has_argument(call, x, {0, 1 / std::numbers::sqrt2, 0, 0}))
    return Function::Gelu;
  if (call.is(Function::Tanh) && has_argument(call, x, {0, slope, 0, slope * 0.044715}))
    return Function::GeluTanh;
  return std::nullopt;
}

Value recognise(Rewriter& rewriter, Value old) {
  if (!is_float(old.dtype()) || !(old.is(Function::Multiply) || old.is(Function::Divide))) return {};
  for (int depth = 1; depth <= 3; ++depth) {
    Product candidates;
    collect_factors(old, {}, depth, candidates);
    for (const Value x : candidates.factors) {
      if (const auto function = activation_of(old, x)) return unary(*function, rewriter[x]);
    }
  }
  return {};
}

}  // namespace

GraphPtr recognise_activations(const Graph& graph) { return rewrite(graph, recognise); }

}  // namespace castiron
