#include <algorithm>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

// What clamping shows of an int64's values.
Range range_of(Value x, int depth = 6) {
  x = view_base(x);
  if (const auto number = uniform_value(x)) return {number->integer(), number->integer()};
  if (depth == 0 || !(x.is(Op::Select) || x.is(Function::Minimum) || x.is(Function::Maximum))) return {};
  const Range a = range_of(x->inputs[x->inputs.size() - 2], depth - 1);
  const Range b = range_of(x->inputs.back(), depth - 1);
  if (x.is(Function::Minimum)) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (x.is(Function::Maximum)) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  const Value test = view_base(x.input(0));
  const bool never_holds = test.is(Function::Less) && test.input(0).dtype() == DType::Int64 &&
                           range_of(test.input(0), depth - 1).low >= range_of(test.input(1), depth - 1).high;
  return never_holds ? b : Range{std::min(a.low, b.low), std::max(a.high, b.high)};
}

Value bounded(Rewriter& rewriter, Value old) {
  if (!old.is(Op::Gather) || !old->get<GatherAttributes>().checked) return {};
  std::vector<Value> operands = rewriter.inputs_of(old);
  const Index position = index_variables(old.shape());
  std::vector<Value*> clamped;
  for (int axis = 0; axis < operands[0].rank(); ++axis) {
    Value& indices = operands[axis + 1];
    const Dim& size = operands[0].size(axis);
    if (const auto plain = element_as_dim(indices, position); plain && provably_inside(*plain, size))
      continue;
    const Range range = indices.dtype() == DType::Int64 ? range_of(indices) : Range();
    if (range.low < 0 || range.high > INT32_MAX || is_nonnegative(size - range.high - 1) != true) return {};
    clamped.push_back(&indices);
  }
  if (clamped.empty()) return {};
  // Indices that every head or image reads again are more traffic than what they pick.
  for (Value* indices : clamped) {
    if (indices->is(Op::Broadcast)) *indices = cast(*indices, DType::Int32);
  }
  return rewriter.graph().add(Op::Gather, std::move(operands), GatherAttributes{.checked = false}, old->type);
}

}  // namespace

GraphPtr bound_indices(const Graph& graph) { return rewrite(graph, bounded); }

}  // namespace castiron
