// What the attention kernels share. The includer defines T, head_size, value_size, has_bias,
// bias_by_query, causal and zero_masked_rows. They keep a running maximum and total for each query,
// and never store scores.
#pragma once

struct Operand {
  void* data;
  i64 batch_stride;
  i64 head_stride;
  i64 row_stride;
  u32 group;  // how many heads of the queries share each of its heads

  template <class Element>
  __forceinline__ Element* of_head(int batch, int head) const {
    return static_cast<Element*>(data) + batch * batch_stride + head / group * head_stride;
  }
};

struct Attention {
  Operand q, k, v, bias, result;
  i64 bias_key_stride;
  int heads, queries, keys, causal_offset;
  float scale, future_bias;
};

__forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// What is added to a scaled score. Keys past the end get minus infinity.
__forceinline__ float bias_at(const Attention& in, const float* bias, int query, int key) {
  if (key >= in.keys) return minus_infinity();
  float value = 0;
  if constexpr (has_bias)
    value = bias[(bias_by_query ? min(query, in.queries - 1) * in.bias.row_stride : 0) +
                 key * in.bias_key_stride];
  return causal && key > query + in.causal_offset ? in.future_bias : value;
}

// A finite future bias matters only to a query whose whole past is masked as heavily.
__forceinline__ bool may_skip_future(const Attention& in, float largest) {
  return in.future_bias == minus_infinity() || largest > in.future_bias / 2;
}

// What to subtract from scores: while all are minus infinity, subtracting that would give NaN.
__forceinline__ float shift_for(float largest) { return largest == minus_infinity() ? 0 : largest; }

__forceinline__ float normalised(float sum, float total, float reciprocal) {
  return zero_masked_rows && !(total > 0) ? 0 : sum * reciprocal;
}
