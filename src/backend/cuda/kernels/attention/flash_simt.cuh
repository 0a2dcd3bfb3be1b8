// Flash attention in float32 SIMT arithmetic, for any dtype and head size.
//
// Tiles: 16 to 64 queries by 16 to 64 keys, loaded in turn with no pipeline. Eight threads share
// `thread_queries` rows: each takes every eighth key of a tile's scores, then every eighth group of four
// columns of the result.
//
// The includer also defines thread_queries and tile_keys.
#include "backend/cuda/kernels/attention/attention.cuh"

constexpr int threads = 128;
constexpr int block_queries = threads / 8 * thread_queries;
constexpr int thread_keys = tile_keys / 8;
// Rows are measured in groups of four. An odd number of them puts neighbouring rows in different banks.
constexpr int head_groups = (head_size + 3) / 4, head_pitch = head_groups | 1;
constexpr int thread_groups = (value_size + 31) / 32, value_pitch = 8 * thread_groups;
constexpr int weight_pitch = tile_keys / 4 + 2;

struct Memory {
  float4 queries[block_queries][head_pitch];
  float4 keys[tile_keys][head_pitch];
  float4 values[tile_keys][value_pitch];
  float4 weights[block_queries][weight_pitch];
};

// Rows past `rows`, and columns past Size, become zeros.
template <int Size, int Groups, int Rows, int Pitch>
__forceinline__ void load_tile(float4 (&tile)[Rows][Pitch], const Stored<T>* from, i64 stride, int rows) {
#pragma unroll 8
  for (int first = 0; first < Rows * Groups; first += threads) {
    const int i = first + threadIdx.x, row = i / Groups, column = i % Groups * 4;
    const auto at = [&](int j) {
      const Stored<T>* source = from + row * stride + column;
      if constexpr (Size % 4 == 0) return load<T, 4>(source, row < min(rows, Rows) && column < Size).at(j);
      return load<T, 1>(source + j, row < min(rows, Rows) && column + j < Size).at(0);
    };
    const float4 group = {at(0), at(1), at(2), at(3)};
    if (Rows * Groups % threads == 0 || row < Rows) tile[row][column / 4] = group;
  }
}

__forceinline__ void add_scaled(float4& sums, float weight, float4 values) {
  sums = {fmaf(weight, values.x, sums.x), fmaf(weight, values.y, sums.y), fmaf(weight, values.z, sums.z),
          fmaf(weight, values.w, sums.w)};
}

extern "C" __global__ void __launch_bounds__(threads) kernel(const AttentionParams in) {
  extern __shared__ float4 dynamic_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(dynamic_memory);
  const int blocks = (in.queries + block_queries - 1) / block_queries;
  const int first_query =
      (blocks - 1 - blockIdx.x % blocks) * block_queries;  // the longest causal rows go first
  const int batch = blockIdx.x / blocks / in.heads, head = blockIdx.x / blocks % in.heads;
  const int part = threadIdx.x % 8, warp_row = threadIdx.x / 32 * 4 * thread_queries;
  const auto row_of = [&](int i) { return warp_row + 4 * i + threadIdx.x % 32 / 8; };
  const Stored<Bias>* bias = of_head<Stored<Bias>>(in.bias, batch, head);
  wait_for_earlier_kernels();
  load_tile<head_size, head_groups>(memory.queries,
                                    of_head<Stored<T>>(in.q, batch, head) + first_query * in.q.row_stride,
                                    in.q.row_stride, in.queries - first_query);

  float4 sums[thread_queries][thread_groups] = {};
  float largest[thread_queries], totals[thread_queries] = {};
#pragma unroll
  for (float& value : largest) value = minus_infinity();
  for (int first = 0; first < in.keys; first += tile_keys) {
    const bool has_rows = first_query + warp_row < in.queries;
    bool may_stop = causal && first >= first_query + block_queries + in.causal_offset;
#pragma unroll
    for (const float value : largest)
      may_stop = may_stop && may_skip(in, in.future_bias, has_rows ? value : 0);
    if (first > 0 && __syncthreads_and(may_stop)) break;
    load_tile<head_size, head_groups>(memory.keys,
                                      of_head<Stored<T>>(in.k, batch, head) + first * in.k.row_stride,
                                      in.k.row_stride, in.keys - first);
    load_tile<value_size, value_pitch>(memory.values,
                                       of_head<Stored<T>>(in.v, batch, head) + first * in.v.row_stride,
                                       in.v.row_stride, in.keys - first);
    __syncthreads();
    if (!has_rows) continue;

    float scores[thread_queries][thread_keys] = {};
#pragma unroll 2
    for (int group = 0; group < head_groups; ++group) {
#pragma unroll
      for (int i = 0; i < thread_queries * thread_keys; ++i) {
        const float4 q = memory.queries[row_of(i % thread_queries)][group];
        const float4 k = memory.keys[i / thread_queries * 8 + part][group];
        float& score = scores[i % thread_queries][i / thread_queries];
        score = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, score))));
      }
    }
    const Replaced<tile_keys> replaced(in, of_head<u8>(in.kept, batch, head), first);
#pragma unroll
    for (int i = 0; i < thread_queries; ++i) {
      const int query = first_query + row_of(i);
      float top[] = {largest[i]};
#pragma unroll
      for (int j = 0; j < thread_keys; ++j) {
        scores[i][j] = fmaf(replaced.cleared(capped(in, scores[i][j]), in, query, 8 * j, part), in.scale,
                            bias_at(in, bias, query, first + 8 * j + part));
        top[0] = fmaxf(top[0], scores[i][j]);
      }
      reduce_in_warp(top, 1, 8, [](float a, float b) { return fmaxf(a, b); });
      const float shift = shift_for(top[0]), rescale = __expf(largest[i] - shift);
      largest[i] = top[0];
      totals[i] *= rescale;
#pragma unroll
      for (float4& sum : sums[i]) sum = {sum.x * rescale, sum.y * rescale, sum.z * rescale, sum.w * rescale};
#pragma unroll
      for (int j = 0; j < thread_keys; ++j)
        totals[i] += reinterpret_cast<float*>(memory.weights[row_of(i)])[8 * j + part] =
            __expf(scores[i][j] - shift);
    }
    __syncwarp();
#pragma unroll 2
    for (int key = 0; key < min(tile_keys, in.keys - first); key += 4) {
#pragma unroll
      for (int n = 0; n < thread_queries * thread_groups; ++n) {
        const int i = n % thread_queries, group = n / thread_queries;
        const float4 weights = memory.weights[row_of(i)][key / 4];
        add_scaled(sums[i][group], weights.x, memory.values[key][8 * group + part]);
        add_scaled(sums[i][group], weights.y, memory.values[key + 1][8 * group + part]);
        add_scaled(sums[i][group], weights.z, memory.values[key + 2][8 * group + part]);
        add_scaled(sums[i][group], weights.w, memory.values[key + 3][8 * group + part]);
      }
    }
  }

  reduce_in_warp(totals, 1, 8, [](float a, float b) { return a + b; });
#pragma unroll
  for (int n = 0; n < thread_queries * thread_groups; ++n) {
    const int i = n / thread_groups, query = first_query + row_of(i),
              column = n % thread_groups * 32 + part * 4;
    if (query >= in.queries || column >= value_size) continue;
    Stored<T>* result = of_head<Stored<T>>(in.result, batch, head) + query * in.result.row_stride + column;
    const float4 sum = sums[i][n % thread_groups];
    float values[] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values[j] = normalised(in, of_head<Stored<T>>(in.v, batch, head) + min(column + j, value_size - 1),
                             values[j], totals[i], 1 / totals[i]);
    }
    if constexpr (value_size % 4 == 0) {
      store<T>(result, values[0], values[1], values[2], values[3]);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (column + j < value_size) store<T>(result + j, values[j]);
      }
    }
  }
}
