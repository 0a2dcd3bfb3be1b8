// GEMV for up to 16 rows of 16-bit floats with mma.sync, by weights that are such floats or 8-bit or 4-bit
// codes.
//
// Tiles: each multiprocessor has one block, with an equal share of the columns. It takes them in passes of
// `tiles` tiles of 16, and its eight warps take turns along the depth. Pipeline: each warp fills a ring of
// `slots` steps by cp.async. Two blocks fit a multiprocessor, so that under PDL a kernel's rings fill while
// the kernels before it run, and memory stays busy between them.
//
// The includer defines T, bits, is_float8, has_zero_points, has_ends, block_size, columns, depth,
// block_columns, tiles, row_tiles (of 8 rows), is_one_row, slots, most_threads, and an epilogue of one lane.
#include "backend/cuda/kernels/async_copy.cuh"
#include "backend/cuda/kernels/matmul/gemv_one_row.cuh"

constexpr int warps = GemvParams::warps, threads = 32 * warps;
constexpr int steps = (depth + step_depth - 1) / step_depth, column_bytes = depth / chunk_depth * 16;
constexpr int pass_columns = tiles * tile_columns;

// The steps of one warp, in the order in which it multiplies them.
struct Cursor {
  int pass, end;  // columns
  int step = threadIdx.x / 32, tile = 0;

  __forceinline__ int first_column() const { return pass + tile * tile_columns; }
  __forceinline__ bool has_weights() const {
    return first_column() < end && (steps >= warps || step < steps);
  }
  __forceinline__ void advance() {
    if (++tile < tiles) return;
    tile = 0;
    if ((step += warps) >= steps) step = threadIdx.x / 32, pass += pass_columns;
  }
};

__forceinline__ void copy_scales(u8* to, const float* from, const Cursor& cursor) {
  constexpr int blocks = depth / block_size, common = 4 | groups | blocks, piece = common & -common;
  constexpr int column_pieces = groups / piece;
#pragma unroll
  for (int first = 0; first < tile_columns * column_pieces; first += 32) {
    const u32 i = first + threadIdx.x % 32,
              block = u32(cursor.step * step_depth) / block_size + i % column_pieces * piece;
    const int column = cursor.first_column() + i / column_pieces;
    const bool exists = column < cursor.end && block < blocks;
    if (i < tile_columns * column_pieces)
      start_async_copy<4 * piece>(to + 4 * piece * i, from + (u32(column) * blocks + block), exists);
  }
}

__forceinline__ void fill_slot(u8* slot, const GemvParams& params, Cursor& cursor) {
  if (cursor.has_weights()) {
    const u32 lane = threadIdx.x % 32, at = cursor.step * step_bytes + lane % 8 * 16;
    const int column = cursor.first_column() + lane / 8;
    const u8* from = params.weights + (u64(u32(column)) * column_bytes + at);
    const u32 place = chunk_offset(lane / 8, lane % 8);
#pragma unroll
    for (int i = 0; i < tile_columns; i += 4) {
      start_streaming_copy(slot + (place ^ i % 8 * 8) + i * step_bytes, from + i * column_bytes,
                           i < cursor.end - column && (depth % step_depth == 0 || at < column_bytes));
    }
    if constexpr (has_groups) copy_scales(slot + tile_bytes, params.scales, cursor);
    if constexpr (has_zero_points)
      copy_scales(slot + (tile_bytes + slot_bytes) / 2, params.zero_points, cursor);
  }
  end_copy_group();
  cursor.advance();
}

__forceinline__ void stage_rows(u16* to, const GemvParams& params) {
  constexpr int packs = depth / 8, rounds = (packs + threads - 1) / threads, batch = rounds < 8 ? rounds : 8;
#pragma unroll 1
  for (int row = 0; row < params.rows; ++row) {
    const uint4* from =
        reinterpret_cast<const uint4*>(static_cast<const u16*>(params.a) + row * params.a_stride);
#pragma unroll 1
    for (int first = threadIdx.x; first < packs; first += batch * threads) {
      uint4 held[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) held[i] = from[min(first + i * threads, packs - 1)];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i * threads < packs)
          reinterpret_cast<uint4*>(to + row * params.staged_stride)[first + i * threads] = held[i];
      }
    }
  }
}

// It leaves out the idle warps.
__forceinline__ void synchronize_workers() { asm volatile("bar.sync 1, %0;" ::"n"(threads) : "memory"); }

// Registers are capped so that two blocks fit a multiprocessor.
extern "C" __global__ void __launch_bounds__(most_threads, 1)
    kernel(const __grid_constant__ GemvParams params, const __grid_constant__ Arguments args) {
  start_next_kernel();
  if (threadIdx.x >= threads)
    return wait_for_earlier_kernels();  // idle warps hold their registers until then
  // The rings, each warp's sums of a pass, and maybe the rows.
  extern __shared__ __align__(128) u8 memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u8* const ring = memory + warp * slots * slot_bytes;
  float* const partials = reinterpret_cast<float*>(memory + warps * slots * slot_bytes);
  u16* const staged = reinterpret_cast<u16*>(partials + params.rows * warps * pass_columns);
  const int first = blockIdx.x * block_columns, end = min(first + block_columns, columns);

  if (!params.has_constant_weights) wait_for_earlier_kernels();
  Cursor cursor{first, end};
#pragma unroll 1
  for (int slot = 0; slot < slots; ++slot) fill_slot(ring + slot * slot_bytes, params, cursor);
  wait_for_earlier_kernels();
  if (params.staged_stride != 0) stage_rows(staged, params), synchronize_workers();
  const u16* const a = params.staged_stride != 0 ? staged : static_cast<const u16*>(params.a);
  const i64 a_stride = params.staged_stride != 0 ? params.staged_stride : params.a_stride;

  int slot = 0;
#pragma unroll 1
  for (int pass = first; pass < end; pass += pass_columns) {
    // A thread finishes one column, in every so many rows.
    constexpr int rows_at_once = threads / pass_columns;
    const int column = pass + threadIdx.x % pass_columns, first_row = threadIdx.x / pass_columns;
    const bool finishes = column < end && first_row < min(rows_at_once, params.rows);
    Fetched fetched;
    if (finishes) fetch(args, first_row, column, fetched);
    const float scale = bits < 16 && !has_groups && finishes ? params.scales[column] * level_scale
                        : has_ends                           ? 1.0f / 15
                                                             : level_scale;

    TileSums sums[tiles] = {};
#pragma unroll 1
    for (int step = warp; step < steps; step += warps) {
      const auto for_each_tile = [&](const auto& multiply_tile) {
#pragma unroll
        for (int tile = 0; tile < tiles; ++tile) {
          wait_for_warps_copies<slots - 1>();
          if (pass + tile * tile_columns < end) multiply_tile(sums[tile], ring + slot * slot_bytes);
          __syncwarp();
          fill_slot(ring + slot * slot_bytes, params, cursor);
          if (++slot == slots) slot = 0;
        }
      };
      if constexpr (is_one_row) {
        const OneRow x(a, step);
        for_each_tile([&](TileSums& own, const u8* weights) { multiply_one_row(own[0], weights, x); });
      } else {
        Activations x[row_tiles];
#pragma unroll
        for (int i = 0; i < row_tiles; ++i)
          x[i].read(a + (8 * i + lane / 4) * a_stride, step, 8 * i + lane / 4 < params.rows);
        for_each_tile([&](TileSums& own, const u8* weights) {
          bits == 16 ? multiply_halves(own, weights, x) : multiply_codes(own, weights, x);
        });
      }
    }
#pragma unroll
    for (int i = 0; is_one_row && i < 2 * tiles; ++i) {
      float& sum = sums[i / 2][0][i % 2 * 2];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
    }

    if (pass > first) synchronize_workers();
#pragma unroll
    for (int i = 0; i < tiles * row_tiles * 4; ++i) {
      const int tile = i / (4 * row_tiles), row = i / 4 % row_tiles * 8 + lane % 4 * 2 + i % 2;
      if (row < params.rows)
        partials[(row * warps + warp) * pass_columns + tile * tile_columns + i / 2 % 2 * 8 + lane / 4] =
            sums[tile][i / 4 % row_tiles][i % 4];
    }
    synchronize_workers();
#pragma unroll 1
    for (int row = first_row; finishes && row < params.rows; row += rows_at_once) {
      if (row > first_row) fetch(args, row, column, fetched);
      float sum = 0;
#pragma unroll
      for (int other = 0; other < warps; ++other)
        sum += partials[(row * warps + other) * pass_columns + column - pass];
      sum *= scale;
      if constexpr (bits < 16)
        sum = mended(sum, params, a + row * a_stride,
                     reinterpret_cast<const u32*>(static_cast<const u8*>(params.weights)), column);
      finish(args, row, column, fetched, &sum);
    }
  }
}
