// The host side of claiming_scatter.cuh.
#include <numeric>

#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/scatter/claiming_params.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

constexpr const char* source =
    "#include \"backend/cuda/codegen/scalar.cuh\"\n#include "
    "\"backend/cuda/kernels/scatter/claiming_scatter.cuh\"\n";

class ClaimingScatter : public Step {
 public:
  ClaimingScatter(const Kernel& kernel, const Setting& /*setting*/) : kernel_(kernel) {}

  std::vector<std::string> sources() const override { return {source}; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const Sizes sizes{kernel_.result.shape[0].evaluate(planner.binding),
                      kernel_.operands[2].shape[0].evaluate(planner.binding),
                      kernel_.result.shape[1].evaluate(planner.binding) * byte_width(kernel_.dtype)};
    // Claims for very many short rows would take far more memory than a sort of a few updates.
    if (sizes.updates > UINT32_MAX || (sizes.row_bytes < 64 && sizes.rows > 64 * sizes.updates)) return {};
    return {{"claims", [this, &planner, sizes] { return plan(planner, sizes); }}};
  }

 private:
  struct Sizes {
    int64_t rows;
    int64_t updates;
    int64_t row_bytes;
  };

  void launch(Handle function, const Sizes& sizes, const Frame& frame, ClaimingPass pass) const {
    const bool copies = pass == ClaimingPass::Copy;
    const int64_t word_bytes = std::gcd(sizes.row_bytes * (copies ? sizes.rows : 1), 16);
    const int64_t items = pass == ClaimingPass::Offer || pass == ClaimingPass::Claim
                              ? sizes.updates
                              : (copies ? sizes.rows : sizes.updates) * sizes.row_bytes / word_bytes;
    const ClaimingParams params{.data = frame.buffers[kernel_.operands[0].buffer],
                                .rows = frame.buffers[kernel_.operands[1].buffer],
                                .updates = frame.buffers[kernel_.operands[2].buffer],
                                .result = frame.buffers[kernel_.result.buffer],
                                .undo_log = undo_log(frame),
                                .claims = frame.workspace(),
                                .row_count = sizes.rows,
                                .items = items,
                                .width = sizes.row_bytes / word_bytes,
                                .word_bytes = static_cast<uint32_t>(word_bytes),
                                .pass = pass};
    Grid{function, ceil_quotient(items, claiming_threads), claiming_threads}.launch(frame, {&params});
  }

  Address undo_log(const Frame& frame) const {
    return kernel_.undo_log != Instruction::none ? frame.buffers[kernel_.undo_log] : 0;
  }

  Launch plan(const Planner& planner, const Sizes& sizes) const {
    const Handle function = planner.kernels.function(source);
    const auto enqueue = [=, this](const Frame& frame) {
      const auto run = [&](ClaimingPass pass) { launch(function, sizes, frame, pass); };
      const bool is_in_place =
          frame.buffers[kernel_.operands[0].buffer] == frame.buffers[kernel_.result.buffer];
      if (!is_in_place) run(ClaimingPass::Copy);
      run(ClaimingPass::Offer);
      run(ClaimingPass::Claim);
      if (undo_log(frame) != 0) run(ClaimingPass::Log);
      run(is_in_place && frame.is_trial ? ClaimingPass::DryRun : ClaimingPass::Update);
    };
    const auto undo = [=, this](const Frame& frame) {
      if (undo_log(frame) != 0) launch(function, sizes, frame, ClaimingPass::Undo);
    };
    return {.enqueue = enqueue, .workspace_bytes = 4 * sizes.rows, .undo = undo, .kernels = 4};
  }

  const Kernel& kernel_;
};

}  // namespace

const KernelProvider claiming_scatter{
    .accepts =
        [](const Node& node, const DeviceModel&) {
          return node.op == Op::Scatter && !std::holds_alternative<Function>(node.attributes);
        },
    .suits = [](const Kernel&, const Setting&) { return true; },  // but for sizes that only a plan knows
    .make = make_step<ClaimingScatter>};

}  // namespace castiron::cuda
