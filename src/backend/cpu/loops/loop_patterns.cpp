#include "backend/cpu/loops/loop_patterns.hpp"

#include <algorithm>
#include <cmath>

namespace castiron::cpu {
namespace {

using Kind = Instruction::Kind;

bool applies(const Instruction& instruction, Function function) {
  return instruction.kind == Kind::Binary && instruction.function == function &&
         instruction.dtype == DType::Float32;
}

struct WithConstant {
  int operand;
  float constant;
};

std::optional<WithConstant> with_constant(const Loop& loop, const Instruction& instruction,
                                          Function function) {
  if (!applies(instruction, function)) return std::nullopt;
  for (const int side : {1, 0}) {
    const Instruction& other = loop.code[instruction.operands[side]];
    if (other.kind == Kind::Constant && !std::isnan(other.constant.real()))
      return WithConstant{instruction.operands[1 - side], static_cast<float>(other.constant.real())};
  }
  return std::nullopt;
}

// Looks no further back than `stop`.
std::optional<Ramp> match_clamp(const Loop& loop, const Instruction& last, int stop) {
  const auto high = with_constant(loop, last, Function::Minimum);
  const auto low = high ? with_constant(loop, loop.code[high->operand], Function::Maximum) : std::nullopt;
  if (!low) return std::nullopt;
  Ramp ramp{low->operand, {1, -0.0F, low->constant, high->constant}};
  for (const auto& [function, position] : {std::pair(Function::Add, 1), std::pair(Function::Multiply, 0)}) {
    const auto step = ramp.x != stop ? with_constant(loop, loop.code[ramp.x], function) : std::nullopt;
    if (!step) continue;
    ramp.x = step->operand;
    ramp.constants[position] = step->constant;
  }
  return ramp;
}

}  // namespace

std::optional<Ramp> match_ramp(const Loop& loop, const Instruction& last) {
  if (!applies(last, Function::Multiply)) return match_clamp(loop, last, Instruction::none);
  for (const int side : {1, 0}) {
    const int x = last.operands[1 - side];
    const auto ramp = match_clamp(loop, loop.code[last.operands[side]], x);
    if (ramp && ramp->x == x) return Ramp{x, ramp->constants, true};
  }
  return std::nullopt;
}

std::optional<WeightedTap> match_tap(const Loop& loop, const Instruction& last) {
  const bool adds = applies(last, Function::Add);
  const Instruction& product = adds ? loop.code[last.operands[1]] : last;
  if (!applies(product, Function::Multiply)) return std::nullopt;
  WeightedTap tap{.total = adds ? last.operands[0] : Instruction::none,
                  .pixel = product.operands[0],
                  .weight = product.operands[1]};
  if (const Instruction& choice = loop.code[tap.pixel]; choice.kind == Kind::Select) {
    const Instruction& other = loop.code[choice.operands[2]];
    if (other.kind != Kind::Constant || other.constant.real() != 0 || std::signbit(other.constant.real()))
      return std::nullopt;
    tap.is_inside = choice.operands[0];
    tap.pixel = choice.operands[1];
  } else if (!adds) {
    return std::nullopt;
  }
  const Instruction& load = loop.code[tap.pixel];
  const bool is_gathered =
      load.kind == Kind::Load && std::ranges::any_of(loop.code, [&](const Instruction& bind) {
        return bind.kind == Kind::Bind && load.index.mentions(bind.index);
      });
  return is_gathered ? std::optional(tap) : std::nullopt;
}

std::optional<Rescaling> match_quantize(const Loop& loop, const Instruction& last) {
  if (last.kind != Kind::Cast || (last.dtype != DType::Int8 && last.dtype != DType::UInt8))
    return std::nullopt;
  const float least = last.dtype == DType::Int8 ? -128 : 0;
  const auto high = with_constant(loop, loop.code[last.operands[0]], Function::Minimum);
  const auto low = high ? with_constant(loop, loop.code[high->operand], Function::Maximum) : std::nullopt;
  if (!high || !low || low->constant != least || high->constant != least + 255) return std::nullopt;
  Rescaling found{low->operand};
  if (const Instruction& sum = loop.code[found.x]; applies(sum, Function::Add))
    found = {.x = sum.operands[0], .zero_point = sum.operands[1]};
  const Instruction& whole = loop.code[found.x];
  if (whole.kind != Kind::Unary || whole.function != Function::Round) return std::nullopt;
  found.x = whole.operands[0];
  const Instruction& scaled = loop.code[found.x];
  found.divides = applies(scaled, Function::Divide);
  if (found.divides || applies(scaled, Function::Multiply))
    std::tie(found.x, found.factor) = std::pair(scaled.operands[0], scaled.operands[1]);
  return found;
}

std::optional<Rescaling> match_dequantize(const Loop& loop, const Instruction& last) {
  Rescaling found;
  const Instruction* at = &last;
  for (const auto& [function, operand] :
       {std::pair(Function::Multiply, &found.factor), std::pair(Function::Subtract, &found.zero_point)}) {
    if (!applies(*at, function)) continue;
    *operand = at->operands[1];
    at = &loop.code[at->operands[0]];
  }
  if (at->kind != Kind::Cast || at->dtype != DType::Float32) return std::nullopt;
  found.x = at->operands[0];
  return found;
}

}  // namespace castiron::cpu
