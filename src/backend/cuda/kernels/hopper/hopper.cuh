// Hopper's asynchronous machinery: barriers in shared memory, and the ordering of wgmma.
#pragma once

#include "backend/cuda/codegen/cluster.cuh"

struct alignas(128) TensorMap {
  u64 words[16];
};

// The start of dynamic shared memory, rounded up to the period of TMA's swizzle.
__forceinline__ u32 aligned_shared_memory() {
  extern __shared__ u8 memory[];
  return (shared_address(memory) + 1023) & ~1023u;
}

__forceinline__ void make_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n\tfence.proxy.async.shared::cta;" ::"r"(barrier),
               "r"(arrivals)
               : "memory");
}

// Arrives, and holds the barrier until that many bytes have been copied.
__forceinline__ void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__forceinline__ void wait_for(u32 barrier, int phase) {
  asm volatile(
      "{\n\t.reg .pred done;\n\tAGAIN:\n\tmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n\t@!done "
      "bra AGAIN;\n\t}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

__forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// An operand of wgmma: rows of 128 bytes, swizzled, in groups of 8 that lie 1024 bytes apart. A transposed
// one that is wider than a row continues `panel_bytes` on. Adding 1 moves it by 16 bytes.
__forceinline__ u64 describe(u32 address, u32 panel_bytes = 16) {
  return u64((address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) | 64ull << 32 | 1ull << 62;
}

__forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Stops the compiler from moving arithmetic on these registers across a fence or a wait.
template <int Count>
__forceinline__ void pin(float (&values)[Count]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <class Integer, int Count>
__forceinline__ void pin(Integer (&values)[Count]) {
#pragma unroll
  for (Integer& value : values) asm volatile("" : "+r"(value)::"memory");
}
