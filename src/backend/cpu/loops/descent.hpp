// Decision-tree traversal. Each node has a threshold, and a record of three integers: a column, the next
// record if that column of a row is at most the threshold, and the next otherwise. A loop spells each level
// in five loads, which here are one step.
#pragma once

#include <optional>

#include "backend/cpu/loops/routines.hpp"
#include "schedule/loop.hpp"

namespace castiron::cpu {

struct Descent {
  int start;    // the instruction that holds the record's number
  int records;  // these three are buffers
  int thresholds;
  int features;
  Dim row;  // where the row starts among the features
};

// The step that ends at this instruction. Its loads are unchecked, and so are in range by construction.
std::optional<Descent> match_descent(const Loop& loop, const Instruction& last);

struct Walk {
  DType dtype;  // of the records: int32 or int64, as wide as the features
  const std::byte* records;
  const std::byte* thresholds;
  const std::byte* features;
  int levels;
};

// Takes that many steps from each of the `starts`, with the int64 `row_starts`.
void descend(const Walk& walk, const Tile& result, const Tile& starts, const Tile& row_starts, int64_t rows,
             int64_t columns);

}  // namespace castiron::cpu
