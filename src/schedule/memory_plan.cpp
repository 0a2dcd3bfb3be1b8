#include "schedule/memory_plan.hpp"

#include <algorithm>
#include <map>

#include "support/arithmetic.hpp"

namespace castiron {
namespace {

// The free parts of an arena that has no end.
class Gaps {
 public:
  // The lowest gap that fits keeps the working set in the same few places, and so in cache.
  int64_t take(int64_t size) {
    auto gap = starts_.begin();
    while (gap->first != INT64_MAX && gap->first - gap->second < size) ++gap;
    const int64_t start = gap->second;
    gap->second = checked_add(start, size);
    if (gap->second == gap->first && gap->first != INT64_MAX) starts_.erase(gap);
    return start;
  }

  void give_back(int64_t start, int64_t size) {
    if (size == 0) return;
    const int64_t end = start + size;
    if (const auto before = starts_.extract(start)) start = before.mapped();
    const auto after = starts_.upper_bound(end);
    (after->second == end ? after->second : starts_[end]) = start;
  }

 private:
  std::map<int64_t, int64_t> starts_ = {{INT64_MAX, 0}};  // by end
};

}  // namespace

MemoryPlan plan_memory(const Program& program, const Binding& binding) {
  std::vector<size_t> last_use(program.buffers.size());
  for (size_t step = 0; step < program.kernels.size(); ++step) {
    for (const int buffer : program.kernels[step].buffers_written()) last_use[buffer] = step;
    for (const int buffer : program.kernels[step].buffers_read()) last_use[buffer] = step;
  }
  // Undoing a scatter takes its rows and its log.
  for (const Kernel& kernel : program.kernels) {
    if (kernel.undo_log != Instruction::none)
      last_use[kernel.undo_log] = last_use[kernel.operands[1].buffer] = program.kernels.size() - 1;
  }
  struct Block {
    int64_t start;
    int64_t size;
  };
  std::vector<std::vector<Block>> expiring(program.kernels.size());  // by the step that uses them last
  std::vector<bool> is_placed(program.buffers.size());               // several kernels may each write a part
  Gaps gaps;
  MemoryPlan plan{std::vector<int64_t>(program.buffers.size())};
  for (size_t step = 0, expired = 0; step < program.kernels.size(); ++step) {
    for (const int buffer : program.kernels[step].buffers_written()) {
      if (program.buffers[buffer].kind != Buffer::Kind::Temporary || is_placed[buffer]) continue;
      is_placed[buffer] = true;
      const int64_t size =
          round_up(program.buffers[buffer].byte_size().evaluate(binding), MemoryPlan::alignment);
      const int64_t start = plan.offsets[buffer] = gaps.take(size);
      expiring[last_use[buffer]].push_back({start, size});
      plan.size = std::max(plan.size, start + size);
    }
    if (step + 1 < program.kernels.size() && program.kernels[step + 1].is_beside_previous) continue;
    for (; expired <= step; ++expired) {
      for (const Block& block : expiring[expired]) gaps.give_back(block.start, block.size);
    }
  }
  return plan;
}

}  // namespace castiron
