// The inner loops of pools and depthwise convolutions, with vectors along the channels.
#pragma once

#include <cstdint>

#include "backend/cpu/output.hpp"
#include "ir/function.hpp"

namespace castiron::cpu {

// The taps of one output pixel that fall inside the image.
struct Taps {
  const float* x = nullptr;
  const float* weights = nullptr;  // null for a pool
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t x_row_step = 0;
  int64_t x_column_step = 0;
  int64_t weight_row_step = 0;
  int64_t channels = 0;
};

// For one output row. `taps` spans whole rows of the image, before which the first window has `padding` taps.
using DepthwiseRow = void (*)(const Taps& taps, int64_t padding, int64_t pixels, const Output& output);

struct SlidingKernels {
  // For `pixels` neighbours whose taps lie `x_step` apart. The function is Add or Maximum.
  void (*slide)(Function function, const Taps& taps, int64_t pixels, int64_t x_step, float* result);
  // A faster kernel for undilated windows of this width, or null. Its output has no residual.
  DepthwiseRow (*find_depthwise)(int64_t width, int64_t stride, int64_t channels);
};

const SlidingKernels& sliding_kernels();

}  // namespace castiron::cpu
