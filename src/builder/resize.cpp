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

}  // namespace

Dim scaled_size(Graph& graph, const Dim& size, double scale) {
  if (!(scale > 0 && scale < 1e9)) fail(Fault::Model, "a scale must be positive, but is {}", scale);
  constexpr int64_t denominator = 256;
  const double numerator = scale * denominator;
  if (numerator == std::floor(numerator))
    return floor_div(size * static_cast<int64_t>(numerator), denominator);
  return static_cast<int64_t>(static_cast<float>(graph.assumptions().specialise(size)) *
                              static_cast<float>(scale));
}

Value resize_axis(Value x, int axis, const Dim& length, std::optional<double> scale,
                  const Resizing& resizing) {
  Graph& graph = x.graph();
  const Dim size = x.size(axis);
  if (length == size && scale.value_or(1) == 1) return x;
  graph.assumptions().require(at_most(0, length),
                              [&] { return text("cannot resize an axis to {}", length); });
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
