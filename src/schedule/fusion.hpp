#pragma once

#include "schedule/anchors.hpp"
#include "schedule/program.hpp"
#include "schedule/storage.hpp"

namespace castiron {

// The kernel that writes `root` to `buffer`. It grows backwards, and has the values where it stops stored.
// With an epilogue, `root` is its end. If `root` is stored in another buffer, the kernel is a copy.
Kernel fuse(Value root, int buffer, const Epilogue* epilogue, const Uses& uses, Storage& storage);

}  // namespace castiron
