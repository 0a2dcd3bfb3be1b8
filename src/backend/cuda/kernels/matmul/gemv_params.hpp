#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

struct GemvParams {
  static constexpr int warps = 8;
  static constexpr int tile_columns = 16;
  static constexpr int step_bytes = 128;  // of each column's weights

  DevicePointer<const uint8_t> weights;  // with the depth last
  DevicePointer<const float> scales;     // [columns, blocks], if the weights are codes; or pairs of ends
  DevicePointer<const float> zero_points;
  DevicePointer<const void> a;
  int64_t a_stride;  // in elements
  int rows;
  int staged_stride;  // of the rows' copy in shared memory, or 0 if they do not fit
  int has_constant_weights;
};

}  // namespace castiron::cuda
