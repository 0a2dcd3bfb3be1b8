// The host side of device/plain_product.cuh.
#pragma once

#include <memory>

#include "backend/cuda/step.hpp"

namespace castiron::cuda {

// Whether the kernel serves this MatMul or Conv. It wants weights with their columns last, and then serves
// every size.
bool suits_plain_product(const Kernel& kernel, const Setting& setting);

std::unique_ptr<Step> make_plain_product(const Kernel& kernel, int position, const Setting& setting);

}  // namespace castiron::cuda
