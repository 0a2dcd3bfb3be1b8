#include "passes/pipeline.hpp"

#include "passes/passes.hpp"

namespace castiron {

GraphPtr optimise(const Graph& imported, const Target& target, Evaluator& evaluator,
                  const PassOptions& options) {
  // No other pass, and no kernel, knows the narrow types.
  GraphPtr graph = lower_narrow_types(imported);

  // Composites are matched first, while the graph still looks as the exporter wrote it. Attention needs
  // Softmax.
  graph = recognise_activations(*graph);
  graph = recognise_norms(*graph);
  graph = recognise_attention(*graph);

  // Transposes must be able to pass a group norm.
  graph = unflatten_norms(*graph);

  // With the transposes gone, a batch norm sits directly on its convolution, and folding makes its scale a
  // constant.
  graph = sink_transposes(*graph);
  graph = fold_padding(*graph);
  graph = fold_constants(*graph, evaluator);
  graph = fold_scales(*graph);
  graph = fold_constants(*graph, evaluator);
  graph = hoist_biases(*graph);
  graph = merge_products(*graph, options.most_merged);

  // Weights are rounded once, after all arithmetic on them, and only if they are seen to fit.
  if (options.half) {
    graph = fold_constants(*graph, evaluator);
    graph = reduce_precision(*graph, *options.half, options.keep_fp32);
  }
  if (!target.has_half_products()) graph = widen_products(*graph);

  // Alignment depends on the final dtypes, and a target's kernels depend on which weights are constants.
  graph = reshape_convolutions(*graph, target);
  graph = fold_constants(*graph, evaluator);
  graph = decompose_for(*graph, target);
  graph = fold_constants(*graph, evaluator);
  return decompose_for(*graph, target);
}

}  // namespace castiron
