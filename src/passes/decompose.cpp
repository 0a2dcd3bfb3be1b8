#include "builder/decompose.hpp"

#include <algorithm>

#include "builder/movement.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {

namespace {

// Attention over each half of the values' columns, if that has a kernel. It computes the scores twice, but
// stores none.
Value in_halves(Value node, const Target& target) {
  if (!node.is(Op::Attention) || !is_half(node.dtype()) || node.size(3).divisor() % 2 != 0) return {};
  Shape shape = node.shape();
  shape[3] = floor_div(shape[3], 2);
  std::vector<Value> halves;
  for (const Dim& start : {Dim(0), shape[3]}) {
    std::vector<Value> operands = node->inputs;
    operands[2] = slice_exactly(operands[2], 3, start, shape[3]);
    halves.push_back(
        node.graph().add(Op::Attention, std::move(operands), node->attributes, {node.dtype(), shape}));
  }
  return target.has_kernel(*halves[0]) ? concat(halves, 3) : Value();
}

// A decomposition may hold further nodes that need one.
GraphPtr repeat_while(const Graph& graph, const auto& needs_rule, const auto& rule) {
  GraphPtr result = remove_dead_code(graph);
  while (std::ranges::any_of(result->nodes(), needs_rule)) result = remove_dead_code(*rewrite(*result, rule));
  return result;
}

}  // namespace

GraphPtr decompose_into_matmuls(const Graph& graph, const Target& target) {
  const auto is_spelled = [&](const Node& node) {
    return node.op == Op::GroupedMatMul ? !target.has_half_matmuls()
                                        : node.op == Op::Fourier && !target.has_kernel(node);
  };
  return repeat_while(graph, is_spelled, [&](Rewriter& rewriter, Value old) {
    return is_spelled(*old) ? decompose(rewriter.copy(old, rewriter.inputs_of(old))) : Value();
  });
}

GraphPtr decompose_for(const Graph& graph, const Target& target) {
  const auto lacks_kernel = [&](const Node& node) {
    return is_decomposable(node.op) && !target.has_kernel(node);
  };
  const auto rule = [&](Rewriter& rewriter, Value old) {
    const Value anchor = old.is(Op::Result) ? old.input(0) : old;
    if (!lacks_kernel(*anchor)) return Value();
    const Value copy = rewriter.copy(anchor, rewriter.inputs_of(anchor));
    const Value halves = in_halves(copy, target);
    return halves ? halves : decompose(copy, old == anchor ? 0 : old->get<Position>().value);
  };
  return repeat_while(graph, lacks_kernel, rule);
}

}  // namespace castiron
