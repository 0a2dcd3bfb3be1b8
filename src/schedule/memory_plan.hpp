#pragma once

#include <cstdint>
#include <vector>

#include "schedule/program.hpp"

namespace castiron {

// Where each temporary lies in one arena, for one binding of the sizes.
struct MemoryPlan {
  static constexpr int64_t alignment = 256;

  std::vector<int64_t> offsets;  // by buffer
  int64_t size = 0;
};

// Two buffers share bytes only if the last kernel to read one comes before the kernel that writes the other.
MemoryPlan plan_memory(const Program& program, const Binding& binding);

}  // namespace castiron
