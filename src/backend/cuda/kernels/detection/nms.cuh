// Greedy non-maximum suppression of sorted candidates, with a block for each list.
//
// Tiles: a candidate for each thread. All meet the boxes that earlier tiles kept. Then the warps take turns:
// one settles its own 32 among themselves, and the later ones meet those that it kept. It ends once the
// result is full, so the work is at most the candidates seen times the boxes kept. Pipeline: none.
#include "backend/cuda/codegen/scalar.cuh"
#include "backend/cuda/kernels/detection/nms_params.hpp"

// As std::min and std::max, which give their first argument beside a NaN.
__forceinline__ float lesser(float a, float b) { return b < a ? b : a; }
__forceinline__ float greater(float a, float b) { return a < b ? b : a; }

// It rounds as ir/box.hpp does.
struct alignas(16) Candidate {
  float top, left, bottom, right;
  i64 group;
  float area;

  __forceinline__ void load(const NmsParams& params, i64 box) {
    box += blockIdx.x / params.lists_in_set * params.count;
    const float* corners = params.corners + 4 * box;
    top = lesser(corners[0], corners[2]), bottom = greater(corners[0], corners[2]);
    left = lesser(corners[1], corners[3]), right = greater(corners[1], corners[3]);
    area = __fmul_rn(bottom - top, right - left);
    group = params.groups != nullptr ? params.groups[box] : 0;
  }

  __forceinline__ bool is_hidden_by(const Candidate& better, float overlap) const {
    if (group != better.group) return false;
    const float height = lesser(bottom, better.bottom) - greater(top, better.top);
    const float width = lesser(right, better.right) - greater(left, better.left);
    if (height <= 0 || width <= 0) return 0 > overlap;
    const float shared = __fmul_rn(height, width);
    return __fdiv_rn(shared, area + better.area - shared) > overlap;
  }

  __forceinline__ bool outlasts(const Candidate* better, int count, float overlap) const {
    bool is_hidden = false;
#pragma unroll 4
    for (int i = 0; i < count; ++i) is_hidden |= is_hidden_by(better[i], overlap);
    return !is_hidden;
  }
};

// The lanes to keep, of those that are alive. `hiders` are the earlier lanes that would remove this one. Each
// round settles at least one more lane.
__forceinline__ u32 settle(bool is_alive, u32 hiders) {
  u32 kept = __ballot_sync(~0u, is_alive);
  for (u32 before = 0; kept != before;) {
    before = kept;
    kept = __ballot_sync(~0u, is_alive && (hiders & before) == 0);
  }
  return kept;
}

extern "C" __global__ void __launch_bounds__(NmsParams::most_threads) kernel(const NmsParams params) {
  __shared__ Candidate tile[NmsParams::most_threads];
  __shared__ int kept_by_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int* const keys = params.keys + blockIdx.x * params.count;
  const i64* const order = params.order + blockIdx.x * params.count;
  int* const kept = params.kept + blockIdx.x * params.room;
  wait_for_earlier_kernels();
  const float overlap = *params.overlap;

  i64 total = 0;
  for (i64 first = 0; first < params.count && total < params.room; first += blockDim.x) {
    const i64 box = order[min(first + threadIdx.x, params.count - 1)];
    bool is_alive = first + threadIdx.x < params.count && keys[box] != 0x7fffffff;
    // Those that take part come first.
    const int present = __syncthreads_count(is_alive);
    if (present == 0) break;
    Candidate own;
    own.load(params, box);
    for (i64 start = 0; start < total; start += blockDim.x) {
      if (start + threadIdx.x < total) tile[threadIdx.x].load(params, kept[start + threadIdx.x]);
      __syncthreads();
      const int count = min(total - start, i64(blockDim.x));
      for (int i = 0; i < count && is_alive; i += 32)
        is_alive = own.outlasts(tile + i, min(count - i, 32), overlap);
      __syncthreads();
    }

    Candidate* const warps_own = tile + 32 * warp;
    warps_own[lane] = own;
    __syncwarp();
    u32 hiders = 0;
    for (int i = 0; is_alive && i < lane; ++i) hiders |= u32(own.is_hidden_by(warps_own[i], overlap)) << i;
    __syncwarp();
    for (int turn = 0; 32 * turn < present && total < params.room; ++turn) {
      if (warp == turn) {
        const u32 lanes = settle(is_alive, hiders);
        if (const int place = __popc(lanes & ((1u << lane) - 1)); lanes >> lane & 1) {
          warps_own[place] = own;
          if (total + place < params.room) kept[total + place] = int(box);
        }
        if (lane == 0) kept_by_warp[turn] = __popc(lanes);
      }
      __syncthreads();
      total += kept_by_warp[turn];
      if (warp > turn && is_alive) is_alive = own.outlasts(tile + 32 * turn, kept_by_warp[turn], overlap);
    }
  }
  for (i64 place = total + threadIdx.x; place < params.room; place += blockDim.x) kept[place] = -1;
}
