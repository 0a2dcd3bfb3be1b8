#include <gtest/gtest.h>

#include "backend/cpu/cpu.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "schedule/horizontal_fusion.hpp"
#include "schedule/memory_plan.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

const Dim rows = Dim::symbol(0, "rows", {1, INT32_MAX});

Value weights(Graph& graph, int64_t depth, int64_t width) {
  return constant(graph, Tensor::filled(Scalar::from_real(DType::Float32, 1), {depth, width}));
}

std::vector<std::string> kinds_of(const Graph& graph) {
  std::vector<std::string> kinds;
  for (const Kernel& kernel : schedule(graph, *make_cpu_backend(1)).kernels) kinds.push_back(kernel.kind());
  return kinds;
}

TEST(Graph, HoldsACommonSubexpressionOnce) {
  Graph graph;
  const Value x = graph.add_input("x", {DType::Float32, {rows}});
  const Value first = x * x + 1.0;
  const size_t count = graph.nodes().size();
  EXPECT_EQ(x * x + 1.0, first);
  EXPECT_EQ(graph.nodes().size(), count);
}

TEST(Graph, RefusesAnIllTypedNode) {
  Graph graph;
  const Value x = graph.add_input("x", {DType::Int32, {rows}});
  EXPECT_THROW(graph.add(Op::Unary, {x}, Function::Exp, x->type), Error);
  EXPECT_THROW(graph.add(Op::Broadcast, {x}, {}, {DType::Int32, {rows * 2}}), Error);
}

TEST(Schedule, GivesAProductItsEpilogueAndReadsSlicesInPlace) {
  Graph graph;
  const Value x = graph.add_input("x", {DType::Float32, {rows, 16}});
  const Value half = slice(x, 1, 8, 16);
  graph.add_output("y", relu(matmul(half, weights(graph, 8, 8)) + half));
  EXPECT_EQ(kinds_of(graph), std::vector<std::string>{"matmul"});
}

TEST(Schedule, SharesAKernelBetweenReductionsOfTheSameRowsOnly) {
  for (const int second_axis : {1, 0}) {
    Graph graph;
    const Value x = graph.add_input("x", {DType::Float32, {rows, 16}});
    const Value centred = x - mean(x, {1});
    graph.add_output("y", centred / sum(centred * centred, {second_axis}));
    EXPECT_EQ(kinds_of(graph).size(), second_axis == 1 ? 1U : 2U);
  }
}

TEST(MemoryPlan, ReusesWhatIsDeadAndNothingElse) {
  Graph graph;
  Value x = graph.add_input("x", {DType::Float32, {rows, 64}});
  for (int layer = 0; layer < 10; ++layer) x = matmul(x, weights(graph, 64, 64));
  graph.add_output("y", x);
  const Program program = schedule(graph, *make_cpu_backend(1));
  const MemoryPlan plan = plan_memory(program, {10});
  EXPECT_EQ(plan.size, 2 * 10 * 64 * 4);
  for (size_t i = 1; i + 1 < program.kernels.size(); ++i) {
    EXPECT_NE(plan.offsets[program.kernels[i].loop.buffer],
              plan.offsets[program.kernels[i].operands[0].buffer]);
  }
}

TEST(HorizontalFusion, GroupsIndependentKernelsAndKeepsTheirBuffersApart) {
  Graph graph;
  for (const char* name : {"a", "b"}) {
    // A value that two kernels read is stored.
    const Value shared = unary(Function::Exp, graph.add_input(name, {DType::Float32, {64}}));
    graph.add_output(name, shared + 1.0);
    graph.add_output(name, shared * 2.0);
  }
  Program program = schedule(graph, *make_cpu_backend(1));
  fuse_horizontally(
      program, [](const Kernel&) { return true; }, 3);
  std::vector<bool> is_beside;
  for (const Kernel& kernel : program.kernels) is_beside.push_back(kernel.is_beside_previous);
  EXPECT_EQ(is_beside, (std::vector<bool>{false, true, false, true, true, false}));
  const MemoryPlan plan = plan_memory(program, {});
  EXPECT_NE(plan.offsets[program.kernels[0].loop.buffer], plan.offsets[program.kernels[1].loop.buffer]);
}

}  // namespace
}  // namespace castiron
