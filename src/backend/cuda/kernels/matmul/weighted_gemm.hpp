// What the GEMMs by weights, of halves or in TF32, on wgmma and on mma.sync, ask of a MatMul or a Conv.
#pragma once

#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

// Whether it is one product for tensor cores, whose left operand can be copied 16 bytes at a time and whose
// weights have their depth last. Constants and filters are laid out to suit; a matrix that comes with the
// call must suit as it is.
bool has_aligned_operands(const Kernel& kernel, const Setting& setting);

// So many of the kernel's operands' elements, in units of two bytes.
inline int64_t in_units(const Kernel& kernel, int64_t elements) {
  return elements * byte_width(kernel.operand_dtype) / 2;
}

// How many neighbouring columns its epilogue can take at once: 8, 4 or 1. Of float32, 4 fill a store.
int epilogue_lanes(const Kernel& kernel);

// The first kernel after that position for which `suits` holds; null if there is none.
const Kernel* next_gemm(const Setting& setting, int position, bool (*suits)(const Kernel&, const Setting&));

// How much of that kernel's weights each of some blocks should fetch into L2: a multiple of 16 bytes.
int bytes_to_prefetch(const Kernel* next, const Program& program, int64_t blocks);

}  // namespace castiron::cuda
