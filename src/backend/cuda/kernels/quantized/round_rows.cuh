// Rounds each row of floats to int8 or float8, with a scale of its own.
//
// Tiles: a block takes one row, which stays in registers between the search for its largest value and the
// rounding.
//
// The includer defines T, is_float8, depth and threads.
#include "backend/cuda/kernels/quantized/quantized_params.hpp"

// Four values, the first in the lowest byte.
__forceinline__ u32 rounded(const Pack<T, 8>& pack, int first, float factor) {
  using Code = typename Choose<is_float8, e4m3, i8>::Type;
  const auto level = [&](int i) { return pack.at(first + i) * factor; };
  return pack_saturated<Code>(level(0), level(1), pack_saturated<Code>(level(2), level(3), 0));
}

extern "C" __global__ void __launch_bounds__(threads) kernel(const RoundingParams params) {
  constexpr int packs = depth / 8, rounds = (packs + threads - 1) / threads;
  __shared__ float partials[2][32];
  const i64 start = i64(blockIdx.x) * depth + threadIdx.x * 8;
  wait_for_earlier_kernels();
  Pack<T, 8> held[rounds];
#pragma unroll
  for (int i = 0; i < rounds; ++i)
    held[i] = load<T, 8>(static_cast<const Stored<T>*>(params.floats) + start + i * threads * 8,
                         threadIdx.x + i * threads < packs);
  float largest[] = {0};
#pragma unroll
  for (int i = 0; i < 8 * rounds; ++i) largest[0] = op::maximum(largest[0], fabsf(held[i / 8].at(i % 8)));
  reduce_team<1>(partials[0], largest, 0.0f, threads, 1, [](float a, float b) { return op::maximum(a, b); });
  // A row that is not finite has such a scale, and so has no finite result.
  const float scale = op::maximum(largest[0] / (is_float8 ? 448 : 127), 1e-37f), factor = 1 / scale;
  int total[] = {0};
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const uint2 codes = {rounded(held[i], 0, factor), rounded(held[i], 4, factor)};
    if (threadIdx.x + i * threads < packs)
      *reinterpret_cast<uint2*>(params.codes + start + i * threads * 8) = codes;
    asm("dp4a.s32.s32 %0, %1, %3, %0;\n\tdp4a.s32.s32 %0, %2, %3, %0;"
        : "+r"(total[0])
        : "r"(codes.x), "r"(codes.y), "r"(0x80808080));
  }
  if constexpr (!is_float8)
    reduce_team<1>(partials[1], total, 0, threads, 1, [](int a, int b) { return a + b; });
  if (threadIdx.x == 0) params.rows[blockIdx.x] = {scale, total[0]};
}
