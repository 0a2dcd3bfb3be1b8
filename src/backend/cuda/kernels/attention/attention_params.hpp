#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

struct AttentionOperand {
  DevicePointer<void> data;
  int64_t batch_stride, head_stride, row_stride, column_stride;
  uint32_t group;  // how many heads of the queries share each of its heads
};

struct AttentionParams {
  static constexpr int screen_blocks = 128;
  static constexpr int most_wgmma_stages = 4;
  // The most tiles of keys that flash_wgmma.cuh can put in order.
  static constexpr int most_ordered_tiles = 1024;

  AttentionOperand q, k, v, bias, kept, tiles, result;
  DevicePointer<uint8_t> unusual;  // a flag from each block of screen.cuh, or null if that has not run
  int heads, queries, keys, causal_offset;
  float scale, future_bias, faint_bias;
  float inner_scale;  // under a soft cap, a score is scale * tanh(product * inner_scale)
};

}  // namespace castiron::cuda
