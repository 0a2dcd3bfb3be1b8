#pragma once

#include <cstddef>
#include <cstdint>

#include "ir/tensor.hpp"
#include "support/arithmetic.hpp"

namespace castiron {

// A dense, row-major array on the host or a device. It does not own its memory.
struct Array {
  static constexpr int host = -1;

  std::byte* data = nullptr;
  DType dtype = DType::Float32;
  Extents shape;
  int device = host;  // or a CUDA ordinal

  int64_t byte_size() const { return checked_multiply(checked_product(shape), byte_width(dtype)); }
};

}  // namespace castiron
