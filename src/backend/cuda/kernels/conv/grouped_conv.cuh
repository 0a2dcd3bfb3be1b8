// Implicit-GEMM convolution of 16-bit floats in narrow groups, with mma.sync.
//
// Tiles: a warp takes 32 pixels by up to 32 filters of one group. Neighbouring warps take neighbouring
// groups. Pipeline: none. A group has too few channels for a copy to pay, so each thread loads its operands
// through L1, in runs of `chunk` channels; the depth is taken in whichever order that gives.
//
// The includer defines T, groups, group_channels, group_filters, chunk, filter_tiles (of 8), the window's
// window_size, window_strides and window_dilations, and an epilogue.
#include "backend/cuda/kernels/conv/grouped_params.hpp"
#include "backend/cuda/kernels/mma_sync.cuh"

constexpr int thread_pixels = GroupedConvParams::warp_pixels / 8;
constexpr int warp_filters = 8 * filter_tiles,
              group_warps = (group_filters + warp_filters - 1) / warp_filters;
constexpr int tap_chunks = group_channels / chunk,
              chunks = window_size.x * window_size.y * window_size.z * tap_chunks;

// Where a pixel's window starts.
struct Corner {
  int x, y, z;
  Index offset;

  __forceinline__ void place(const GroupedConvParams& params, Index pixel) {
    const Index line = index_quotient(pixel, params.output[0]),
                plane = index_quotient(line, params.output[1]);
    const Index image = is_volume ? index_quotient(plane, params.output[2]) : plane;
    x = int(pixel - line * params.output[0]) * window_strides.x - params.padding[0];
    y = int(line - plane * params.output[1]) * window_strides.y - params.padding[1];
    z = is_volume ? int(plane - image * params.output[2]) * window_strides.z - params.padding[2] : 0;
    offset = ((image * params.input[2] + z) * params.input[1] + y) * params.input[0] + x;
  }
};

extern "C" __global__ void __launch_bounds__(GroupedConvParams::threads, 4)
    kernel(const __grid_constant__ GroupedConvParams params, const __grid_constant__ Arguments args) {
  const u32 quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const Index warp =
      block_number<Index>(args.position) * (GroupedConvParams::threads / 32) + threadIdx.x / 32;
  const Index first_pixel =
      index_quotient(warp, groups * group_warps) * GroupedConvParams::warp_pixels + quad;
  const u32 share = index_remainder(warp, groups * group_warps);
  const int group = share / group_warps, first_filter = share % group_warps * warp_filters;
  Corner corners[thread_pixels];
#pragma unroll
  for (int i = 0; i < thread_pixels; ++i)
    corners[i].place(params, min(first_pixel + 8 * i, Index(params.pixels - 1)));
  // The filters are dealt out so that a thread's sums are of neighbouring ones.
  const u16* filters[filter_tiles];
#pragma unroll
  for (int tile = 0; tile < filter_tiles; ++tile) {
    const int filter =
        min(first_filter + int(quad / 2 * filter_tiles + tile) * 2 + int(quad % 2), group_filters - 1);
    filters[tile] =
        static_cast<const u16*>(params.filters) + i64(group * group_filters + filter) * (chunks * chunk);
  }
  const u16* const x = static_cast<const u16*>(params.x) + group * group_channels;
  wait_for_earlier_kernels();

  float sums[thread_pixels / 2][filter_tiles][4] = {};
#pragma unroll(chunks <= 36 ? 9 : 3)
  for (int first = 0; first < chunks; first += 4) {
    const u32 at = first + member, tap = at / tap_chunks;
    const bool exists = chunks % 4 == 0 || at < chunks;
    const int dx = tap % window_size.x * window_dilations.x,
              dy = tap / window_size.x % window_size.y * window_dilations.y;
    const int dz = is_volume ? tap / (window_size.x * window_size.y) * window_dilations.z : 0;
    const Index shift = (Index(dz) * params.input[1] + dy) * params.input[0] + dx;
    u32 pixels[thread_pixels][chunk / 2], weights[filter_tiles][chunk / 2];
#pragma unroll
    for (int i = 0; i < thread_pixels; ++i) {
      const Corner& corner = corners[i];
      const bool is_seen = exists && is_inside(corner.x + dx, params.input[0]) &&
                           is_inside(corner.y + dy, params.input[1]) &&
                           (!is_volume || is_inside(corner.z + dz, params.input[2]));
      const auto pack = load<T, chunk>(
          x + ((corner.offset + shift) * (groups * group_channels) + Index(at % tap_chunks * chunk)),
          is_seen);
      memcpy(pixels[i], pack.words, 2 * chunk);
    }
#pragma unroll
    for (int tile = 0; tile < filter_tiles; ++tile) {
      const auto pack = load<T, chunk>(filters[tile] + at * chunk, exists);
      memcpy(weights[tile], pack.words, 2 * chunk);
    }
#pragma unroll
    for (int word = 0; word < chunk / 2; word += 2) {
#pragma unroll
      for (int i = 0; i < thread_pixels; i += 2) {
        const u32 a[] = {pixels[i][word], pixels[i + 1][word], pixels[i][word + 1], pixels[i + 1][word + 1]};
#pragma unroll
        for (int tile = 0; tile < filter_tiles; ++tile)
          multiply(sums[i / 2][tile], a, weights[tile][word], weights[tile][word + 1]);
      }
    }
  }

#pragma unroll
  for (int first = 0; first < 2 * filter_tiles; first += lanes) {
    const int filter = first_filter + member * 2 * filter_tiles + first;
    if (filter >= group_filters) break;
    const u32 column = u32(group * group_filters + filter) / lanes;
    Fetched fetched[thread_pixels];
#pragma unroll
    for (int i = 0; i < thread_pixels; ++i)
      fetch(args, min(first_pixel + 8 * i, Index(params.pixels - 1)), column, fetched[i]);
#pragma unroll
    for (int i = 0; i < thread_pixels; ++i) {
      float values[lanes];
#pragma unroll
      for (int j = 0; j < lanes; ++j) values[j] = sums[i / 2][(first + j) / 2][i % 2 * 2 + (first + j) % 2];
      if (first_pixel + 8 * i < params.pixels) finish(args, first_pixel + 8 * i, column, fetched[i], values);
    }
  }
}
