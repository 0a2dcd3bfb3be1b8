// The host side of nms.cuh.
#include <algorithm>

#include "backend/cuda/kernels/detection/nms_params.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/sort/merge_sort.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

class NmsStep : public Step {
 public:
  NmsStep(const Kernel& kernel, const Setting& /*setting*/) : kernel_(kernel) {}

  std::vector<std::string> sources() const override {
    return {"#include \"backend/cuda/kernels/detection/nms.cuh\"\n", Sorter::source(DType::Int32)};
  }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"sorted, then greedy", [this, &planner] { return plan(planner); }}};
  }

 private:
  Launch plan(const Planner& planner) const {
    const Extents shape = evaluate(kernel_.operands[1].shape, planner.binding);
    const NmsParams sizes{.lists_in_set = shape[0] / kernel_.operands[0].shape[0].evaluate(planner.binding),
                          .count = shape[1],
                          .room = kernel_.result.shape[1].evaluate(planner.binding)};
    const Sorter sorter(planner, DType::Int32, shape, sizes.count);
    const int64_t order_offset = round_up(sorter.workspace_bytes(), 256);
    // With little room, most of a large tile would never be reached.
    const int64_t threads = std::min(
        {round_up(sizes.count, 32), round_up(2 * sizes.room, 256), int64_t{NmsParams::most_threads}});
    const Grid grid{planner.kernels.function(sources()[0]), shape[0], threads};
    return {[=, this](const Frame& frame) {
              const auto operand = [&](size_t position) {
                return position < kernel_.operands.size() ? frame.buffers[kernel_.operands[position].buffer]
                                                          : 0;
              };
              NmsParams params = sizes;
              params.corners = operand(0);
              params.keys = operand(1);
              params.overlap = operand(2);
              params.groups = operand(3);
              params.order = frame.workspace() + order_offset;
              params.kept = frame.buffers[kernel_.result.buffer];
              sorter.enqueue(frame, params.keys, params.order);
              grid.launch(frame, {&params});
            },
            order_offset + checked_product(shape) * int64_t{sizeof(int64_t)}};
  }

  const Kernel& kernel_;
};

}  // namespace

const KernelProvider greedy_nms{
    .accepts = [](const Node& node, const DeviceModel&) { return node.op == Op::Nms; },
    .make = make_step<NmsStep>};

}  // namespace castiron::cuda
