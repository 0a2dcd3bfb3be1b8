// One element of any dtype, and the definition of every cast and scalar function. Written for clarity, not
// speed: it folds small constants and drives the reference back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "ir/dtype.hpp"
#include "ir/function.hpp"

namespace castiron {

class Scalar {
 public:
  Scalar() = default;

  // Rounds to a float type. For an integer type it truncates, saturates at 64 bits (NaN is 0), then wraps.
  static Scalar from_real(DType dtype, double value);
  // Wraps for an integer type.
  static Scalar from_integer(DType dtype, int64_t value);
  static Scalar load(DType dtype, const std::byte* address);

  DType dtype() const { return dtype_; }
  double real() const;
  // The value of a bool or integer; for uint64, its bits.
  int64_t integer() const { return integer_; }

  void store(std::byte* address) const;
  Scalar cast(DType dtype) const;

 private:
  static Scalar from_code(DType dtype, int code);

  DType dtype_ = DType::Bool;
  double real_ = 0;
  int64_t integer_ = 0;
};

std::string to_string(const Scalar& scalar);

Scalar compute(Function function, Scalar a, Scalar b = {});

// The result of reducing nothing with Add, Multiply, Minimum or Maximum.
Scalar identity(Function function, DType dtype);

}  // namespace castiron
