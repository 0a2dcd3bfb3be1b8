#include "builder/quantizers.hpp"

#include <algorithm>
#include <cmath>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantization.hpp"
#include "builder/reduction.hpp"

namespace castiron {
namespace {

Value unless_zero(Value step) {
  return select(equal(step, scalar_like(step, 0)), scalar_like(step, 1), step);
}

Value rounded(Value x) { return unary(Function::Round, x); }

struct Fit {
  Value low;  // the value of code 0
  Value high;
  Value codes;  // to which it was fitted
};

// Whether each block of [outputs, blocks, size] should have a code for zero. A column whose weights are all
// small tends to meet a large input. It loses little only if they round to zero, and not to a level nearby.
Value needs_zero(Value x, Value least, Value range) {
  constexpr double small = 0.65;  // of the mean of a block's columns
  const Value columns = mean(unary(Function::Abs, x), {0});
  const Value has_small = less(reduce(Function::Minimum, columns, {2}), mean(columns, {2}) * small);
  return binary(Function::And, has_small, less(maximum(least, -least - range), scalar_like(least, 0)));
}

// How far each block's values are from the levels that span its range, at most, in steps.
Value distance_from_grid(Value above, Value range) {
  const Value levels = above / unless_zero(range / 15);
  return reduce(Function::Maximum, unary(Function::Abs, levels - rounded(levels)), {2});
}

// For each block along the last axis: a least-squares line through the codes that a grid a little inside the
// block's range gives. It passes through their mean, or else through zero. The grid leaves out more of the
// range at one end, whichever fits better. Values that already lie on a grid of that range get it back.
Fit fit_nibbles(Value x) {
  constexpr double slight = 0.05, wide = 0.45;  // what is left out, in steps
  const Value least = reduce(Function::Minimum, x, {2});
  const Value above = x - least;
  const Value range = reduce(Function::Maximum, above, {2});
  const Value astray = distance_from_grid(above, range);
  const Value has_zero =
      binary(Function::And, needs_zero(x, least, range), less(scalar_like(astray, 0.1), astray));
  const Value step = unless_zero(range / (15 + slight + wide));
  const auto shift_for = [&](double below) {
    return select(has_zero, -least / step - rounded(-least / step - below), scalar_like(step, below));
  };
  const auto codes_for = [&](Value shift) { return clamp(rounded(above / step - shift), 0, 15); };
  const Value pivot = select(has_zero, -least, mean(above, {2}));
  struct Line {
    Value shift, pivot_code, slope;
    Value explained;  // of the squares about the pivot
  };
  const auto line_for = [&](Value shift) {
    const Value codes = codes_for(shift);
    const Value pivot_code = select(has_zero, rounded(-least / step - shift), mean(codes, {2}));
    const Value spread = codes - pivot_code;
    const Value covariance = sum(spread * (above - pivot), {2});
    const Value slope = covariance / unless_zero(sum(spread * spread, {2}));
    return Line{shift, pivot_code, slope, slope / step * covariance};
  };
  const Line first = line_for(shift_for(slight)), second = line_for(shift_for(wide));
  const Value prefers_second = less(first.explained, second.explained);
  const auto best = [&](Value Line::*part) { return select(prefers_second, second.*part, first.*part); };
  const Value slope = best(&Line::slope);
  const Value low = least + (pivot - slope * best(&Line::pivot_code));
  // A line through a grid whose values were rounded to halves would move its ends.
  const Value rounding = maximum(-least, least + range) / step * 0x1.8p-8;
  const Value keeps_grid =
      less(astray, select(has_zero, scalar_like(astray, 0), minimum(rounding, scalar_like(astray, 0.45))));
  return {select(keeps_grid, least, low), select(keeps_grid, least + range, low + slope * 15),
          select(keeps_grid, rounded(above / unless_zero(range / 15)), codes_for(best(&Line::shift)))};
}

// The codes of float8_e4m3fn, with ties to even.
Value encode_float8(Value x) {
  const Value size = minimum(unary(Function::Abs, x), scalar_like(x, largest_level(DType::Float8E4M3FN)));
  const Value bits = bitcast(size, DType::Int32);
  const auto top = [](Value whole) { return binary(Function::ShiftRight, whole, scalar_like(whole, 20)); };
  const Value is_odd = binary(Function::And, top(bits), scalar_like(bits, 1));
  const Value normal = top(bits + (is_odd + (0x7ffff - (120 << 23))));
  const Value subnormal = cast(rounded(size * 512), DType::Int32);
  const Value sign = select(less(x, scalar_like(x, 0)), scalar_like(bits, 128), scalar_like(bits, 0));
  return cast(select(less(size, scalar_like(size, 0x1p-6)), subnormal, normal) + sign, DType::UInt8);
}

struct Grid {
  double step;
  double zero_point;
};

double step_for(double span, double steps) { return span > 1e-30 ? span / steps : 1; }

Grid unsigned_grid(const ActivationRange& range) {
  const double low = std::min(range.low, 0.0);
  const double step = step_for(std::max(range.high, 0.0) - low, 255);
  return {step, std::round(-low / step)};
}

Value in_steps(Value x, const Extents& smoothing, double step) {
  return x *
         (smoothing.empty() ? scalar_like(x, 1 / step) : powers_of_two(x.graph(), smoothing, -1, 1 / step));
}

}  // namespace

RoundedWeights quantize_weights(Value matrix, const BlockAttributes& blocks) {
  const Dim& rows = matrix.size(0);
  const Dim count = ceil_div(matrix.size(1), blocks.size);
  const Dim padded = count * blocks.size;
  // The last block is filled with its last value, which keeps its range and stays on its grid.
  if (const Dim missing = padded - matrix.size(1); missing != 0)
    matrix =
        concat({matrix, broadcast_to(slice_exactly(matrix, 1, matrix.size(1) - 1, 1), {rows, missing})}, 1);
  const Value x = reshape(matrix, {rows, count, blocks.size});
  // Extremes of few bits survive the way through a file, and so give the same codes again.
  const auto shortened = [](Value extreme) { return cast(extreme, DType::BFloat16); };
  const auto by_block = [&](Value value) { return reshape(value, {rows, count}); };
  const auto by_row = [&](Value value) { return reshape(value, {rows, padded}); };
  if (blocks.codes == DType::UInt4) {
    const Fit fit = fit_nibbles(x);
    // An end that is all but zero would show the fit's own rounding errors.
    const Value negligible = (widen(shortened(fit.high)) - widen(shortened(fit.low))) * 0x1p-8;
    const auto settled = [&](Value end) {
      const Value own = shortened(end);
      return select(less(unary(Function::Abs, widen(own)), negligible), scalar_like(own, 0), own);
    };
    const Value low = settled(fit.low);
    const Value high = settled(fit.high);
    const NibbleGrid grid = grid_between(low, high);
    // The outermost codes stay in use, so that the values span their grid.
    const Value is_outermost = less(scalar_like(x, 7), unary(Function::Abs, fit.codes - 7.5));
    const Value spread =
        clamp(select(is_outermost, fit.codes, rounded(x / grid.scales + grid.zero_points)), 0, 15);
    const Value codes = cast(select(equal(low, high), scalar_like(x, 0), spread), DType::UInt8);
    return {
        BlockWeights{blocks, pack_nibbles(by_row(codes)), by_block(grid.scales), by_block(grid.zero_points)},
        by_block(low), by_block(high)};
  }
  const Value high = shortened(reduce(Function::Maximum, unary(Function::Abs, x), {2}));
  const Value step = unless_zero(widen(high) / largest_level(blocks.codes));
  const Value codes = blocks.codes == DType::UInt8
                          ? cast(clamp(rounded(x / step) + 128, 1, 255), DType::UInt8)
                          : encode_float8(x / step);
  return {BlockWeights{blocks, by_row(codes), by_block(step), {}}, {}, by_block(high)};
}

RoundedActivations quantize_in_range(Value x, const ActivationRange& range) {
  const auto [step, zero_point] = unsigned_grid(range);
  return {Codes{saturate(rounded(in_steps(x, range.smoothing, step)) + zero_point, DType::UInt8),
                scalar(x.graph(), DType::UInt8, zero_point)},
          scalar_like(x, step)};
}

ScaledActivations scale_to_range(Value x, const ActivationRange& range, DType dtype) {
  const double size = std::max(-range.low, range.high);
  if (is_narrow(dtype)) {
    // A range may have been halved to suit even steps. Room to spare costs a float nothing.
    const int64_t smoothed = range.smoothing.empty() ? 0 : std::ranges::max(range.smoothing);
    const double step = step_for(std::ldexp(size, static_cast<int>(smoothed) + 1), largest_level(dtype));
    return {saturating_cast(in_steps(x, {}, step), dtype), 0, step};
  }
  const auto [step, zero_point] = dtype == DType::UInt8 ? unsigned_grid(range) : Grid{step_for(size, 127), 0};
  const Value levels = in_steps(x, range.smoothing, step);
  // With the rounding last, one instruction rounds, saturates and packs.
  return {saturate(rounded(zero_point == 0 ? levels : levels + zero_point), dtype), zero_point, step};
}

RoundedActivations quantize_rows(Value x) {
  const auto extreme = [&](Function function) {
    return binary(function, reduce(function, x, {x.rank() - 1}), scalar_like(x, 0));
  };
  const Value low = extreme(Function::Minimum);
  const Value step = unless_zero((extreme(Function::Maximum) - low) / 255);
  const Value zero_point = saturate(rounded(-low / step), DType::UInt8);
  const Value codes = saturate(rounded(x / step) + cast(zero_point, DType::Float32), DType::UInt8);
  return {Codes{codes, zero_point}, step};
}

Value powers_of_two(Graph& graph, const Extents& exponents, int sign, double factor) {
  std::vector<double> powers;
  for (const int64_t exponent : exponents)
    powers.push_back(std::ldexp(factor, sign * static_cast<int>(exponent)));
  return real_list(graph, DType::Float32, powers);
}

}  // namespace castiron
