#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

struct GroupedConvParams {
  static constexpr int warp_pixels = 32;
  static constexpr int threads = 128;

  DevicePointer<const void> x;
  DevicePointer<const void> filters;    // [filter, window..., channel of its group]
  int64_t pixels;                       // of the result
  int input[3], output[3], padding[3];  // width, height and depth
};

}  // namespace castiron::cuda
