#include "import/aten/promotion.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "support/error.hpp"

namespace castiron::aten {
namespace {

int kind_of(DType dtype) { return dtype == DType::Bool ? 0 : is_integer(dtype) ? 1 : 2; }

bool loses_nothing(const Operand& operand, DType half) {
  if (operand.value.dtype() == half || operand.value.rank() > 0) return true;
  const auto number = uniform_value(operand.value);
  return number && number->cast(half).real() == number->real();
}

}  // namespace

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (is_half(a) && is_half(b)) return DType::Float32;
  if (unsigned_integers.contains(a) == unsigned_integers.contains(b))
    return bit_width(a) > bit_width(b) ? a : b;
  if (unsigned_integers.contains(b)) std::swap(a, b);
  if (a != DType::UInt8) fail(Fault::Unsupported, "PyTorch has no dtype for both {} and {}", a, b);
  return b == DType::Int8 ? DType::Int16 : b;
}

DType result_dtype(const std::vector<Operand>& operands) {
  std::array<std::optional<DType>, 3> ranked;
  for (const auto& [value, is_number] : operands) {
    const DType own = is_number && is_float(value.dtype()) ? DType::Float32 : value.dtype();
    std::optional<DType>& slot = ranked[is_number ? 2 : value.rank() == 0 ? 1 : 0];
    slot = promote(slot.value_or(own), own);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& dtype : ranked) {
    if (dtype && (!result || kind_of(*dtype) > kind_of(*result))) result = dtype;
  }
  if (!result) fail(Fault::Model, "it has no operands");
  return *result;
}

DType working_dtype(DType dtype, const std::vector<Operand>& operands) {
  const auto fits = [&](const Operand& operand) { return loses_nothing(operand, dtype); };
  return is_half(dtype) && !std::ranges::all_of(operands, fits) ? DType::Float32 : dtype;
}

}  // namespace castiron::aten
