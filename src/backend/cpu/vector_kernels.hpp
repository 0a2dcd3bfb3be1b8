// The inner loops of products, attention and sliding windows, for the best instruction set of the host.
#pragma once

#include <cstdint>

#include "ir/function.hpp"

namespace castiron::cpu {

// c = (accumulates ? c : 0) + a b, then the bias, the residual and the ReLU, where given.
struct Block {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  const float* a = nullptr;
  int64_t a_stride = 0;
  const float* panels = nullptr;  // b, as [panel][depth][panel_width], zero-padded
  int64_t panel_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  bool accumulates = false;
  const float* bias = nullptr;
  const float* residual = nullptr;
  int64_t residual_stride = 0;
  bool relu = false;
};

// One output pixel of a depthwise convolution or a pool: the taps that fall inside the image.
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

struct VectorKernels {
  int64_t tile_rows;
  int64_t panel_width;
  void (*multiply)(const Block& block);
  // For `pixels` neighbours whose taps lie `x_step` apart. The function is Add or Maximum.
  void (*slide)(Function function, const Taps& taps, int64_t pixels, int64_t x_step, float* result);
  // scores = softmax(scores * scale + bias). Returns false if that is NaN.
  bool (*softmax)(float* scores, const float* bias, int64_t count, float scale);
  const char* instruction_set;
};

const VectorKernels& vector_kernels();

// Lays out b[depth][columns], read at the given strides, as the panels of a Block.
void pack_panels(const float* b, int64_t depth, int64_t columns, int64_t depth_stride, int64_t column_stride,
                 float* panels);

}  // namespace castiron::cpu
