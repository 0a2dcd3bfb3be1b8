// Each pass is one function. pipeline.cpp puts them in order.
#pragma once

#include <string>
#include <vector>

#include "ir/recipe.hpp"
#include "ir/target.hpp"

namespace castiron {

// Replaces each narrow dtype by uint8 codes, in inputs and outputs too, and spells out the casts.
GraphPtr lower_narrow_types(const Graph& graph);

// GELU and SiLU, from their spelled-out forms.
GraphPtr recognise_activations(const Graph& graph);

// LayerNorm, RmsNorm and Softmax, from their spelled-out forms.
GraphPtr recognise_norms(const Graph& graph);

// softmax(q k * scale + mask) v, with the mask split into causality and the rest.
GraphPtr recognise_attention(const Graph& graph);

// A matmul, from the sum of a product that broadcasts both factors.
GraphPtr recognise_matmuls(const Graph& graph);

// Gives a group norm back the axes of its image.
GraphPtr unflatten_norms(const Graph& graph);

// Chooses layouts by moving transposes toward the outputs, where they meet their inverses and cancel.
GraphPtr sink_transposes(const Graph& graph);

// Computes only that part of a matmul, and of what follows it, which a slice goes on to take.
GraphPtr hoist_slices(const Graph& graph);

// Makes the zeros around the input of a convolution or a pool its own padding.
GraphPtr fold_padding(const Graph& graph);

// Computes what depends on constants alone, unless the result would be much larger than they are. What
// depends on a weight becomes a recipe.
GraphPtr fold_constants(const Graph& graph, Evaluator& evaluator);

// A recipe's values, on the host. Like Weight::read, they must not be kept.
Tensor run_recipe(const Recipe& recipe, Evaluator& evaluator);

// Moves the scales after a matmul or convolution, as a batch norm has them, into its weights.
GraphPtr fold_scales(const Graph& graph, RangeOracle& ranges);

// Adds a bias to its matmul ahead of a reshape, so that merged matmuls keep theirs as an epilogue.
GraphPtr hoist_biases(const Graph& graph);

// Joins matmuls that share their left operand, such as the Q, K and V projections.
// Weights of more than `most_elements` stay apart.
GraphPtr merge_matmuls(const Graph& graph, int64_t most_elements);

// Runs float32 matmuls, and the activations between them, in `half`, except at nodes whose origin matches
// one of the globs.
GraphPtr reduce_precision(const Graph& graph, DType half, const std::vector<std::string>& keep_fp32,
                          RangeOracle& ranges);

// Runs 16-bit matmuls in float32.
GraphPtr widen_matmuls(const Graph& graph);

// Makes a scatter that combines into a SegmentReduce, which reads its terms where they were gathered from.
GraphPtr recognise_segments(const Graph& graph);

// Sorts segments once if several SegmentReduces have the same ones, as the layers of a graph network do.
GraphPtr share_segment_sorts(const Graph& graph);

// Turns convolutions into the forms that kernels are good at.
GraphPtr reshape_convolutions(const Graph& graph, const Target& target);

// Gives the heads of attention aligned sizes, with zeros, so that tensor cores can take them.
GraphPtr pad_heads(const Graph& graph, const Target& target);

// Reduces a large tensor to one number in two steps: each row, and then the rows.
GraphPtr split_reductions(const Graph& graph);

// Drops the check of indices that are clamped to their range, and stores them in fewer bits.
GraphPtr bound_indices(const Graph& graph);

// Stores the masks of attention as tensor cores read them, and says which tiles of scores they hide.
GraphPtr lay_out_masks(const Graph& graph, const Target& target);

// Spells out the matmuls of a mixture of experts, unless the target might run them on halves; and those of a
// Fourier transform, as far as it has no kernel.
GraphPtr decompose_into_matmuls(const Graph& graph, const Target& target);

// Decomposes what the target has no kernel for.
GraphPtr decompose_for(const Graph& graph, const Target& target);

}  // namespace castiron
