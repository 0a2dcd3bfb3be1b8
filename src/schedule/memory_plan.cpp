#include "schedule/memory_plan.hpp"

#include <algorithm>
#include <map>

#include "support/arithmetic.hpp"

namespace castiron {

MemoryPlan plan_memory(const Program& program, const Binding& binding) {
  std::vector<size_t> last_use(program.buffers.size());
  for (size_t step = 0; step < program.kernels.size(); ++step) {
    last_use[program.kernels[step].loop.buffer] = step;
    for (const int buffer : program.kernels[step].buffers_read()) last_use[buffer] = step;
  }
  struct Block {
    int64_t end;
    size_t last_use;
  };
  std::map<int64_t, Block> live;
  MemoryPlan plan{std::vector<int64_t>(program.buffers.size())};
  for (size_t step = 0; step < program.kernels.size(); ++step) {
    const int buffer = program.kernels[step].loop.buffer;
    if (program.buffers[buffer].kind != Buffer::Kind::Temporary) continue;
    std::erase_if(live, [&](const auto& entry) { return entry.second.last_use < step; });
    const int64_t size =
        round_up(program.buffers[buffer].byte_size().evaluate(binding), MemoryPlan::alignment);
    // The lowest gap that fits keeps the working set in the same few places, and so in cache.
    int64_t start = 0;
    for (const auto& [offset, block] : live) {
      if (offset - start >= size) break;
      start = block.end;
    }
    live[start] = {checked_add(start, size), last_use[buffer]};
    plan.offsets[buffer] = start;
    plan.size = std::max(plan.size, start + size);
  }
  return plan;
}

}  // namespace castiron
