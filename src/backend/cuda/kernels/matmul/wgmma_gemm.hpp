#pragma once

#include "backend/cuda/kernels/hopper/hopper.hpp"
#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

// For an IntegerMatMul with no zero points, whose bytes are of these types, and which stands in for the
// kernel at that position. Its rows are of whole multiples of 16 bytes, and its columns are whole groups
// of 32.
std::unique_ptr<Step> make_wgmma_gemm(const Kernel& kernel, const Setting& setting, int position,
                                      OperandTypes types);

}  // namespace castiron::cuda
