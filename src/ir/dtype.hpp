#pragma once

#include <cstdint>
#include <string>

namespace castiron {

enum class DType : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
};
inline constexpr int dtype_count = 13;

// NumPy's name for it.
std::string to_string(DType dtype);

int bit_width(DType dtype);
inline int64_t byte_width(DType dtype) { return bit_width(dtype) / 8; }

// A set of dtypes, as ops and converters declare what they accept.
struct DTypeSet {
  uint32_t bits = 0;

  template <class... Members>
  static constexpr DTypeSet of(Members... members) {
    return {((1U << static_cast<int>(members)) | ...)};
  }
  constexpr bool contains(DType dtype) const { return (bits & of(dtype).bits) != 0; }
  constexpr DTypeSet operator|(DTypeSet other) const { return {bits | other.bits}; }
};
std::string to_string(DTypeSet set);

inline constexpr auto bools = DTypeSet::of(DType::Bool);
inline constexpr auto signed_integers = DTypeSet::of(DType::Int8, DType::Int16, DType::Int32, DType::Int64);
inline constexpr auto unsigned_integers =
    DTypeSet::of(DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64);
inline constexpr auto integers = signed_integers | unsigned_integers;
inline constexpr auto halves = DTypeSet::of(DType::Float16, DType::BFloat16);
inline constexpr auto floats = halves | DTypeSet::of(DType::Float32, DType::Float64);
inline constexpr auto numbers = integers | floats;
inline constexpr auto all_dtypes = numbers | bools;

constexpr bool is_float(DType dtype) { return floats.contains(dtype); }
constexpr bool is_half(DType dtype) { return halves.contains(dtype); }
constexpr bool is_integer(DType dtype) { return integers.contains(dtype); }

// The type that arithmetic on `dtype` is done and accumulated in.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

}  // namespace castiron
