// The host side of mma_gemv.cuh.
#pragma once

#include <memory>

#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

// Whether the kernel can serve this MatMul, with its weights laid out depth last, or this QuantizedMatMul,
// for some of its sizes.
bool suits_mma_gemv(const Kernel& kernel, const Setting& setting);
// It has no candidate for more than 16 rows.
std::unique_ptr<Step> make_mma_gemv(const Kernel& kernel, const Setting& setting);

}  // namespace castiron::cuda
