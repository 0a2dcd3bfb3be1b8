// Flash attention for 16-bit floats, with wgmma and TMA.
//
// Tiles: 64 queries for each of up to four warpgroups, by up to 128 keys.
// Pipeline: TMA fills a ring of up to four stages of keys and values for the whole block. While one warpgroup
// works on its softmax, another's matmuls run. The blocks of a cluster split the keys, as in flash decoding.
// Tiles that a mask hides are skipped.
//
// The includer also defines tile_keys, most_groups, score() and mix().
#include "backend/cuda/kernels/attention/mma.cuh"
#include "backend/cuda/kernels/attention/wgmma_masks.cuh"
#include "backend/cuda/kernels/hopper/hopper.cuh"

// A row of 128 bytes holds 64 elements, so wider heads lie in several panels. TMA pads with
// zeros.
constexpr int head_panels = (head_size + 63) / 64, value_panels = (value_size + 63) / 64;
constexpr int query_panel_bytes = 64 * 128, key_panel_bytes = tile_keys * 128;
constexpr int key_bytes = head_panels * key_panel_bytes, value_bytes = value_panels * key_panel_bytes;
constexpr int most_stages = AttentionParams::most_wgmma_stages;
constexpr float log2_e = 1.44269504f;

using Sums = float[value_size / 2];

template <int Panels, int PanelBytes>
__forceinline__ void copy_rows(u32 to, const TensorMap& map, int row, int2 head_and_batch, u32 barrier) {
#pragma unroll
  for (int panel = 0; panel < Panels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
        "%6}], [%2];" ::"r"(to + panel * PanelBytes),
        "l"(&map), "r"(barrier), "r"(panel * 64), "r"(row), "r"(head_and_batch.x), "r"(head_and_batch.y)
        : "memory");
  }
}

template <int Panels>
__forceinline__ void prefetch_rows(const TensorMap& map, int row, int2 head_and_batch) {
#pragma unroll
  for (int panel = 0; panel < Panels; ++panel) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(panel * 64), "r"(row), "r"(head_and_batch.x), "r"(head_and_batch.y));
  }
}

// An operand's map has a size of 1 along an axis that is broadcast.
__forceinline__ int2 place_in(const AttentionOperand& operand, int batch, int head) {
  return {operand.head_stride == 0 ? 0 : int(head / operand.group), operand.batch_stride == 0 ? 0 : batch};
}

struct Softmax {
  float largest[2] = {minus_infinity(), minus_infinity()};
  float totals[4] = {};

  // Turns scores, still to be multiplied by `factor`, into weights, and rescales what was summed so far.
  __forceinline__ void absorb(Scores& scores, float factor, Sums& sums) {
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < tile_keys / 2; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    float shifts[2], rescales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(tops[2 * half], tops[2 * half + 1]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      top = fmaxf(largest[half], __fmul_rn(top, factor));
      shifts[half] = shift_for(top);
      rescales[half] = rough::exp2((largest[half] - shifts[half]) * log2_e);
      largest[half] = top;
    }
    // Scaling before subtracting saves an instruction, but would round away the differences of huge scores.
    if (__any_sync(~0u, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 1000)) {
#pragma unroll
      for (int i = 0; i < tile_keys / 2; ++i) scores[i] = __fmul_rn(scores[i], factor) - shifts[i / 2 % 2];
      factor = 1, shifts[0] = shifts[1] = 0;
    }
#pragma unroll
    for (int i = 0; i < tile_keys / 2; ++i)
      scores[i] = rough::exp2(fmaf(scores[i], factor * log2_e, shifts[i / 2 % 2] * -log2_e));
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] *= rescales[i / 2];
#pragma unroll
    for (int i = 0; i < value_size / 2; ++i) sums[i] *= rescales[i / 2 % 2];
  }
};

// Each block leaves its sums in shared memory, with each row's maximum and total behind them. Then the
// cluster's threads share out the results, 16 bytes each.
__forceinline__ void store_results(const AttentionParams& in, const u16* v, u16* result, int rows,
                                   const Sums& sums, const Softmax& softmax) {
  constexpr int pitch = value_size + 8, chunks = value_size / 8;
  float* const staged = static_cast<float*>(__cvta_shared_to_generic(aligned_shared_memory()));
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* row =
        reinterpret_cast<float2*>(staged + (threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half) * pitch);
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk)
      row[4 * chunk + threadIdx.x % 4] = {sums[4 * chunk + 2 * half], sums[4 * chunk + 2 * half + 1]};
    if (threadIdx.x % 4 == 0) row[4 * chunks] = {softmax.largest[half], softmax.totals[2 * half]};
  }
  const auto finish = [&](int item, const auto& gather) {
    float values[8];
    const float total = gather(staged + item / chunks * pitch, item % chunks * 8, values);
    const float reciprocal = __fdividef(1, total);
#pragma unroll
    for (int j = 0; j < 8; ++j)
      values[j] = normalised(in, v + item % chunks * 8 + j, values[j], total, reciprocal);
    store<T>(result + item / chunks * in.result.row_stride + item % chunks * 8, values[0], values[1],
             values[2], values[3], values[4], values[5], values[6], values[7]);
  };
  if (gridDim.y == 1) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < (chunks + 1) / 2; ++i) {
      const int warp = threadIdx.x / 32, item = warp * 16 * chunks + 32 * i + threadIdx.x % 32;
      if (item >= min(rows, 16 * warp + 16) * chunks) continue;
      finish(item, [](const float* row, int column, float(&values)[8]) {
        const auto part = load<float, 8>(row + column, true);
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = part.at(j);
        return row[value_size + 1];
      });
    }
    return;
  }
  synchronize_cluster();
  for (int item = blockIdx.y * blockDim.x + threadIdx.x; item < rows * chunks;
       item += gridDim.y * blockDim.x) {
    finish(item, [](const float* own, int column, float(&values)[8]) {
      float largest = minus_infinity(), total = 0;
#pragma unroll
      for (float& value : values) value = 0;
#pragma unroll 2
      for (u32 rank = 0; rank < gridDim.y; ++rank) {
        const float* row = in_block(own, rank);
        const auto part = load<float, 8>(row + column, true);
        const auto statistics = load<float, 2>(row + value_size, true);
        const float top = fmaxf(largest, statistics.at(0));
        const float before = __expf(largest - shift_for(top)),
                    weight = __expf(statistics.at(0) - shift_for(top));
        largest = top;
        total = total * before + statistics.at(1) * weight;
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = values[j] * before + part.at(j) * weight;
      }
      return total;
    });
  }
  leave_cluster();
}

extern "C" __global__ void __launch_bounds__(128 * most_groups, 1)
    kernel(const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
           const __grid_constant__ TensorMap v_map, const __grid_constant__ AttentionParams in, int stages,
           int prefetched_keys, u32 section) {
  // For each stage, the arrival of its keys and of its values; then that of the queries.
  __shared__ u64 barriers[2 * most_stages + 1];
  __shared__ u32 readers[most_stages];
  const int groups = blockDim.x / 128, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 blocks = (in.queries + 64 * groups - 1) / (64 * groups);
  // In each section of heads the longest causal rows go first, so that short ones fill the gaps at the end.
  const u32 first_head = blockIdx.x / (section * blocks) * section, turn = blockIdx.x - first_head * blocks;
  const u32 width = min(section, gridDim.x / blocks - first_head), own_head = first_head + turn % width;
  const int first_query = (blocks - 1 - turn / width) * 64 * groups;
  const int batch = own_head / in.heads, head = own_head % in.heads;
  const int rows = min(64 * groups, in.queries - first_query), warp_query = first_query + 16 * warp;
  const u32 queries = aligned_shared_memory(), ring = queries + groups * head_panels * query_panel_bytes;
  const u32 arrived = shared_address(barriers), queries_arrived = arrived + 16 * most_stages;
  const Stored<Bias>* bias = of_head<Stored<Bias>>(in.bias, batch, head);
  const int2 q_place = place_in(in.q, batch, head), k_place = place_in(in.k, batch, head),
             v_place = place_in(in.v, batch, head);
  const auto start_copy = [&](int first, int stage) {
    const u32 keys = ring + stage * (key_bytes + value_bytes), barrier = arrived + 16 * stage;
    expect_bytes(barrier, key_bytes);
    copy_rows<head_panels, key_panel_bytes>(keys, k_map, first, k_place, barrier);
    expect_bytes(barrier + 8, value_bytes);
    copy_rows<value_panels, key_panel_bytes>(keys + key_bytes, v_map, first, v_place, barrier + 8);
  };
  if (threadIdx.x <= 2 * most_stages) make_barrier(arrived + 8 * threadIdx.x, 1);
  if (threadIdx.x < most_stages) readers[threadIdx.x] = 0;
  if (threadIdx.x == 32) prefetch_map(q_map), prefetch_map(k_map), prefetch_map(v_map);
  // A cache comes from memory, and L2 stays coherent with whatever the kernels before still write to it.
  if (threadIdx.x == 64) {
#pragma unroll 1
    for (int first = blockIdx.y * tile_keys; first < prefetched_keys; first += gridDim.y * tile_keys)
      prefetch_rows<head_panels>(k_map, first, k_place), prefetch_rows<value_panels>(v_map, first, v_place);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  if (threadIdx.x == 32) {
    expect_bytes(queries_arrived, groups * head_panels * query_panel_bytes);
    for (int group = 0; group < groups; ++group) {
      copy_rows<head_panels, query_panel_bytes>(queries + group * head_panels * query_panel_bytes, q_map,
                                                first_query + 64 * group, q_place, queries_arrived);
    }
  }

  __shared__ TileOrder order;
  if constexpr (has_tiles) {
    if (warp == 0) order.sort(in, of_head<u8>(in.tiles, batch, head), first_query, rows);
    __syncthreads();
  }
  const ScoreMasks masks{
      static_cast<u8*>(__cvta_shared_to_generic(ring + stages * (key_bytes + value_bytes))) +
      warp * ScoreMasks::bytes};
  const auto start_masks = [&](int place) {
    if (warp_query < in.queries && !order.is_plain(place, warp / 4))
      masks.start_copy(in, batch, head, warp_query, order.first_key(place));
  };

  Sums sums = {};
  Softmax softmax;
  const int stride = gridDim.y * tile_keys;
  int place = blockIdx.y * tile_keys, stage = 0, phase = 0;
  // The keys that some query may see come first. The others are needed only if a row has found no weight.
  for (int end = min(in.keys, has_tiles ? order.seen * tile_keys : end_of_past(in, first_query + rows));;
       end = in.keys) {
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int i = 0; i < stages && place + i * stride < end; ++i)
        start_copy(order.first_key(place + i * stride), stage + i - (stage + i < stages ? 0 : stages));
    }
    __syncwarp();
    if (place < end) start_masks(place);
    for (; place < end; place += stride) {
      const int first = order.first_key(place);
      const KeyBiases biases(in, bias, first);
      const u32 keys = ring + stage * (key_bytes + value_bytes);
      const u64 q = describe(queries + warp / 4 * head_panels * query_panel_bytes), k = describe(keys);
      Scores scores;
      wait_for(queries_arrived, 0);
      wait_for(arrived + 16 * stage, phase);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < (head_size + 15) / 16; ++step) {
        score(scores, q + step / 4 * (query_panel_bytes / 16) + step % 4 * 2,
              k + step / 4 * (key_panel_bytes / 16) + step % 4 * 2, step > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(scores);

      if (warp_query < in.queries) {
#pragma unroll
        for (float& score : scores) score = capped(in, score);
        const bool is_plain = has_tiles ? order.is_plain(place, warp / 4)
                                        : biases.are_zero() && !has_kept &&
                                              !meets_future(in, warp_query, first) && in.scale > 0;
        if (!is_plain) {
          masks.apply(scores, in, biases, {in, of_head<u8>(in.kept, batch, head), first},
                      warp_query + threadIdx.x % 32 / 4, first);
        }
        if (place + stride < end) start_masks(place + stride);
        softmax.absorb(scores, is_plain ? in.scale : 1, sums);
      }
      u32 weights[tile_keys / 4];
#pragma unroll
      for (int i = 0; i < tile_keys / 4; ++i) weights[i] = round_pair<T>(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
      for (int step = 0; step < tile_keys / 16; ++step) add_weights(softmax.totals, weights + 4 * step);
      pin(weights), pin(sums);

      const u64 v = describe(keys + key_bytes, key_panel_bytes);
      wait_for(arrived + 16 * stage + 8, phase);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < tile_keys / 16; ++step) mix(sums, weights + 4 * step, v + step * 128, true);
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);

      // The last warp to be done with a stage refills it.
      if (place + stages * stride < end && threadIdx.x % 32 == 0 &&
          atomicInc(&readers[stage], 4 * groups - 1) == 4 * groups - 1) {
        start_copy(order.first_key(place + stages * stride), stage);
      }
      __syncwarp();
      if (++stage == stages) stage = 0, phase ^= 1;
    }
    if (!(causal || has_tiles) || place >= in.keys) break;
    const float hiding_bias = has_tiles && order.has_faint ? in.faint_bias
                              : causal                     ? in.future_bias
                                                           : minus_infinity();
    const float least = fminf(softmax.largest[0], softmax.largest[1]);
    if (__syncthreads_and(may_skip(in, hiding_bias, warp_query < in.queries ? least : 0))) break;
  }
  wait_for(queries_arrived, 0);
  store_results(in, of_head<u16>(in.v, batch, head),
                of_head<u16>(in.result, batch, head) + first_query * in.result.row_stride, rows, sums,
                softmax);
}
