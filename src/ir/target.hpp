// What passes and the scheduler may ask of a back end.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace castiron {

// What a kernel asks of the scheduler. Kernel, in schedule/program.hpp, has the details.
struct KernelContract {
  enum class Operands : uint8_t {
    Dense,        // each is row-major from the start of its buffer
    Matrices,     // as a GEMM reads them in place
    EitherOrder,  // likewise, and the first may have its depth outermost too
    Image,        // the first is dense, and the filters lie as they are
    Heads,        // q, k and v with aligned rows, and masks as they are
  };
  enum class Epilogue : uint8_t {
    None,   // it stores its results densely
    Moves,  // it stores by any strides that keep rows contiguous
    Full,   // it runs the kernel's loop on each element
  };

  Operands operands = Operands::Dense;
  Epilogue epilogue = Epilogue::None;
  bool operator==(const KernelContract&) const = default;
};

class Target {
 public:
  virtual ~Target() = default;

  // Nothing if it has no kernel for this anchor, which must then be decomposed.
  virtual std::optional<KernelContract> kernel_for(const Node& node) const = 0;
  bool has_kernel(const Node& node) const { return kernel_for(node).has_value(); }
  // Whether matmuls of 16-bit floats are faster than those of float32. If not, they are widened.
  virtual bool has_half_matmuls() const = 0;
  // The number of bytes to which kernels want the rows of their operands aligned; 1 if they do not care.
  virtual int64_t row_alignment() const = 0;
  // Whether its matmuls and convolutions of this dtype are far quicker with a depth that is so aligned.
  virtual bool wants_aligned_depth(DType /*dtype*/) const { return false; }
  // Whether its kernel for a SegmentReduce of floats starts by sorting the segments.
  virtual bool sorts_segments() const { return false; }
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
