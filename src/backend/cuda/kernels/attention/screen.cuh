// Looks over the keys and values before an attention with hidden keys. A NaN survives a weight of zero, and a
// mask that is added, so those may be skipped only if there is none. Each block leaves one flag.
#include "backend/cuda/kernels/attention/attention.cuh"

template <int Size>
__forceinline__ bool has_unusual(const AttentionParams& in, const AttentionOperand& operand, int batches) {
  constexpr int lanes = Size * sizeof(Stored<T>) % 16 == 0 ? 16 / sizeof(Stored<T>) : 1, packs = Size / lanes;
  const u32 heads = in.heads / operand.group;
  const u64 rows = u64(batches) * heads * in.keys;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, rows_at_once = gridDim.x * blockDim.x / packs;
  bool found = false;
#pragma unroll 4
  for (u64 row = thread / packs; row < rows; row += rows_at_once) {
    const u32 head = rows >> 32 ? row / in.keys : u32(row) / in.keys;
    const Stored<T>* from = of_head<Stored<T>>(operand, head / heads, head % heads * operand.group) +
                            (row - u64(head) * in.keys) * operand.row_stride;
    const auto pack = load<T, lanes>(from + thread % packs * lanes, true);
#pragma unroll
    for (int i = 0; i < lanes; ++i) found |= !(fabsf(pack.at(i)) < 1e14f);
  }
  return found;
}

extern "C" __global__ void __launch_bounds__(1024) kernel(const AttentionParams in, int batches) {
  wait_for_earlier_kernels();
  bool found = has_unusual<value_size>(in, in.v, batches);
  if constexpr (!future_replaces || has_tiles) found |= has_unusual<head_size>(in, in.k, batches);
  in.unusual[blockIdx.x] = __syncthreads_or(found) != 0;
}
