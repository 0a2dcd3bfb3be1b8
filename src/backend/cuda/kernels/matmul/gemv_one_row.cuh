// A step of mma_gemv.cuh for one row by 4-bit codes.
//
// Where 8 rows would be, the right operand has the step's 8 chunks of the one row, each in a column of its
// own and beside zeros. So the MMAs of a step keep the chunks' sums apart, and each is scaled only once.
#pragma once

#include "backend/cuda/kernels/matmul/gemv_tile.cuh"

// Thread q of a quad multiplies chunks q and q + 4 of the weights. So it holds the activations of its quad's
// chunk if that is one of those, and else zeros.
struct OneRow {
  u32 pairs[4 * word_pairs];
  float totals[4] = {};  // of the two chunks that the thread has sums for

  __forceinline__ OneRow(const u16* row, int step) {
    const int chunk = threadIdx.x % 32 / 4, at = step * step_depth + chunk * chunk_depth;
    const bool holds = chunk % 4 == threadIdx.x % 4 && (depth % step_depth == 0 || at < depth);
#pragma unroll
    for (int word = 0; word < 4; ++word)
      pair_up(pairs + word * word_pairs, load<T, 8>(row + at + 8 * word, holds));
#pragma unroll
    for (int i = 0; i < 4 * word_pairs; i += 2) add_up(totals, pairs + i);
  }
};

// It adds to elements 0 and 2, which a quad's threads must then add up.
__forceinline__ void multiply_one_row(float (&sums)[4], const u8* slot, const OneRow& x) {
  const u32 lane = threadIdx.x % 32;
  float parts[2][4] = {};  // only the first four columns of one count, and the last four of the other
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u8* own = slot + (chunk_offset(lane / 4, lane % 4) ^ 64 * half);
    const auto upper = load<u32, 4>(reinterpret_cast<const u32*>(own), true);
    const auto lower = load<u32, 4>(reinterpret_cast<const u32*>(own + 8 * step_bytes), true);
#pragma unroll
    for (int i = 0; i < 4 * word_pairs; i += 2) {
      const int word = i / word_pairs, j = i % word_pairs;
      const u32 levels[] = {level_pair(upper.at(word), j), level_pair(lower.at(word), j),
                            level_pair(upper.at(word), j + 1), level_pair(lower.at(word), j + 1)};
      multiply(parts[half], levels, x.pairs[i], x.pairs[i + 1]);
    }
  }
  constexpr int own_groups = groups == step_chunks ? 2 : 1;
  const float* scales = reinterpret_cast<const float*>(slot + tile_bytes) + lane / 4 * groups +
                        lane % 4 * 2 * groups / step_chunks;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* own = scales + i / 2 * 8 * groups;
    const float zero_point =
        has_zero_points ? load<float, own_groups>(own + tile_columns * groups, true).at(i % own_groups) : 8;
    add_block(sums[i / 2 * 2], lane % 4 < 2 ? parts[0][i] : parts[1][i], x.totals[i % 2],
              load<float, own_groups>(own, true).at(i % own_groups), zero_point);
  }
}
