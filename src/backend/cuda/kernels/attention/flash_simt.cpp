// The host side of flash_simt.cuh.
#include <algorithm>

#include "backend/cuda/kernels/attention/attention_step.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

class FlashSimt : public AttentionStep {
 public:
  FlashSimt(const Kernel& attention, const Setting& given) : AttentionStep(attention, given) {}

 private:
  // The tiles shrink as the heads widen, to fit the 99 KB of the smallest GPUs.
  int64_t widest() const { return std::max(head_size, value_size); }
  int64_t tile_keys() const { return widest() <= 64 ? 64 : widest() <= 128 ? 32 : 16; }
  int64_t most_queries() const { return widest() <= 128 ? 64 : widest() <= 256 ? 32 : 16; }

  std::string source(int64_t queries) const {
    return text(
        "{}constexpr int thread_queries = {}, tile_keys = {};\n#include "
        "\"backend/cuda/kernels/attention/flash_simt.cuh\"\n",
        preamble(), queries / 16, tile_keys());
  }

  std::vector<std::string> own_sources() const override { return {source(most_queries()), source(16)}; }

  std::vector<Candidate> own_candidates(const Planner& planner, const BoundAttention& bound) const override {
    const auto with = [&](int64_t queries) {
      // As Memory in flash_simt.cuh.
      const int64_t groups = (queries + tile_keys()) * (ceil_quotient(head_size, 4) | 1) +
                             tile_keys() * round_up(value_size, 32) / 4 + queries * (tile_keys() / 4 + 2);
      return Candidate{text("simt {}", queries), [=, this, &planner] {
                         return plan_plainly(planner, bound, source(queries), queries, 16 * groups);
                       }};
    };
    // Small blocks are for when large ones would leave much of the GPU, or of themselves, idle.
    const int64_t large = most_queries();
    if (2 * bound.blocks(large) <= setting.gpu.multiprocessors || 2L * bound.params.queries <= large)
      return {with(16), with(large)};
    return {with(large), with(16)};
  }
};

// Whatever mma.sync can take is left to it. The widest heads only stand in for wgmma, at strides that TMA
// cannot read.
bool accepts(const Node& node, const DeviceModel& gpu) {
  return (is_attention_within(node, 256, false) || (gpu.has_wgmma && is_attention_within(node, 512, true))) &&
         !is_attention_within(node, 128, true);
}

}  // namespace

const KernelProvider flash_attention_simt{
    .contract = attention_contract, .accepts = accepts, .make = make_step<FlashSimt>};

}  // namespace castiron::cuda
