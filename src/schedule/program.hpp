// A graph as buffers and the kernels that fill them, still over symbolic sizes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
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
  RecipePtr constant;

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
// Whether each of its rows is contiguous, and starts at a multiple of so many elements.
bool has_aligned_rows(const View& view, int64_t alignment);

// Either a loop alone, or an anchor whose epilogue is the loop. By its KernelContract, an anchor's operands
// are:
// - Dense: row-major from the start of their buffers.
// - Matrices: a [batch, m, k] with unit stride along k, and b [batch, k, n], a weight or with one unit
// stride.
// - Image: x, dense; the filters by any strides.
// - Heads: q, k and v with aligned, unit-stride rows. k and v may have fewer heads than q, each of which then
//   serves a run of q's.
struct Kernel {
  std::optional<Op> anchor;
  int anchor_node = -1;                  // its id in the graph
  DType dtype = DType::Float32;          // of the anchor
  DType operand_dtype = DType::Float32;  // of its first operand
  Attributes attributes;
  std::vector<View> operands;
  View result;                          // its strides are set only where the epilogue is one that moves
  std::map<int, View> further_results;  // dense, by position; one that nothing reads is absent
  // For a scatter that may work in place: the buffer in which it keeps the rows that it overwrites, so that
  // a run that fails can put them back.
  int undo_log = Instruction::none;
  // Whether it may run at the same time as the kernel before it, and as all that that one may.
  bool is_beside_previous = false;
  Loop loop;
  std::vector<std::string> origins;
  std::vector<int> nodes;  // of the graph, which it computes

  std::vector<int> buffers_read() const;
  std::vector<int> buffers_written() const;
  std::string kind() const;
};

// An output that takes an input's place once the call is over. Both are positions.
struct Tie {
  int input = 0;
  int output = 0;
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<Tie> in_place;  // those whose output may be given the memory of its input
};

// Groups an optimised graph's nodes into kernels.
Program schedule(const Graph& graph, const Target& target, std::span<const Tie> ties = {});

std::string to_string(const Program& program);

}  // namespace castiron
