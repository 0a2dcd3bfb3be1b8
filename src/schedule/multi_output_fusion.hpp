// Multi-output fusion: a kernel also stores what a later loop would have computed from its result.
#pragma once

#include <functional>

#include "schedule/program.hpp"

namespace castiron {

// So a norm writes floats and their codes, one kernel finds means and variances, and the parts of a
// concatenation are written in place. A loop then has Stores, and a buffer may have several writers.
// `runs_its_loop` is asked of the kernels with an anchor.
void fuse_outputs(Program& program, const std::function<bool(const Kernel&)>& runs_its_loop);

}  // namespace castiron
