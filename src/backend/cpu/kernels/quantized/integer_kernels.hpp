// The tiled GEMM of bytes by int8.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/kernels/matmul/word_block.hpp"

namespace castiron::cpu {

// Runs of `count` bytes, to be written as elements of the words of a, each xor `flip`. Steps are in bytes.
struct ByteRuns {
  const uint8_t* from = nullptr;
  int64_t from_step = 0;
  std::byte* to = nullptr;
  int64_t to_step = 0;
  int64_t runs = 0;
  int64_t count = 0;
  uint8_t flip = 0;
};

struct IntegerKernels {
  int64_t group;  // how many steps of the depth share a word of a
  int64_t panel_width;
  int64_t word_multiple = 1;
  int64_t row_multiple = 1;
  bool is_signed;            // whether the bytes of a are read as int8, or else as uint8
  bool clips_pairs = false;  // if so, the panels must be rid of their excess: see excess_kernels.hpp
  double products_per_cycle;
  void (*spread)(const ByteRuns& runs);
  // Of the first elements of a row of a.
  int32_t (*sum)(const int32_t* row, int64_t count);
  MultiplyBlock multiply;  // anything may follow the depth in a's rows
  // For words of two int16 on both sides, with no zero point. Null if bytes are much faster.
  MultiplyBlock multiply_shorts = nullptr;
  // Takes by_row[row] * by_column[column] from each of the block's sums.
  void (*subtract_products)(const WordBlock& block, const int32_t* by_row, const int32_t* by_column);
};

// For the best instructions of the host.
IntegerKernels integer_kernels();

}  // namespace castiron::cpu
