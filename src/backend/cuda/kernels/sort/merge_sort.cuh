// Stable merge sort of rows of integer keys. The first launch sorts tiles of 1024, and each later one merges
// pairs of sorted runs. In both, a thread finds its entry's place by counting those that come before it. The
// including source defines Key.
#pragma once

#include "backend/cuda/kernels/sort/sort_params.hpp"

// A thread keeps its key, and follows its place through runs of 32, 64 and so on.
__forceinline__ int place_in_tile(Key key, int size) {
  __shared__ Key keys[2][1024];
  const int own = threadIdx.x, first = own / 32 * 32;
  keys[0][own] = key;
  __syncwarp();
  int place = first;
  for (int i = first; i < min(first + 32, size); ++i)
    place += keys[0][i] < key || (keys[0][i] == key && i < own);
  for (int run = 32, turn = 1; run < size; run *= 2, turn ^= 1) {
    if (own < size) keys[turn][place] = key;
    __syncthreads();
    const bool is_second = (own & run) != 0;
    const int other = (own & -run) ^ run;
    int low = other;
    for (int high = min(other + run, size); low < high;) {
      const int middle = (low + high) / 2;
      if (keys[turn][middle] < key || (is_second && keys[turn][middle] == key)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low - other - (is_second ? run : 0);
  }
  return place;
}

extern "C" __global__ void __launch_bounds__(1024) kernel(const SortParams<Key> params) {
  wait_for_earlier_kernels();
  const i64 tiles = (params.length + blockDim.x - 1) / blockDim.x;
  const i64 row = blockIdx.x / tiles;
  const i64 tile_start = blockIdx.x % tiles * blockDim.x;
  const i64 own = tile_start + threadIdx.x;
  const bool is_inside = own < params.length;
  SortEntry entry{0, own};
  i64 place = tile_start;
  if (params.run == 0) {
    const int size = params.length - tile_start < blockDim.x ? params.length - tile_start : blockDim.x;
    entry.key = is_inside ? params.keys[row * params.length + own] : 0;
    place += place_in_tile(entry.key, size);
  } else if (is_inside) {
    const SortEntry* entries = params.from + row * params.length;
    entry = entries[own];
    const bool is_second = own / params.run % 2 == 1;
    const i64 other = (own / params.run ^ 1) * params.run;
    i64 low = other;
    i64 high = other + params.run < params.length ? other + params.run : params.length;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (entries[middle].key < entry.key || (is_second && entries[middle].key == entry.key)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place = own - (is_second ? params.run : 0) + low - other;
  }
  if (!is_inside) return;
  if (params.to != nullptr) {
    params.to[row * params.length + place] = entry;
  } else if (place < params.count) {
    params.positions[row * params.count + place] = entry.position;
  }
}
