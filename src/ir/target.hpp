// What passes and the scheduler may ask of a back end.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace castiron {

class Target {
 public:
  virtual ~Target() = default;

  // Whether it has a kernel for this MatMul, Conv, Pool or composite. The others are decomposed.
  virtual bool has_kernel(const Node& node) const = 0;
  // Whether products of 16-bit floats are faster than those of float32. If not, they are widened.
  virtual bool has_half_products() const = 0;
  // The number of bytes to which kernels want the rows of their operands aligned; 1 if they do not care.
  virtual int64_t row_alignment() const = 0;
};

// Computes constants at compile time.
class Evaluator {
 public:
  virtual ~Evaluator() = default;

  virtual const Target& target() const = 0;
  // The outputs of a graph whose shapes are static, and which has only what target() has kernels for.
  virtual std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs) = 0;
};

}  // namespace castiron
