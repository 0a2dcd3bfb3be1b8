// The host side of device/hopper.cuh: maps for the copy engine, and the text of wgmma instructions.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "backend/cuda/libraries.hpp"
#include "ir/dtype.hpp"

namespace castiron::cuda {

// What a multiprocessor has for all of its blocks, and what a block takes beyond its dynamic memory.
constexpr int64_t hopper_shared_bytes = int64_t{228} * 1024;
constexpr int64_t hopper_block_overhead = 2560;

// Blocks that start early go wherever there is room first, even several to a multiprocessor while others have
// none. With this much shared memory each, no more than `load` fit one.
constexpr int64_t bytes_to_limit(int64_t load) { return hopper_shared_bytes / (load + 1); }

// How many multiprocessors clusters of this size can be counted on to reach: they pack imperfectly.
constexpr int64_t usable_processors(int64_t processors, int64_t cluster) {
  return cluster > 2 && processors > 12 * cluster ? processors - 23 * cluster / 4 : processors;
}

// A tensor of halves, innermost axis first. Strides are in bytes, and the innermost axis has none.
struct MappedTensor {
  Address address;
  std::span<const uint64_t> sizes;
  std::span<const uint64_t> strides;
};

// Both copy rows of 64 elements, swizzled, and give zeros outside the tensor.
TensorMap tiled_map(const MappedTensor& tensor, std::span<const unsigned> box);
TensorMap window_map(const MappedTensor& tensor, const int (&lower)[2], const int (&upper)[2],
                     const unsigned (&steps)[4], unsigned pixels);

enum class LeftOperand : uint8_t { Shared, Registers };

// A device function `name(sums, a, b, adds)` for a product of 64 rows by `columns`, 16 deep. With `a` in
// shared memory, b has its depth last; with `a` in four registers, b has its columns last.
std::string wgmma_function(const char* name, DType dtype, int64_t columns, LeftOperand left);

}  // namespace castiron::cuda
