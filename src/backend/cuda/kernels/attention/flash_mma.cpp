// The host side of flash_mma.cuh.
#include <algorithm>

#include "backend/cuda/kernels/attention/attention_step.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

int64_t tile_keys(const Kernel& kernel) { return is_half(kernel.dtype) ? 64 : 32; }

// Padded rows: the queries, and two tiles each of keys and values.
int64_t shared_bytes(const Kernel& kernel) {
  const int64_t widest =
      std::max(kernel.operands[0].shape[3].constant(), kernel.operands[2].shape[3].constant());
  return (byte_width(kernel.dtype) * round_up(widest, 16) + 16) * (64 + 4 * tile_keys(kernel));
}

class FlashMma : public AttentionStep {
 public:
  FlashMma(const Kernel& attention, const Setting& given) : AttentionStep(attention, given) {}

 private:
  std::vector<std::string> own_sources() const override {
    return {
        text("{}constexpr int tile_keys = {};\n#include \"backend/cuda/kernels/attention/flash_mma.cuh\"\n",
             preamble(), tile_keys(kernel))};
  }

  std::vector<Candidate> own_candidates(const Planner& planner, const BoundAttention& bound) const override {
    return {{"mma", [=, this, &planner] {
               return plan_plainly(planner, bound, own_sources()[0], 64, shared_bytes(kernel));
             }}};
  }
};

}  // namespace

const KernelProvider flash_attention_mma{
    .contract = attention_contract,
    .accepts = [](const Node& node, const DeviceModel&) { return is_attention_within(node, 128, true); },
    .make = make_step<FlashMma>};

const KernelProvider flash_attention_tf32{
    .contract = attention_contract,
    .accepts =
        [](const Node& node, const DeviceModel&) {
          return node.type.dtype == DType::Float32 && is_attention_within(node, 128, false) &&
                 node.inputs[0].size(3).constant() % 8 == 0 && node.inputs[2].size(3).constant() % 8 == 0;
        },
    .suits =
        [](const Kernel& kernel, const Setting& setting) {
          return setting.options.allow_tf32 && shared_bytes(kernel) + 2048 <= setting.gpu.shared_bytes;
        },
    .make = make_step<FlashMma>};

}  // namespace castiron::cuda
