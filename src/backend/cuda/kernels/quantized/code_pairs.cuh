// Turning 4-bit and 8-bit codes into pairs of 16-bit floats for tensor cores, exactly, and with no
// conversion.
//
// The includer defines T, bits and is_float8.
#pragma once

// A pair holds (code + level_offset) / level_scale, where a float8's code stands for its number.
constexpr float level_offset = bits == 4 ? (same<T, f16> ? 1024 : 128) : is_float8 ? 0 : -128;
constexpr float level_scale = is_float8 && same<T, f16> ? 256 : 1;

__forceinline__ u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (same<T, f16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// (word & mask) | others, which the compiler would make two instructions; or the same of ~word.
template <bool Inverts = false>
__forceinline__ u32 masked_into(u32 word, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(word) : "r"(mask), "r"(others), "n"(Inverts ? 0xae : 0xea));
  return word;
}

// The nth code of each half of a word. Under the right exponent, a mantissa counts whole units.
__forceinline__ u32 level_pair(u32 word, int nth) {
  word >>= nth * bits;
  if constexpr (bits == 4) {
    return masked_into(word, 0x000f000f, same<T, f16> ? 0x64006400 : 0x43004300);
  } else if constexpr (is_float8 && same<T, f16>) {
    return masked_into(word << 7, 0x3f803f80, word << 8 & 0x80008000);
  } else if constexpr (is_float8) {
    return multiply_add_pairs(masked_into(word << 4, 0x07f007f0, word << 8 & 0x80008000), 0x7b807b80,
                              0x80008000);
  } else if constexpr (same<T, f16>) {
    return multiply_add_pairs(masked_into(word, 0x00ff00ff, 0x64006400), word_of_ones, 0xe480e480);
  } else {
    // A bfloat16 has seven bits of mantissa, so the eighth chooses between taking off 128 and 256.
    return multiply_add_pairs(masked_into(word, 0x007f007f, 0x43004300), word_of_ones,
                              masked_into<true>(word, 0x00800080, 0xc300c300));
  }
}
