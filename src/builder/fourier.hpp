// Fourier transforms. The last axis of a signal has size 1 if it is real, or holds real and imaginary parts.
#pragma once

#include <cstdint>
#include <span>

#include "ir/graph.hpp"

namespace castiron {

struct Transform {
  bool inverse = false;  // which also divides by the length
  // A forward transform then gives length / 2 + 1 bins. An inverse one takes that many, and gives a real
  // signal.
  bool one_sided = false;
};

// The signal is cut or padded with zeros to `length` along `axis`.
Value fourier_transform(Value x, int axis, const Dim& length, Transform transform);

// As a matmul, or as transforms of other lengths, which are constant.
Value decompose_fourier(Value value);

// Replaces an axis by two: the frames that start `step` apart, and the `length` elements of each.
Value frames(Value x, int axis, const Dim& length, const Dim& step);

// The float64 sum of coefficients[i] * cos(2 pi i n / period), as Hann's, Hamming's and Blackman's windows
// are.
Value cosine_window(Graph& graph, const Dim& length, bool periodic, std::span<const double> coefficients);

}  // namespace castiron
