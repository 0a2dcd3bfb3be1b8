// Dequantizes a matrix of weights. Tiles: a word of codes for each thread, with no pipeline.
//
// The includer defines what codes.cuh needs.
#include "backend/cuda/kernels/quantized/codes.cuh"
#include "backend/cuda/kernels/quantized/quantized_params.hpp"

extern "C" __global__ void __launch_bounds__(256) kernel(const QuantizedParams params) {
  wait_for_earlier_kernels();
  const i64 position = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (position >= i64(columns) * (depth / codes_per_word)) return;
  const i64 block = position / (block_size / codes_per_word);
  const u32 word = params.codes[position];
  const BlockGrid grid = BlockGrid::of(params, block);
  float weights[codes_per_word];
#pragma unroll
  for (int nth = 0; nth < codes_per_word; ++nth) weights[nth] = grid.weight(word, nth);
  Stored<T>* const to = static_cast<Stored<T>*>(params.floats) + position * codes_per_word;
#pragma unroll
  for (int nth = 0; nth < codes_per_word; nth += 4)
    store<T>(to + nth, weights[nth], weights[nth + 1], weights[nth + 2], weights[nth + 3]);
}
