// The passes that recognise composites and choose layouts: the IR before and after each, and a near miss.
#include <gtest/gtest.h>

#include <numbers>

#include "backend/cpu/cpu.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/segments.hpp"
#include "builder/window.hpp"
#include "listings.hpp"
#include "passes/passes.hpp"

namespace castiron {
namespace {

void spell_gelu(SmallGraph& graph, double divisor) {
  const Value x = graph.input("x", {8});
  graph.output(x * (unary(Function::Erf, x / divisor) + 1.0) * 0.5);
}

TEST(RecogniseActivations, FindsGelu) {
  SmallGraph graph;
  spell_gelu(graph, std::numbers::sqrt2);
  EXPECT_EQ(listing(graph), R"(
%0: float32[8] = input<0>()
%1: float32[1] = constant<1.41421>()
%2: float32[8] = broadcast(%1)
%3: float32[8] = divide(%0, %2)
%4: float32[8] = erf(%3)
%5: float32[1] = constant<1>()
%6: float32[8] = broadcast(%5)
%7: float32[8] = add(%4, %6)
%8: float32[8] = multiply(%0, %7)
%9: float32[1] = constant<0.5>()
%10: float32[8] = broadcast(%9)
%11: float32[8] = multiply(%8, %10)
output 'y': float32[8] = %11
)");
  EXPECT_EQ(listing(*recognise_activations(graph)), R"(
%0: float32[8] = input<0>()
%1: float32[8] = gelu(%0)
output 'y': float32[8] = %1
)");
}

TEST(RecogniseActivations, LeavesAConstantThatIsOnlyClose) {
  SmallGraph graph;
  spell_gelu(graph, 1.414);
  EXPECT_EQ(listing(*recognise_activations(graph)), listing(graph));
}

void spell_rms_norm(SmallGraph& graph, double count) {
  const Value x = graph.input("x", {2, 8});
  graph.output(x / unary(Function::Sqrt, sum(x * x, {1}) / count + 0.25));
}

TEST(RecogniseNorms, FindsAnRmsNorm) {
  SmallGraph graph;
  spell_rms_norm(graph, 8);
  EXPECT_EQ(listing(graph), R"(
%0: float32[2, 8] = input<0>()
%1: float32[2, 8] = multiply(%0, %0)
%2: float32[2, 1] = reduce<add over [1]>(%1)
%3: float32[1, 1] = constant<8>()
%4: float32[2, 1] = broadcast(%3)
%5: float32[2, 1] = divide(%2, %4)
%6: float32[1, 1] = constant<0.25>()
%7: float32[2, 1] = broadcast(%6)
%8: float32[2, 1] = add(%5, %7)
%9: float32[2, 1] = sqrt(%8)
%10: float32[2, 8] = broadcast(%9)
%11: float32[2, 8] = divide(%0, %10)
output 'y': float32[2, 8] = %11
)");
  EXPECT_EQ(listing(*recognise_norms(graph)), R"(
%0: float32[2, 8] = input<0>()
%1: float32[2, 8] = rms_norm<over [1], epsilon 0.25>(%0)
output 'y': float32[2, 8] = %1
)");
}

TEST(RecogniseNorms, LeavesBesselsCorrection) {
  SmallGraph graph;
  spell_rms_norm(graph, 7);
  EXPECT_EQ(listing(*recognise_norms(graph)), listing(graph));
}

void spell_attention_over(SmallGraph& graph, int softmax_axis) {
  const Value q = graph.input("q", {1, 2, 5, 4});
  const Value k = graph.input("k", {1, 2, 5, 4});
  const Value v = graph.input("v", {1, 2, 5, 4});
  graph.output(matmul(softmax(matmul(q, transpose(k, {0, 1, 3, 2})) * 0.5, {softmax_axis}), v));
}

TEST(RecogniseAttention, FindsScaledDotProductAttention) {
  SmallGraph graph;
  spell_attention_over(graph, 3);
  EXPECT_EQ(listing(graph), R"(
%0: float32[1, 2, 5, 4] = input<0>()
%1: float32[1, 2, 5, 4] = input<1>()
%2: float32[1, 2, 5, 4] = input<2>()
%3: float32[1, 2, 4, 5] = transpose<[0, 1, 3, 2]>(%1)
%4: float32[1, 2, 5, 5] = matmul(%0, %3)
%5: float32[1, 1, 1, 1] = constant<0.5>()
%6: float32[1, 2, 5, 5] = broadcast(%5)
%7: float32[1, 2, 5, 5] = multiply(%4, %6)
%8: float32[1, 2, 5, 5] = softmax<add over [3]>(%7)
%9: float32[1, 2, 5, 4] = matmul(%8, %2)
output 'y': float32[1, 2, 5, 4] = %9
)");
  EXPECT_EQ(listing(*recognise_attention(graph)), R"(
%0: float32[1, 2, 5, 4] = input<0>()
%1: float32[1, 2, 5, 4] = input<1>()
%2: float32[1, 2, 5, 4] = input<2>()
%3: float32[1, 2, 5, 4] = attention<scale 0.5>(%0, %1, %2)
output 'y': float32[1, 2, 5, 4] = %3
)");
}

TEST(RecogniseAttention, LeavesASoftmaxOverTheQueries) {
  SmallGraph graph;
  spell_attention_over(graph, 2);
  EXPECT_EQ(listing(*recognise_attention(graph)), listing(graph));
}

void spell_products(SmallGraph& graph, int64_t columns) {
  const Value a = graph.input("a", {16, 20, 1});
  graph.output(sum(a * graph.input("b", {1, 20, columns}), {1}));
}

TEST(RecogniseMatmuls, FindsASumOfProducts) {
  SmallGraph graph;
  spell_products(graph, 24);
  EXPECT_EQ(listing(*recognise_matmuls(graph)), R"(
%0: float32[16, 20, 1] = input<0>()
%1: float32[1, 20, 24] = input<1>()
%2: float32[1, 16, 20] = reshape(%0)
%3: float32[20, 24] = reshape(%1)
%4: float32[1, 16, 24] = matmul(%2, %3)
%5: float32[16, 1, 24] = reshape(%4)
output 'y': float32[16, 1, 24] = %5
)");
}

TEST(RecogniseMatmuls, LeavesFewColumns) {
  SmallGraph graph;
  spell_products(graph, 3);
  EXPECT_EQ(listing(*recognise_matmuls(graph)), listing(graph));
}

void spell_group_norm(SmallGraph& graph, int64_t groups) {
  const Value x = graph.input("x", {1, 6, 4, 4});
  graph.output(reshape(normalise(Op::LayerNorm, reshape(x, {1, groups, 96 / groups}), {2}, 0.25), x.shape()));
}

TEST(UnflattenNorms, GivesAGroupNormItsImage) {
  SmallGraph graph;
  spell_group_norm(graph, 2);
  EXPECT_EQ(listing(graph), R"(
%0: float32[1, 6, 4, 4] = input<0>()
%1: float32[1, 2, 48] = reshape(%0)
%2: float32[1, 2, 48] = layer_norm<over [2], epsilon 0.25>(%1)
%3: float32[1, 6, 4, 4] = reshape(%2)
output 'y': float32[1, 6, 4, 4] = %3
)");
  EXPECT_EQ(listing(*unflatten_norms(graph)), R"(
%0: float32[1, 6, 4, 4] = input<0>()
%1: float32[1, 2, 3, 4, 4] = reshape(%0)
%2: float32[1, 2, 3, 4, 4] = layer_norm<over [2, 3, 4], epsilon 0.25>(%1)
%3: float32[1, 6, 4, 4] = reshape(%2)
output 'y': float32[1, 6, 4, 4] = %3
)");
}

TEST(UnflattenNorms, LeavesGroupsThatCutAChannel) {
  SmallGraph graph;
  spell_group_norm(graph, 4);
  EXPECT_EQ(listing(*unflatten_norms(graph)), listing(graph));
}

Value channels_first(SmallGraph& graph) {
  return transpose(unary(Function::Exp, graph.input("x", {2, 4, 5, 3})), {0, 3, 1, 2});
}

TEST(SinkTransposes, CancelsATransposeWithItsInverse) {
  SmallGraph graph;
  graph.output(transpose(unary(Function::Tanh, channels_first(graph)), {0, 2, 3, 1}));
  EXPECT_EQ(listing(graph), R"(
%0: float32[2, 4, 5, 3] = input<0>()
%1: float32[2, 4, 5, 3] = exp(%0)
%2: float32[2, 3, 4, 5] = transpose<[0, 3, 1, 2]>(%1)
%3: float32[2, 3, 4, 5] = tanh(%2)
%4: float32[2, 4, 5, 3] = transpose<[0, 2, 3, 1]>(%3)
output 'y': float32[2, 4, 5, 3] = %4
)");
  EXPECT_EQ(listing(*sink_transposes(graph)), R"(
%0: float32[2, 4, 5, 3] = input<0>()
%1: float32[2, 4, 5, 3] = exp(%0)
%2: float32[2, 4, 5, 3] = tanh(%1)
output 'y': float32[2, 4, 5, 3] = %2
)");
}

TEST(SinkTransposes, StopsAtAReshapeThatMixesTheMovedAxes) {
  SmallGraph graph;
  graph.output(reshape(channels_first(graph), {2, 60}));
  EXPECT_EQ(listing(*sink_transposes(graph)), listing(graph));
}

Value convolve_by(Value x, Value filters, int64_t stride) {
  const Extents size = {filters.size(1).constant(), filters.size(2).constant()};
  return convolve(x, filters, {Window{size, {stride, stride}, {1, 1}, {0, 0}}, {0, 0}});
}

void pad_then_convolve(SmallGraph& graph, double fill) {
  const Value x = graph.input("x", {1, 8, 8, 3});
  const Value padded = pad(x, {0, 1, 1, 0}, {0, 1, 1, 0}, scalar_like(x, fill));
  graph.output(convolve_by(padded, graph.named("w", {4, 3, 3, 3}), 1));
}

TEST(FoldPadding, MakesZerosTheConvolutionsOwnPadding) {
  SmallGraph graph;
  pad_then_convolve(graph, 0);
  EXPECT_EQ(listing(graph), R"(
%0: float32[1, 8, 8, 3] = input<0>()
%1: float32[] = constant<0>()
%2: float32[1, 10, 10, 3] = pad<[0, 1, 1, 0]>(%0, %1)
%3: float32[4, 3, 3, 3] = weight<'w'>()
%4: float32[1, 8, 8, 4] = conv<add over [3, 3], strides [1, 1], dilations [1, 1], padding [0, 0], groups 1>(%2, %3)
output 'y': float32[1, 8, 8, 4] = %4
)");
  EXPECT_EQ(listing(*fold_padding(graph)), R"(
%0: float32[1, 8, 8, 3] = input<0>()
%1: float32[4, 3, 3, 3] = weight<'w'>()
%2: float32[1, 8, 8, 4] = conv<add over [3, 3], strides [1, 1], dilations [1, 1], padding [1, 1], groups 1>(%0, %1)
output 'y': float32[1, 8, 8, 4] = %2
)");
}

TEST(FoldPadding, LeavesAnyOtherFill) {
  SmallGraph graph;
  pad_then_convolve(graph, 1);
  EXPECT_EQ(listing(*fold_padding(graph)), listing(graph));
}

void convolve_patches(SmallGraph& graph, int64_t stride) {
  const Value x = graph.input("x", {1, 8, 8, 3});
  graph.output(convolve_by(x, graph.named("w", {5, 2, 2, 3}), stride));
}

TEST(ReshapeConvolutions, MakesAMatmulOfWindowsThatDoNotOverlap) {
  SmallGraph graph;
  convolve_patches(graph, 2);
  EXPECT_EQ(listing(graph), R"(
%0: float32[1, 8, 8, 3] = input<0>()
%1: float32[5, 2, 2, 3] = weight<'w'>()
%2: float32[1, 4, 4, 5] = conv<add over [2, 2], strides [2, 2], dilations [1, 1], padding [0, 0], groups 1>(%0, %1)
output 'y': float32[1, 4, 4, 5] = %2
)");
  EXPECT_EQ(listing(*reshape_convolutions(graph, *make_cpu_backend(1))), R"(
%0: float32[1, 8, 8, 3] = input<0>()
%1: float32[1, 4, 2, 4, 2, 3] = reshape(%0)
%2: float32[1, 4, 4, 2, 2, 3] = transpose<[0, 1, 3, 2, 4, 5]>(%1)
%3: float32[5, 12] = weight<from 'w'>()
%4: float32[12, 5] = transpose<[1, 0]>(%3)
%5: float32[1, 4, 4, 12] = reshape(%2)
%6: float32[1, 4, 4, 5] = matmul(%5, %4)
output 'y': float32[1, 4, 4, 5] = %6
)");
}

TEST(SplitReductions, SumsTheRowsOfALargeTensorFirst) {
  SmallGraph graph;
  graph.output(sum(graph.input("x", {8, 64, 512}), {0, 1, 2}));
  EXPECT_EQ(listing(graph), R"(
%0: float32[8, 64, 512] = input<0>()
%1: float32[1, 1, 1] = reduce<add over [0, 1, 2]>(%0)
output 'y': float32[1, 1, 1] = %1
)");
  EXPECT_EQ(listing(*split_reductions(graph)), R"(
%0: float32[8, 64, 512] = input<0>()
%1: float32[8, 64, 1] = reduce<add over [2]>(%0)
%2: float32[1, 1, 1] = reduce<add over [0, 1]>(%1)
output 'y': float32[1, 1, 1] = %2
)");
}

TEST(SplitReductions, LeavesASmallTensor) {
  SmallGraph graph;
  graph.output(sum(graph.input("x", {8, 512}), {0, 1}));
  EXPECT_EQ(listing(*split_reductions(graph)), listing(graph));
}

void slice_residual_layer(SmallGraph& graph, int64_t tokens) {
  const Value x = graph.input("x", {2, 10, 4});
  graph.output(slice_exactly(x + matmul(x, graph.named("w", {4, 4})), 1, 1, tokens));
}

TEST(HoistSlices, MultipliesOnlyTheRowsThatAreKept) {
  SmallGraph graph;
  slice_residual_layer(graph, 1);
  EXPECT_EQ(listing(*hoist_slices(graph)), R"(
%0: float32[2, 10, 4] = input<0>()
%1: float32[4, 4] = weight<'w'>()
%2: float32[2, 1, 4] = slice<from [0, 1, 0] by [1, 1, 1]>(%0)
%3: float32[2, 1, 4] = matmul(%2, %1)
%4: float32[2, 1, 4] = add(%2, %3)
output 'y': float32[2, 1, 4] = %4
)");
}

TEST(HoistSlices, LeavesASliceThatKeepsMost) {
  SmallGraph graph;
  slice_residual_layer(graph, 9);
  EXPECT_EQ(listing(*hoist_slices(graph)), listing(graph));
}

TEST(ReshapeConvolutions, LeavesWindowsThatOverlap) {
  SmallGraph graph;
  convolve_patches(graph, 1);
  EXPECT_EQ(listing(*reshape_convolutions(graph, *make_cpu_backend(1))), listing(graph));
}

TEST(SinkTransposes, StopsAtANormOfRowsBeforeADenseLayer) {
  SmallGraph graph;
  const Value x = transpose(-graph.input("x", {2, 8, 4}), {0, 2, 1});
  const Value normalised = graph.add(Op::RmsNorm, {x}, NormAttributes{{2}, 0.25}, x->type);
  graph.output(matmul(normalised, graph.named("w", {8, 3})));
  EXPECT_EQ(listing(*sink_transposes(graph)), listing(graph));
}

void spell_segment_sums(SmallGraph& graph, int layers) {
  Value x = graph.input("x", {4, 2});
  const Value segments = graph.input("segments", {4}, DType::Int64);
  for (int layer = 0; layer < layers; ++layer) x = segment_reduce(x, 4, segments, {x}, {});
  graph.output(x);
}

TEST(ShareSegmentSorts, SortsOnceForTwoLayers) {
  SmallGraph graph;
  spell_segment_sums(graph, 2);
  EXPECT_EQ(listing(*share_segment_sorts(graph)), R"(
%0: float32[4, 2] = input<0>()
%1: int64[4] = input<1>()
%2: int64[1, 4] = reshape(%1)
%3: int64[1, 4] = sort(%2)
%4: int64[4] = reshape(%3)
%5: int64[4] = gather<unchecked>(%1, %4)
%6: float32[4, 2] = segment_reduce<add, sorted>(%0, %5, %0, %4)
%7: float32[4, 2] = segment_reduce<add, sorted>(%6, %5, %6, %4)
output 'y': float32[4, 2] = %7
)");
}

TEST(ShareSegmentSorts, LeavesALoneReductionToItsOwnSort) {
  SmallGraph graph;
  spell_segment_sums(graph, 1);
  EXPECT_EQ(listing(*share_segment_sorts(graph)), listing(graph));
}

}  // namespace
}  // namespace castiron
