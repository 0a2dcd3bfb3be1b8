#include "schedule/horizontal_fusion.hpp"

#include <algorithm>
#include <map>

namespace castiron {
namespace {

// A scatter that may work in place writes what it reads.
std::vector<int> buffers_changed(const Kernel& kernel) {
  std::vector<int> buffers = kernel.buffers_written();
  if (kernel.undo_log != Instruction::none) buffers.push_back(kernel.operands[0].buffer);
  return buffers;
}

// Each kernel joins the earliest group that has room, and comes after all that it depends on. It looks back
// only so far, since what is computed early must be kept for longer.
void regroup(std::span<Kernel> run, size_t most_kernels) {
  constexpr size_t reach = 4;
  std::vector<std::vector<Kernel>> groups;
  // By buffer, the first group that may read it, and the first that may change it.
  std::map<int, size_t> readable;
  std::map<int, size_t> writable;
  for (Kernel& kernel : run) {
    const std::vector<int> read = kernel.buffers_read();
    const std::vector<int> changed = buffers_changed(kernel);
    size_t group = groups.size() - std::min(groups.size(), reach);
    for (const int buffer : read) group = std::max(group, readable[buffer]);
    for (const int buffer : changed) group = std::max(group, writable[buffer]);
    while (group < groups.size() && groups[group].size() == most_kernels) ++group;
    if (group == groups.size()) groups.emplace_back();
    for (const int buffer : read) writable[buffer] = std::max(writable[buffer], group + 1);
    for (const int buffer : changed) readable[buffer] = writable[buffer] = group + 1;
    kernel.is_beside_previous = !groups[group].empty();
    groups[group].push_back(std::move(kernel));
  }
  auto place = run.begin();
  for (std::vector<Kernel>& group : groups) place = std::ranges::move(group, place).out;
}

}  // namespace

void fuse_horizontally(Program& program, bool (*can_share)(const Kernel&), size_t most_kernels) {
  for (auto first = program.kernels.begin(); first != program.kernels.end();) {
    const auto end = std::find_if_not(first, program.kernels.end(), can_share);
    regroup({first, end}, most_kernels);
    first = std::find_if(end, program.kernels.end(), can_share);
  }
}

}  // namespace castiron
