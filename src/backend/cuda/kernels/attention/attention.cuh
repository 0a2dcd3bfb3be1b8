// What the flash attention kernels share. The includer defines all that is in
// AttentionStep::preamble(). They keep a running maximum and total for each query, and never store scores.
#pragma once

#include "backend/cuda/kernels/attention/attention_params.hpp"

template <class Element>
__forceinline__ Element* of_head(const AttentionOperand& operand, int batch, int head) {
  return static_cast<Element*>(operand.data) + batch * operand.batch_stride +
         head / operand.group * operand.head_stride;
}

__forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

__forceinline__ float capped(const AttentionParams& in, float product) {
  if constexpr (!has_cap) return product;
  const float x = product * in.inner_scale;
  return is_half<T> ? fmaf(-2, rough::gate(x * 2.88539008f), 1) : tanhf(x);
}

// What is added to a scaled score. Keys past the end get minus infinity.
__forceinline__ float bias_at(const AttentionParams& in, const Stored<Bias>* bias, int query, int key) {
  if (key >= in.keys) return minus_infinity();
  float value = 0;
  if constexpr (has_bias)
    value = from_stored<Bias>(bias[(bias_by_query ? min(query, in.queries - 1) * in.bias.row_stride : 0) +
                                   key * in.bias.column_stride]);
  return causal && key > query + in.causal_offset ? in.future_bias : value;
}

// The scores of a tile whose place the bias takes. A whole warp must make it.
template <int Keys>
struct Replaced {
  const u8* kept;
  int first;
  u32 by_key[(Keys + 31) / 32] = {};

  __forceinline__ Replaced(const AttentionParams& in, const u8* flags, int first_key)
      : kept(flags), first(first_key) {
#pragma unroll
    for (int i = 0; has_kept && !kept_by_query && i < (Keys + 31) / 32; ++i) {
      const int key = first + 32 * i + threadIdx.x % 32;
      by_key[i] = __ballot_sync(~0u, key >= in.keys || !kept[key * in.kept.column_stride]);
    }
  }

  // `group` is a constant multiple of 8, and `offset` is less than 8. `is_kept` counts if it differs by
  // query.
  __forceinline__ float cleared(float score, const AttentionParams& in, int query, int group, int offset,
                                bool is_kept) const {
    const bool is_replaced =
        kept_by_query ? !is_kept : has_kept && (by_key[group / 32] >> (group % 32 + offset) & 1);
    return is_replaced || (future_replaces && first + group + offset > query + in.causal_offset) ? 0 : score;
  }

  __forceinline__ float cleared(float score, const AttentionParams& in, int query, int group,
                                int offset) const {
    const int key = first + group + offset;
    return cleared(score, in, query, group, offset,
                   kept_by_query && key < in.keys &&
                       kept[min(query, in.queries - 1) * in.kept.row_stride + key * in.kept.column_stride]);
  }
};

// Keys under such a bias matter to a query whose other keys are masked as heavily. A block skips them if all
// of its threads agree.
__forceinline__ bool may_skip(const AttentionParams& in, float bias, float largest) {
  return in.unusual != nullptr && !in.unusual[threadIdx.x % AttentionParams::screen_blocks] &&
         (bias == minus_infinity() || largest > bias / 2);
}

// What to subtract from scores: while all are minus infinity, subtracting that would give NaN.
__forceinline__ float shift_for(float largest) { return largest == minus_infinity() ? 0 : largest; }

// A column of the values under weights of zero: NaN unless all of it is finite.
__noinline__ float mix_nothing(const Stored<T>* column, i64 stride, int keys) {
  float sum = 0;
  for (int key = 0; key < keys; ++key) sum = fmaf(0, from_stored<T>(column[key * stride]), sum);
  return sum;
}

// If every score was minus infinity, every weight was zero, and so the sum is already the result.
__forceinline__ float normalised(const AttentionParams& in, const Stored<T>* column, float sum, float total,
                                 float reciprocal) {
  if (zero_nan_rows && total != total) return mix_nothing(column, in.v.row_stride, in.keys);
  return zero_masked_rows && total == 0 ? sum : sum * reciprocal;
}
