// A transpose is a view, so the inverse that a node's other operands receive costs nothing by itself.
#include <algorithm>
#include <map>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "ir/indexing.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

// The order of the first transposed operand that is data, preferring one that is not broadcast.
std::optional<Axes> pending_order(std::span<const Value> operands) {
  for (const bool broadcast : {false, true}) {
    for (const Value operand : operands) {
      const Value value = broadcast ? unbroadcast(operand) : operand;
      if (value.is(Op::Transpose) && !view_base(value)->inputs.empty()) return value->get<Axes>();
    }
  }
  return std::nullopt;
}

Axes moved_axes(const Axes& axes, const Axes& order) {
  Axes moved = permuted(order, axes);
  std::ranges::sort(moved);
  return moved;
}

Attributes moved_attributes(Value old, const Axes& order) {
  const Axes back = inverse(order);
  switch (old->op) {
    case Op::Slice:
      return SliceAttributes{permuted(old->get<SliceAttributes>().starts, back),
                             permuted(old->get<SliceAttributes>().steps, back)};
    case Op::Pad: return permuted(old->get<Shape>(), back);
    case Op::Concat: return Position{order[old->get<Position>().value]};
    case Op::Reduce:
    case Op::Softmax:
      return ReduceAttributes{old->get<ReduceAttributes>().function,
                              moved_axes(old->get<ReduceAttributes>().axes, order)};
    case Op::LayerNorm:
    case Op::RmsNorm:
      return NormAttributes{moved_axes(old->get<NormAttributes>().axes, order),
                            old->get<NormAttributes>().epsilon};
    default: return old->attributes;
  }
}

// A reshape can go first if each run of axes that it regroups is also a run before the transpose.
Value sink_reshape(Value x, const Shape& shape) {
  const auto order = pending_order(std::span(&x, 1));
  if (!order || !x.is(Op::Transpose)) return {};
  std::map<int, Axes> runs;  // the result's axes, by where their run starts in the transpose's operand
  const int rank = static_cast<int>(shape.size());
  int target = 0;
  for (int first = 0, end = 1; end <= x.rank(); ++end) {
    if (end > first + 1 && (*order)[end - 1] != (*order)[end - 2] + 1) return {};
    const Dim count = product(std::span(x.shape()).subspan(first, end - first));
    int stop = target;
    while (stop < rank &&
           (stop == target || product(std::span(shape).subspan(target, stop - target)) != count))
      ++stop;
    if (product(std::span(shape).subspan(target, stop - target)) != count) continue;
    runs[(*order)[first]] = axis_range(target, stop);
    first = end;
    target = stop;
  }
  Axes physical;
  for (const auto& [start, axes] : runs) physical.insert(physical.end(), axes.begin(), axes.end());
  if (std::ssize(physical) != rank || product(shape) != x.count()) return {};
  return transpose(reshape(x.input(0), permuted(shape, physical)), inverse(physical));
}

bool normalises_rows(Value value) {
  return (value.is(Op::LayerNorm) || value.is(Op::RmsNorm)) &&
         value->get<NormAttributes>().axes == Axes{value.rank() - 1};
}

bool is_dense_layer(Value value) {
  return (value.is(Op::MatMul) && value.input(1).rank() == 2) || value.is(Op::ScaledMatMul);
}

// By id: the norms of rows that lead to a dense layer, and the residual stream before them. These are best
// with their last axis contiguous, so a transpose that moves it stops there.
std::vector<bool> wanting_rows(const Graph& graph) {
  const Uses uses(graph);
  const size_t count = graph.nodes().size();
  std::vector<bool> reaches_layer(count);
  std::vector<bool> reaches_norm(count);
  std::vector<bool> wants(count);
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const Value value(&*node);
    for (const Value user : uses.of(value)) {
      if ((is_dense_layer(user) && user.input(0) == value) ||
          (is_pointwise(user->op) && reaches_layer[user->id]))
        reaches_layer[node->id] = true;
      if ((is_pointwise(user->op) || normalises_rows(user)) && reaches_norm[user->id])
        reaches_norm[node->id] = true;
    }
    if (normalises_rows(value) && reaches_layer[node->id]) reaches_norm[node->id] = true;
    wants[node->id] = reaches_norm[node->id] &&
                      (normalises_rows(value) || (is_pointwise(node->op) && !uses.is_private(value)));
  }
  return wants;
}

Value sink(Rewriter& rewriter, Value old, bool wants_rows) {
  if (old.is(Op::Reshape)) return sink_reshape(rewriter[old.input(0)], old.shape());
  const bool is_resampling = old.is(Op::Gather) && old.input(0).rank() == old.rank();
  const bool all_alike = is_pointwise(old->op) || old.is(Op::Concat);
  const bool has_axes = old.is(Op::Slice) || old.is(Op::Pad) || old.is(Op::Reduce) || old.is(Op::Softmax) ||
                        old.is(Op::LayerNorm) || old.is(Op::RmsNorm);
  if (!is_dense_layer(old) && !is_resampling && !all_alike && !has_axes) return {};

  std::vector<Value> inputs = rewriter.inputs_of(old);
  const auto order = pending_order(std::span(inputs).first(all_alike ? inputs.size() : 1));
  if (!order || ((is_dense_layer(old) || wants_rows) && order->back() != old.rank() - 1)) return {};
  const Axes back = inverse(*order);
  for (size_t i = 0; i < (all_alike || is_resampling ? inputs.size() : 1); ++i)
    inputs[i] = transpose(inputs[i], back);
  if (is_resampling)
    std::ranges::copy(permuted(std::vector(inputs.begin() + 1, inputs.end()), back), inputs.begin() + 1);
  const Value result = is_pointwise(old->op)
                           ? repeat_pointwise(*old, inputs)
                           : rewriter.graph().add(old->op, inputs, moved_attributes(old, *order),
                                                  {old.dtype(), permuted(old.shape(), back)});
  return transpose(result, *order);
}

}  // namespace

GraphPtr sink_transposes(const Graph& graph) {
  const std::vector<bool> wants_rows = wanting_rows(graph);
  return rewrite(graph,
                 [&](Rewriter& rewriter, Value old) { return sink(rewriter, old, wants_rows[old->id]); });
}

}  // namespace castiron
