// The passes over weights, dtypes and decompositions: the IR before and after each, and a near miss.
#include <gtest/gtest.h>

#include "backend/cpu/cpu.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantization.hpp"
#include "builder/quantized_products.hpp"
#include "listings.hpp"
#include "passes/passes.hpp"

namespace castiron {
namespace {

struct MeasuredRanges : RangeOracle {
  bool is_within(const RecipePtr& recipe, double limit) override {
    return magnitude_of(run_recipe(*recipe, *make_cpu_evaluator(1))) <= limit;
  }
};

TEST(LowerNarrowTypes, SpellsOutACastFromFourBits) {
  SmallGraph graph;
  graph.output(cast(graph.input("x", {8}, DType::UInt4), DType::Float32));
  EXPECT_EQ(listing(graph), R"(
%0: uint4[8] = input<0>()
%1: float32[8] = cast(%0)
output 'y': float32[8] = %1
)");
  EXPECT_EQ(listing(*lower_narrow_types(graph)), R"(
%0: uint8[8] = input<0>()
%1: uint8[1] = constant<15>()
%2: uint8[8] = broadcast(%1)
%3: uint8[8] = and(%0, %2)
%4: int8[8] = cast(%3)
%5: float32[8] = cast(%4)
output 'y': float32[8] = %5
)");
}

TEST(LowerNarrowTypes, LeavesWholeBytes) {
  SmallGraph graph;
  graph.output(cast(graph.input("x", {8}, DType::UInt8), DType::Float32));
  EXPECT_EQ(listing(*lower_narrow_types(graph)), listing(graph));
}

TEST(FoldConstants, MakesARecipeOfArithmeticOnWeights) {
  SmallGraph graph;
  const Value x = graph.input("x", {4});
  const Value deviation = unary(Function::Sqrt, graph.named("variance", {4}, 16));
  graph.output(x * (graph.named("gain", {4}, 2) / deviation));
  EXPECT_EQ(listing(graph), R"(
%0: float32[4] = input<0>()
%1: float32[4] = weight<'variance'>()
%2: float32[4] = sqrt(%1)
%3: float32[4] = weight<'gain'>()
%4: float32[4] = divide(%3, %2)
%5: float32[4] = multiply(%0, %4)
output 'y': float32[4] = %5
)");
  const auto evaluator = make_cpu_evaluator(1);
  const GraphPtr folded = fold_constants(graph, *evaluator);
  EXPECT_EQ(listing(*folded), R"(
%0: float32[4] = input<0>()
%1: float32[4] = weight<from 'gain', 'variance'>()
%2: float32[4] = multiply(%0, %1)
output 'y': float32[4] = %2
)");
  const Value scale = folded->outputs()[0].value.input(1);
  EXPECT_EQ(run_recipe(*recipe_of(scale), *evaluator),
            Tensor::filled(Scalar::from_real(DType::Float32, 0.5), {4}));
}

TEST(FoldConstants, LeavesAResultMuchLargerThanItsSources) {
  SmallGraph graph;
  const Value column = graph.named("column", {512, 1});
  graph.output(column + graph.named("row", {1, 512}));
  EXPECT_EQ(listing(*fold_constants(graph, *make_cpu_evaluator(1))), listing(graph));
}

void scale_a_matmul(SmallGraph& graph, const Extents& scale_shape) {
  const Value x = graph.input("x", {2, 4});
  const Value y = matmul(x, graph.named("w", {4, 3}));
  graph.output(y * graph.named("scale", scale_shape));
}

TEST(FoldScales, MovesAScaleOfTheColumnsIntoTheWeights) {
  SmallGraph graph;
  MeasuredRanges ranges;
  scale_a_matmul(graph, {3});
  EXPECT_EQ(listing(graph), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 3] = weight<'w'>()
%2: float32[2, 3] = matmul(%0, %1)
%3: float32[1, 3] = weight<from 'scale'>()
%4: float32[2, 3] = broadcast(%3)
%5: float32[2, 3] = multiply(%2, %4)
output 'y': float32[2, 3] = %5
)");
  EXPECT_EQ(listing(*fold_scales(graph, ranges)), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 3] = weight<'w'>()
%2: float32[1, 3] = weight<from 'scale'>()
%3: float32[4, 3] = broadcast(%2)
%4: float32[4, 3] = multiply(%1, %3)
%5: float32[2, 3] = matmul(%0, %4)
output 'y': float32[2, 3] = %5
)");
}

TEST(FoldScales, LeavesAScaleOfTheRows) {
  SmallGraph graph;
  MeasuredRanges ranges;
  scale_a_matmul(graph, {2, 1});
  EXPECT_EQ(listing(*fold_scales(graph, ranges)), listing(graph));
}

// Each of its three results is 0.5 * (2 * the sum of a row of codes) + 1.
Value scaled_layer(SmallGraph& graph, Value codes) {
  const Value weights = constant(graph, Tensor::filled(Scalar::from_integer(DType::Int8, 2), {3, 4}));
  return scaled_product(codes, weights, graph.named("scales", {3}, 0.5), graph.named("offsets", {3}), nullptr,
                        {DType::Float16, {2, 3}});
}

TEST(FoldScales, GivesAScaledProductTheArithmeticAfterIt) {
  SmallGraph graph;
  MeasuredRanges ranges;
  const Value product = scaled_layer(graph, graph.input("x", {2, 4}, DType::UInt8));
  graph.output(widen(product) * graph.named("gain", {3}, 3) + graph.named("shift", {3}, -5));
  const auto evaluator = make_cpu_evaluator(1);
  const GraphPtr folded = fold_constants(*fold_scales(graph, ranges), *evaluator);
  const Value result = folded->outputs()[0].value;
  ASSERT_TRUE(result.is(Op::ScaledMatMul));
  EXPECT_EQ(result.dtype(), DType::Float32);
  const auto filled = [](double number) {
    return Tensor::filled(Scalar::from_real(DType::Float32, number), {3});
  };
  EXPECT_EQ(run_recipe(*recipe_of(result.input(2)), *evaluator), filled(1.5));
  EXPECT_EQ(run_recipe(*recipe_of(result.input(3)), *evaluator), filled(-2));
}

TEST(DecomposeFor, SpellsOutAScaledProduct) {
  SmallGraph graph;
  graph.output(scaled_layer(graph, graph.input("x", {2, 4}, DType::UInt8)));
  const auto evaluator = make_cpu_evaluator(1);
  const Tensor codes = Tensor::filled(Scalar::from_integer(DType::UInt8, 200), {2, 4});
  EXPECT_EQ(evaluator->evaluate(*decompose_for(graph, evaluator->target()), {codes})[0],
            Tensor::filled(Scalar::from_real(DType::Float16, 801), {2, 3}));
}

void bias_after_heads(SmallGraph& graph, const Extents& bias_shape) {
  const Value x = graph.input("x", {2, 4});
  const Value heads = reshape(matmul(x, graph.named("w", {4, 6})), {2, 2, 3});
  graph.output(heads + graph.named("bias", bias_shape));
}

TEST(HoistBiases, AddsABiasAheadOfTheReshape) {
  SmallGraph graph;
  bias_after_heads(graph, {1, 2, 3});
  EXPECT_EQ(listing(graph), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 6] = weight<'w'>()
%2: float32[2, 6] = matmul(%0, %1)
%3: float32[2, 2, 3] = reshape(%2)
%4: float32[1, 2, 3] = weight<'bias'>()
%5: float32[2, 2, 3] = broadcast(%4)
%6: float32[2, 2, 3] = add(%3, %5)
output 'y': float32[2, 2, 3] = %6
)");
  EXPECT_EQ(listing(*hoist_biases(graph)), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 6] = weight<'w'>()
%2: float32[2, 6] = matmul(%0, %1)
%3: float32[1, 6] = weight<from 'bias'>()
%4: float32[2, 6] = broadcast(%3)
%5: float32[2, 6] = add(%2, %4)
%6: float32[2, 2, 3] = reshape(%5)
output 'y': float32[2, 2, 3] = %6
)");
}

TEST(HoistBiases, LeavesABiasOfAsManyElementsThatSpansTheRows) {
  SmallGraph graph;
  bias_after_heads(graph, {2, 1, 3});
  EXPECT_EQ(listing(*hoist_biases(graph)), listing(graph));
}

void project_twice(SmallGraph& graph) {
  const Value x = graph.input("x", {2, 4});
  for (const char* name : {"q", "k"})
    graph.add_output(name, transpose(matmul(x, graph.named(name, {4, 3})), {1, 0}));
}

TEST(MergeMatmuls, JoinsProjectionsOfOneOperand) {
  SmallGraph graph;
  project_twice(graph);
  EXPECT_EQ(listing(graph), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 3] = weight<'q'>()
%2: float32[2, 3] = matmul(%0, %1)
%3: float32[3, 2] = transpose<[1, 0]>(%2)
%4: float32[4, 3] = weight<'k'>()
%5: float32[2, 3] = matmul(%0, %4)
%6: float32[3, 2] = transpose<[1, 0]>(%5)
output 'q': float32[3, 2] = %3
output 'k': float32[3, 2] = %6
)");
  EXPECT_EQ(listing(*merge_matmuls(graph, 12)), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 3] = weight<'q'>()
%2: float32[4, 3] = weight<'k'>()
%3: float32[4, 6] = concat<1>(%1, %2)
%4: float32[2, 6] = matmul(%0, %3)
%5: float32[2, 3] = slice<from [0, 0] by [1, 1]>(%4)
%6: float32[2, 3] = slice<from [0, 3] by [1, 1]>(%4)
%7: float32[3, 2] = transpose<[1, 0]>(%5)
%8: float32[3, 2] = transpose<[1, 0]>(%6)
output 'q': float32[3, 2] = %7
output 'k': float32[3, 2] = %8
)");
}

TEST(MergeMatmuls, LeavesWeightsOverTheLimit) {
  SmallGraph graph;
  project_twice(graph);
  EXPECT_EQ(listing(*merge_matmuls(graph, 11)), listing(graph));
}

void dense_layer(SmallGraph& graph, double weights) {
  const Value x = graph.input("x", {2, 4});
  graph.set_origin("dense");
  graph.output(unary(Function::Tanh, matmul(x, graph.named("w", {4, 3}, weights))));
}

TEST(ReducePrecision, NarrowsAMatmulAndItsActivation) {
  SmallGraph graph;
  MeasuredRanges ranges;
  dense_layer(graph, 65504);
  EXPECT_EQ(listing(graph), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 3] = weight<'w'>()
%2: float32[2, 3] = matmul(%0, %1)
%3: float32[2, 3] = tanh(%2)
output 'y': float32[2, 3] = %3
)");
  EXPECT_EQ(listing(*reduce_precision(graph, DType::Float16, {}, ranges)), R"(
%0: float32[2, 4] = input<0>()
%1: float32[4, 3] = weight<'w'>()
%2: float16[2, 4] = cast(%0)
%3: float16[4, 3] = cast(%1)
%4: float16[2, 3] = matmul(%2, %3)
%5: float16[2, 3] = tanh(%4)
%6: float32[2, 3] = cast(%5)
output 'y': float32[2, 3] = %6
)");
  EXPECT_EQ(listing(*reduce_precision(graph, DType::Float16, {"den*"}, ranges)), listing(graph));
}

TEST(ReducePrecision, LeavesTheScalingOfAValueThatIsRoundedToCodes) {
  SmallGraph graph;
  MeasuredRanges ranges;
  const Value active = unary(Function::Tanh, matmul(graph.input("x", {2, 4}), graph.named("w", {4, 3})));
  graph.output(saturate(unary(Function::Round, active * 127.0 + 128.0), DType::UInt8));
  const std::string narrowed = listing(*reduce_precision(graph, DType::BFloat16, {}, ranges));
  for (const char* step : {"bfloat16[2, 3] = tanh", "float32[2, 3] = multiply", "float32[2, 3] = add"})
    EXPECT_NE(narrowed.find(step), std::string::npos) << narrowed;
}

TEST(ReducePrecision, LeavesWeightsThatDoNotFit) {
  SmallGraph graph;
  MeasuredRanges ranges;
  dense_layer(graph, 65536);
  EXPECT_EQ(listing(*reduce_precision(graph, DType::Float16, {}, ranges)), listing(graph));
}

TEST(WidenMatmuls, RunsAMatmulOfHalvesInFloat32) {
  SmallGraph graph;
  const Value x = graph.input("x", {4, 4}, DType::Float16);
  graph.output(matmul(x, x));
  EXPECT_EQ(listing(graph), R"(
%0: float16[4, 4] = input<0>()
%1: float16[4, 4] = matmul(%0, %0)
output 'y': float16[4, 4] = %1
)");
  EXPECT_EQ(listing(*widen_matmuls(graph)), R"(
%0: float16[4, 4] = input<0>()
%1: float32[4, 4] = cast(%0)
%2: float32[4, 4] = matmul(%1, %1)
%3: float16[4, 4] = cast(%2)
output 'y': float16[4, 4] = %3
)");
}

TEST(WidenMatmuls, LeavesOtherArithmeticOnHalves) {
  SmallGraph graph;
  const Value x = graph.input("x", {4, 4}, DType::Float16);
  graph.output(x * x);
  EXPECT_EQ(listing(*widen_matmuls(graph)), listing(graph));
}

TEST(DecomposeFor, SpellsOutAMatmulThatNoProviderAccepts) {
  SmallGraph graph;
  const Value x = graph.input("x", {4, 4}, DType::Int32);
  graph.output(matmul(x, x));
  EXPECT_EQ(listing(graph), R"(
%0: int32[4, 4] = input<0>()
%1: int32[4, 4] = matmul(%0, %0)
output 'y': int32[4, 4] = %1
)");
  EXPECT_EQ(listing(*decompose_for(graph, *make_cpu_backend(1))), R"(
%0: int32[4, 4] = input<0>()
%1: int32[4, 1, 4] = reshape(%0)
%2: int32[4, 4] = transpose<[1, 0]>(%0)
%3: int32[1, 4, 4] = reshape(%2)
%4: int32[4, 4, 4] = broadcast(%1)
%5: int32[4, 4, 4] = broadcast(%3)
%6: int32[4, 4, 4] = multiply(%4, %5)
%7: int32[4, 4, 1] = reduce<add over [2]>(%6)
%8: int32[4, 4] = reshape(%7)
output 'y': int32[4, 4] = %8
)");
}

TEST(DecomposeFor, LeavesAMatmulThatHasAKernel) {
  SmallGraph graph;
  const Value x = graph.input("x", {4, 4});
  graph.output(matmul(x, x));
  EXPECT_EQ(listing(*decompose_for(graph, *make_cpu_backend(1))), listing(graph));
}

}  // namespace
}  // namespace castiron
