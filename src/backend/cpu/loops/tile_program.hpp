// A Loop as a list of routine calls on tiles. One variable runs down a tile's rows and one along its columns;
// any others are fixed for the tile.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/loops/routines.hpp"
#include "schedule/loop.hpp"

namespace castiron::cpu {

struct TileOperation {
  enum class Kind : uint8_t { Routine, Reduce, Constant, Accumulator, Position, Load, Check, Descend };
  static constexpr int none = Instruction::none;

  Kind kind = Kind::Routine;
  DType dtype = DType::Int64;  // of the result as it lies in memory, halves included
  std::vector<int> operands;   // for a Load, up to two: offsets to add to its linear address, as in Access
  Routine routine = nullptr;
  int guard = none;
  int buffer = none;
  // Of a Descend, whose operands are the first records and where the rows of `buffer` start.
  int records = none;
  int thresholds = none;
  int levels = 0;
  // Where its numbers start among the parameters: a linear address, which is a base, a row
  // stride, a column stride, and a stride for each fixed variable.
  int parameters = none;
  alignas(8) std::byte constant[8] = {};
  bool by_row = false;  // whether it varies from row to row
  bool by_column = false;
  int reduction = 0;   // of a Reduce: how many come before it
  int slot = 0;        // of scratch memory
  float cycles = 1.5;  // for each element, roughly
};

struct TileProgram {
  enum class Reduces : uint8_t { Nothing, AlongRows, DownColumns };

  // A sweep along a reduced axis that is too long for one tile. Each finishes the reductions that need only
  // those of earlier passes, and the last one stores.
  struct Pass {
    std::vector<int> operations;
    std::vector<int> reductions;
    bool is_chunked = true;  // false if nothing in it varies along that axis
  };

  std::vector<Dim> variables;  // the row, the column, then the fixed ones
  Reduces reduces = Reduces::Nothing;
  std::vector<TileOperation> operations;
  int result = 0;
  TileOperation store;  // addressed as a Load is
  Shape parameters;
  int slots = 0;
  std::vector<Pass> passes;

  // Whether it computes something for each column that the tiles below can use again.
  bool has_column_work() const;
};

// The loop's last two variables are the row and the column. A reduction down columns swaps them.
TileProgram make_tile_program(const Loop& loop, TileProgram::Reduces reduces = TileProgram::Reduces::Nothing);

}  // namespace castiron::cpu
