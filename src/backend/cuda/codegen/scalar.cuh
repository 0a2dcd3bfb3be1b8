// What every generated kernel uses. It includes no CUDA header, which keeps NVRTC quick.
#pragma once

#include "backend/cuda/codegen/params.hpp"

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
struct f16 {};
struct bf16 {};
struct e4m3 {};  // its codes lie and are held as u8

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <bool Condition, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};
template <class T>
constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T>
constexpr bool is_real = same<T, float> || same<T, double>;
template <class T>
constexpr bool is_signed = T(-1) < T(0);

// A type as it lies in memory, and as it is held in a register.
template <class T>
using Stored = typename Choose<is_half<T>, u16, typename Choose<same<T, bool>, u8, T>::Type>::Type;
template <class T>
using Held = typename Choose<is_half<T>, float, T>::Type;

#include "backend/cuda/codegen/access.cuh"
#include "backend/cuda/codegen/functions.cuh"
#include "backend/cuda/codegen/team.cuh"
