// How a back end picks a kernel, and what becomes of an anchor that has none.
#include "backend/providers.hpp"

#include <gtest/gtest.h>

#include "backend/cpu/cpu.hpp"
#include "backend/cuda/cuda.hpp"
#include "backend/weight_store.hpp"
#include "builder/matmul.hpp"
#include "builder/reduction.hpp"
#include "builder/window.hpp"
#include "passes/passes.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

constexpr KernelContract dense;
constexpr KernelContract fused{KernelContract::Operands::Matrices, KernelContract::Epilogue::Full};

struct Provider {
  char name;
  KernelContract contract;
  int least_architecture = 0;
  bool (*suits)() = nullptr;

  bool accepts(const Node& /*node*/, int architecture) const { return architecture >= least_architecture; }
};

bool sometimes() { return true; }

std::string chosen(const std::vector<Provider>& providers, int architecture) {
  std::vector<const Provider*> all;
  for (const Provider& provider : providers) all.push_back(&provider);
  std::string names;
  for (const Provider* provider : providers_for<Provider>(all, Node(), architecture)) names += provider->name;
  return names;
}

TEST(ProvidersFor, GivesThoseThatAcceptInOrder) {
  const std::vector<Provider> providers = {{'a', fused, 90}, {'b', fused, 80}, {'c', fused, 80}};
  EXPECT_EQ(chosen(providers, 90), "abc");
  EXPECT_EQ(chosen(providers, 80), "bc");
  EXPECT_EQ(chosen(providers, 75), "");
}

TEST(ProvidersFor, KeepsToTheContractOfTheFirst) {
  EXPECT_EQ(chosen({{'a', fused}, {'b', dense}, {'c', fused}}, 90), "ac");
}

TEST(ProvidersFor, OneThatMayDeclineNeedsAnotherOfItsContract) {
  const Provider choosy{'a', fused, 0, sometimes};
  EXPECT_EQ(chosen({choosy, {'b', dense}, {'c', fused}}, 90), "ac");
  EXPECT_EQ(chosen({choosy, {'b', dense}, {'c', fused, 100}}, 90), "b");
  EXPECT_EQ(chosen({choosy, {'b', fused, 0, sometimes}}, 90), "");
}

// No back end has a kernel for these in float64, nor for such small matmuls as they decompose into.
std::vector<GraphPtr> unaccepted_anchors() {
  const WindowSpec spec{Window{{3, 3}, {1, 1}, {1, 1}, {0, 0}}, {0, 0}};
  std::vector<GraphPtr> graphs;
  const auto add = [&](const auto& build) {
    Graph& graph = *graphs.emplace_back(std::make_unique<Graph>());
    graph.add_output("y", build(graph.add_input("x", {DType::Float64, {3, 3, 3, 3}})));
  };
  add([](Value x) { return matmul(x, x); });
  add([&](Value x) { return convolve(x, x, spec); });
  add([&](Value x) { return max_pool(x, spec); });
  add([](Value x) { return softmax(x, {3}); });
  add([](Value x) { return normalise(Op::LayerNorm, x, {3}, 0.25); });
  add([](Value x) { return normalise(Op::RmsNorm, x, {3}, 0.25); });
  add([](Value x) { return attention(x, x, x, {}, {}); });
  return graphs;
}

std::vector<std::unique_ptr<Backend>> backends() {
  std::vector<std::unique_ptr<Backend>> all;
  all.push_back(make_cpu_backend(1));
  for (const int architecture : {80, 90})
    all.push_back(make_cuda_backend({.architecture = architecture}, std::make_shared<WeightStore>()));
  return all;
}

void expect_no_kernel(const Graph& graph, const Target& target) {
  const Op op = graph.outputs()[0].value->op;
  try {
    schedule(graph, target);
    ADD_FAILURE() << to_string(op) << " was scheduled";
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), Fault::Internal);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "no kernel accepts the " + to_string(op), error.what());
  }
}

TEST(UnacceptedAnchors, AreDecomposedIntoLoops) {
  for (const auto& backend : backends()) {
    for (const GraphPtr& graph : unaccepted_anchors()) {
      ASSERT_TRUE(is_anchor(graph->outputs()[0].value->op));
      const Program program = schedule(*decompose_for(*graph, *backend), *backend);
      EXPECT_FALSE(program.kernels.empty());
      for (const Kernel& kernel : program.kernels) EXPECT_FALSE(kernel.anchor) << kernel.kind();
    }
  }
}

TEST(UnacceptedAnchors, RaiseIfTheyReachTheScheduler) {
  for (const auto& backend : backends()) {
    for (const GraphPtr& graph : unaccepted_anchors()) expect_no_kernel(*graph, *backend);
  }
}

struct NoKernels : Target {
  std::optional<KernelContract> kernel_for(const Node& /*node*/) const override { return std::nullopt; }
  bool has_half_matmuls() const override { return false; }
  int64_t row_alignment() const override { return 1; }
};

TEST(UnacceptedAnchors, RaiseIfTheyHaveNoDecomposition) {
  Graph graph;
  const Value x = graph.add_input("x", {DType::Float32, {2, 8, 2}});
  graph.add_output("y", graph.add(Op::Scan, {x}, Function::Add, x->type));
  expect_no_kernel(*decompose_for(graph, NoKernels()), NoKernels());
}

}  // namespace
}  // namespace castiron
