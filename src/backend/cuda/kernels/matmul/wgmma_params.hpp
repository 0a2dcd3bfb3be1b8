#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

struct WgmmaParams {
  static constexpr int most_stages = 12;

  DevicePointer<const uint8_t> next_weights;  // those of the next GEMM, to be fetched into L2
  int next_bytes;                             // for each block
  int rows, columns;
  int steps;  // along the depth, of 128 bytes each
  int stages;
  int pair;           // 2 if a cluster takes two tiles, one above the other, and shares their weights; else 1
  int keeps_weights;  // whether each stage always holds the same ones
  int row_tiles, column_tiles, rows_first, band;
  int is_short;
  int backwards;  // as in block_number()
  int has_constant_weights;
  // For a grouped matmul, whose row tiles are only known on the device.
  DevicePointer<const int64_t> group_ends;
  // For a convolution. Lists are (width, height, maybe depth), as TMA has them.
  int channels;  // of a group
  int window[3], output[3], strides[3], padding[3], dilations[3];
};

}  // namespace castiron::cuda
