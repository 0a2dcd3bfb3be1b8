// A fused group as a scalar program over index variables. Back ends vectorise it in their own ways.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/indexing.hpp"

namespace castiron {

struct Instruction {
  enum class Kind : uint8_t {
    Load,         // buffer[index], or 0 where the guard is false
    Accumulator,  // the element of the matmul that this loop is the epilogue of
    Constant,     //
    Index,        // `index` as an int64
    Inside,       // 0 <= index < extent
    Check,        // guard && -extent <= operand < extent; reports a fault if only the guard holds
    Bind,         // sets the variable `index` to the operand, plus the variable's extent if it is negative
    Unary,        //
    Binary,       //
    Select,       //
    Cast,         //
    Reduce,       // of the operand, over the inner variables
    Store,        // buffer[index] = the first operand. It stands for the second, so it can end a loop
  };
  static constexpr int none = -1;
  // The extent of a Check that fails whenever its guard holds, which is when a divisor is zero.
  static constexpr int64_t zero_divisor = -1;

  Kind kind = Kind::Constant;
  // Registers never hold halves: for a Load or Cast of a half this is the type in memory, or the one to round
  // to, and the register is float32.
  DType dtype = DType::Bool;
  std::vector<int> operands;  // earlier instructions
  Function function = Function::Add;
  int guard = none;
  int buffer = none;
  Dim index;
  Dim extent;
  Scalar constant;

  DType register_type() const { return widened(dtype); }
};

// For each value of the variables: buffer[offset] = the last instruction.
// The inner variables are those that Reduce runs over; in an epilogue, the one inner variable is the column.
struct Loop {
  std::vector<Dim> outer;
  std::vector<Dim> inner;
  std::vector<Instruction> code;
  int buffer = Instruction::none;
  DType dtype = DType::Bool;  // of the buffer
  Dim offset;

  int result() const { return static_cast<int>(code.size()) - 1; }
  // The instruction that goes to `buffer`, before any Stores that stand for it.
  int own_result() const;
  bool reduces() const;
  std::vector<Dim> variables() const;
  void for_each_index(const std::function<void(Dim&)>& visit);
  // Drops the instructions that `result` does not need, and orders the rest so that it comes last.
  void keep_only(int result);
};

inline const Dim& extent_of(const Dim& variable) { return variable.as_atom()->a; }
Shape extents_of(const std::vector<Dim>& variables);
Dim iteration_count(const std::vector<Dim>& variables);

// What each instruction reads: its operands, its guard and the Binds of its variables.
std::vector<int> dependencies(const Loop& loop, const Instruction& instruction);

// For each instruction, whether its value changes with any of these variables.
std::vector<bool> varies_with(const Loop& loop, const std::vector<Dim>& variables);

// No variable of the loop has this id, or a greater one.
int unused_variable_id(const Loop& loop);

// Merges neighbouring variables that every index uses as one.
void merge_variables(Loop& loop);

// Replaces `variables`, which are the loop's outer or inner ones, by exactly one, dividing where it must.
void flatten_variables(Loop& loop, std::vector<Dim>& variables);

// Whether the loads of a reducing loop run along its last outer variable rather than its last inner one.
bool reduces_columns(const Loop& loop);

std::string to_string(const Loop& loop);

}  // namespace castiron
