// The transforms of Winograd's F(4x4, 3x3), which makes a tile of 4 x 4 outputs from 36 products, not 144.
// A transformed tile has 6 x 6 elements, each in a plane of its own.
#pragma once

#include <cstdint>

namespace castiron::cpu {

struct WinogradKernels {
  // `pixels` points to the channels of each of 6 x 6 pixels. There is at least a vector of them.
  void (*transform_input)(const float* const* pixels, int64_t channels, float* to, int64_t plane_stride);
  // One row of six planes, from `count` floats of each of 3 x 3 taps. `count` is a whole number of vectors.
  void (*transform_filters)(int row, const float* taps, int64_t tap_stride, int64_t count, float* to,
                            int64_t plane_stride);
  // Writes 4 x 4 pixels of a whole number of vectors. Returns false if it met a NaN or an infinity.
  bool (*transform_output)(const float* planes, int64_t plane_stride, int64_t filters, float* to,
                           int64_t row_stride, int64_t pixel_stride);
};

const WinogradKernels& winograd_kernels();

}  // namespace castiron::cpu
