// The transforms of Winograd's F(2x2, 3x3), for integers. A patch has 16 points, row by row.
#pragma once

#include <array>
#include <cstdint>

namespace castiron::cpu {

struct IntegerWinogradKernels {
  static constexpr int64_t points = 16;
  static constexpr int64_t channel_multiple = 16;

  // A patch's pixels, whose bytes are read as uint8 after an xor with `flip`, less `zero`.
  struct Patch {
    std::array<const uint8_t*, points> pixels;
    int64_t channels;
    uint8_t flip;
    uint8_t zero;
  };

  // Writes each point's channels, `step` apart.
  void (*transform_input)(const Patch& patch, int16_t* to, int64_t step);
  // From one patch's sums, whose points are `step` apart, to its two lines of two pixels. A pixel has `width`
  // sums, which are whole vectors. The filters were scaled by 4, and that is undone.
  void (*transform_output)(const int32_t* from, int64_t step, int64_t width, int32_t* upper, int32_t* lower);
};

// For the best instructions of the host.
IntegerWinogradKernels integer_winograd_kernels();

}  // namespace castiron::cpu
