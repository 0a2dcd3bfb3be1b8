#include "builder/resize.hpp"

#include <cmath>

#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

using Coordinates = Resizing::Coordinates;
using Rounding = Resizing::Rounding;

// In float32 and in the frameworks' order of operations, since a nearest pixel can hang on the last bit.
Value source_positions(Graph& graph, const Dim& size, const Dim& length, std::optional<double> given_scale,
                       Coordinates coordinates) {
  const auto real = [&](const Dim& dim) { return size_as(graph, dim, DType::Float32); };
  const Value position = cast(iota(graph, {length}, 0), DType::Float32);
  const Value scale = given_scale ? scalar(graph, DType::Float32, *given_scale) : real(length) / real(size);
  const Value centred = (position + 0.5) / scale - 0.5;
  switch (coordinates) {
    case Coordinates::HalfPixel: return centred;
    case Coordinates::Asymmetric: return position / scale;
    case Coordinates::AlignCorners: return position * real(size - 1) / real(max(length - 1, 1));
    case Coordinates::PytorchHalfPixel: return centred * real(min(length - 1, 1));
    default: return real(size) / 2.0 * (-(real(length) / (scale * real(size))) + 1.0) + centred;
  }
}

Value round_position(Value position, Rounding rounding) {
  switch (rounding) {
    case Rounding::HalfDown: return unary(Function::Ceil, position - 0.5);
    case Rounding::HalfUp: return unary(Function::Floor, position + 0.5);
    default: return unary(rounding == Rounding::Floor ? Function::Floor : Function::Ceil, position);
  }
}

// The weight of a pixel `distance` away, for the two nearest pixels or the two beyond them.
Value cubic_weight(Value distance, double a, bool is_near) {
  if (is_near) return (distance * (a + 2) - (a + 3)) * distance * distance + 1.0;
  return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

// How often each pixel is repeated, if that is all that happens. Its source is then plain index arithmetic.
std::optional<int64_t> repetition(const Dim& size, const Dim& length, std::optional<double> scale,
                                  const Resizing& resizing) {
  const Dim factor = floor_div(length, size);
  const bool floors = resizing.coordinates == Coordinates::Asymmetric && resizing.rounding == Rounding::Floor;
  const bool centres =
      resizing.coordinates <= Coordinates::PytorchHalfPixel && resizing.rounding <= Rounding::HalfUp;
  const auto whole = static_cast<double>(factor.constant());
  const bool repeats = resizing.method == Resizing::Method::Nearest && (floors || centres) &&
                       factor.is_constant() && whole > 0 && size * factor == length &&
                       scale.value_or(whole) == whole;
  return repeats ? std::optional(factor.constant()) : std::nullopt;
}

// Scales that are multiples of 1 / denominator keep sizes symbolic.
constexpr int64_t denominator = 256;

std::optional<int64_t> numerator_of(double scale) {
  const double numerator = scale * denominator;
  return numerator == std::floor(numerator) ? std::optional(static_cast<int64_t>(numerator)) : std::nullopt;
}

float scaled_in_float32(Graph& graph, const Dim& size, double scale) {
  return static_cast<float>(graph.assumptions().specialise(size)) * static_cast<float>(scale);
}

bool scales_exactly(Graph& graph, const Dim& size, double scale) {
  if (const auto numerator = numerator_of(scale)) {
    return graph.assumptions().decide(same(mod(size * *numerator, denominator), 0), true);
  }
  const float length = scaled_in_float32(graph, size, scale);
  return length == std::floor(length);
}

}  // namespace

Dim scaled_size(Graph& graph, const Dim& size, double scale) {
  if (!(scale > 0 && scale < 1e9)) fail(Fault::Model, "a scale must be positive, but is {}", scale);
  if (const auto numerator = numerator_of(scale)) return floor_div(size * *numerator, denominator);
  return static_cast<int64_t>(scaled_in_float32(graph, size, scale));
}

Value resize_axis(Value x, int axis, const Dim& length, std::optional<double> scale,
                  const Resizing& resizing) {
  Graph& graph = x.graph();
  const Dim size = x.size(axis);
  if (length == size && scale.value_or(1) == 1) return x;
  graph.assumptions().require(at_most(0, length),
                              [&] { return text("cannot resize an axis to {}", length); });
  if (scale && resizing.coordinates == Coordinates::AlignCorners && !scales_exactly(graph, size, *scale)) {
    fail(Fault::Unsupported,
         "with align_corners and a scale of {:g} that gives no whole size, ONNX's reference and the runtimes "
         "disagree on the result. Export it with sizes instead of scales",
         *scale);
  }
  if (const auto factor = repetition(size, length, scale, resizing)) {
    const Value source = binary(Function::FloorDivide, iota(graph, {length}, 0), size_scalar(graph, *factor));
    return take(x, source, axis, {.checked = false});
  }
  const Value position = source_positions(graph, size, length, scale, resizing.coordinates);
  const auto pixels = [&](Value from, Value whole) {
    const Value inside =
        minimum(maximum(cast(whole, DType::Int64), size_scalar(graph, 0)), size_scalar(graph, size - 1));
    return take(from, inside, axis, {.checked = false});
  };
  if (resizing.method == Resizing::Method::Nearest)
    return pixels(x, round_position(position, resizing.rounding));

  const Value wide = cast(x, x.dtype() == DType::Float64 ? DType::Float64 : DType::Float32);
  const Value below = unary(Function::Floor, position);
  Shape along(x.rank(), 1);
  along[axis] = length;
  const Value fraction = cast(reshape(position - below, along), wide.dtype());
  const bool is_cubic = resizing.method == Resizing::Method::Cubic;
  Value total;
  for (int tap = is_cubic ? -1 : 0; tap <= (is_cubic ? 2 : 1); ++tap) {
    const Value distance = unary(Function::Abs, fraction - tap);
    const Value weight =
        is_cubic ? cubic_weight(distance, resizing.cubic_coefficient, tap == 0 || tap == 1) : -distance + 1.0;
    const Value term = pixels(wide, below + tap) * weight;
    total = total ? total + term : term;
  }
  return cast(total, x.dtype());
}

}  // namespace castiron
