// One launch for several kernels that need nothing of each other.
#pragma once

#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

constexpr size_t most_joint_kernels = 8;

// Whether its step is a Part, and small enough.
bool can_share_launch(const Kernel& kernel);
// The steps are those of the kernels from `first` on, and must outlive it.
std::unique_ptr<Step> make_joint_step(std::span<const std::unique_ptr<Step>> steps, const Kernel* first);

}  // namespace castiron::cuda
