#pragma once

#include "backend/cuda/kernels/hopper/hopper.hpp"
#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

// For a matmul or a convolution of dense bytes of these types, which stands in for the kernel at that
// position. Its rows are of whole multiples of 16 bytes, and its weights have room for whole groups of 32
// columns.
std::unique_ptr<Step> make_wgmma_gemm(const Kernel& kernel, const Setting& setting, int position,
                                      OperandTypes types);

}  // namespace castiron::cuda
