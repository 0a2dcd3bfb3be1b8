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
  // The narrow types are only moved and cast. Each element takes a byte, with its bits at the low end.
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  Float8E8M0,
  Float6E2M3,
  Float6E3M2,
  Float4E2M1,
  Int4,
  UInt4,
  Int2,
  UInt2,
  // A sequence or an empty optional. It never reaches a back end.
  Opaque,
};
// Of tensors.
inline constexpr int dtype_count = static_cast<int>(DType::Opaque);

// NumPy's or ml_dtypes' name for it.
std::string to_string(DType dtype);

int bit_width(DType dtype);
inline int64_t byte_width(DType dtype) { return (bit_width(dtype) + 7) / 8; }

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
// All that can be computed with.
inline constexpr auto all_dtypes = numbers | bools;
inline constexpr auto narrow_floats =
    DTypeSet::of(DType::Float8E4M3FN, DType::Float8E4M3FNUZ, DType::Float8E5M2, DType::Float8E5M2FNUZ,
                 DType::Float8E8M0, DType::Float6E2M3, DType::Float6E3M2, DType::Float4E2M1);
inline constexpr auto narrow_integers = DTypeSet::of(DType::Int4, DType::UInt4, DType::Int2, DType::UInt2);
inline constexpr auto narrow_dtypes = narrow_floats | narrow_integers;
inline constexpr auto any_tensor = all_dtypes | narrow_dtypes;
inline constexpr auto any_value = any_tensor | DTypeSet::of(DType::Opaque);

constexpr bool is_float(DType dtype) { return floats.contains(dtype); }
constexpr bool is_half(DType dtype) { return halves.contains(dtype); }
constexpr bool is_narrow(DType dtype) { return narrow_dtypes.contains(dtype); }
constexpr bool is_integer(DType dtype) { return integers.contains(dtype); }

// What kernels see: a narrow type as its codes.
constexpr DType as_stored(DType dtype) { return is_narrow(dtype) ? DType::UInt8 : dtype; }

// The type that arithmetic on `dtype` is done and accumulated in.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

}  // namespace castiron
