#pragma once

#include <algorithm>
#include <utility>

#include "schedule/loop.hpp"

namespace castiron::cuda {

// Steps that make sums of codes into the products that an epilogue expects.
class Prologue {
 public:
  using Kind = Instruction::Kind;

  explicit Prologue(Loop epilogue) : loop_(std::move(epilogue)), result_(loop_.result()) {}

  int add(Instruction instruction) {
    loop_.code.push_back(std::move(instruction));
    return loop_.result();
  }
  int load(DType dtype, int buffer, const Dim& index) {
    return add({.kind = Kind::Load, .dtype = dtype, .buffer = buffer, .index = index});
  }
  // With an element of a float32 buffer.
  int apply(Function function, int operand, int buffer, const Dim& index) {
    return add({Kind::Binary, DType::Float32, {operand, load(DType::Float32, buffer, index)}, function});
  }

  // The epilogue, with that step in place of its sums.
  Loop before_epilogue(int product) && {
    const auto is_sum = [](const Instruction& instruction) { return instruction.kind == Kind::Accumulator; };
    std::replace_if(loop_.code.begin(), loop_.code.begin() + result_ + 1, is_sum,
                    Instruction(loop_.code[product]));
    loop_.keep_only(result_);
    return std::move(loop_);
  }

 private:
  Loop loop_;
  int result_;
};

}  // namespace castiron::cuda
