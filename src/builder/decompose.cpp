#include "builder/decompose.hpp"

#include "builder/attention.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/product.hpp"
#include "builder/reduction.hpp"
#include "builder/window.hpp"
#include "ir/indexing.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

Value decompose_softmax(Value x, const Axes& axes) {
  const Value weights = unary(Function::Exp, x - reduce(Function::Maximum, x, axes));
  return weights * (scalar_like(x, 1) / sum(weights, axes));
}

Value decompose_rms_norm(Value x, const Normalisation& norm) {
  return x * inverse_deviation(x, norm.axes, norm.epsilon);
}

Value decompose_attention(Value value) {
  const Value bias = value->inputs.size() > 3 ? value.input(3) : Value();
  return spell_attention(value.input(0), value.input(1), value.input(2), bias, value->get<Attending>())
      .result;
}

Value decompose_matmul(Value a, Value b) {
  const int rank = a.rank();
  const Value rows = unsqueeze(a, {rank - 1});
  const Value columns = unsqueeze(move_axis(b, -1, -2), {b.rank() - 2});
  return squeeze(sum(widen(rows) * widen(columns), {rank}), {rank});
}

Axes window_axes(Value result) { return axis_range(result.rank() - 1, 2 * result.rank() - 3); }

Value decompose_pool(Value value) {
  const auto& window = value->get<Window>();
  const Value seen =
      window_contents(value.input(0), window, value.shape(), identity(window.function, value.dtype()));
  return reduce(window.function, seen, window_axes(value));
}

Value decompose_conv(Value value) {
  const auto& window = value->get<Window>();
  const Value filters = value.input(1);
  const Value seen =
      window_contents(value.input(0), window, value.shape(), Scalar::from_integer(value.dtype(), 0));
  if (filters.size(-1) == 1 && filters.size(0) == window.groups) {
    const Value taps = move_axis(squeeze(filters, {filters.rank() - 1}), 0, -1);
    return sum(widen(seen) * widen(taps), window_axes(value));
  }
  const Dim pixels = product({value.shape().begin(), value.shape().end() - 1});
  const Dim taps = product(to_shape(window.size));
  const Dim depth = taps * filters.size(-1);
  const Value rows = transpose(reshape(seen, {pixels, taps, window.groups, filters.size(-1)}), {2, 0, 1, 3});
  const Value columns = reshape(filters, {window.groups, floor_div(filters.size(0), window.groups), depth});
  return move_axis(matmul(reshape(rows, {window.groups, pixels, depth}), move_axis(columns, 2, 1)), 0, 1);
}

Value decompose_wide(Value value) {
  const Value x = value.input(0);
  switch (value->op) {
    case Op::MatMul: return decompose_matmul(x, value.input(1));
    case Op::Conv: return decompose_conv(value);
    case Op::Pool: return decompose_pool(value);
    case Op::Softmax: return decompose_softmax(widen(x), value->get<Reduction>().axes);
    case Op::LayerNorm: {
      const auto& norm = value->get<Normalisation>();
      return decompose_rms_norm(widen(x) - mean(widen(x), norm.axes), norm);
    }
    case Op::RmsNorm: return decompose_rms_norm(widen(x), value->get<Normalisation>());
    case Op::Attention: return decompose_attention(value);
    default: internal_error(text("{} has no decomposition", value->op));
  }
}

}  // namespace

Value decompose(Value value) { return cast(reshape(decompose_wide(value), value.shape()), value.dtype()); }

}  // namespace castiron
