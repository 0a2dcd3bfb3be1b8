// One warp's 16x8x16 matmul on tensor cores. The includer defines T.
#pragma once

constexpr u32 pair_of_ones = same<T, f16> ? 0x3c003c00 : 0x3f803f80;

#define MULTIPLY(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__forceinline__ void multiply(float (&sums)[4], const u32* a, u32 b0, u32 b1) {
  if constexpr (same<T, f16>) {
    MULTIPLY("f16");
  } else {
    MULTIPLY("bf16");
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
