#include "import/onnx/element_type.hpp"

#include <array>
#include <optional>

#include "support/error.hpp"

namespace castiron::onnx {

DType element_type(int64_t code) {
  using enum DType;
  static constexpr std::array<std::optional<DType>, 29> by_code = {
      std::nullopt,   Float32,    UInt8,          Int8,         UInt16,    Int16,
      Int32,          Int64,      std::nullopt,   Bool,         Float16,   Float64,
      UInt32,         UInt64,     std::nullopt,   std::nullopt, BFloat16,  Float8E4M3FN,
      Float8E4M3FNUZ, Float8E5M2, Float8E5M2FNUZ, UInt4,        Int4,      Float4E2M1,
      Float8E8M0,     UInt2,      Int2,           Float6E2M3,   Float6E3M2};
  if (code <= 0) fail(Fault::Model, "a tensor has no element type");
  if (const auto dtype = code < std::ssize(by_code) ? by_code[code] : std::nullopt) return *dtype;
  fail(Fault::Unsupported, "ONNX element type {}{} is not supported; these are: {}", code,
       code == 8                  ? " (string)"
       : code == 14 || code == 15 ? " (complex)"
                                  : "",
       any_tensor);
}

}  // namespace castiron::onnx
