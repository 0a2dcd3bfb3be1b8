// Flash attention for 16-bit floats or TF32, with mma.sync.
//
// Tiles: 16 queries for each of four warps, by 64 or 32 keys.
// Pipeline: keys and values are double-buffered by cp.async.
//
// The includer also defines tile_keys.
#include "backend/cuda/kernels/attention/mma.cuh"

constexpr int warps = 4;
constexpr int block_queries = 16 * warps;
constexpr int element_bytes = sizeof(Stored<T>);
// Rows are padded to whole steps of 16 elements.
constexpr int head_steps = (head_size + 15) / 16;
constexpr int value_steps = (value_size + 15) / 16;
// 16 spare bytes put the 8 rows of a matrix in different banks.
constexpr int row_bytes = 16 * element_bytes * (head_steps > value_steps ? head_steps : value_steps) + 16;
constexpr int tile_bytes = tile_keys * row_bytes;

// Calls visit(row, chunk) for the thread's own pieces of 16 bytes.
template <int Rows, int Size, class Visit>
__forceinline__ void for_own_chunks(Visit visit) {
  constexpr int chunks = (Size + 15) / 16 * element_bytes;
#pragma unroll
  for (int round = 0; round < Rows * chunks / (32 * warps); ++round) {
    const int i = round * 32 * warps + threadIdx.x;
    visit(i / chunks, i % chunks);
  }
}

// Starts copying. Rows past `rows`, and the columns that pad to whole steps, become zeros.
template <int Rows, int Size>
__forceinline__ void copy_tile(u32 tile, const Stored<T>* from, i64 stride, int rows) {
  for_own_chunks<Rows, Size>([&](int row, int chunk) {
    const int column = chunk * (16 / element_bytes);
    const bool exists = row < rows && column < Size;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile + row * row_bytes + chunk * 16),
                 "l"(exists ? from + row * stride + column : from), "r"(exists ? 16 : 0)
                 : "memory");
  });
}

// Each thread rounds what it has copied, since all four warps read it.
template <int Rows, int Size>
__forceinline__ void round_tile(u32 tile) {
  for_own_chunks<Rows, Size>([&](int row, int chunk) {
    uint4& own = *static_cast<uint4*>(__cvta_shared_to_generic(tile + row * row_bytes + chunk * 16));
    u32 words[] = {own.x, own.y, own.z, own.w};
    round_to_tf32(words);
    own = {words[0], words[1], words[2], words[3]};
  });
}

using Sums = float[2 * value_steps][4];

// Adds 16 keys' values, which start at that address, by their weights.
__forceinline__ void mix(Sums& sums, float (&totals)[4], const float (*scores)[4], u32 values) {
  const int lane = threadIdx.x % 32;
  if constexpr (is_half<T>) {
    u32 weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i] = round_pair<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    add_weights(totals, weights);
#pragma unroll
    for (int step = 0; step < value_steps; ++step) {
      u32 v[4];
      load_matrices<true>(v, values + lane % 16 * row_bytes + step * 32 + lane / 16 * 16);
      multiply(sums[2 * step], weights, v[0], v[1]);
      multiply(sums[2 * step + 1], weights, v[2], v[3]);
    }
  } else {
    // Thread t of a quad has the weights of keys 2t and 2t + 1, so those stand for depths t and t + 4.
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const u32 weights[] = {__float_as_uint(scores[group][0]), __float_as_uint(scores[group][2]),
                             __float_as_uint(scores[group][1]), __float_as_uint(scores[group][3])};
      add_weights(totals, weights);
      const auto* v = static_cast<const u32*>(
          __cvta_shared_to_generic(values + (8 * group + lane % 4 * 2) * row_bytes + lane / 4 * 4));
#pragma unroll
      for (int i = 0; i < 2 * value_steps; ++i)
        multiply(sums[i], weights, v[8 * i], v[8 * i + row_bytes / 4]);
    }
  }
}

template <int Value>
struct Count {
  static constexpr int value = Value;
};

// A thread holds two columns of every 8, in two rows 8 apart. This is the running softmax of one of the rows.
struct Row {
  float largest = minus_infinity();

  // Turns the row's scores into weights, and rescales what was summed under the earlier maximum.
  template <int Groups>
  __forceinline__ void absorb(int half, float (&scores)[Groups][4], Sums& sums, float (&totals)[4]) {
    const float earlier = largest;
#pragma unroll
    for (auto& group : scores) largest = fmaxf(largest, fmaxf(group[2 * half], group[2 * half + 1]));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    const float shift = shift_for(largest);
    const float rescale = rough::exp2((earlier - shift) * 1.44269504f);
#pragma unroll
    for (int i = 2 * half; i < 2 * half + 2; ++i) {
#pragma unroll
      for (auto& group : sums) group[i] *= rescale;
      totals[i] *= rescale;
#pragma unroll
      for (auto& group : scores) group[i] = rough::exp2((group[i] - shift) * 1.44269504f);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * warps, head_steps + value_steps <= 8 ? 4 : 2)
    kernel(const AttentionParams in) {
  // The queries, then two buffers of keys and values.
  extern __shared__ __align__(16) u8 memory[];
  __shared__ __align__(16) float key_biases[2][tile_keys];
  const u32 shared = u32(__cvta_generic_to_shared(memory));
  const int blocks = (in.queries + block_queries - 1) / block_queries;
  const int first_query =
      (blocks - 1 - blockIdx.x % blocks) * block_queries;  // the longest causal rows go first
  const int batch = blockIdx.x / blocks / in.heads, head = blockIdx.x / blocks % in.heads;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16;
  const int query = first_query + warp_row + lane / 4;
  const Stored<Bias>* bias = of_head<Stored<Bias>>(in.bias, batch, head);
  const auto buffer_of = [&](int first) {
    return shared + block_queries * row_bytes + first / tile_keys % 2 * 2 * tile_bytes;
  };
  const auto start_copy = [&](int first) {
    if (first < in.keys) {
      copy_tile<tile_keys, head_size>(buffer_of(first),
                                      of_head<Stored<T>>(in.k, batch, head) + first * in.k.row_stride,
                                      in.k.row_stride, in.keys - first);
      copy_tile<tile_keys, value_size>(buffer_of(first) + tile_bytes,
                                       of_head<Stored<T>>(in.v, batch, head) + first * in.v.row_stride,
                                       in.v.row_stride, in.keys - first);
    }
    if (!bias_by_query && first < in.keys && threadIdx.x < tile_keys) {
      float& own = key_biases[first / tile_keys % 2][threadIdx.x];
      const int key = first + threadIdx.x;
      if (has_bias && key < in.keys) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(u32(__cvta_generic_to_shared(&own))),
                     "l"(bias + key * in.bias.column_stride)
                     : "memory");
      } else {
        own = key < in.keys ? 0 : minus_infinity();
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  wait_for_earlier_kernels();
  copy_tile<block_queries, head_size>(shared,
                                      of_head<Stored<T>>(in.q, batch, head) + first_query * in.q.row_stride,
                                      in.q.row_stride, in.queries - first_query);
  start_copy(0);

  Sums sums = {};
  float totals[4] = {};
  Row rows[2];
  const auto attend = [&](auto count, int first) {
    constexpr int pairs = decltype(count)::value;  // of groups of 8 keys
    float scores[2 * pairs][4] = {};
#pragma unroll
    for (int step = 0; step < head_steps * element_bytes / 2; ++step) {
      u32 q[4];
      load_matrices<false>(q, shared + (warp_row + lane % 16) * row_bytes + step * 32 + lane / 16 * 16);
#pragma unroll
      for (int pair = 0; pair < pairs; ++pair) {
        u32 k[4];
        load_matrices<false>(k, buffer_of(first) + (pair * 16 + lane / 16 * 8 + lane % 8) * row_bytes +
                                    step * 32 + lane / 8 % 2 * 16);
        multiply(scores[2 * pair], q, k[0], k[1]);
        multiply(scores[2 * pair + 1], q, k[2], k[3]);
      }
    }
    const Replaced<tile_keys> replaced(in, of_head<u8>(in.kept, batch, head), first);
    const bool meets_future = causal && first + tile_keys > first_query + warp_row + in.causal_offset + 1;
#pragma unroll
    for (int group = 0; group < 2 * pairs; ++group) {
      const int column = group * 8 + lane % 4 * 2;
      const float2 by_key =
          bias_by_query ? float2{}
                        : *reinterpret_cast<const float2*>(&key_biases[first / tile_keys % 2][column]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own_query = query + i / 2 * 8, key = first + column + i % 2;
        float added = bias_by_query ? bias_at(in, bias, own_query, key) : i % 2 == 0 ? by_key.x : by_key.y;
        if (meets_future && key > own_query + in.causal_offset && key < in.keys) added = in.future_bias;
        scores[group][i] = fmaf(
            replaced.cleared(capped(in, scores[group][i]), in, own_query, group * 8, lane % 4 * 2 + i % 2),
            in.scale, added);
      }
    }
    rows[0].absorb(0, scores, sums, totals);
    rows[1].absorb(1, scores, sums, totals);
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair)
      mix(sums, totals, scores + 2 * pair, buffer_of(first) + tile_bytes + pair * 16 * row_bytes);
  };
  for (int first = 0; first < in.keys; first += tile_keys) {
    const bool is_future = causal && first >= first_query + block_queries + in.causal_offset;
    if (__syncthreads_and(is_future && may_skip(in, in.future_bias, fminf(rows[0].largest, rows[1].largest))))
      break;
    start_copy(first + tile_keys);
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    if constexpr (!is_half<T>) {
      if (first == 0) round_tile<block_queries, head_size>(shared);
      round_tile<tile_keys, head_size>(buffer_of(first));
      round_tile<tile_keys, value_size>(buffer_of(first) + tile_bytes);
    }
    __syncthreads();
    if (first_query + warp_row >= in.queries) {
      rows[0].largest = rows[1].largest = 0;
      continue;
    }

    // A short last tile does a part of the work.
    if (in.keys - first > tile_keys / 2) {
      attend(Count<tile_keys / 16>(), first);
    } else {
      attend(Count<tile_keys / 32>(), first);
    }
  }

  // The result passes through the warp's own rows of the queries' tile, to leave in 16-byte pieces.
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  u8* const staged = memory + warp_row * row_bytes;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = totals[2 * half];
    const float reciprocal = __frcp_rn(total);
#pragma unroll
    for (int group = 0; group < 2 * value_steps; ++group) {
      const Stored<T>* column =
          of_head<Stored<T>>(in.v, batch, head) + min(group * 8, value_size - 8) + lane % 4 * 2;
      store<T>(
          reinterpret_cast<Stored<T>*>(staged + (half * 8 + lane / 4) * row_bytes) + group * 8 + lane % 4 * 2,
          normalised(in, column, sums[group][2 * half], total, reciprocal),
          normalised(in, column + 1, sums[group][2 * half + 1], total, reciprocal));
    }
  }
  __syncwarp();
  constexpr int chunks = value_size * element_bytes / 16;
#pragma unroll
  for (int i = lane; i < 16 * chunks; i += 32) {
    const int row = first_query + warp_row + i / chunks;
    if (row >= in.queries) break;
    reinterpret_cast<uint4*>(of_head<Stored<T>>(in.result, batch, head) +
                             row * in.result.row_stride)[i % chunks] =
        *reinterpret_cast<const uint4*>(staged + i / chunks * row_bytes + i % chunks * 16);
  }
}
