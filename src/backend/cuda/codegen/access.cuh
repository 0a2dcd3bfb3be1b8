// Conversions, vector loads and stores, and index checks.
#pragma once

// Also lets the next kernel start, so that its launch and its constants' loads overlap this one's work.
__forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start even before the earlier ones end. A short kernel does so, since it would not
// hide that start by itself.
__forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every other kernel works from the end, where what the kernel before it wrote last is still in L2.
template <class Index>
__forceinline__ Index block_number(i64 position) {
  return position % 2 == 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

template <class T>
__forceinline__ Held<T> from_stored(Stored<T> bits) {
  if constexpr (same<T, f16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  } else if constexpr (same<T, bf16>) {
    return __uint_as_float(u32(bits) << 16);
  } else {
    return Held<T>(bits);
  }
}

template <class T>
__forceinline__ u32 round_pair(float low, float high) {
  u32 bits;
  if constexpr (same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// To an integer it truncates, saturates at 64 bits (NaN is 0), then wraps.
template <class To, class From>
__forceinline__ Held<To> convert(From x) {
  if constexpr (is_half<To>) {
    return from_stored<To>(u16(round_pair<To>(float(x), 0)));
  } else if constexpr (is_real<From> && !is_real<To> && !same<To, bool>) {
    return x != x ? To(0) : same<To, u64> && x > 0 ? To(u64(x)) : To(i64(x));
  } else {
    return To(x);
  }
}

// The widest type in which that many bytes can move.
template <int Bytes>
using Word = typename Choose<
    (Bytes >= 16), uint4,
    typename Choose<
        Bytes == 8, uint2,
        typename Choose<Bytes == 4, u32, typename Choose<Bytes == 2, u16, u8>::Type>::Type>::Type>::Type;

template <class T, int Count>
struct Pack {
  static constexpr int bytes = Count * sizeof(Stored<T>);
  static_assert(bytes % 16 == 0 || (bytes & (bytes - 1)) == 0);
  static constexpr int word_count = (bytes + 15) / 16;
  Word<bytes> words[word_count];

  __forceinline__ Held<T> at(int lane) const {
    Stored<T> elements[Count];
    memcpy(elements, words, bytes);
    return from_stored<T>(elements[lane]);
  }
};

// Zeros if the guard is false.
template <class T, int Count>
__forceinline__ Pack<T, Count> load(const Stored<T>* from, bool guard) {
  Pack<T, Count> pack{};
  if (guard) {
#pragma unroll
    for (int i = 0; i < pack.word_count; ++i)
      pack.words[i] = reinterpret_cast<const Word<Pack<T, Count>::bytes>*>(from)[i];
  }
  return pack;
}

template <class T, class... Values>
__forceinline__ void store(Stored<T>* to, Values... values) {
  constexpr int count = sizeof...(values);
  Pack<T, count> pack;
  if constexpr (is_half<T>) {
    const float reals[] = {values..., 0};
    u32 pairs[(count + 1) / 2];
#pragma unroll
    for (int i = 0; i < count; i += 2) pairs[i / 2] = round_pair<T>(reals[i], reals[i + 1]);
    memcpy(pack.words, pairs, pack.bytes);
  } else {
    const Stored<T> elements[] = {Stored<T>(values)...};
    memcpy(pack.words, elements, pack.bytes);
  }
#pragma unroll
  for (int i = 0; i < pack.word_count; ++i)
    reinterpret_cast<Word<Pack<T, count>::bytes>*>(to)[i] = pack.words[i];
}

// The nearest codes of two floats, with the first in the lowest byte, and above them the lower half of
// `upper`.
template <class T>
__forceinline__ u32 pack_saturated(float first, float second, u32 upper) {
  if constexpr (same<T, e4m3>) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair | upper << 16;
  } else if constexpr (same<T, u8>) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
        : "+r"(upper)
        : "r"(__float2int_rn(second)), "r"(__float2int_rn(first)));
    return upper;
  } else {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(upper)
        : "r"(__float2int_rn(second)), "r"(__float2int_rn(first)));
    return upper;
  }
}

// Up to 8 floats, as their nearest codes of i8, u8 or e4m3.
template <class T, class... Values>
__forceinline__ void store_saturated(void* to, Values... values) {
  constexpr int count = sizeof...(values);
  const float reals[8] = {values...};
  u32 words[2];
#pragma unroll
  for (int i = 0; i < count; i += 4)
    words[i / 4] = pack_saturated<T>(reals[i], reals[i + 1],
                                     count > 2 ? pack_saturated<T>(reals[i + 2], reals[i + 3], 0) : 0);
  Word<count> word;
  memcpy(&word, words, count);
  *static_cast<Word<count>*>(to) = word;
}

// For positions, which are never negative. Unsigned division is the cheaper.
template <class A, class B>
using Unsigned = typename Choose<sizeof(A) == 8 || sizeof(B) == 8, u64, u32>::Type;
template <class A, class B>
__forceinline__ auto index_quotient(A a, B b) {
  return decltype(a + b)(Unsigned<A, B>(a) / Unsigned<A, B>(b));
}
template <class A, class B>
__forceinline__ auto index_remainder(A a, B b) {
  return decltype(a + b)(Unsigned<A, B>(a) % Unsigned<A, B>(b));
}

// The same for a size that the host has turned into a multiplier and a shift.
struct Reciprocal {
  u32 multiplier, shift;
};
template <class B>
struct Divisor {
  B size;
  Reciprocal reciprocal;
};
template <class B>
__forceinline__ Divisor<B> divisor(B size, Reciprocal reciprocal) {
  return {size, reciprocal};
}
template <class A, class B>
__forceinline__ auto index_quotient(A a, Divisor<B> b) {
  if constexpr (sizeof(a + b.size) == 8) {
    return index_quotient(a, b.size);
  } else {
    return B((u64(__umulhi(a, b.reciprocal.multiplier)) + u32(a)) >> b.reciprocal.shift);
  }
}
template <class A, class B>
__forceinline__ auto index_remainder(A a, Divisor<B> b) {
  return decltype(a + b.size)(Unsigned<A, B>(a) - Unsigned<A, B>(index_quotient(a, b)) * b.size);
}

template <class A, class B>
__forceinline__ bool is_inside(A index, B extent) {
  return Unsigned<A, B>(index) < Unsigned<A, B>(extent);
}

// The first fault of a run is the one that is kept.
__forceinline__ bool check_index(i64 index, i64 extent, IndexFault* fault, i64 kernel) {
  if (index >= -extent && index < extent) return true;
  if (atomicCAS(reinterpret_cast<u64*>(&fault->kernel), 0, kernel) == 0) {
    fault->index = index;
    fault->extent = extent;
  }
  return false;
}

// It is always in range, since a kernel that is being timed takes leftovers for indices that need no check.
template <class Index>
__forceinline__ Index wrap_index(i64 index, Index extent) {
  using Position = Unsigned<Index, Index>;
  return Index(min(Position(index < 0 ? index + extent : index), Position(extent - 1)));
}
