// GEMM and implicit-GEMM convolution for 16-bit floats or TF32, with mma.sync and cp.async.
//
// Tiles: 32 to 128 rows by 32 to 128 columns, 128 bytes deep in each step. Warps share a tile by rows, by
// columns, and in small tiles by depth (sliced-K), which they then sum through shared memory in a fixed
// order. Pipeline: all threads copy into a ring of 3 to 8 swizzled stages, with one barrier for each step.
// The generated epilogue runs from registers.
//
// The includer defines T, is_conv, tile_rows, tile_columns, warps_down, warps_across, warps_deep, stages, and
// the epilogue: lanes (8, 4 or 1), Fetched, fetch() and finish().
#include "backend/cuda/kernels/async_copy.cuh"
#include "backend/cuda/kernels/matmul/mma_gemm_params.hpp"
#include "backend/cuda/kernels/mma_sync.cuh"

constexpr int threads = 32 * warps_down * warps_across * warps_deep;
constexpr int warp_rows = tile_rows / warps_down, warp_columns = tile_columns / warps_across;
constexpr int stage_bytes = (tile_rows + tile_columns) * 128;
constexpr int step_depth = 128 / sizeof(Stored<T>);
// The neighbouring columns that a thread gets. Otherwise they are as the MMA gives them, in pairs.
constexpr int column_run = lanes == 1 ? 2 : same<T, float> ? 4 : 8;

// A pack is a thread's 8 sums in one row and one group of 32 columns.
using Sums = float[warp_rows / 16][warp_columns / 8][4];
constexpr int row_packs = warp_columns / 32, packs = warp_rows / 8 * row_packs,
              own_packs = packs / warps_deep;

__forceinline__ float& element(Sums& sums, int pack, int i) {
  const int eighth = pack / row_packs;
  return sums[eighth / 2][pack % row_packs * 4 + i / 2][eighth % 2 * 2 + i % 2];
}

__forceinline__ int column_in_group(u32 quad, u32 i) {
  return (i / column_run * 4 + quad) * column_run + i % column_run;
}

// Of a stage's 16 bytes, counted in rows of 8 of them.
__forceinline__ u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// A thread copies the same 16 bytes of every few rows.
struct Copier {
  static constexpr int apart = threads / 8, a_copies = tile_rows / apart, b_copies = tile_columns / apart;

  const MmaGemmParams& params;
  int at = threadIdx.x % 8 * (step_depth / 8);  // along the depth
  int channel = at, tap_y = 0, tap_x = 0;
  const Stored<T>*a[a_copies], *b[b_copies];
  int top[a_copies], left[a_copies];
  int rows_left, columns_left;  // those past the end are zeros

  __forceinline__ Copier(const MmaGemmParams& given, int first_row, int first_column) : params(given) {
    rows_left = params.rows - first_row - int(threadIdx.x) / 8;
    columns_left = params.columns - first_column;
#pragma unroll
    for (int i = 0; i < a_copies; ++i) {
      const u32 row = first_row + threadIdx.x / 8 + i * apart;
      i64 offset = row * params.row_stride;
      if constexpr (is_conv) {
        const u32 line = row / params.output[1], image = line / params.output[0];
        top[i] = int(line - image * params.output[0]) * params.strides[0] - params.padding[0];
        left[i] = int(row - line * params.output[1]) * params.strides[1] - params.padding[1];
        offset = ((i64(image) * params.input[0] + top[i]) * params.input[1] + left[i]) * params.channels;
      }
      a[i] = static_cast<const Stored<T>*>(params.a) + offset;
    }
#pragma unroll
    for (int i = 0; i < b_copies; ++i)
      b[i] = static_cast<const Stored<T>*>(params.weights) + i64(first_column + column_of(i)) * params.depth;
  }

  // Place 8t + 2q + e of a group of 32 takes the column of thread q's element 2t + e.
  static __forceinline__ int column_of(int copy) {
    const int place = threadIdx.x / 8 + copy * apart;
    return (place & ~31) + column_in_group(place >> 1 & 3, (place >> 2 & 6) | (place & 1));
  }

  __forceinline__ void copy_step(u8* stage) {
    u8* const to = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const bool exists = at < params.depth;
    for (; is_conv && channel >= params.channels; channel -= params.channels) {
      if (++tap_x == params.window_width) tap_x = 0, ++tap_y;
    }
    const int y = tap_y * params.dilations[0], x = tap_x * params.dilations[1];
    const i64 offset = is_conv ? (i64(y) * params.input[1] + x) * params.channels + channel : at;
#pragma unroll
    for (int i = 0; i < a_copies; ++i) {
      const bool is_padding =
          is_conv && !(is_inside(top[i] + y, params.input[0]) && is_inside(left[i] + x, params.input[1]));
      start_async_copy<16>(to + i * apart * 128, a[i] + offset,
                           exists && i * apart < rows_left && !is_padding);
    }
#pragma unroll
    for (int i = 0; i < b_copies; ++i)
      start_async_copy<16>(to + (tile_rows + i * apart) * 128, b[i] + at,
                           exists && column_of(i) < columns_left);
    at += step_depth, channel += step_depth;
  }
};

// A warp's operands for a quarter of a step's depth. `row` and `column` are where its part starts in the
// tile.
struct Fragments {
  u32 a[warp_rows / 16][4], b[warp_columns / 16][4];

  __forceinline__ void load(u32 stage, int row, int column, int quarter) {
    const int lane = threadIdx.x % 32, chunk = 2 * quarter;
#pragma unroll
    for (int i = 0; i < warp_rows / 16; ++i)
      load_matrices<false>(a[i], stage + (row + 16 * i) * 128 + swizzled(lane % 16, chunk + lane / 16));
#pragma unroll
    for (int j = 0; j < warp_columns / 16; ++j) {
      load_matrices<false>(b[j], stage + (tile_rows + column + 16 * j) * 128 +
                                     swizzled(lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2));
    }
    if constexpr (same<T, float>) {
#pragma unroll
      for (auto& words : a) round_to_tf32(words);
#pragma unroll
      for (auto& words : b) round_to_tf32(words);
    }
  }
  __forceinline__ void multiply_into(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < warp_rows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < warp_columns / 8; ++j)
        multiply(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }
};

// The epilogue of a warp's share of its packs.
struct Finisher {
  static constexpr int parts = 8 / lanes;

  const Arguments& args;
  const MmaGemmParams& params;
  int row, column, first_pack;
  Fetched fetched[own_packs][parts];

  __forceinline__ int row_of(int own) const {
    return row + (first_pack + own) / row_packs * 8 + threadIdx.x % 32 / 4;
  }
  __forceinline__ int column_of(int own, int part) const {
    return column + (first_pack + own) % row_packs * 32 + column_in_group(threadIdx.x % 4, part * lanes);
  }
  __forceinline__ void fetch_all() {
#pragma unroll
    for (int i = 0; i < own_packs * parts; ++i) {
      fetch(args, min(row_of(i / parts), params.rows - 1),
            u32(min(column_of(i / parts, i % parts), params.columns - lanes)) / lanes,
            fetched[i / parts][i % parts]);
    }
  }
  __forceinline__ void finish_pack(int own, const float* values) const {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if (const int at = column_of(own, part); row_of(own) < params.rows && at < params.columns)
        finish(args, row_of(own), u32(at) / lanes, fetched[own][part], values + part * lanes);
    }
  }
};

extern "C" __global__ void __launch_bounds__(threads)
    kernel(const __grid_constant__ MmaGemmParams params, const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) u8 ring[];
  // Tiles are numbered across the smaller operand first, which stays in L2.
  const bool rows_first = params.rows < params.columns;
  const u32 across = rows_first ? (params.rows + tile_rows - 1) / tile_rows
                                : (params.columns + tile_columns - 1) / tile_columns;
  const u32 block = block_number<u32>(args.position), minor = block % across, major = block / across;
  const int first_row = (rows_first ? minor : major) * tile_rows,
            first_column = (rows_first ? major : minor) * tile_columns;
  const int warp = threadIdx.x / 32, slice = warp % warps_deep,
            steps = (params.depth + step_depth - 1) / step_depth;
  const int row = warp / warps_deep / warps_across * warp_rows,
            column = warp / warps_deep % warps_across * warp_columns;

  Copier copier(params, first_row, first_column);
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int step = 0; step < stages - 1; ++step) {
    if (step < steps) copier.copy_step(ring + step * stage_bytes);
    end_copy_group();
  }
  Finisher finisher{args, params, first_row + row, first_column + column, slice * own_packs};
  constexpr bool fetches_early = sizeof finisher.fetched <= 160;
  if (fetches_early) finisher.fetch_all();
  for (int byte = threadIdx.x * 128; byte < params.next_bytes; byte += threads * 128)
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(params.next_weights + i64(blockIdx.x) * params.next_bytes + byte));

  Sums sums = {};
#pragma unroll 1
  for (int step = 0, stage = 0, vacant = stages - 1; step < steps; ++step) {
    wait_for_warps_copies<stages - 2>();
    __syncthreads();
    const u32 address = u32(__cvta_generic_to_shared(ring)) + stage * stage_bytes;
    Fragments fragments;
    fragments.load(address, row, column, slice);
    if (step + stages - 1 < steps) copier.copy_step(ring + vacant * stage_bytes);
    end_copy_group();
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter += warps_deep) {
      if (quarter > 0) fragments.load(address, row, column, slice + quarter);
      fragments.multiply_into(sums);
    }
    vacant = stage, stage = stage + 1 == stages ? 0 : stage + 1;
  }
  if (!fetches_early) finisher.fetch_all();

  const auto partials = reinterpret_cast<float(*)[packs][8][32]>(ring);  // for each warp
  if constexpr (warps_deep > 1) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8 * packs; ++i)
      partials[warp][i / 8][i % 8][threadIdx.x % 32] = element(sums, i / 8, i % 8);
    __syncthreads();
  }
#pragma unroll
  for (int own = 0; own < own_packs; ++own) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = warps_deep > 1 ? 0 : element(sums, own, i);
#pragma unroll
      for (int other = 0; warps_deep > 1 && other < warps_deep; ++other)
        values[i] += partials[warp - slice + other][slice * own_packs + own][i][threadIdx.x % 32];
    }
    finisher.finish_pack(own, values);
  }
}
