// Keras pads in a layer of its own wherever a window has a stride.
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

bool is_rectified(Value x) {
  if (const auto capped = with_number(x, Function::Minimum); capped && capped->number >= 0) x = capped->value;
  const auto floored = with_number(x, Function::Maximum);
  return floored && floored->number >= 0;
}

// Padding takes no part in a maximum. Zeros take none either, if every window also sees something that is
// not negative.
bool ignores_zeros(Value pool, int axis, const Dim& before, const Dim& after) {
  const auto& window = pool->get<Window>();
  const Value padded = pool.input(0);
  const int64_t size = window.size[axis];
  return is_rectified(padded.input(0)) && window.dilations[axis] == 1 && window.padding[axis] == 0 &&
         is_nonnegative(size - 1 - max(before, after)) == true &&
         pool.size(axis + 1) == floor_div(padded.size(axis + 1) - size, window.strides[axis]) + 1;
}

Value fold(Rewriter& rewriter, Value old) {
  if ((!old.is(Op::Conv) && !old.is(Op::Pool)) || !old.input(0).is(Op::Pad)) return {};
  const Value padded = old.input(0);
  const Value x = padded.input(0);
  if (number_in(padded.input(1)) != 0) return {};
  Window window = old->get<Window>();
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim& before = padded->get<Shape>()[axis];
    const Dim after = padded.size(axis) - x.size(axis) - before;
    if (before == 0 && after == 0) continue;
    if (axis == 0 || axis == x.rank() - 1 || is_nonnegative(min(before, after)) != true) return {};
    if (window.function == Function::Maximum && !ignores_zeros(old, axis - 1, before, after)) return {};
    window.padding[axis - 1] = window.padding[axis - 1] + before;
  }
  std::vector<Value> operands = rewriter.inputs_of(old);
  operands[0] = rewriter[x];
  return rewriter.graph().add(old->op, std::move(operands), std::move(window), old->type);
}

}  // namespace

GraphPtr fold_padding(const Graph& graph) { return rewrite(graph, fold); }

}  // namespace castiron
