#include <algorithm>
#include <cmath>

#include "backend/cpu/loops/routines.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/loops/vector_routines.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/loops/rounding-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

template <Function F>
HWY_INLINE Vector apply(Vector a, Vector b) {
  switch (F) {
    case Function::Negate: return hn::Neg(a);
    case Function::Abs: return hn::Abs(a);
    case Function::Sign: return hn::IfThenElse(hn::Gt(hn::Abs(a), splat(0)), hn::CopySign(splat(1), a), a);
    // Highway's portable forms lose the sign of a zero.
    case Function::Floor: return hn::CopySign(hn::Floor(a), a);
    case Function::Ceil: return hn::CopySign(hn::Ceil(a), a);
    case Function::Trunc: return hn::CopySign(hn::Trunc(a), a);
    case Function::Round: return hn::CopySign(hn::Round(a), a);
    case Function::Sqrt: return hn::Sqrt(a);
    case Function::Exp: return exp(a);
    case Function::Tanh: return tanh(a);
    case Function::Erf: return erf(a);
    case Function::Sigmoid: return sigmoid(a);
    case Function::Silu: return silu(a);
    case Function::Gelu: return gelu(a);
    case Function::GeluTanh: return gated(a, a * polynomial(a * a, 1.59576912F, 0.0713548163F));
    case Function::Add: return a + b;
    case Function::Subtract: return a - b;
    case Function::Multiply: return a * b;
    case Function::Divide: return a / b;
    case Function::Minimum: return minimum(a, b);
    default: return maximum(a, b);
  }
}

// `Varies` is false for an operand that repeats one element along the row.
template <Function F, bool LeftVaries, bool RightVaries>
void map_rows(const Tile& result, const Tile& left, const Tile& right, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    float* to = result.row<float>(row);
    const float* a = left.row<float>(row);
    const float* b = right.row<float>(row);
    const Vector first_a = splat(a[0]);
    const Vector first_b = splat(b[0]);
    int64_t i = 0;
    const auto result_at = [&](int64_t at) CASTIRON_INLINED {
      return apply<F>(LeftVaries ? load(a + at) : first_a, RightVaries ? load(b + at) : first_b);
    };
    for (; i + chains * lanes <= columns; i += chains * lanes) {
      Vector results[chains];
#pragma GCC unroll 4
      for (int v = 0; v < chains; ++v) results[v] = result_at(i + v * lanes);
#pragma GCC unroll 4
      for (int v = 0; v < chains; ++v) store(results[v], to + i + v * lanes);
    }
    for (; i + lanes <= columns; i += lanes) store(result_at(i), to + i);
    if (const int64_t rest = columns - i; rest > 0) {
      store_partial(apply<F>(LeftVaries ? load_partial(a + i, rest) : first_a,
                             RightVaries ? load_partial(b + i, rest) : first_b),
                    to + i, rest);
    }
  }
}

// A result varies along its rows only if an operand does, so with one column any operand may be said to.
template <Function F>
void map_tile(const Tile& result, const Tile* operands, int64_t rows, int64_t columns) {
  const Tile& left = operands[0];
  if constexpr (info(F).arity == 1) {
    map_rows<F, true, false>(result, left, left, rows, columns);
  } else if (operands[1].column_stride == 0) {
    map_rows<F, true, false>(result, left, operands[1], rows, columns);
  } else if (left.column_stride == 0) {
    map_rows<F, false, true>(result, left, operands[1], rows, columns);
  } else {
    map_rows<F, true, true>(result, left, operands[1], rows, columns);
  }
}

// The vector at `at` along a row, which may repeat one element.
HWY_INLINE Vector along(const float* row, int64_t step, int64_t at) {
  return step != 0 ? load(row + at) : splat(*row);
}

template <Function F>
HWY_INLINE auto compare(Vector a, Vector b) {
  switch (F) {
    case Function::IsNan: return hn::IsNaN(a);
    case Function::Equal: return hn::Eq(a, b);
    case Function::Less: return hn::Lt(a, b);
    default: return hn::Le(a, b);
  }
}

template <Function F>
void compare_tile(const Tile& result, const Tile* operands, int64_t rows, int64_t columns) {
  const Tile left = operands[0];
  const Tile right = operands[info(F).arity - 1];
  for (int64_t row = 0; row < rows; ++row) {
    auto* to = result.row<uint8_t>(row);
    const float* a = left.row<float>(row);
    const float* b = right.row<float>(row);
    const auto flags_at = [&](int64_t i) CASTIRON_INLINED {
      const auto holds = compare<F>(along(a, left.column_stride, i), along(b, right.column_stride, i));
      return hn::IfThenElseZero(hn::RebindMask(Integers(), holds), splat_word(1));
    };
    int64_t i = 0;
    for (; i + 4 * lanes <= columns; i += 4 * lanes) {
      const Words flags[] = {flags_at(i), flags_at(i + lanes), flags_at(i + 2 * lanes),
                             flags_at(i + 3 * lanes)};
      store_codes<4>(flags, 0, to + i);
    }
    for (; i + lanes <= columns; i += lanes) {
      const Words flags = flags_at(i);
      store_codes<1>(&flags, 0, to + i);
    }
    for (; i < columns; ++i)
      to[i] = hn::AllTrue(Floats(),
                          compare<F>(splat(a[i * left.column_stride]), splat(b[i * right.column_stride])));
  }
}

void select_tile(const Tile& result, const Tile* operands, int64_t rows, int64_t columns) {
  const hn::Rebind<int32_t, Floats> integers;
  const hn::Rebind<uint8_t, Floats> bytes;
  const int64_t steps[] = {operands[0].column_stride, operands[1].column_stride, operands[2].column_stride};
  for (int64_t row = 0; row < rows; ++row) {
    float* to = result.row<float>(row);
    const uint8_t* condition = operands[0].row<uint8_t>(row);
    const float* if_true = operands[1].row<float>(row);
    const float* if_false = operands[2].row<float>(row);
    int64_t i = 0;
    if (steps[0] == 0) {
      const float* chosen = *condition != 0 ? if_true : if_false;
      const int64_t step = steps[*condition != 0 ? 1 : 2];
      for (; i + lanes <= columns; i += lanes) store(along(chosen, step, i), to + i);
    }
    for (; i + lanes <= columns; i += lanes) {
      const auto flags = hn::PromoteTo(integers, hn::LoadU(bytes, condition + i));
      const auto fails = hn::RebindMask(Floats(), hn::Eq(flags, hn::Zero(integers)));
      store(hn::IfThenElse(fails, along(if_false, steps[2], i), along(if_true, steps[1], i)), to + i);
    }
    for (; i < columns; ++i)
      to[i] = condition[i * steps[0]] != 0 ? if_true[i * steps[1]] : if_false[i * steps[2]];
  }
}

void tap_tile(const Tile& result, const Tile* operands, int64_t rows, int64_t columns) {
  const hn::Rebind<uint8_t, Floats> bytes;
  const Tile totals = operands[0], flags = operands[1], pixels = operands[2], weights = operands[3];
  const bool is_one_pixel_a_row =
      flags.column_stride == 0 && weights.column_stride == 0 && pixels.column_stride != 0;
  const auto joined = [](Vector total, Vector pixel, Vector weight)
                          CASTIRON_INLINED { return total + rounded_product(pixel, weight); };
  for (int64_t row = 0; row < rows; ++row) {
    float* to = result.row<float>(row);
    const float* total = totals.row<float>(row);
    const uint8_t* is_inside = flags.row<uint8_t>(row);
    const float* pixel = pixels.row<float>(row);
    const float* weight = weights.row<float>(row);
    const Words row_flag = splat_word(*is_inside);
    int64_t i = 0;
    if (is_one_pixel_a_row && *is_inside != 0) {
      const Vector factor = splat(*weight);
#pragma GCC unroll 2
      for (; i + lanes <= columns; i += lanes)
        store(joined(along(total, totals.column_stride, i), load(pixel + i), factor), to + i);
    }
    for (; i + lanes <= columns; i += lanes) {
      const Words flag =
          flags.column_stride == 0 ? row_flag : hn::PromoteTo(Integers(), hn::LoadU(bytes, is_inside + i));
      const Vector seen = hn::IfThenZeroElse(hn::RebindMask(Floats(), hn::Eq(flag, splat_word(0))),
                                             along(pixel, pixels.column_stride, i));
      store(joined(along(total, totals.column_stride, i), seen, along(weight, weights.column_stride, i)),
            to + i);
    }
    for (; i < columns; ++i) {
      const float seen = is_inside[i * flags.column_stride] != 0 ? pixel[i * pixels.column_stride] : 0;
      to[i] = hn::GetLane(joined(splat(total[i * totals.column_stride]), splat(seen),
                                 splat(weight[i * weights.column_stride])));
    }
  }
}

template <bool Gates>
void ramp_tile(const Tile& result, const Tile* operands, int64_t rows, int64_t columns) {
  const auto constant = [&](int position)
                            CASTIRON_INLINED { return splat(*operands[position].row<float>(0)); };
  const Vector scale = constant(1), shift = constant(2), low = constant(3), high = constant(4);
  const auto ramp = [&](Vector x) CASTIRON_INLINED {
    const Vector clamped = at_most(at_least(hn::MulAdd(x, scale, shift), low), high);
    return Gates ? x * clamped : clamped;
  };
  for (int64_t row = 0; row < rows; ++row) {
    float* to = result.row<float>(row);
    const float* from = operands[0].row<float>(row);
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + lanes <= columns; i += lanes) store(ramp(load(from + i)), to + i);
    if (i < columns) store_partial(ramp(load_partial(from + i, columns - i)), to + i, columns - i);
  }
}

// Combines `count` vectors that lie `step` apart. Halving long runs keeps a sum's error near that of a short
// one.
template <Function F, bool IsPartial = false>
Vector combine(const float* from, int64_t step, int64_t count, float neutral, int64_t width = lanes) {
  if (count > 256) {
    return apply<F>(combine<F, IsPartial>(from, step, count / 2, neutral, width),
                    combine<F, IsPartial>(from + count / 2 * step, step, count - count / 2, neutral, width));
  }
  const auto read = [&](int64_t i) CASTIRON_INLINED {
    return IsPartial ? load_partial(from + i * step, width) : load(from + i * step);
  };
  Vector totals[4] = {splat(neutral), splat(neutral), splat(neutral), splat(neutral)};
  int64_t i = 0;
  if constexpr (F == Function::Add) {
    for (; i + 4 <= count; i += 4) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) totals[j] += read(i + j);
    }
  } else {
    // NaNs are looked for on the side, which leaves one instruction on each total's critical path.
    auto is_nan = hn::FirstN(Floats(), 0);
    for (; i + 4 <= count; i += 4) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Vector x = read(i + j);
        totals[j] = F == Function::Minimum ? at_most(x, totals[j]) : at_least(x, totals[j]);
        is_nan = hn::Or(is_nan, hn::IsNaN(x));
      }
    }
    totals[0] = hn::IfThenElse(is_nan, splat(NAN), totals[0]);
  }
  for (; i < count; ++i) totals[0] = apply<F>(totals[0], read(i));
  return apply<F>(apply<F>(totals[0], totals[1]), apply<F>(totals[2], totals[3]));
}

template <Function F>
float combine_singly(const float* from, int64_t step, int64_t count, float neutral) {
  if (count > 256) {
    const float halves[] = {combine_singly<F>(from, step, count / 2, neutral),
                            combine_singly<F>(from + count / 2 * step, step, count - count / 2, neutral)};
    return combine_singly<F>(halves, 1, 2, neutral);
  }
  Vector total = splat(neutral);
  for (int64_t i = 0; i < count; ++i) total = apply<F>(total, splat(from[i * step]));
  return hn::GetLane(total);
}

template <Function F>
HWY_INLINE float combine_lanes(Vector parts) {
  if (F == Function::Add) return sum_of_lanes(parts);
  if (!hn::AllFalse(Floats(), hn::IsNaN(parts))) return NAN;
  // Highway's portable forms start from the largest finite float.
  constexpr float neutral = F == Function::Minimum ? INFINITY : -INFINITY;
  if (HWY_TARGET == HWY_EMU128 && hn::AllTrue(Floats(), hn::Eq(parts, splat(neutral)))) return neutral;
  return hn::GetLane(F == Function::Minimum ? hn::MinOfLanes(Floats(), parts)
                                            : hn::MaxOfLanes(Floats(), parts));
}

template <Function F, bool DownColumns>
void reduce_tile(const Tile& result, const Tile* operands, int64_t rows, int64_t columns) {
  constexpr float neutral = F == Function::Add ? 0 : F == Function::Maximum ? -INFINITY : INFINITY;
  const Tile& x = operands[0];
  const int64_t whole = x.column_stride == 0 ? 0 : columns / lanes * lanes;
  if constexpr (DownColumns) {
    float* to = result.row<float>(0);
    const float* from = x.row<float>(0);
    for (int64_t i = 0; i < whole; i += lanes)
      store(combine<F>(from + i, x.row_stride, rows, neutral), to + i);
    if (const int64_t rest = columns - whole; x.column_stride == 0) {
      std::fill_n(to, columns, combine_singly<F>(from, x.row_stride, rows, neutral));
    } else if (rest > 0) {
      store_partial(combine<F, true>(from + whole, x.row_stride, rows, neutral, rest), to + whole, rest);
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = x.row<float>(row);
      const int64_t rest = columns - whole;
      Vector parts = splat(neutral);
      if (whole > 8 * lanes) {
        parts = combine<F>(from, lanes, whole / lanes, neutral);
      } else {
        for (int64_t i = 0; i < whole; i += lanes) parts = apply<F>(parts, load(from + i));
      }
      if (rest > 0 && x.column_stride != 0) {
        parts = apply<F>(parts, load_partial(from + whole, rest, neutral));
      } else if (rest > 0) {
        const Vector tail = splat(combine_singly<F>(from + whole, x.column_stride, rest, neutral));
        parts = apply<F>(parts, hn::IfThenElse(hn::FirstN(Floats(), 1), tail, splat(neutral)));
      }
      *result.row<float>(row) = combine_lanes<F>(parts);
    }
  }
}

template <Function... Functions>
Routine find_among(Function function) {
  Routine found = nullptr;
  ((found = function == Functions ? map_tile<Functions> : found), ...);
  return found;
}

}  // namespace

Routine find_function(Function function) {
  using enum Function;
  if (function == IsNan) return compare_tile<IsNan>;
  if (function == Equal) return compare_tile<Equal>;
  if (function == Less) return compare_tile<Less>;
  if (function == LessEqual) return compare_tile<LessEqual>;
  return find_among<Negate, Abs, Sign, Floor, Ceil, Trunc, Round, Sqrt, Exp, Tanh, Erf, Sigmoid, Silu, Gelu,
                    GeluTanh, Add, Subtract, Multiply, Divide, Minimum, Maximum>(function);
}

Routine find_select() { return select_tile; }

Routine find_tap() { return tap_tile; }

Routine find_ramp(bool gates) { return gates ? ramp_tile<true> : ramp_tile<false>; }

Routine find_reduction(Function function, bool down_columns) {
  if (function == Function::Add)
    return down_columns ? reduce_tile<Function::Add, true> : reduce_tile<Function::Add, false>;
  if (function == Function::Minimum)
    return down_columns ? reduce_tile<Function::Minimum, true> : reduce_tile<Function::Minimum, false>;
  if (function != Function::Maximum) return nullptr;
  return down_columns ? reduce_tile<Function::Maximum, true> : reduce_tile<Function::Maximum, false>;
}

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(find_function);
HWY_EXPORT(find_select);
HWY_EXPORT(find_tap);
HWY_EXPORT(find_ramp);
HWY_EXPORT(find_reduction);

Routine tap_routine() { return HWY_DYNAMIC_DISPATCH(find_tap)(); }

Routine ramp_routine(bool gates) { return HWY_DYNAMIC_DISPATCH(find_ramp)(gates); }

Routine vector_function_routine(Function function) { return HWY_DYNAMIC_DISPATCH(find_function)(function); }

Routine vector_select_routine() { return HWY_DYNAMIC_DISPATCH(find_select)(); }

Routine vector_reduce_routine(Function function, bool down_columns) {
  return HWY_DYNAMIC_DISPATCH(find_reduction)(function, down_columns);
}

}  // namespace castiron::cpu
#endif
