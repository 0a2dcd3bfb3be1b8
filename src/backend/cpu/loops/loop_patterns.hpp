// What the CPU looks for in a Loop before it turns it into calls on tiles.
#pragma once

#include <array>
#include <optional>

#include "schedule/loop.hpp"

namespace castiron::cpu {

// clamp(x * scale + shift, low, high) in float32, times x if it `gates`: ReLU6, and the hard sigmoid and
// swish.
struct Ramp {
  int x = Instruction::none;
  std::array<float, 4> constants{};  // in the order above
  bool gates = false;
};

// The ramp that ends at this instruction.
std::optional<Ramp> match_ramp(const Loop& loop, const Instruction& last);

// total + (is_inside ? pixel : 0) * weight in float32, where the pixel is gathered: a tap of an
// interpolation. The fields are instructions. `total` or `is_inside` may be none.
struct WeightedTap {
  int total = Instruction::none;
  int is_inside = Instruction::none;
  int pixel = Instruction::none;
  int weight = Instruction::none;
};
std::optional<WeightedTap> match_tap(const Loop& loop, const Instruction& last);

// A byte of clamp(round(x * factor) + zero_point) over all its range, or of x / factor if it `divides`; or
// (float32(x) - zero_point) * factor, of a byte or an int32. The fields are instructions, and any but x may
// be none.
struct Rescaling {
  int x = Instruction::none;
  int factor = Instruction::none;
  int zero_point = Instruction::none;
  bool divides = false;
};
std::optional<Rescaling> match_quantize(const Loop& loop, const Instruction& last);
std::optional<Rescaling> match_dequantize(const Loop& loop, const Instruction& last);

}  // namespace castiron::cpu
