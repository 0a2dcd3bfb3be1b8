// Top-k by radix select, with a block of up to 1024 threads for each row. Histograms narrow the range that
// holds the k-th key, a compaction keeps the winners, and a bitonic network sorts them.
//
// A long row is read only once, by group_minima.cuh. Its k least keys all lie in the k groups of least
// minima, since any other key comes after those k minima. So the block selects among the minima, and then
// among the keys of the chosen groups: about sqrt(length * k) each time, whatever the data. The including
// source defines Key.
#pragma once

#include "backend/cuda/kernels/scan/block_scan.cuh"
#include "backend/cuda/kernels/sort/ordered_bits.cuh"
#include "backend/cuda/kernels/sort/top_k_params.hpp"

using Bits = decltype(ordered_bits(Key()));

// Each warp takes a run of the keys, and all of its lanes call visit(index, key, is_present) together.
template <class KeyAt, class Visit>
__forceinline__ void for_each_key(u32 size, KeyAt key_at, Visit visit) {
  constexpr int depth = 4;
  const u32 run = (size + blockDim.x - 1) / blockDim.x * 32;
  const u32 start = threadIdx.x / 32 * run;
  const u32 end = min(start + run, size);
#pragma unroll 1
  for (u32 first = start; first < end; first += 32 * depth) {
    const u32 own = first + threadIdx.x % 32;
    Bits keys[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) keys[i] = key_at(min(own + 32 * i, end - 1));
#pragma unroll
    for (int i = 0; i < depth; ++i) visit(own + 32 * i, keys[i], own + 32 * i < end);
  }
}

// The winners are the keys below `low`, and the first `wanted` of those in [low, high].
struct Cut {
  Bits low, high;
  u32 wanted;
};

template <class KeyAt>
__forceinline__ Cut find_cut(u32 size, u32 count, u32* bins, KeyAt key_at) {
  Cut cut{~Bits(0), 0, count};
  for_each_key(size, key_at, [&](u32, Bits key, bool) {
    cut.low = min(cut.low, key);
    cut.high = max(cut.high, key);
  });
  cut.low = block_minimum(cut.low);
  cut.high = block_maximum(cut.high);
  __shared__ u32 found_bin, found_wanted, found_size;
  u32* const own_bins = bins + threadIdx.x * select_bins;
  while (cut.low < cut.high) {
    const int shift = max(bit_width(cut.high - cut.low) - bit_width(blockDim.x * select_bins - 1), 0);
    for (int i = 0; i < select_bins; ++i) own_bins[i] = 0;
    __syncthreads();
    for_each_key(size, key_at, [&](u32, Bits key, bool is_present) {
      if (is_present && key >= cut.low && key <= cut.high) atomicAdd(&bins[(key - cut.low) >> shift], 1);
    });
    __syncthreads();
    u32 total = 0;
    for (int i = 0; i < select_bins; ++i) total += own_bins[i];
    u32 before = sum_before(total);
    for (int i = 0; i < select_bins; before += own_bins[i++]) {
      if (before >= cut.wanted || before + own_bins[i] < cut.wanted) continue;
      found_bin = threadIdx.x * select_bins + i;
      found_wanted = cut.wanted - before;
      found_size = own_bins[i];
    }
    __syncthreads();
    cut.low += Bits(found_bin) << shift;
    cut.high = cut.low + min(cut.high - cut.low, (Bits(1) << shift) - 1);
    cut.wanted = found_wanted;
    if (found_size == cut.wanted) break;
  }
  return cut;
}

// Calls keep(place, index, key) for the `count` least keys, whose places follow their indices.
template <class KeyAt, class Keep>
__forceinline__ void select_least(u32 size, u32 count, u32* bins, KeyAt key_at, Keep keep) {
  const Cut cut = find_cut(size, count, bins, key_at);
  u64 counts = 0;  // of those below the cut, and in the high half of those on it
  for_each_key(size, key_at, [&](u32, Bits key, bool is_present) {
    if (is_present && key <= cut.high) counts += key < cut.low ? 1 : 1ull << 32;
  });
  counts = __shfl_sync(~0u, sum_before(counts), 0);
  u32 below = u32(counts), level = u32(counts >> 32);
  const u32 earlier_lanes = (1u << threadIdx.x % 32) - 1;
  for_each_key(size, key_at, [&](u32 index, Bits key, bool is_present) {
    const bool is_below = is_present && key < cut.low;
    const bool is_level = is_present && !is_below && key <= cut.high;
    const u32 lanes_below = __ballot_sync(~0u, is_below), lanes_level = __ballot_sync(~0u, is_level);
    const u32 ties = level + __popc(lanes_level & earlier_lanes);
    if (is_below || (is_level && ties < cut.wanted))
      keep(below + __popc(lanes_below & earlier_lanes) + min(ties, cut.wanted), index, key);
    below += __popc(lanes_below);
    level += __popc(lanes_level);
  });
  __syncthreads();
}

// Each merge starts by folding its run in two. So every exchange leaves the lesser in front, and the places
// past the end need not exist.
__forceinline__ void sort_winners(Bits* keys, u32* positions, u32 count) {
  for (u32 half = 1; half < count; half *= 2) {
    for (u32 gap = half; gap > 0; gap /= 2) {
      for (u32 pair = threadIdx.x;; pair += blockDim.x) {
        const u32 front = 2 * pair - (pair & (gap - 1)), back = front ^ (gap == half ? 2 * gap - 1 : gap);
        if (front >= count) break;
        if (back >= count) continue;
        const Bits first = keys[front], second = keys[back];
        const u32 firsts = positions[front], seconds = positions[back];
        if (first < second || (first == second && firsts < seconds)) continue;
        keys[front] = second, keys[back] = first;
        positions[front] = seconds, positions[back] = firsts;
      }
      __syncthreads();
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024) kernel(const TopKParams<Key> params) {
  wait_for_earlier_kernels();
  const u32 count = params.count, bits = params.group_bits;
  extern __shared__ __align__(16) u32 bins[];
  Bits* const winners = reinterpret_cast<Bits*>(bins + blockDim.x * select_bins);
  u32* const positions = reinterpret_cast<u32*>(winners + count);
  u32* const groups = positions + count;

  u32 size = params.length;
  if (bits > 0) {
    const Key* minima = params.minima + i64(blockIdx.x) * params.groups;
    select_least(
        params.groups, count, bins, [&](u32 i) { return ordered_bits(minima[i]); },
        [&](u32 place, u32 group, Bits) { groups[place] = group; });
    // Only the last can be short.
    size = ((count - 1) << bits) + min(1u << bits, params.length - (groups[count - 1] << bits));
  }
  const Key* keys = params.keys + i64(blockIdx.x) * params.length;
  const auto position_of = [&](u32 i) {
    return bits > 0 ? groups[i >> bits] << bits | (i & ((1u << bits) - 1)) : i;
  };
  select_least(
      size, count, bins, [&](u32 i) { return ordered_bits(keys[position_of(i)]); },
      [&](u32 place, u32 i, Bits key) {
        winners[place] = key;
        positions[place] = position_of(i);
      });

  sort_winners(winners, positions, count);
  for (u32 i = threadIdx.x; i < count; i += blockDim.x)
    params.positions[i64(blockIdx.x) * count + i] = positions[i];
}
