// How flash_wgmma.cuh applies masks to its scores, and finds the tiles of keys that it need not visit.
#pragma once

#include "backend/cuda/kernels/async_copy.cuh"
#include "backend/cuda/kernels/attention/attention.cuh"

// A thread holds two columns of every 8, in two rows 8 apart: element i is in row i / 2 % 2.
using Scores = float[tile_keys / 2];

// The end of the keys that the queries before `end` need, if their future may be skipped.
__forceinline__ int end_of_past(const AttentionParams& in, int end) {
  return causal && in.unusual != nullptr ? end + in.causal_offset : in.keys;
}

__forceinline__ bool meets_future(const AttentionParams& in, int first_query, int first_key) {
  return causal && first_key + tile_keys > first_query + in.causal_offset + 1;
}

// A block's tiles, with those that some query may see first. A place in that order is counted in keys.
struct TileOrder {
  // A tile's number, and above it a bit for each warpgroup whose scores need no mask.
  u16 entries[has_tiles ? AttentionParams::most_ordered_tiles : 1];
  int seen;
  bool has_faint;

  __forceinline__ int first_key(int place) const {
    return has_tiles ? (entries[u32(place) / tile_keys] & 0xfff) * tile_keys : place;
  }
  __forceinline__ bool is_plain(int place, int group) const {
    return has_tiles && (entries[u32(place) / tile_keys] >> (12 + group) & 1);
  }

  // One warp does this. `kinds` has a MaskTile for each 64 queries by 64 keys.
  __forceinline__ void sort(const AttentionParams& in, const u8* kinds, int first_query, int rows) {
    const int count = (in.keys + tile_keys - 1) / tile_keys, lane = threadIdx.x % 32;
    int front = 0, back = count;
    bool is_faint = false;
    for (int tile = lane; tile - lane < count; tile += 32) {
      const int first = tile * tile_keys;
      u32 entry = tile;
      bool is_seen = false;
#pragma unroll
      for (int group = 0; group < most_groups; ++group) {
        bool is_plain = first + tile_keys <= in.keys && in.scale > 0 &&
                        !meets_future(in, first_query + 64 * group, first);
#pragma unroll
        for (int part = 0; part < tile_keys / 64; ++part) {
          const int kind = 64 * group < rows && first + 64 * part < in.keys
                               ? kinds[(first_query / 64 + group) * in.tiles.row_stride +
                                       (first / 64 + part) * in.tiles.column_stride]
                               : hidden_tile;
          is_faint |= kind == faint_tile;
          is_seen |= kind != hidden_tile && kind != faint_tile;
          is_plain &= kind == plain_tile;
        }
        entry |= u32(is_plain) << (12 + group);
      }
      is_seen = in.unusual == nullptr || (is_seen && first < end_of_past(in, first_query + rows));
      const u32 ahead = __ballot_sync(~0u, tile < count && is_seen),
                behind = __ballot_sync(~0u, tile < count && !is_seen);
      const int before = __popc((is_seen ? ahead : behind) & ((1u << lane) - 1));
      if (tile < count) entries[is_seen ? front + before : back - 1 - before] = entry;
      front += __popc(ahead), back -= __popc(behind);
    }
    is_faint = __any_sync(~0u, is_faint);
    // One tile is always visited, so that a NaN in a query is not lost.
    if (lane == 0) seen = max(front, 1), has_faint = is_faint;
  }
};

// One tile's biases by key, spread over a warp's lanes.
struct KeyBiases {
  float own[(tile_keys + 31) / 32];

  __forceinline__ KeyBiases(const AttentionParams& in, const Stored<Bias>* bias, int first) {
#pragma unroll
    for (int i = 0; i < (tile_keys + 31) / 32; ++i) {
      const int key = first + min(32 * i + threadIdx.x % 32, tile_keys - 1);
      own[i] = key >= in.keys               ? minus_infinity()
               : has_bias && !bias_by_query ? from_stored<Bias>(bias[key * in.bias.column_stride])
                                            : 0;
    }
  }

  __forceinline__ bool are_zero() const {
    bool is_zero = !bias_by_query;
#pragma unroll
    for (const float value : own) is_zero &= value == 0;
    return __all_sync(~0u, is_zero);
  }
};

// A warp's 16 rows of a tile of one mask, in shared memory. They are padded so that 8 rows lie in different
// banks.
template <class Element, bool Exists>
struct MaskRows {
  static constexpr int width = sizeof(Stored<Element>), chunks = tile_keys * width / 16;
  static constexpr int pitch = tile_keys * width + (width == 4 ? 32 : 16), bytes = Exists ? 16 * pitch : 0;

  static __forceinline__ void start_copy(u8* to, const AttentionParams& in, const AttentionOperand& mask,
                                         int batch, int head, int query, int first) {
    const Stored<Element>* const corner =
        of_head<Stored<Element>>(mask, batch, head) + query * mask.row_stride + first;
#pragma unroll
    for (int round = 0; Exists && round < (chunks + 1) / 2; ++round) {
      const int i = 32 * round + threadIdx.x % 32, row = i / chunks, key = i % chunks * (16 / width);
      const bool exists = query + row < in.queries && first + key < in.keys;
      if (chunks % 2 == 0 || row < 16)
        start_async_copy<16>(to + row * pitch + key * width,
                             corner + (exists ? row * mask.row_stride + key : 0), exists);
    }
  }

  static __forceinline__ Pack<Element, 2> pair(const u8* rows, int half, int group) {
    const u8* const row = rows + (8 * half + threadIdx.x % 32 / 4) * pitch;
    return load<Element, 2>(reinterpret_cast<const Stored<Element>*>(row) + group + threadIdx.x % 4 * 2,
                            Exists);
  }
};

// The masks that differ from query to query. A tile's are copied while the tile before is worked on.
struct ScoreMasks {
  using Biases = MaskRows<Bias, bias_by_query>;
  using Kept = MaskRows<bool, kept_by_query>;
  static constexpr int bytes = Biases::bytes + Kept::bytes;

  u8* memory;

  __forceinline__ void start_copy(const AttentionParams& in, int batch, int head, int query,
                                  int first) const {
    if constexpr (bytes > 0) {
      __syncwarp();
      Biases::start_copy(memory, in, in.bias, batch, head, query, first);
      Kept::start_copy(memory + Biases::bytes, in, in.kept, batch, head, query, first);
      end_copy_group();
    }
  }

  __forceinline__ void apply(Scores& scores, const AttentionParams& in, const KeyBiases& biases,
                             const Replaced<tile_keys>& replaced, int query, int first) const {
    if constexpr (bytes > 0) wait_for_warps_copies<0>();
    const int left = threadIdx.x % 4 * 2;
    const int last_past = query + in.causal_offset - first - left, end = in.keys - first - left;
#pragma unroll
    for (int group = 0; group < tile_keys; group += 8) {
      float by_key[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        by_key[i] = bias_by_query ? 0 : __shfl_sync(~0u, biases.own[group / 32], group % 32 + i + left);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto by_score = Biases::pair(memory, half, group);
        const auto kept = Kept::pair(memory + Biases::bytes, half, group);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float added = causal && group + i > last_past + 8 * half && group + i < end ? in.future_bias
                              : bias_by_query                                               ? by_score.at(i)
                                                                                            : by_key[i];
          float& score = scores[group / 2 + 2 * half + i];
          score = fmaf(replaced.cleared(score, in, query + 8 * half, group, left + i, kept.at(i)), in.scale,
                       added);
        }
      }
    }
    if (bias_by_query && first + tile_keys > in.keys) {
#pragma unroll
      for (int i = 0; i < tile_keys / 2; ++i)
        scores[i] = i / 4 * 8 + i % 2 < end ? scores[i] : minus_infinity();
    }
  }
};
