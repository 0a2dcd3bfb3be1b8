// The inner loops of GEMV and of online softmax. Each makes its results for one row, with vectors along the
// contiguous axis, and packs nothing.
#include "backend/cpu/kernels/matmul/row_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/matmul/row_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/loops/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

template <int Rows>
void dot_rows(const float* a, const float* b, int64_t b_stride, int64_t rows, int64_t columns,
              float* result) {
  const int64_t whole = columns / lanes * lanes;
  for (; rows >= Rows; rows -= Rows, b += Rows * b_stride, result += Rows) {
    Vector sums[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) sums[row] = splat(0);
    for (int64_t i = 0; i < whole; i += lanes) {
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row)
        sums[row] = hn::MulAdd(load(a + i), load(b + row * b_stride + i), sums[row]);
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) result[row] = sum_of_lanes(sums[row]);
    for (int64_t i = whole; i < columns; ++i) {
      for (int row = 0; row < Rows; ++row) result[row] += a[i] * b[row * b_stride + i];
    }
  }
  if constexpr (Rows > 1) dot_rows<1>(a, b, b_stride, rows, columns, result);
}

template <int Rows>
void add_rows(const float* a, const float* b, int64_t b_stride, int64_t rows, int64_t columns,
              float* result) {
  for (; rows >= Rows; rows -= Rows, a += Rows, b += Rows * b_stride) {
    Vector factors[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) factors[row] = splat(a[row]);
    int64_t i = 0;
    for (; i + lanes <= columns; i += lanes) {
      Vector sum = splat(0);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) sum = hn::MulAdd(factors[row], load(b + row * b_stride + i), sum);
      store(load(result + i) + sum, result + i);
    }
    for (; i < columns; ++i) {
      for (int row = 0; row < Rows; ++row) result[i] += a[row] * b[row * b_stride + i];
    }
  }
  if constexpr (Rows > 1) add_rows<1>(a, b, b_stride, rows, columns, result);
}

float exponentiate(float* scores, const float* bias, int64_t count, float scale, RunningSoftmax& running) {
  Vector largest = splat(running.largest);
  for (int64_t i = 0; i < count; i += lanes) {
    const Vector score = hn::MulAdd(load(scores + i), splat(scale), load(bias + i));
    store(score, scores + i);
    largest = hn::Max(largest, score);
  }
  const float peak = hn::GetLane(hn::MaxOfLanes(Floats(), largest));
  // While every score is minus infinity the weights are zeros, not NaNs, since a later one may be finite.
  const Vector shift = splat(peak == -INFINITY ? 0 : peak);
  Vector total = splat(0);
  int64_t i = 0;
  for (; i + chains * lanes <= count; i += chains * lanes) {
    Vector weights[chains];
#pragma GCC unroll 4
    for (int v = 0; v < chains; ++v) weights[v] = bounded_exp(load(scores + i + v * lanes) - shift);
#pragma GCC unroll 4
    for (int v = 0; v < chains; ++v) {
      store(weights[v], scores + i + v * lanes);
      total += weights[v];
    }
  }
  for (; i < count; i += lanes) {
    const Vector weight = bounded_exp(load(scores + i) - shift);
    store(weight, scores + i);
    total += weight;
  }
  const float correction =
      running.largest == -INFINITY ? 0 : hn::GetLane(bounded_exp(splat(running.largest) - shift));
  running = {peak, running.total * correction + sum_of_lanes(total)};
  return correction;
}

void scale(const float* from, int64_t count, float factor, float* to) {
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) store(load(from + i) * splat(factor), to + i);
  for (; i < count; ++i) to[i] = from[i] * factor;
}

void squash(float* scores, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += lanes) store(tanh(load(scores + i) * splat(factor)), scores + i);
}

}  // namespace

const RowKernels* own_row_kernels() {
  static const RowKernels kernels{dot_rows<8>, add_rows<8>, exponentiate, scale, squash};
  return &kernels;
}

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(own_row_kernels);

const RowKernels& row_kernels() { return *HWY_DYNAMIC_DISPATCH(own_row_kernels)(); }

}  // namespace castiron::cpu
#endif
