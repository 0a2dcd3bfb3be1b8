#pragma once

#include <cstdint>
#include <optional>

#include "ir/graph.hpp"

namespace castiron {

struct Resizing {
  enum class Method : uint8_t { Nearest, Linear, Cubic };
  // How a position in the result maps to one in the source.
  enum class Coordinates : uint8_t {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric
  };
  enum class Rounding : uint8_t { HalfDown, HalfUp, Floor, Ceil };

  Method method = Method::Nearest;
  Coordinates coordinates = Coordinates::HalfPixel;
  Rounding rounding = Rounding::HalfDown;
  double cubic_coefficient = -0.75;
};

// floor(size * scale), as float32 computes it.
Dim scaled_size(Graph& graph, const Dim& size, double scale);

// Resizes one axis to `length`. Without a `scale`, the ratio of the sizes is used.
Value resize_axis(Value x, int axis, const Dim& length, std::optional<double> scale,
                  const Resizing& resizing);

}  // namespace castiron
