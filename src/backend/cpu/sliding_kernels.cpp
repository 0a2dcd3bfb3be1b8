#include "backend/cpu/sliding_kernels.hpp"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/sliding_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

enum class Sliding : uint8_t { Weighted, Sum, Maximum };

// One vector of channels, or what is left of one, for Pixels neighbours, which share each weight's load.
template <Sliding Kind, int Pixels, bool Partial>
HWY_INLINE void slide_channels(const Taps& taps, const float* x, int64_t channel, int64_t x_step,
                               float* result) {
  const int64_t rest = taps.channels - channel;
  const auto read = [rest](const float* from)
                        HWY_ATTR { return Partial ? load_partial(from, rest) : load(from); };
  Vector totals[Pixels];
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) totals[p] = splat(Kind == Sliding::Maximum ? -INFINITY : 0);
  for (int64_t row = 0; row < taps.rows; ++row) {
    for (int64_t column = 0; column < taps.columns; ++column) {
      const float* from = x + row * taps.x_row_step + column * taps.x_column_step + channel;
      const Vector weight =
          Kind == Sliding::Weighted
              ? read(taps.weights + row * taps.weight_row_step + column * taps.channels + channel)
              : splat(1);
#pragma GCC unroll 8
      for (int p = 0; p < Pixels; ++p) {
        const Vector value = read(from + p * x_step);
        totals[p] =
            Kind == Sliding::Maximum ? maximum(totals[p], value) : hn::MulAdd(value, weight, totals[p]);
      }
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) {
    if (Partial) {
      store_partial(totals[p], result + p * taps.channels + channel, rest);
    } else {
      store(totals[p], result + p * taps.channels + channel);
    }
  }
}

template <Sliding Kind, int Pixels>
void slide_pixels(const Taps& taps, const float* x, int64_t pixels, int64_t x_step, float* result) {
  for (; pixels >= Pixels; pixels -= Pixels, x += Pixels * x_step, result += Pixels * taps.channels) {
    int64_t channel = 0;
    for (; channel + lanes <= taps.channels; channel += lanes)
      slide_channels<Kind, Pixels, false>(taps, x, channel, x_step, result);
    if (channel < taps.channels) slide_channels<Kind, Pixels, true>(taps, x, channel, x_step, result);
  }
  if constexpr (Pixels > 1) slide_pixels<Kind, Pixels / 2>(taps, x, pixels, x_step, result);
}

void slide(Function function, const Taps& taps, int64_t pixels, int64_t x_step, float* result) {
  const auto run = taps.weights != nullptr     ? slide_pixels<Sliding::Weighted, 8>
                   : function == Function::Add ? slide_pixels<Sliding::Sum, 4>
                                               : slide_pixels<Sliding::Maximum, 4>;
  run(taps, taps.x, pixels, x_step, result);
}

// With the weights of a window 7 wide, these sums and one input fill 15 of AVX2's 16 registers.
constexpr int span = 7;

// `span` neighbouring pixels, of which the first window starts at column `left`. Each input is loaded once,
// for all the windows that hold it.
template <int Width, int Stride, bool AtEdge>
HWY_NOINLINE void depthwise_span(const Taps& taps, int64_t left, int64_t pixels, const Output& output) {
  constexpr int inputs = (span - 1) * Stride + Width;
  const int64_t channels = taps.channels;
  uint32_t inside = 0;
  for (int i = 0; AtEdge && i < inputs; ++i)
    inside |= uint32_t{left + i >= 0 && left + i < taps.columns} << i;
  for (int64_t next = 0; next < channels; next += lanes) {
    const int64_t channel = std::min(next, channels - lanes);  // the last vector overlaps the one before
    Vector sums[span];
    const Vector bias = output.bias != nullptr ? load(output.bias + channel) : splat(0);
#pragma GCC unroll 8
    for (int p = 0; p < span; ++p) sums[p] = bias;
    const float* weight = taps.weights + channel;
    for (int64_t row = 0; row < taps.rows; ++row) {
      Vector weights[Width];
#pragma GCC unroll 8
      for (int tap = 0; tap < Width; ++tap, weight += channels) weights[tap] = load(weight);
      const float* x = taps.x + row * taps.x_row_step + left * channels + channel;
#pragma GCC unroll 24
      for (int i = 0; i < inputs; ++i, x += channels) {
        if (AtEdge && (inside >> i & 1) == 0) continue;
        const Vector value = load(x);
#pragma GCC unroll 8
        for (int p = 0; p < span; ++p) {
          if (const int tap = i - p * Stride; tap >= 0 && tap < Width)
            accumulate(sums[p], value, weights[tap]);
        }
      }
    }
    float* to = output.data + channel;
    const int64_t stride = output.stride;
    const bool has_relu = output.relu;
#pragma GCC unroll 8
    for (int p = 0; p < span; ++p, to += stride) {
      if (!AtEdge || p < pixels) store(has_relu ? relu(sums[p]) : sums[p], to);
    }
  }
}

template <int Width, int Stride>
void depthwise_row(const Taps& taps, int64_t padding, int64_t pixels, const Output& output) {
  for (int64_t pixel = 0; pixel < pixels; pixel += span) {
    const int64_t left = pixel * Stride - padding;
    const bool at_edge =
        left < 0 || left + int64_t{span - 1} * Stride + Width > taps.columns || pixel + span > pixels;
    (at_edge ? depthwise_span<Width, Stride, true>
             : depthwise_span<Width, Stride, false>)(taps, left, pixels - pixel, output.from(pixel, 0));
  }
}

DepthwiseRow find_depthwise(int64_t width, int64_t stride, int64_t channels) {
  if (channels < lanes || stride > 2) return nullptr;
  if (width == 3) return stride == 1 ? depthwise_row<3, 1> : depthwise_row<3, 2>;
  if (width == 5) return stride == 1 ? depthwise_row<5, 1> : depthwise_row<5, 2>;
  return width == 7 && stride == 1 ? depthwise_row<7, 1> : nullptr;
}

}  // namespace

const SlidingKernels* own_sliding_kernels() {
  static const SlidingKernels kernels{slide, find_depthwise};
  return &kernels;
}

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(own_sliding_kernels);

const SlidingKernels& sliding_kernels() { return *HWY_DYNAMIC_DISPATCH(own_sliding_kernels)(); }

}  // namespace castiron::cpu
#endif
