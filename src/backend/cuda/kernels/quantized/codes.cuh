// Reading a word of 4-bit or 8-bit codes.
//
// The includer defines bits, is_float8, has_zero_points, has_ends, T, columns, depth and block_size.
#pragma once

#include "backend/cuda/codegen/scalar.cuh"

constexpr int codes_per_word = 32 / bits;
constexpr float middle_code = is_float8 ? 0 : 1 << (bits - 1);

// The nth code's number, less the middle one. A field of a mantissa counts whole units under the right
// exponent, which spares a shift and a conversion.
__forceinline__ float centred_level(u32 word, int nth) {
  if constexpr (is_float8) {
    return __uint_as_float(u32(i32(word << (24 - 8 * nth)) >> 4) & 0x87f00000u) * 0x1p120f;
  } else {
    const int place = nth * bits % 16;
    const u32 half = nth * bits < 16 ? word : word >> 16;
    const u32 field = half & (((1u << bits) - 1) << place);
    return __uint_as_float(field | u32(150 - place) << 23) - (float(1 << (23 - place)) + middle_code);
  }
}

// A word of two bfloat16, which took the place of a scale.
__forceinline__ float low_end(float word) { return __uint_as_float(__float_as_uint(word) << 16); }
__forceinline__ float high_end(float word) { return __uint_as_float(__float_as_uint(word) & 0xffff0000u); }

// A block's weights are (centred_level - zero_point) * scale.
struct BlockGrid {
  float scale, zero_point;

  // `block` counts through all the columns.
  template <class Params>
  static __forceinline__ BlockGrid of(const Params& params, i64 block) {
    const float own = params.scales[block];
    if (!has_ends) return {own, has_zero_points ? params.zero_points[block] - middle_code : 0.0f};
    const float span = high_end(own) - low_end(own), step = span == 0 ? 1 : span / 15;
    return {step, -low_end(own) / step - middle_code};
  }
  __forceinline__ float weight(u32 word, int nth) const {
    return (centred_level(word, nth) - zero_point) * scale;
  }
};

// The GEMVs take offsets out of a block's sum all at once, so an infinite or huge input leaves the difference
// of two infinities. A sum that is not finite is therefore worked out again, a weight at a time.
template <class Params>
__forceinline__ float mended(float sum, const Params& params, const Stored<T>* row, const u32* codes,
                             int column) {
  if (isfinite(sum)) return sum;
  constexpr int words = depth / codes_per_word;
  sum = 0;
#pragma unroll 1
  for (int word = 0; word < words && sum == sum; ++word) {
    const i64 position = i64(column) * words + word;
    const BlockGrid grid = BlockGrid::of(params, position / (block_size / codes_per_word));
#pragma unroll
    for (int nth = 0; nth < codes_per_word; ++nth)
      sum = fmaf(from_stored<T>(row[word * codes_per_word + nth]), grid.weight(codes[position], nth), sum);
  }
  return sum;
}
