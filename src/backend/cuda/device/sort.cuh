// A stable sort of rows of integer keys. The first launch sorts tiles, and each later one merges pairs of
// sorted runs. In both, a thread finds its entry's place by counting those that come before it. The including
// source defines Key.
#pragma once

struct alignas(16) Entry {
  i64 key;
  i64 position;
};

struct Problem {
  const Key* keys;
  const Entry* from;
  Entry* to;       // null in the last launch
  i64* positions;  // [rows, count]
  i64 length;
  i64 count;
  i64 run;  // the length of the sorted runs; 0 in the first launch
};

extern "C" __global__ void __launch_bounds__(1024) kernel(const Problem problem) {
  wait_for_earlier_kernels();
  const i64 tiles = (problem.length + blockDim.x - 1) / blockDim.x;
  const i64 row = blockIdx.x / tiles;
  const i64 tile_start = blockIdx.x % tiles * blockDim.x;
  const i64 own = tile_start + threadIdx.x;
  const bool is_inside = own < problem.length;
  Entry entry{0, own};
  i64 place = tile_start;
  if (problem.run == 0) {
    __shared__ Key keys[1024];
    const Key key = is_inside ? problem.keys[row * problem.length + own] : 0;
    keys[threadIdx.x] = entry.key = key;
    __syncthreads();
    const int size = problem.length - tile_start < blockDim.x ? problem.length - tile_start : blockDim.x;
    int before = 0;
    for (int i = 0; i < size; ++i) before += keys[i] < key || (keys[i] == key && i < threadIdx.x);
    place += before;
  } else if (is_inside) {
    const Entry* entries = problem.from + row * problem.length;
    entry = entries[own];
    const bool is_second = own / problem.run % 2 == 1;
    const i64 other = (own / problem.run ^ 1) * problem.run;
    i64 low = other;
    i64 high = other + problem.run < problem.length ? other + problem.run : problem.length;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (entries[middle].key < entry.key || (is_second && entries[middle].key == entry.key)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place = own - (is_second ? problem.run : 0) + low - other;
  }
  if (!is_inside) return;
  if (problem.to != nullptr) {
    problem.to[row * problem.length + place] = entry;
  } else if (place < problem.count) {
    problem.positions[row * problem.count + place] = entry.position;
  }
}
