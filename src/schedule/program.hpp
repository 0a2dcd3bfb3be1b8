// A graph as buffers and the kernels that fill them, still over symbolic sizes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "ir/target.hpp"
#include "schedule/loop.hpp"

namespace castiron {

struct Buffer {
  enum class Kind : uint8_t { Input, Output, Constant, Temporary };

  Kind kind = Kind::Temporary;
  DType dtype = DType::Float32;
  Dim count;
  int position = 0;  // among the inputs or outputs
  Tensor constant;

  Dim byte_size() const { return count * byte_width(dtype); }
};

// Strided elements of a buffer. Strides and the offset count elements.
struct View {
  int buffer = Instruction::none;
  Dim offset;
  Shape shape;
  Shape strides;
};

// Whether it is row-major from the start of its buffer.
bool is_dense(const View& view);

// Either a loop alone, or an anchor whose epilogue is the loop. An anchor's operands are:
// - MatMul: a [batch, m, k] with unit stride along k, and b [batch, k, n], a weight or with one unit stride.
// - Conv, Pool: x, dense; the filters are a weight.
// - Attention: q, k and v with aligned, unit-stride rows. k and v may have fewer heads than q, each of which
//   then serves a run of q's. The epilogue only moves, as `result` describes.
// - Scan, Sort, Scatter: dense, as is the result. There is no epilogue.
struct Kernel {
  std::optional<Op> anchor;
  DType dtype = DType::Float32;          // of the anchor
  DType operand_dtype = DType::Float32;  // of its first operand
  Attributes attributes;
  std::vector<View> operands;
  View result;  // its strides are set for Attention alone
  Loop loop;
  std::vector<std::string> origins;
  std::vector<int> nodes;  // of the graph, which it computes

  std::vector<int> buffers_read() const;
  std::string kind() const;
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
};

// Groups an optimised graph's nodes into kernels.
Program schedule(const Graph& graph, const Target& target);

std::string to_string(const Program& program);

}  // namespace castiron
