#include "builder/decompose.hpp"

#include <algorithm>
#include <optional>

#include "builder/attention.hpp"
#include "builder/fourier.hpp"
#include "builder/gather.hpp"
#include "builder/grouped_matmul.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantized_products.hpp"
#include "builder/reduction.hpp"
#include "builder/scatter.hpp"
#include "builder/sort.hpp"
#include "builder/window.hpp"
#include "ir/indexing.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

Value decompose_softmax(Value value) {
  const Value x = widen(value.input(0));
  const Axes& axes = value->get<ReduceAttributes>().axes;
  const Value weights = unary(Function::Exp, x - reduce(Function::Maximum, x, axes));
  return weights * (scalar_like(x, 1) / sum(weights, axes));
}

Value over_deviation(Value x, const NormAttributes& norm) {
  return x * inverse_deviation(x, norm.axes, norm.epsilon);
}

Value decompose_rms_norm(Value value) {
  return over_deviation(widen(value.input(0)), value->get<NormAttributes>());
}

// Of several axes, the last that comes before one which is kept: an image's width, if its channels are last.
// Where each item of a batch is one large sum, it is the last of them all.
std::optional<int> line_axis(Value x, const Axes& axes) {
  std::vector<int> candidates;
  std::optional<int> line;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) == 1) continue;
    if (std::ranges::count(axes, axis) > 0) {
      candidates.push_back(axis);
    } else if (!candidates.empty()) {
      line = candidates.back();
    }
  }
  const Dim count = product(permuted(x.shape(), axes));
  if (!line && !candidates.empty() && x.count() == x.size(0) * count && count.range().high >= 1 << 16)
    line = candidates.back();
  return candidates.size() > 1 ? line : std::nullopt;
}

Value decompose_layer_norm(Value value) {
  const Value x = widen(value.input(0));
  const auto& norm = value->get<NormAttributes>();
  const std::optional<int> line = line_axis(x, norm.axes);
  if (!line) return over_deviation(x - mean(x, norm.axes), norm);
  // Whole images would be few sums that each stride through memory. So every line has its own mean and
  // variance first, which are then merged as Chan, Golub and LeVeque do.
  const Value line_centre = mean(x, {*line});
  const Value centre = mean(line_centre, norm.axes);
  const Value within = x - line_centre;
  const Value between = line_centre - centre;
  const Value variance = mean(mean(within * within, {*line}) + between * between, norm.axes);
  return (x - centre) * (scalar_like(x, 1) / unary(Function::Sqrt, variance + norm.epsilon));
}

Value decompose_top_k(Value value) {
  return arg_sort_by_keys(value.input(0), value->get<Function>() == Function::Maximum, value.size(1));
}

Value decompose_attention(Value value) {
  const Value bias = value->inputs.size() > 3 ? value.input(3) : Value();
  const Value kept =
      value->inputs.size() > 4 && value.input(4).dtype() == DType::Bool ? value.input(4) : Value();
  return spell_attention(value.input(0), value.input(1), value.input(2), bias,
                         value->get<AttentionAttributes>(), kept)
      .result;
}

Value decompose_segment_reduce(Value value) {
  const Function function = value->get<SegmentAttributes>().function;
  const Value start = widen(broadcast_to(value.input(0), value.shape()));
  if (value->inputs.size() == 3) return scatter(start, {value.input(1)}, widen(value.input(2)), function);
  const Value picks = value.input(3);
  Value terms = widen(take(value.input(2), relu(picks), 0, {.checked = false}));
  if (value->inputs.size() > 4) terms = terms * unsqueeze(value.input(4), {1});
  // The terms that take no part go to a spare row.
  const Dim& spare = value.size(0);
  const Value rows =
      select(less(picks, scalar_like(picks, 0)), size_scalar(value.graph(), spare), value.input(1));
  const Value padded = pad(start, {0, 0}, {1, 0}, scalar_like(start, 0));
  return slice_exactly(scatter(padded, {rows}, terms, function), 0, 0, spare);
}

Value decompose_matmul(Value value) {
  const Value a = value.input(0);
  const Value b = value.input(1);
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

// For an op of one result, whose decomposition may leave it wider, or in another shape.
template <Value (*Decompose)(Value)>
std::vector<Value> only(Value value) {
  return {cast(reshape(Decompose(value), value.shape()), value.dtype())};
}

struct Decomposition {
  Op op;
  std::vector<Value> (*results_of)(Value value);
};

constexpr Decomposition decompositions[] = {
    {Op::MatMul, only<decompose_matmul>},
    {Op::Conv, only<decompose_conv>},
    {Op::Pool, only<decompose_pool>},
    {Op::Softmax, only<decompose_softmax>},
    {Op::LayerNorm, only<decompose_layer_norm>},
    {Op::RmsNorm, only<decompose_rms_norm>},
    {Op::TopK, only<decompose_top_k>},
    {Op::Attention, only<decompose_attention>},
    {Op::SegmentReduce, only<decompose_segment_reduce>},
    {Op::IntegerMatMul, only<decompose_integer_matmul>},
    {Op::IntegerConv, only<decompose_integer_conv>},
    {Op::QuantizedMatMul, only<decompose_quantized_matmul>},
    {Op::ScaledMatMul, only<decompose_scaled_product>},
    {Op::ScaledConv, only<decompose_scaled_product>},
    {Op::GroupedMatMul, only<decompose_grouped_matmul>},
    {Op::Fourier, only<decompose_fourier>},
};

}  // namespace

Value decompose(Value value, int result) {
  const auto* found = std::ranges::find(decompositions, value->op, &Decomposition::op);
  if (found == std::end(decompositions)) internal_error(text("{} has no decomposition", value->op));
  return found->results_of(value).at(result);
}

}  // namespace castiron
