// A pass reads one graph and builds another. Dead nodes are left behind, and Graph::add merges common
// subexpressions, so every pass does both.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"

namespace castiron {

class Rewriter {
 public:
  // Gives the replacement for an old value, or no value to have it copied.
  using Rule = std::function<Value(Value old)>;

  // `port_dtype` gives the new dtype of each input and output.
  explicit Rewriter(
      const Graph& old, DType (*port_dtype)(DType) = [](DType dtype) { return dtype; });

  GraphPtr run(const Rule& rule);

  // The new value for an old one. Of those not yet visited, only constants may be asked for.
  Value operator[](Value old);
  std::vector<Value> inputs_of(Value old);
  // The same op on the given inputs. A view or a composite takes on their dtype.
  Value copy(Value old, std::vector<Value> inputs);

  Graph& graph() { return *fresh_; }
  // Of the old graph.
  const Uses& uses() const { return uses_; }

 private:
  const Graph& old_;
  DType (*port_dtype_)(DType);
  Uses uses_;
  GraphPtr fresh_;
  std::vector<Value> mapped_;
};

// Applies a rule of the form Value(Rewriter&, Value old).
template <class Rule>
GraphPtr rewrite(const Graph& graph, const Rule& rule) {
  Rewriter rewriter(graph);
  return rewriter.run([&](Value old) { return rule(rewriter, old); });
}

// Copies the live nodes just as they are, so that the result has no dead ones.
GraphPtr remove_dead_code(const Graph& graph);

}  // namespace castiron
