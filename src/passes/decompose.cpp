#include "builder/decompose.hpp"

#include <algorithm>

#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {

GraphPtr decompose_for(const Graph& graph, const Target& target) {
  const auto lacks_kernel = [&](const Node& node) {
    return is_decomposable(node.op) && !target.has_kernel(node);
  };
  const auto rule = [&](Rewriter& rewriter, Value old) {
    return lacks_kernel(*old) ? decompose(rewriter.copy(old, rewriter.inputs_of(old))) : Value();
  };
  GraphPtr result = remove_dead_code(graph);
  while (std::ranges::any_of(result->nodes(), lacks_kernel))
    result = remove_dead_code(*rewrite(*result, rule));
  return result;
}

}  // namespace castiron
