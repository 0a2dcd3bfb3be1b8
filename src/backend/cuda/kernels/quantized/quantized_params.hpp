#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

// A QuantizedMatMul's weights. The depth is whole blocks, and a block whole chunks of 16 bytes.
struct QuantizedParams {
  DevicePointer<const uint32_t> codes;
  DevicePointer<const float> scales;  // or pairs of ends
  DevicePointer<const float> zero_points;
  DevicePointer<void> floats;  // the GEMV's rows, or where the expanded weights go
  int64_t rows;
};

struct RoundedRow {
  float scale;
  int offset;  // -128 times the sum of its int8 codes, which takes the zero point out of a sum of products
};

struct RoundingParams {
  DevicePointer<const void> floats;
  DevicePointer<uint8_t> codes;
  DevicePointer<RoundedRow> rows;
};

// The GEMV's block has this many columns, and up to this many warps.
constexpr int gemv_columns = 4;
constexpr int most_gemv_warps = 4;

}  // namespace castiron::cuda
