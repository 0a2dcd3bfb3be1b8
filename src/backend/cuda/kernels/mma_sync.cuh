// One warp's 16x8 matmul on tensor cores, 32 bytes deep. The includer defines T.
#pragma once

constexpr u32 word_of_ones = same<T, f16> ? 0x3c003c00 : same<T, float> ? 0x3f800000 : 0x3f803f80;

// The MMA alone would cut a float's low bits off.
__forceinline__ void round_to_tf32(u32 (&words)[4]) {
#pragma unroll
  for (u32& word : words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

#define MULTIPLY(depth, type)                                                \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__forceinline__ void multiply(float (&sums)[4], const u32* a, u32 b0, u32 b1) {
  if constexpr (same<T, f16>) {
    MULTIPLY("16", "f16");
  } else if constexpr (same<T, float>) {
    MULTIPLY("8", "tf32");
  } else {
    MULTIPLY("16", "bf16");
  }
}

template <bool Transposed>
__forceinline__ void load_matrices(u32 (&to)[4], u32 address) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}
