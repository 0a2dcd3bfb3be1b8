// One step of mma_gemv.cuh: 16 columns by 128 bytes of their weights, which lie in a slot of shared memory.
//
// The weights are the left operand of mma.sync, and up to 8 rows the right. A sum does not depend on the
// order of its terms, so both operands take the depth in whichever order costs the fewest instructions.
#pragma once

#include "backend/cuda/kernels/matmul/gemv_params.hpp"
#include "backend/cuda/kernels/mma_sync.cuh"
#include "backend/cuda/kernels/quantized/code_pairs.cuh"
#include "backend/cuda/kernels/quantized/codes.cuh"

constexpr int tile_columns = GemvParams::tile_columns, step_bytes = GemvParams::step_bytes;
// A chunk is 16 bytes of one column, and a word has this many pairs of weights.
constexpr int step_chunks = step_bytes / 16, chunk_depth = 128 / bits, word_pairs = 16 / bits;
constexpr int step_depth = step_chunks * chunk_depth;

// Whether levels have an offset, which is taken off as a multiple of the activations' totals.
constexpr bool needs_totals = bits == 4 || has_zero_points;
// With one scale for a whole column and no offset, the scale is left to the epilogue.
constexpr bool has_groups = block_size < depth || needs_totals;
// The blocks that a step meets.
constexpr int groups = block_size < depth && block_size < step_depth ? step_depth / block_size : 1;

constexpr int tile_bytes = tile_columns * step_bytes;
constexpr int slot_bytes = tile_bytes + (has_groups ? (1 + has_zero_points) * tile_columns * groups * 4 : 0);

// Chunks are swizzled, so that neither eight columns' same chunk nor two columns' halves share a bank.
__forceinline__ u32 chunk_offset(u32 column, u32 chunk) {
  return column * step_bytes + (chunk ^ (column % 2 * 4 + column / 2 % 4)) * 16;
}

// The activations that meet a word of codes, in the order of level_pair().
template <int Count>
__forceinline__ void pair_up(u32* pairs, const Pack<T, Count>& pack) {
  u32 words[Count / 2];
  memcpy(words, pack.words, sizeof words);
#pragma unroll
  for (int j = 0; j < Count / 2; ++j)
    pairs[j] = bits == 16 ? words[j]
                          : __byte_perm(words[j / 2], words[j / 2 + Count / 4], j % 2 == 0 ? 0x5410 : 0x7632);
}

__forceinline__ void add_up(float (&totals)[4], const u32* pairs) {
  constexpr u32 ones[] = {word_of_ones, word_of_ones, word_of_ones, word_of_ones};
  multiply(totals, ones, pairs[0], pairs[1]);
}

// A thread's share of one step of 8 rows.
struct Activations {
  u32 pairs[step_chunks * word_pairs];
  float totals[groups][4] = {};  // of each group of the rows that the thread has sums for

  __forceinline__ void read(const u16* row, int step, bool exists) {
    constexpr int count = bits == 16 ? 8 : 2 * word_pairs;
#pragma unroll
    for (int i = 0; i < step_depth / (4 * count); ++i) {
      const int at = step * step_depth + (4 * i + threadIdx.x % 4) * count;
      pair_up(pairs + i * count / 2,
              load<T, count>(row + at, exists && (depth % step_depth == 0 || at < depth)));
    }
#pragma unroll
    for (int i = 0; needs_totals && i < step_chunks * word_pairs; i += 2)
      add_up(totals[i * groups / (step_chunks * word_pairs)], pairs + i);
  }
};

// Element i is of column lane / 4 + i / 2 * 8 and row lane % 4 * 2 + i % 2.
using TileSums = float[row_tiles][4];

__forceinline__ void multiply_halves(TileSums& sums, const u8* slot, const Activations (&x)[row_tiles]) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u8* own = slot + (chunk_offset(lane / 4, lane % 4) ^ 64 * half);
    const uint4 upper = *reinterpret_cast<const uint4*>(own);
    const uint4 lower = *reinterpret_cast<const uint4*>(own + 8 * step_bytes);
    const u32 weights[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) {
      const u32* pairs = x[i / 2].pairs + 4 * half + i % 2 * 2;
      multiply(sums[i / 2], weights + i % 2 * 4, pairs[0], pairs[1]);
    }
  }
}

// Adds a block's `part`, its sum of levels times activations, where those add up to `total`. With ends, sums
// are 15 times too large.
__forceinline__ void add_block(float& sum, float part, float total, float scale, float zero_point) {
  if constexpr (has_ends) {
    sum = fmaf(fmaf(-level_offset, total, part), high_end(scale) - low_end(scale),
               fmaf(total, 15 * low_end(scale), sum));
  } else {
    sum = fmaf(needs_totals ? fmaf(-(zero_point + level_offset), total, part) : part, scale, sum);
  }
}

__forceinline__ void add_group(TileSums& sums, const TileSums& parts, const u8* slot, int group,
                               const Activations (&x)[row_tiles]) {
  const float* own =
      reinterpret_cast<const float*>(slot + tile_bytes) + threadIdx.x % 32 / 4 * groups + group;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = own[8 * half * groups];
    const float zero_point = has_zero_points ? own[(tile_columns + 8 * half) * groups] : 1 << (bits - 1);
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i)
      add_block(sums[i / 2][2 * half + i % 2], parts[i / 2][2 * half + i % 2], x[i / 2].totals[group][i % 2],
                scale, zero_point);
  }
}

__forceinline__ void multiply_codes(TileSums& sums, const u8* slot, const Activations (&x)[row_tiles]) {
  const u32 lane = threadIdx.x % 32;
  u32 words[4];
  TileSums parts = {};
#pragma unroll
  for (int chunk = 0; chunk < step_chunks; ++chunk) {
    if (chunk % 2 == 0)
      load_matrices<false>(
          words, u32(__cvta_generic_to_shared(slot + (chunk_offset(lane % 16, lane / 16) ^ 16 * chunk))));
    const u32 upper = words[chunk % 2 * 2], lower = words[chunk % 2 * 2 + 1];
#pragma unroll
    for (int j = 0; j + 1 < word_pairs; j += 2) {
      const u32 levels[] = {level_pair(upper, j), level_pair(lower, j), level_pair(upper, j + 1),
                            level_pair(lower, j + 1)};
#pragma unroll
      for (int tile = 0; tile < row_tiles; ++tile) {
        const u32* pairs = x[tile].pairs + chunk * word_pairs + j;
        multiply(has_groups ? parts[tile] : sums[tile], levels, pairs[0], pairs[1]);
      }
    }
    if (has_groups && (chunk + 1) % (step_chunks / groups) == 0) {
      add_group(sums, parts, slot, chunk / (step_chunks / groups), x);
#pragma unroll
      for (int i = 0; i < 4 * row_tiles; ++i) parts[i / 4][i % 4] = 0;
    }
  }
}
