// The producer of wgmma_gemm.cuh: one thread that feeds a ring of shared-memory stages through TMA.
#pragma once

#include "backend/cuda/kernels/hopper/hopper.cuh"
#include "backend/cuda/kernels/matmul/wgmma_params.hpp"

constexpr bool is_conv = window_axes > 0, is_volume = window_axes == 3, is_grouped = group_count > 0;
// What is copied of the left operand, the room for that, and the weights of one tap.
constexpr int pixel_bytes = (tile_rows + reach) * 128, a_bytes = (pixel_bytes + 1023) / 1024 * 1024,
              b_bytes = tile_columns * 128;
constexpr int stage_bytes = a_bytes + taps * b_bytes;
constexpr int most_stages = WgmmaParams::most_stages;
// The neighbouring columns that a thread gets. The weights are shuffled in groups of four such runs.
constexpr int column_run = is_tf32 ? 4 : 8;

// TMA's coordinate for a place along the depth, which is in units of two bytes.
__forceinline__ int coordinate(u32 units) { return is_tf32 ? units / 2 : units; }

// For a grouped matmul: where each group's rows start, and its tiles of them. The last entries are the ends.
__shared__ int group_rows[group_count + 1], group_tiles[group_count + 1];

// One warp does this. Ends that are out of order count as the largest before them.
__forceinline__ void find_groups(const WgmmaParams& params) {
  const int lane = threadIdx.x % 32;
  if (lane == 0) group_rows[0] = group_tiles[0] = 0;
  int rows = 0, tiles = 0;
#pragma unroll 4
  for (int group = lane; group - lane < group_count; group += 32) {
    int end = group < group_count ? int(min(max(params.group_ends[group], i64(rows)), i64(params.rows)))
                                  : params.rows;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(~0u, end, distance));
    const int before = __shfl_up_sync(~0u, end, 1);
    int sum = (end - (lane == 0 ? rows : before) + tile_rows - 1) / tile_rows;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum += other;
    }
    if (group < group_count) group_rows[group + 1] = end, group_tiles[group + 1] = tiles + sum;
    rows = __shfl_sync(~0u, end, 31), tiles += __shfl_sync(~0u, sum, 31);
  }
}

__forceinline__ int tile_count(const WgmmaParams& params) {
  return (is_grouped ? group_tiles[group_count] : params.row_tiles) * params.column_tiles;
}
__forceinline__ bool is_paired(const WgmmaParams& params) { return can_pair && params.pair == 2; }
__forceinline__ bool is_split(const WgmmaParams& params) {
  return can_split && gridDim.y > 1 && !is_paired(params);
}

struct Ring {
  u32 tiles, barriers;
  int stages;
  int stage = 0, phase = 0;

  __forceinline__ u32 tile() const { return tiles + stage * stage_bytes; }
  __forceinline__ u32 full() const { return barriers + 8 * stage; }
  __forceinline__ u32 empty() const { return barriers + 8 * (most_stages + stage); }
  __forceinline__ void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
  __forceinline__ void skip(u32 steps) {
    phase ^= (stage + steps) / stages % 2;
    stage = (stage + steps) % stages;
  }
};

// Tiles are numbered across a band of the smaller operand, which stays in L2, then along the larger one.
struct Tile {
  int row, column;
  int end_row, weights_column;  // which differ from the GEMM's only in a group

  __forceinline__ Tile(const WgmmaParams& params, u32 index) {
    if constexpr (is_grouped) {
      place_in_group(params, index);
    } else {
      place(params, index);
      end_row = params.rows, weights_column = column;
    }
  }

  // A group's tiles are numbered down its rows first, so that they read its weights together.
  __forceinline__ void place_in_group(const WgmmaParams& params, u32 index) {
    const int row_tile = index / params.column_tiles;
    int group = 0;
    for (int end = group_count; end - group > 1;)
      (group_tiles[(group + end) / 2] <= row_tile ? group : end) = (group + end) / 2;
    const u32 height = max(group_tiles[group + 1] - group_tiles[group], 1);
    index -= group_tiles[group] * params.column_tiles;
    row = group_rows[group] + index % height * tile_rows, end_row = group_rows[group + 1];
    column = index / height * tile_columns, weights_column = group * params.columns + column;
  }

  __forceinline__ void place(const WgmmaParams& params, u32 index) {
    if (params.backwards) index = tile_count(params) - 1 - index;
    const u32 across = params.rows_first ? params.row_tiles : params.column_tiles;
    u32 start = 0, width = across;
    if (params.band < across) {
      const u32 along = params.rows_first ? params.column_tiles : params.row_tiles;
      start = index / (params.band * along) * params.band;
      index -= start * along;
      width = min(params.band, across - start);
    }
    const u32 minor = start + index % width, major = index / width;
    row = params.rows_first ? minor : major;
    row = (is_paired(params) ? 2 * row + blockIdx.y : row) * tile_rows;
    column = (params.rows_first ? major : minor) * tile_columns;
    if constexpr (shifts_last_tile) column = min(column, params.columns - tile_columns);
  }
};

// A place along the depth: for a convolution, 128 bytes of one tap, or of all `taps` along a line.
struct Depth {
  int channel = 0, tap = 0, tap_x = 0, tap_y = 0, tap_z = 0;

  __forceinline__ Depth(const WgmmaParams& params, int step) {
    if (is_conv && step > 0) {
      tap = step / ((params.channels + 63) / 64);
      step %= (params.channels + 63) / 64;
      tap_x = tap % params.window[0], tap_y = tap / params.window[0];
      if (is_volume) tap_z = tap_y / params.window[1], tap_y %= params.window[1];
    }
    channel = step * 64;
  }
  __forceinline__ int in_weights(const WgmmaParams& params) const {
    return tap * taps * params.channels + channel;
  }
  __forceinline__ void advance(const WgmmaParams& params) {
    channel += 64;
    if (!is_conv || channel < params.channels) return;
    channel = 0, ++tap;
    if (++tap_x == params.window[0]) tap_x = 0, ++tap_y;
    if (is_volume && tap_y == params.window[1]) tap_y = 0, ++tap_z;
  }
};

// Where a tile's rows start in the left operand.
struct Rows {
  int row, image = 0, x = 0, y = 0, z = 0;
  int first_channel = 0;

  __forceinline__ Rows(const WgmmaParams& params, const Tile& tile) : row(tile.row) {
    if (!is_conv) return;
    if constexpr (group_columns > 0) first_channel = tile.column / max(group_columns, 1) * params.channels;
    const u32 line = u32(row) / params.output[0];
    image = line / params.output[1];
    x = (row - line * params.output[0]) * params.strides[0] - params.padding[0];
    y = (line - image * params.output[1]) * params.strides[1] - params.padding[1];
    if (!is_volume) return;
    const u32 plane = image;
    image = plane / params.output[2];
    z = (plane - image * params.output[2]) * params.strides[2] - params.padding[2];
  }

  __forceinline__ void copy(const TensorMap& map, const WgmmaParams& params, const Ring& ring,
                            const Depth& depth) const {
    if constexpr (is_volume) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, "
          "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(ring.tile()),
          "l"(&map), "r"(ring.full()), "r"(coordinate(depth.channel)), "r"(x), "r"(y), "r"(z), "r"(image),
          "h"(u16(depth.tap_x * params.dilations[0])), "h"(u16(depth.tap_y * params.dilations[1])),
          "h"(u16(depth.tap_z * params.dilations[2]))
          : "memory");
    } else if constexpr (is_conv) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, "
          "{%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(ring.tile()),
          "l"(&map), "r"(ring.full()), "r"(coordinate(first_channel + depth.channel)), "r"(x), "r"(y),
          "r"(image), "h"(u16(depth.tap_x * params.dilations[0])), "h"(u16(depth.tap_y * params.dilations[1]))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, "
          "%4}], [%2];" ::"r"(ring.tile()),
          "l"(&map), "r"(ring.full()), "r"(coordinate(depth.channel)), "r"(row)
          : "memory");
    }
  }
};

// TMA reads whole groups of 32 columns. Where the weights end inside one, the last tile moves back to end
// with them, and has a map of its own.
struct WeightMaps {
  const TensorMap &whole, &last_tile;
};

// Each block of a pair copies half of the weights, to both.
__forceinline__ void copy_weights(const WeightMaps& maps, const WgmmaParams& params, const Ring& ring,
                                  const Depth& depth, int column) {
  const bool is_shifted = shifts_last_tile && column % 32 != 0;
  const TensorMap& map = is_shifted ? maps.last_tile : maps.whole;
  if (is_shifted) column = 0;
  expect_bytes(ring.full(), pixel_bytes + taps * b_bytes);
#pragma unroll
  for (int tap = 0; tap < taps; ++tap) {
    const u32 to = ring.tile() + a_bytes + tap * b_bytes;
    const int from = coordinate(depth.in_weights(params) + tap * params.channels);
    if (is_paired(params)) {
      const int first = blockIdx.y * (tile_columns / 2);
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
          "[%0], [%1, {%3, %4, %4, %4, %5}], [%2], %6;" ::"r"(to + first * 128),
          "l"(&map), "r"(ring.full()), "r"(from), "r"(0), "r"((column + first) / (4 * column_run)),
          "h"(u16(3))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, "
          "%4, %4, %5}], [%2];" ::"r"(to),
          "l"(&map), "r"(ring.full()), "r"(from), "r"(0), "r"(column / (4 * column_run))
          : "memory");
    }
  }
}

__forceinline__ void prefetch_next_weights(const WgmmaParams& params) {
  if (params.next_bytes == 0) return;
  const u32 block = blockIdx.x * gridDim.y + blockIdx.y;
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(params.next_weights + block * params.next_bytes),
      "r"(params.next_bytes));
}

__forceinline__ void produce(const TensorMap& a, const WeightMaps& b, const WgmmaParams& params, Ring ring,
                             int first, int steps) {
  // Constant weights do not depend on the kernel before, so the first stages fill while it runs.
  if (is_grouped && blockIdx.x >= tile_count(params)) return;
  prefetch_map(a);
  Tile tile(params, blockIdx.x);
  Rows rows(params, tile);
  const Depth start(params, first);
  int early = params.has_constant_weights ? min(steps, params.stages) : 0;
  if (early == 0) prefetch_map(b.whole);
  Ring ahead = ring;
  Depth depth = start;
#pragma unroll 1
  for (int step = 0; step < early; ++step, depth.advance(params), ahead.advance())
    copy_weights(b, params, ahead, depth, tile.weights_column);
  wait_for_earlier_kernels();

  bool has_lapped = false;
#pragma unroll 1
  for (int index = blockIdx.x;;) {
    depth = start;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, --early, depth.advance(params), ring.advance()) {
      if (early <= 0) {
        wait_for(ring.empty(), ring.phase ^ 1);
        if (params.keeps_weights && has_lapped) {
          expect_bytes(ring.full(), pixel_bytes);
        } else {
          copy_weights(b, params, ring, depth, tile.weights_column);
        }
      }
      has_lapped |= ring.stage + 1 == ring.stages;
      rows.copy(a, params, ring, depth);
    }
    if ((index += gridDim.x) >= tile_count(params)) break;
    tile = Tile(params, index);
    rows = Rows(params, tile);
  }
  prefetch_next_weights(params);
  // The other block's consumers signal our barriers, so this block must outlive their last steps.
#pragma unroll 1
  for (int stage = 0; is_paired(params) && stage < params.stages; ++stage, ring.advance())
    wait_for(ring.empty(), ring.phase ^ 1);
}
