// The sort is stable, so each segment takes in its terms in the same order as before.
#include <algorithm>

#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/segments.hpp"
#include "builder/sort.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

bool needs_sort(Value value) {
  return value.is(Op::SegmentReduce) && is_float(value.dtype()) && !value->get<SegmentAttributes>().is_sorted;
}

Value with_shared_sort(Rewriter& rewriter, Value old) {
  if (!needs_sort(old)) return {};
  const auto shares = [&](Value user) { return needs_sort(user) && user.input(1) == old.input(1); };
  if (std::ranges::count_if(rewriter.uses().of(old.input(1)), shares) < 2) return {};
  const std::vector<Value> operands = rewriter.inputs_of(old);
  const Shape terms = operands[1].shape();
  const Value order = reshape(arg_sort_by_keys(reshape(operands[1], {1, terms[0]}), false, terms[0]), terms);
  const auto in_order = [&](size_t i) { return gather(operands[i], {order}, terms, {.checked = false}); };
  return segment_reduce(
      operands[0], old.size(0), in_order(1),
      {operands[2], operands.size() > 3 ? in_order(3) : order, operands.size() > 4 ? in_order(4) : Value()},
      {old->get<SegmentAttributes>().function, true});
}

}  // namespace

GraphPtr share_segment_sorts(const Graph& graph) { return rewrite(graph, with_shared_sort); }

}  // namespace castiron
