// Weight-only quantized GEMV on CUDA cores.
//
// Tiles: a block takes 4 columns for `tile_rows` rows, and its threads share the depth in chunks of 16 bytes.
// Pipeline: a thread's four chunks fly at once, and are expanded in registers.
//
// The includer defines what codes.cuh needs; tile_rows and warps; and an epilogue of one lane.
#include "backend/cuda/kernels/quantized/codes.cuh"
#include "backend/cuda/kernels/quantized/quantized_params.hpp"

extern "C" __global__ void __launch_bounds__(32 * warps)
    kernel(const QuantizedParams params, const Arguments args) {
  constexpr int chunk_codes = 4 * codes_per_word, chunks = depth / chunk_codes;
  constexpr int tile = tile_rows * gemv_columns;
  const int rows = params.rows, row_tiles = (rows + tile_rows - 1) / tile_rows;
  const int first_row = blockIdx.x % row_tiles * tile_rows,
            first_column = blockIdx.x / row_tiles * gemv_columns;
  const uint4* const all_chunks = reinterpret_cast<const uint4*>(params.codes);

  // Beyond an edge, the last row or column is computed again, and not stored.
  float sums[tile_rows][gemv_columns] = {};
  wait_for_earlier_kernels();
  for (int chunk = threadIdx.x; chunk < chunks; chunk += 32 * warps) {
    u32 words[gemv_columns][4];
    BlockGrid grids[gemv_columns];
#pragma unroll
    for (int c = 0; c < gemv_columns; ++c) {
      const i64 column = min(first_column + c, columns - 1);
      const uint4 loaded = all_chunks[column * chunks + chunk];
      words[c][0] = loaded.x, words[c][1] = loaded.y, words[c][2] = loaded.z, words[c][3] = loaded.w;
      const i64 block = column * (depth / block_size) + chunk / (block_size / chunk_codes);
      grids[c] = BlockGrid::of(params, block);
    }
    float parts[tile_rows][gemv_columns] = {}, totals[tile_rows] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Pack<T, codes_per_word> a[tile_rows];
#pragma unroll
      for (int r = 0; r < tile_rows; ++r) {
        const i64 at =
            i64(min(first_row + r, rows - 1)) * depth + chunk * chunk_codes + word * codes_per_word;
        a[r] = load<T, codes_per_word>(static_cast<const Stored<T>*>(params.floats) + at, true);
      }
#pragma unroll
      for (int nth = 0; nth < codes_per_word; ++nth) {
#pragma unroll
        for (int r = 0; r < tile_rows; ++r) totals[r] += a[r].at(nth);
#pragma unroll
        for (int c = 0; c < gemv_columns; ++c) {
          const float level = centred_level(words[c][word], nth);
#pragma unroll
          for (int r = 0; r < tile_rows; ++r) parts[r][c] = fmaf(a[r].at(nth), level, parts[r][c]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < tile; ++i) {
      const int r = i / gemv_columns, c = i % gemv_columns;
      const float part =
          has_zero_points || has_ends ? fmaf(-grids[c].zero_point, totals[r], parts[r][c]) : parts[r][c];
      sums[r][c] = fmaf(part, grids[c].scale, sums[r][c]);
    }
  }

  __shared__ float by_warp[warps][tile];
#pragma unroll
  for (int i = 0; i < tile; ++i) {
    float sum = sums[i / gemv_columns][i % gemv_columns];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, distance);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32][i] = sum;
  }
  __syncthreads();
  const int own = threadIdx.x;
  const int row = first_row + own / gemv_columns, column = first_column + own % gemv_columns;
  if (own >= tile || row >= rows || column >= columns) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < warps; ++warp) sum += by_warp[warp][own];
  sum = mended(sum, params, static_cast<const Stored<T>*>(params.floats) + i64(row) * depth, params.codes,
               column);
  Fetched fetched;
  fetch(args, row, column, fetched);
  finish(args, row, column, fetched, &sum);
}
