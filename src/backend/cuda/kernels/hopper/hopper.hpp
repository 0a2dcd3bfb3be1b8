// The host side of hopper.cuh: maps for TMA, and the text of wgmma instructions.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "backend/cuda/driver/libraries.hpp"
#include "ir/dtype.hpp"

namespace castiron::cuda {

// The shared memory that a block takes beyond its dynamic memory.
constexpr int64_t block_overhead_bytes = 2560;

// Its innermost axis comes first, and is counted in units of two bytes. Strides are in bytes, and that axis
// has none.
struct MappedTensor {
  Address address;
  std::span<const uint64_t> sizes;
  std::span<const uint64_t> strides;
  // Whether it holds float32, which TMA is to round; wgmma alone would cut the low bits off. A copy's
  // innermost coordinate then counts floats.
  bool rounds_to_tf32 = false;
};

// Both copy rows of 64 units, swizzled, and give zeros outside the tensor.
TensorMap tiled_map(const MappedTensor& tensor, std::span<const unsigned> box);
TensorMap window_map(const MappedTensor& tensor, std::span<const int> lower, std::span<const int> upper,
                     std::span<const unsigned> steps, unsigned pixels);

enum class LeftOperand : uint8_t { Shared, Registers };

// Both 16-bit floats, both float32, both 8-bit integers, or both Float8E4M3FN.
struct OperandTypes {
  DType a;
  DType b;
};

// A device function `name(sums, a, b, adds)` for an MMA of 64 rows by `columns`, 32 bytes deep. With `a` in
// shared memory, b has its depth last; with `a` in four registers, b has its columns last.
std::string wgmma_function(const char* name, OperandTypes types, int64_t columns, LeftOperand left);

}  // namespace castiron::cuda
