// Work on single rows: softmax, and GEMVs, whose right side is used too briefly to be worth packing.
#pragma once

#include <cmath>
#include <cstdint>

namespace castiron::cpu {

// A softmax over the part of a row that has been seen.
struct RunningSoftmax {
  float largest = -INFINITY;
  float total = 0;  // of exp(score - largest)
};

struct RowKernels {
  // result[i] = the dot product of `a` with row i of `b`.
  void (*dot_rows)(const float* a, const float* b, int64_t b_stride, int64_t rows, int64_t columns,
                   float* result);
  // result += the sum over i of a[i] times row i of `b`.
  void (*add_rows)(const float* a, const float* b, int64_t b_stride, int64_t rows, int64_t columns,
                   float* result);
  // Takes in scores * scale + bias, a whole number of vectors, and replaces them by exp(that - largest).
  // Returns the factor that brings earlier weights to the new `largest`.
  float (*exponentiate)(float* scores, const float* bias, int64_t count, float scale,
                        RunningSoftmax& running);
  void (*scale)(const float* from, int64_t count, float factor, float* to);
  // Replaces a whole number of vectors by tanh(them * factor).
  void (*squash)(float* scores, int64_t count, float factor);
};

const RowKernels& row_kernels();

}  // namespace castiron::cpu
