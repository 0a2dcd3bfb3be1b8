#include "ir/scalar.hpp"

#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "ir/half.hpp"
#include "ir/narrow.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

template <class T>
T read(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

int64_t truncate(double value, DType dtype) {
  if (std::isnan(value)) return 0;
  if (dtype == DType::UInt64 && value >= 0x1p63) {
    return value >= 0x1p64 ? -1 : static_cast<int64_t>(static_cast<uint64_t>(value));
  }
  if (value >= 0x1p63) return INT64_MAX;
  return value <= -0x1p63 ? INT64_MIN : static_cast<int64_t>(value);
}

bool is_real(DType dtype) { return (floats | narrow_floats).contains(dtype); }

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double compute_real(Function function, double a, double b) {
  switch (function) {
    case Function::Negate: return -a;
    case Function::Abs: return std::fabs(a);
    case Function::Sign: return a > 0 ? 1 : a < 0 ? -1 : a;
    case Function::Floor: return std::floor(a);
    case Function::Ceil: return std::ceil(a);
    case Function::Round: return std::nearbyint(a);
    case Function::IsNan: return std::isnan(a) ? 1 : 0;
    case Function::Sqrt: return std::sqrt(a);
    case Function::Exp: return std::exp(a);
    case Function::Expm1: return std::expm1(a);
    case Function::Log: return std::log(a);
    case Function::Log1p: return std::log1p(a);
    case Function::Sin: return std::sin(a);
    case Function::Cos: return std::cos(a);
    case Function::Tan: return std::tan(a);
    case Function::Asin: return std::asin(a);
    case Function::Acos: return std::acos(a);
    case Function::Atan: return std::atan(a);
    case Function::Sinh: return std::sinh(a);
    case Function::Cosh: return std::cosh(a);
    case Function::Tanh: return std::tanh(a);
    case Function::Asinh: return std::asinh(a);
    case Function::Acosh: return std::acosh(a);
    case Function::Atanh: return std::atanh(a);
    case Function::Erf: return std::erf(a);
    case Function::Sigmoid: return sigmoid(a);
    case Function::Silu: return a * sigmoid(a);
    case Function::Gelu: return a / 2 * (1 + std::erf(a / std::numbers::sqrt2));
    case Function::GeluTanh:
      return a / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a)));
    case Function::Erfc: return std::erfc(a);
    case Function::Lgamma: return std::lgamma(a);
    case Function::Log2: return std::log2(a);
    case Function::Log10: return std::log10(a);
    case Function::Trunc: return std::trunc(a);
    case Function::Add: return a + b;
    case Function::Subtract: return a - b;
    case Function::Multiply: return a * b;
    case Function::Divide: return a / b;
    case Function::Remainder: return std::fmod(a, b);
    case Function::Modulo: {
      const double remainder = std::fmod(a, b);
      return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
    }
    case Function::Power: return std::pow(a, b);
    case Function::Atan2: return std::atan2(a, b);
    case Function::Minimum: return std::isnan(a) || a < b ? a : b;
    case Function::Maximum: return std::isnan(a) || a > b ? a : b;
    case Function::Equal: return a == b ? 1 : 0;
    case Function::Less: return a < b ? 1 : 0;
    case Function::LessEqual: return a <= b ? 1 : 0;
    default: internal_error(text("{} is not a float function", function));
  }
}

// A negative exponent gives the truncated reciprocal.
uint64_t integer_power(uint64_t base, uint64_t exponent, bool is_signed) {
  if (is_signed && static_cast<int64_t>(exponent) < 0 && base != 1 && base != UINT64_MAX) return 0;
  uint64_t result = 1;
  for (; exponent != 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

// Works on 64-bit patterns, which wrap; the caller narrows the result.
uint64_t compute_integer(Function function, DType dtype, uint64_t a, uint64_t b) {
  const bool is_signed = signed_integers.contains(dtype);
  const auto signed_a = static_cast<int64_t>(a);
  const auto signed_b = static_cast<int64_t>(b);
  const bool less = is_signed ? signed_a < signed_b : a < b;
  const bool negative = is_signed && signed_a < 0;
  const bool shifts_out = b >= static_cast<uint64_t>(bit_width(dtype));
  switch (function) {
    case Function::Negate: return 0 - a;
    case Function::Abs: return negative ? 0 - a : a;
    case Function::Sign: return negative ? UINT64_MAX : a != 0 ? 1 : 0;
    case Function::Not: return dtype == DType::Bool ? 1 - a : ~a;
    case Function::Add: return a + b;
    case Function::Subtract: return a - b;
    case Function::Multiply: return a * b;
    case Function::Divide:
      if (b == 0) return 0;
      return !is_signed ? a / b : signed_b == -1 ? 0 - a : signed_a / signed_b;
    case Function::Remainder:
      if (b == 0) return 0;
      return !is_signed ? a % b : signed_b == -1 ? 0 : signed_a % signed_b;
    case Function::FloorDivide: return is_signed ? floor_quotient(signed_a, signed_b) : b == 0 ? 0 : a / b;
    case Function::Modulo: return is_signed ? floor_remainder(signed_a, signed_b) : b == 0 ? 0 : a % b;
    case Function::Power: return integer_power(a, b, is_signed);
    case Function::Minimum: return less ? a : b;
    case Function::Maximum: return less ? b : a;
    case Function::And: return a & b;
    case Function::Or: return a | b;
    case Function::Xor: return a ^ b;
    case Function::ShiftLeft: return shifts_out ? 0 : a << b;
    case Function::ShiftRight:
      if (shifts_out) return negative ? UINT64_MAX : 0;
      return is_signed ? signed_a >> b : a >> b;
    case Function::Equal: return a == b ? 1 : 0;
    case Function::Less: return less ? 1 : 0;
    case Function::LessEqual: return less || a == b ? 1 : 0;
    default: internal_error(text("{} is not an integer function", function));
  }
}

}  // namespace

Scalar Scalar::from_real(DType dtype, double value) {
  if (dtype == DType::Bool) return from_integer(dtype, value != 0 ? 1 : 0);
  if (!is_real(dtype)) {
    const Scalar wrapped = from_integer(dtype, truncate(value, dtype));
    return is_narrow(dtype) && wrapped.real() != std::trunc(value) ? from_integer(dtype, 0) : wrapped;
  }
  if (is_narrow(dtype)) return from_code(dtype, narrow_float(dtype).encode(value));
  Scalar scalar;
  scalar.dtype_ = dtype;
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::Float16: scalar.real_ = from_float16(to_float16(single)); break;
    case DType::BFloat16: scalar.real_ = from_bfloat16(to_bfloat16(single)); break;
    case DType::Float32: scalar.real_ = single; break;
    default: scalar.real_ = value;
  }
  return scalar;
}

Scalar Scalar::from_integer(DType dtype, int64_t value) {
  if (dtype == DType::Float64 || narrow_floats.contains(dtype))
    return from_real(dtype, static_cast<double>(value));
  if (is_float(dtype)) return from_real(dtype, static_cast<float>(value));
  Scalar scalar;
  scalar.dtype_ = dtype;
  const int unused = 64 - bit_width(dtype);
  const uint64_t raised = static_cast<uint64_t>(value) << unused;
  if (dtype == DType::Bool) {
    scalar.integer_ = value != 0 ? 1 : 0;
  } else if (signed_integers.contains(dtype) || dtype == DType::Int4 || dtype == DType::Int2) {
    scalar.integer_ = static_cast<int64_t>(raised) >> unused;
  } else {
    scalar.integer_ = static_cast<int64_t>(raised >> unused);
  }
  return scalar;
}

Scalar Scalar::from_code(DType dtype, int code) {
  Scalar scalar;
  scalar.dtype_ = dtype;
  scalar.integer_ = code & ((1 << bit_width(dtype)) - 1);
  scalar.real_ = narrow_float(dtype).decode(static_cast<int>(scalar.integer_));
  return scalar;
}

Scalar Scalar::load(DType dtype, const std::byte* address) {
  if (narrow_floats.contains(dtype)) return from_code(dtype, read<uint8_t>(address));
  switch (dtype) {
    case DType::Float16: return from_real(dtype, from_float16(read<uint16_t>(address)));
    case DType::BFloat16: return from_real(dtype, from_bfloat16(read<uint16_t>(address)));
    case DType::Float32: return from_real(dtype, read<float>(address));
    case DType::Float64: return from_real(dtype, read<double>(address));
    default: {
      int64_t bits = 0;
      std::memcpy(&bits, address, byte_width(dtype));
      return from_integer(dtype, bits);
    }
  }
}

double Scalar::real() const {
  if (is_real(dtype_)) return real_;
  if (dtype_ == DType::UInt64) return static_cast<double>(static_cast<uint64_t>(integer_));
  return static_cast<double>(integer_);
}

void Scalar::store(std::byte* address) const {
  if (is_narrow(dtype_))
    return write(address, static_cast<uint8_t>(integer_ & ((1 << bit_width(dtype_)) - 1)));
  switch (dtype_) {
    case DType::Float16: return write(address, to_float16(static_cast<float>(real_)));
    case DType::BFloat16: return write(address, to_bfloat16(static_cast<float>(real_)));
    case DType::Float32: return write(address, static_cast<float>(real_));
    case DType::Float64: return write(address, real_);
    default: std::memcpy(address, &integer_, byte_width(dtype_));
  }
}

Scalar Scalar::cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  if (is_real(dtype_)) return from_real(dtype, real_);
  if (dtype_ == DType::UInt64 && is_real(dtype)) {
    return from_real(dtype,
                     dtype == DType::Float64 ? real() : static_cast<float>(static_cast<uint64_t>(integer_)));
  }
  return from_integer(dtype, integer_);
}

std::string to_string(const Scalar& scalar) {
  if (scalar.dtype() == DType::Bool) return scalar.integer() != 0 ? "true" : "false";
  if (scalar.dtype() == DType::UInt64) return text("{}", static_cast<uint64_t>(scalar.integer()));
  return is_real(scalar.dtype()) ? text("{:g}", scalar.real()) : text("{}", scalar.integer());
}

Scalar compute(Function function, Scalar a, Scalar b) {
  const DType result = result_dtype(function, a.dtype());
  if (is_float(a.dtype())) return Scalar::from_real(result, compute_real(function, a.real(), b.real()));
  const uint64_t bits = compute_integer(function, a.dtype(), a.integer(), b.integer());
  return Scalar::from_integer(result, static_cast<int64_t>(bits));
}

Scalar identity(Function function, DType dtype) {
  if (function == Function::Add) return Scalar::from_integer(dtype, 0);
  if (function == Function::Multiply) return Scalar::from_integer(dtype, 1);
  const bool lowest = function == Function::Maximum;
  if (is_float(dtype)) return Scalar::from_real(dtype, lowest ? -infinity : infinity);
  if (!signed_integers.contains(dtype)) return Scalar::from_integer(dtype, lowest ? 0 : -1);
  const int64_t highest = INT64_MAX >> (64 - bit_width(dtype));
  return Scalar::from_integer(dtype, lowest ? -highest - 1 : highest);
}

}  // namespace castiron
