// Attention in float32 arithmetic, for any dtype and head size. Four threads share a query, each holding
// every fourth group of four elements.
#include "attention.cuh"

constexpr int block_queries = 32;
constexpr int tile_keys = 16;
constexpr int head_groups = (head_size + 15) / 16;
constexpr int value_groups = (value_size + 15) / 16;

template <int Size, int Padded>
__forceinline__ void load_tile(float (&tile)[tile_keys][Padded], const Stored<T>* from, i64 stride,
                               int rows) {
#pragma unroll
  for (int i = threadIdx.x; i < tile_keys * Padded; i += 4 * block_queries) {
    const int row = i / Padded, column = i % Padded;
    tile[row][column] = row < rows && column < Size ? from_stored<T>(from[row * stride + column]) : 0;
  }
}

extern "C" __global__ void __launch_bounds__(4 * block_queries) kernel(const Attention in) {
  __shared__ __align__(16) float keys[tile_keys][head_groups * 16];
  __shared__ __align__(16) float values[tile_keys][value_groups * 16];
  const int blocks = (in.queries + block_queries - 1) / block_queries;
  const int first_query = blockIdx.x % blocks * block_queries;
  const int batch = blockIdx.x / blocks / in.heads, head = blockIdx.x / blocks % in.heads;
  const int query = min(first_query + int(threadIdx.x) / 4, in.queries - 1);
  const int part = threadIdx.x % 4 * 4;
  const float* bias = in.bias.of_head<float>(batch, head);
  wait_for_earlier_kernels();

  float q[head_groups * 4];
#pragma unroll
  for (int i = 0; i < head_groups * 4; ++i) {
    const int column = i / 4 * 16 + part + i % 4;
    q[i] = column < head_size
               ? from_stored<T>(in.q.of_head<Stored<T>>(batch, head)[query * in.q.row_stride + column])
               : 0;
  }
  float sums[value_groups * 4] = {};
  float largest = minus_infinity(), total = 0;
  for (int first = 0; first < in.keys; first += tile_keys) {
    const bool is_future = causal && first >= first_query + block_queries + in.causal_offset;
    if (__syncthreads_and(is_future && may_skip_future(in, largest))) break;
    load_tile<head_size>(keys, in.k.of_head<Stored<T>>(batch, head) + first * in.k.row_stride,
                         in.k.row_stride, in.keys - first);
    load_tile<value_size>(values, in.v.of_head<Stored<T>>(batch, head) + first * in.v.row_stride,
                          in.v.row_stride, in.keys - first);
    __syncthreads();

    float scores[tile_keys];
    const float earlier = largest;
#pragma unroll
    for (int key = 0; key < tile_keys; ++key) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < head_groups * 4; ++i) dot = fmaf(q[i], keys[key][i / 4 * 16 + part + i % 4], dot);
      dot += __shfl_xor_sync(~0u, dot, 1);
      dot += __shfl_xor_sync(~0u, dot, 2);
      scores[key] = fmaf(dot, in.scale, bias_at(in, bias, query, first + key));
      largest = fmaxf(largest, scores[key]);
    }
    const float rescale = __expf(earlier - shift_for(largest));
    total *= rescale;
#pragma unroll
    for (float& sum : sums) sum *= rescale;
#pragma unroll
    for (int key = 0; key < tile_keys; ++key) {
      const float weight = __expf(scores[key] - shift_for(largest));
      total += weight;
#pragma unroll
      for (int i = 0; i < value_groups * 4; ++i)
        sums[i] = fmaf(weight, values[key][i / 4 * 16 + part + i % 4], sums[i]);
    }
  }
  if (first_query + threadIdx.x / 4 >= in.queries) return;
  Stored<T>* result = in.result.of_head<Stored<T>>(batch, head) + query * in.result.row_stride;
#pragma unroll
  for (int i = 0; i < value_groups * 4; ++i) {
    const int column = i / 4 * 16 + part + i % 4;
    if (column < value_size) store<T>(result + column, normalised(sums[i], total, 1 / total));
  }
}
