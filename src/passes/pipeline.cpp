#include "passes/pipeline.hpp"

#include "ir/printer.hpp"
#include "passes/passes.hpp"
#include "passes/quantization.hpp"
#include "passes/rewrite.hpp"
#include "support/log.hpp"

namespace castiron {

GraphPtr optimise(const Graph& imported, const Target& target, Evaluator& evaluator, RangeOracle& ranges,
                  const PassOptions& options) {
  GraphPtr graph;
  const auto after = [&](std::string_view pass, GraphPtr result) {
    graph = std::move(result);
    if (logs_passes())
      log_message(LogLevel::Graph, "after {}:\n{}", pass, to_string(*remove_dead_code(*graph)));
  };

  // After this, the only values of a narrow type are the float8 operands of scaled products.
  after("lower_narrow_types", lower_narrow_types(imported));

  after("decompose_into_matmuls", decompose_into_matmuls(*graph, target));

  // Before folding, while weights are still as the source has them.
  QuantizedLayers unread;
  QuantizedLayers& layers = options.quantized_layers != nullptr ? *options.quantized_layers : unread;
  after("recognise_quantized", recognise_quantized(*graph, target, layers));
  if (options.quantization != nullptr)
    after("quantize_layers",
          quantize_layers(*graph, *options.quantization, &target, options.run_recipe, layers));

  // Composites are matched first, while the graph still looks as the exporter wrote it. Attention needs
  // Softmax.
  after("recognise_activations", recognise_activations(*graph));
  after("recognise_norms", recognise_norms(*graph));
  after("recognise_attention", recognise_attention(*graph));

  // Transposes must be able to pass a group norm.
  after("unflatten_norms", unflatten_norms(*graph));

  // With the transposes gone, a batch norm sits directly on its convolution, and folding makes its scale a
  // constant.
  after("sink_transposes", sink_transposes(*graph));
  after("fold_padding", fold_padding(*graph));
  after("fold_constants", fold_constants(*graph, evaluator));
  after("fold_scales", fold_scales(*graph, ranges));
  after("fold_constants", fold_constants(*graph, evaluator));
  after("hoist_slices", hoist_slices(*graph));
  after("hoist_biases", hoist_biases(*graph));
  after("merge_matmuls", merge_matmuls(*graph, options.most_merged));

  // Weights are rounded once, after all arithmetic on them, and only if they are seen to fit.
  if (options.half) {
    after("fold_constants", fold_constants(*graph, evaluator));
    after("reduce_precision", reduce_precision(*graph, *options.half, options.keep_fp32, ranges));
  }
  if (!target.has_half_matmuls()) after("widen_matmuls", widen_matmuls(*graph));

  // After the precision is settled, so that these sums stay wide.
  after("recognise_matmuls", recognise_matmuls(*graph));
  after("split_reductions", split_reductions(*graph));

  // It takes in the casts around a scatter, so they must all be there.
  after("recognise_segments", recognise_segments(*graph));
  if (target.sorts_segments()) after("share_segment_sorts", share_segment_sorts(*graph));

  after("bound_indices", bound_indices(*graph));

  // Alignment depends on the final dtypes, and a target's kernels depend on which weights are constants.
  after("reshape_convolutions", reshape_convolutions(*graph, target));
  after("pad_heads", pad_heads(*graph, target));
  after("fold_constants", fold_constants(*graph, evaluator));
  after("decompose_for", decompose_for(*graph, target));
  after("lay_out_masks", lay_out_masks(*graph, target));
  after("fold_constants", fold_constants(*graph, evaluator));
  after("decompose_for", decompose_for(*graph, target));
  return graph;
}

GraphPtr prepare_to_interpret(const Graph& imported, const Target& target, const PassOptions& options) {
  if (options.quantization == nullptr) return decompose_for(imported, target);
  return decompose_for(*quantize_layers(imported, *options.quantization, nullptr, options.run_recipe,
                                        *options.quantized_layers),
                       target);
}

}  // namespace castiron
