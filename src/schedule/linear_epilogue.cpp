#include "schedule/linear_epilogue.hpp"

#include <algorithm>

namespace castiron {
namespace {

using Kind = Instruction::Kind;

struct Step {
  int user;
  int other;
};

// The only user of `slot` and its other operand, if it applies `function`.
std::optional<Step> sole_step(const Loop& loop, int slot, Function function) {
  std::optional<Step> step;
  for (int user = slot + 1; user < std::ssize(loop.code); ++user) {
    const Instruction& instruction = loop.code[user];
    if (std::ranges::count(instruction.operands, slot) == 0) continue;
    if (step || instruction.kind != Kind::Binary || instruction.function != function) return std::nullopt;
    step = {user, instruction.operands[instruction.operands[0] == slot ? 1 : 0]};
  }
  return step;
}

std::optional<View> as_matrix(const Loop& loop, const Instruction& load, DType dtype) {
  if (load.kind != Kind::Load || load.guard != Instruction::none || load.dtype != dtype) return std::nullopt;
  Linear linear = split_linear(load.index, loop.variables());
  if (linear.rest.has_variables() || linear.strides[1] != 1) return std::nullopt;
  return View{load.buffer, linear.rest, {extent_of(loop.outer[0]), extent_of(loop.inner[0])}, linear.strides};
}

}  // namespace

bool LinearEpilogue::stores_densely(DType dtype) const {
  const auto position = [](const Dim& variable) { return extent_of(variable) == 1 ? Dim(0) : variable; };
  return rest.dtype == dtype &&
         rest.offset == position(rest.outer[0]) * extent_of(rest.inner[0]) + position(rest.inner[0]);
}

LinearEpilogue split_epilogue(const Loop& epilogue, DType dtype) {
  LinearEpilogue parts{.rest = epilogue};
  Loop& loop = parts.rest;
  flatten_variables(loop, loop.outer);
  int slot = static_cast<int>(std::ranges::find(loop.code, Kind::Accumulator, &Instruction::kind) -
                              loop.code.begin());
  while (const auto step = sole_step(loop, slot, Function::Add)) {
    const auto matrix = as_matrix(loop, loop.code[step->other], dtype);
    if (!matrix) break;
    std::optional<View>& part = matrix->strides[0] == 0 && !parts.bias ? parts.bias : parts.residual;
    if (part) break;
    part = matrix;
    slot = step->user;
  }
  if (const auto step = sole_step(loop, slot, Function::Maximum)) {
    parts.relu = loop.code[step->other].kind == Kind::Constant && loop.code[step->other].constant.real() == 0;
    if (parts.relu) slot = step->user;
  }
  if (const auto step = parts.relu ? sole_step(loop, slot, Function::Minimum) : std::nullopt) {
    if (const Instruction& limit = loop.code[step->other];
        limit.kind == Kind::Constant && limit.constant.real() > 0) {
      parts.ceiling = static_cast<float>(limit.constant.real());
      slot = step->user;
    }
  }
  loop.code[slot] = {Kind::Accumulator, widened(dtype)};
  loop.keep_only(loop.result());
  return parts;
}

}  // namespace castiron
