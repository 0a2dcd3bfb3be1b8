// Scatter of a few thousand rows at most, which replace those in the result. There is no sort: an update is
// left out if a later one has its row.
//
// Tiles: a warp takes 128 words of one update, with no pipeline.
#pragma once

#include "backend/cuda/kernels/scatter/scatter_params.hpp"

template <class W>
__forceinline__ void scatter_directly(const ScatterParams<W>& params, u32 block) {
  constexpr int lane_words = direct_scatter_words / 32;
  start_next_kernel();
  const i64 warp = i64(block) * (blockDim.x / 32) + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  wait_for_earlier_kernels();
  if (params.mode == ScatterMode::Copy) {
#pragma unroll
    for (int i = 0; i < lane_words; ++i) {
      const i64 at = warp * direct_scatter_words + 32 * i + lane;
      if (at < params.row_count * params.width) params.result[at] = params.data[at];
    }
    return;
  }
  const i64 pieces = (params.width + direct_scatter_words - 1) / direct_scatter_words;
  const i64 update = warp / pieces, first = (warp - update * pieces) * direct_scatter_words + lane;
  if (update >= params.update_count) return;
  const i64 row = params.rows[update], own = update * params.width + first;
  const W* const from = params.mode == ScatterMode::Undo ? params.undo_log : params.updates;
  W fresh[lane_words], old[lane_words];
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    if (first + 32 * i < params.width) fresh[i] = from[own + 32 * i];
  }
  bool is_replaced = false;
#pragma unroll 8
  for (int later = int(update) + 1 + lane; later < int(params.update_count); later += 32)
    is_replaced |= params.rows[later] == row;
  // While kernels are being tuned, the rows are leftovers.
  if (__any_sync(~0u, is_replaced) || !is_inside(row, params.row_count)) return;
  W* const to = params.result + row * params.width + first;
  const bool logs = params.undo_log != nullptr && params.mode != ScatterMode::Undo;
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    if (first + 32 * i < params.width && (logs || params.mode == ScatterMode::DryRun)) old[i] = to[32 * i];
  }
#pragma unroll
  for (int i = 0; i < lane_words; ++i) {
    if (first + 32 * i >= params.width) break;
    if (logs) params.undo_log[own + 32 * i] = old[i];
    to[32 * i] = params.mode == ScatterMode::DryRun ? old[i] : fresh[i];
  }
}
