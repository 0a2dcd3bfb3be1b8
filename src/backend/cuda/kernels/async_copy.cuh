// Copies from global to shared memory that a thread starts, and later waits for, in groups.
#pragma once

// It writes zeros, and reads nothing, unless the source exists.
template <int Bytes>
__forceinline__ void start_async_copy(void* to, const void* from, bool exists) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(exists ? Bytes : 0), "n"(Bytes)
                 : "memory");
  }
}

// The same for 16 bytes that are read once, and so should not push others out of L2. Some compilers of CUDA
// 12 are reported to make an illegal instruction of the hint.
__forceinline__ void start_streaming_copy(void* to, const void* from, bool exists) {
#if __CUDACC_VER_MAJOR__ >= 13
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                   u32(__cvta_generic_to_shared(to))),
               "l"(from), "r"(exists ? 16 : 0), "l"(policy)
               : "memory");
#else
  start_async_copy<16>(to, from, exists);
#endif
}

__forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until the whole warp has no more than that many groups unfinished.
template <int Pending>
__forceinline__ void wait_for_warps_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  __syncwarp();
}
