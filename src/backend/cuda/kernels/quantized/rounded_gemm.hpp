// A QuantizedMatMul on 8-bit tensor cores. round_rows.cuh writes its rows to the workspace, and
// wgmma_gemm.cuh multiplies them there.
#pragma once

#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

// Null unless its rows may be rounded, and its weights have one scale for each column.
std::unique_ptr<Step> make_rounded_gemm(const Kernel& kernel, const Setting& setting);

}  // namespace castiron::cuda
