// Greedy non-maximum suppression, with a task for each list. Only as many candidates are sorted as it looks
// at.
#include <algorithm>
#include <map>

#include "backend/cpu/kernels/provider.hpp"
#include "ir/box.hpp"
#include "support/cancel_meter.hpp"

namespace castiron::cpu {
namespace {

struct List {
  const float* corners;
  const int64_t* groups;  // or null
  std::span<const int32_t> keys;
  std::span<int32_t> kept;
};

// `candidates` has room for every box. Each is a key, above a position.
void suppress(const List& list, float overlap, int64_t* const candidates) {
  int64_t* end = candidates;
  for (int64_t box = 0; box < std::ssize(list.keys); ++box) {
    *end = list.keys[box] * (int64_t{1} << 32) + box;
    end += list.keys[box] != INT32_MAX ? 1 : 0;
  }
  std::map<int64_t, std::vector<Box>> kept_by_group;
  auto place = list.kept.begin();
  CancelMeter meter;
  int64_t* sorted = candidates;
  for (int64_t* next = sorted; next != end && place != list.kept.end(); ++next) {
    if (next == sorted) {
      const int64_t wanted = 4 * (next - candidates) + std::ssize(list.kept) * 5 / 4 + 1;
      sorted = wanted < (end - next) / 16 ? next + wanted : end;
      sorted == end ? std::sort(next, end) : std::partial_sort(next, sorted, end);
    }
    const int64_t position = *next & INT32_MAX;
    std::vector<Box>& kept = kept_by_group[list.groups != nullptr ? list.groups[position] : 0];
    meter.add(std::ssize(kept));
    const Box box(list.corners + 4 * position);
    const auto hides = [&](const Box& better) { return intersection_over_union(box, better) > overlap; };
    if (std::ranges::any_of(kept, hides)) continue;
    kept.push_back(box);
    *place++ = static_cast<int32_t>(position);
  }
  std::fill(place, list.kept.end(), -1);
}

class PlannedNms : public PlannedStep {
 public:
  PlannedNms(const Kernel& kernel, const Binding& binding, int /*threads*/)
      : kernel_(kernel),
        lists_(kernel.result.shape[0].evaluate(binding)),
        lists_in_set_(lists_ / kernel.operands[0].shape[0].evaluate(binding)),
        count_(kernel.operands[0].shape[1].evaluate(binding)),
        room_(kernel.result.shape[1].evaluate(binding)) {
    member_bytes = count_ * int64_t{sizeof(int64_t)};
  }

  void run(const Frame& frame) const override {
    const auto operand = [&](size_t position) { return frame.buffers[kernel_.operands[position].buffer]; };
    frame.team.for_each(lists_, [&](int64_t list, int member) {
      const int64_t first = list / lists_in_set_ * count_;
      suppress(
          {reinterpret_cast<const float*>(operand(0)) + 4 * first,
           kernel_.operands.size() > 3 ? reinterpret_cast<const int64_t*>(operand(3)) + first : nullptr,
           std::span(reinterpret_cast<const int32_t*>(operand(1)) + list * count_, count_),
           std::span(reinterpret_cast<int32_t*>(frame.buffers[kernel_.result.buffer]) + list * room_, room_)},
          *reinterpret_cast<const float*>(operand(2)), reinterpret_cast<int64_t*>(frame.scratch_of(member)));
    });
  }

 private:
  const Kernel& kernel_;
  int64_t lists_;
  int64_t lists_in_set_;
  int64_t count_;
  int64_t room_;
};

}  // namespace

const KernelProvider greedy_nms{.accepts = [](const Node& node) { return node.op == Op::Nms; },
                                .make = make_planning_step<PlannedNms>};

}  // namespace castiron::cpu
