// The importer's trees and the CPU's pattern for them must change together: a loop that the pattern misses
// gives the same results, several times more slowly.
#include "backend/cpu/loops/descent.hpp"

#include <gtest/gtest.h>

#include "backend/cpu/cpu.hpp"
#include "import/onnx/ml/forest.hpp"
#include "passes/passes.hpp"
#include "schedule/program.hpp"

namespace castiron {
namespace {

using onnx::ml::Forest;

// Each branch has a leaf on one side.
Forest combs(int trees, int depth) {
  Forest forest;
  for (int tree = 0; tree < trees; ++tree) {
    forest.roots.push_back(std::ssize(forest.nodes));
    for (int level = 0; level < depth; ++level) {
      const int64_t own = std::ssize(forest.nodes);
      forest.nodes.push_back({.test = Forest::Test::LessEqual,
                              .feature = level % 3,
                              .threshold = 0.5 * level,
                              .if_true = own + 1,
                              .if_false = own + 2});
      forest.nodes.push_back({.weights = {{0, level}}});
    }
    forest.nodes.push_back({.weights = {{0, tree}}});
  }
  return forest;
}

TEST(Descent, MatchesEveryLevelOfAnImportedForest) {
  constexpr int depth = 7;
  for (const DType dtype : {DType::Float32, DType::Float64}) {
    Graph graph;
    const Value x = graph.add_input("x", {dtype, {Dim::symbol(0, "rows", {1, INT32_MAX}), 3}});
    graph.add_output("y", evaluate_forest(combs(20, depth), x, Function::Add, dtype));
    const GraphPtr folded = fold_constants(graph, *make_cpu_evaluator(1));
    int levels = 0;
    for (const Kernel& kernel : schedule(*folded, *make_cpu_backend(1)).kernels) {
      for (const Instruction& last : kernel.loop.code)
        levels += cpu::match_descent(kernel.loop, last) ? 1 : 0;
    }
    EXPECT_EQ(levels, depth);
  }
}

}  // namespace
}  // namespace castiron
