// Horizontal fusion: kernels that need nothing of each other can share a launch.
#pragma once

#include "schedule/program.hpp"

namespace castiron {

// Reorders each unbroken run of kernels that `can_share` into groups of at most `most_kernels` independent
// ones, and sets `is_beside_previous` within each group.
void fuse_horizontally(Program& program, bool (*can_share)(const Kernel&), size_t most_kernels);

}  // namespace castiron
