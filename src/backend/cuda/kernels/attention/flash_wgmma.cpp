// The host side of flash_wgmma.cuh.
#include <algorithm>

#include "backend/cuda/kernels/attention/attention_step.hpp"
#include "backend/cuda/kernels/hopper/hopper.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

constexpr int decoding_queries = 16;

int64_t panels(int64_t size) { return ceil_quotient(size, 64); }

// Rows of one head. An axis that is broadcast gets a size of 1.
TensorMap heads_map(const AttentionOperand& operand, int64_t size, int64_t rows, int64_t heads, int64_t batch,
                    int64_t box_rows) {
  const int64_t counts[] = {rows, heads / operand.group, batch};
  const int64_t steps[] = {operand.row_stride, operand.head_stride, operand.batch_stride};
  uint64_t sizes[4] = {static_cast<uint64_t>(size)};
  uint64_t strides[3] = {};
  for (int axis = 0; axis < 3; ++axis) {
    sizes[axis + 1] = steps[axis] == 0 ? 1 : counts[axis];
    strides[axis] = 2 * (steps[axis] == 0 ? size : steps[axis]);
  }
  return tiled_map({operand.data, sizes, strides}, std::array{64U, static_cast<unsigned>(box_rows), 1U, 1U});
}

bool fits_tma(const AttentionOperand& operand, int64_t rows) {
  return operand.batch_stride >= 0 && operand.head_stride >= 0 && operand.row_stride >= (rows > 1 ? 1 : 0);
}

class FlashWgmma : public AttentionStep {
 public:
  FlashWgmma(const Kernel& attention, const Setting& given);

 private:
  struct Layout {
    int64_t groups;  // of 64 queries, in a block
    int64_t split;   // blocks that share their keys
    int64_t stages;
    int64_t shared_bytes;
    double microseconds;
  };

  std::vector<std::string> own_sources() const override { return {source_}; }
  // Best first, by a model of their cost. None if the strides are beyond TMA.
  std::vector<Candidate> own_candidates(const Planner& planner, const BoundAttention& bound) const override;
  Layout lay_out(const BoundAttention& bound, int64_t groups, int64_t split) const;
  Launch plan(const Planner& planner, const BoundAttention& bound, const Layout& layout) const;

  int64_t tile_keys_;
  int64_t most_groups_;  // the warpgroups that a multiprocessor's registers hold
  std::string source_;
};

FlashWgmma::FlashWgmma(const Kernel& attention, const Setting& given)
    : AttentionStep(attention, given),
      tile_keys_(std::max(head_size, value_size) <= 128 && (bias_by_query == nullptr || is_half(bias_dtype))
                     ? 128
                 : head_size <= 256 ? 64
                                    : 32),
      most_groups_(value_size <= 64 && bias_by_query == nullptr ? 4
                   : value_size <= 128                          ? 3
                                                                : 2) {
  // A fixed number of keys is spread evenly over its tiles.
  if (const Dim& keys = kernel.operands[1].shape[2]; keys.is_constant() && !has_tiles)
    tile_keys_ = round_up(ceil_quotient(keys.constant(), ceil_quotient(keys.constant(), tile_keys_)), 16);
  source_ = text(
      "{}constexpr int tile_keys = {}, most_groups = {};\n{}{}#include "
      "\"backend/cuda/kernels/attention/flash_wgmma.cuh\"\n",
      preamble(), tile_keys_, most_groups_,
      wgmma_function("score", {kernel.dtype, kernel.dtype}, tile_keys_, LeftOperand::Shared),
      wgmma_function("mix", {kernel.dtype, kernel.dtype}, value_size, LeftOperand::Registers));
}

FlashWgmma::Layout FlashWgmma::lay_out(const BoundAttention& bound, int64_t groups, int64_t split) const {
  const AttentionParams& in = bound.params;
  const int64_t blocks = bound.blocks(64 * groups) * split;
  const int64_t tiles = ceil_quotient(ceil_quotient(in.keys, tile_keys_), split);
  // As MaskRows in wgmma_masks.cuh.
  const int64_t bias_pitch = bias_by_query == nullptr ? 0
                             : is_half(bias_dtype)    ? 2 * tile_keys_ + 16
                                                      : 4 * tile_keys_ + 32;
  const int64_t mask_bytes = 64 * (bias_pitch + (kept_by_query != nullptr ? tile_keys_ + 16 : 0));
  const int64_t query_bytes = groups * (panels(head_size) * 64 * 128 + mask_bytes);
  const int64_t overhead = block_overhead_bytes + (has_tiles ? 2 * AttentionParams::most_ordered_tiles : 0);
  const int64_t stage_bytes = (panels(head_size) + panels(value_size)) * tile_keys_ * 128;
  const int64_t result_bytes = groups * 64 * (value_size + 8) * 4;
  const int64_t least_bytes = std::max(query_bytes + std::min<int64_t>(tiles, 2) * stage_bytes, result_bytes);
  const int64_t fitting =
      std::min(most_groups_ / groups, setting.gpu.shared_bytes / (least_bytes + overhead));
  if (fitting == 0) return {};
  const int64_t processors =
      setting.gpu.multiprocessors - (split > 2 ? 3 * split : 0);  // clusters pack imperfectly
  const int64_t load = ceil_quotient(blocks, processors);
  const int64_t residents = std::min(fitting, load);
  const int64_t room = setting.gpu.shared_bytes / residents - overhead;
  Layout layout{
      groups, split,
      std::min({(room - query_bytes) / stage_bytes, tiles, int64_t{AttentionParams::most_wgmma_stages}})};
  // A decoding step leaves room for the GEMV after it, all of whose blocks should be loading their weights by
  // then.
  const bool claims = load <= fitting && (load > 1 || in.queries > decoding_queries);
  const int64_t claimed = claims ? setting.gpu.bytes_to_limit(load) : 0;
  layout.shared_bytes =
      std::max(std::max(query_bytes + layout.stages * stage_bytes, result_bytes) + 1024, claimed);

  // A warpgroup's tile is a chain of MMAs and exponentials, until enough run at once to fill either unit.
  const double keys = static_cast<double>(tile_keys_) / 128;
  const double products = keys * 4 * static_cast<double>(head_size + value_size);
  const auto together = static_cast<double>(residents * groups);
  const double tile_cycles =
      std::max({products + 1300 * keys + 300 * (together - 1), together * std::max(products, 900 * keys),
                static_cast<double>(residents * stage_bytes) / 35});
  const bool is_triangle = bound.skips_future && load > residents;
  const double visited =
      static_cast<double>(tiles) * (is_triangle ? 1 - 0.5 * std::min(in.queries, in.keys) / in.keys : 1);
  const double rounds =
      residents > 1 ? static_cast<double>(load) / static_cast<double>(residents) : static_cast<double>(load);
  const double joining = split > 1 ? 2000 + 12.0 * std::min<int64_t>(in.queries, 64 * groups) : 0;
  layout.microseconds =
      rounds * (visited * tile_cycles + (residents > 1 ? 1200 : 2000) + 150.0 * groups + joining) / 1750;
  return layout;
}

std::vector<Candidate> FlashWgmma::own_candidates(const Planner& planner, const BoundAttention& bound) const {
  const AttentionParams& in = bound.params;
  if (!fits_tma(in.q, in.queries) || !fits_tma(in.k, in.keys) || !fits_tma(in.v, in.keys) ||
      (has_tiles && in.keys > tile_keys_ * AttentionParams::most_ordered_tiles)) {
    return {};
  }
  std::vector<Layout> layouts;
  for (int64_t groups = 1; groups <= std::min(most_groups_, ceil_quotient(in.queries, 64)); ++groups) {
    for (int64_t split = 1; split <= std::min<int64_t>(8, ceil_quotient(in.keys, tile_keys_)); split *= 2) {
      if (split > 1 && bound.blocks(64 * groups) * split > 4L * setting.gpu.multiprocessors) break;
      // A block whose keys are all in the future of some query would have to visit every one of them.
      if (split > 1 && bound.skips_future && in.causal_offset < (split - 1) * tile_keys_) break;
      if (const Layout layout = lay_out(bound, groups, split); layout.stages > 0) layouts.push_back(layout);
    }
  }
  std::ranges::stable_sort(layouts, {}, &Layout::microseconds);
  std::vector<Candidate> all;
  for (const Layout& layout : layouts) {
    all.push_back({text("{} queries/{}", 64 * layout.groups, layout.split),
                   [this, &planner, bound, layout] { return plan(planner, bound, layout); }});
    if (!setting.options.tune) break;
  }
  return all;
}

Launch FlashWgmma::plan(const Planner& planner, const BoundAttention& bound, const Layout& layout) const {
  const Grid grid{planner.kernels.function(source_), bound.blocks(64 * layout.groups), 128 * layout.groups,
                  layout.shared_bytes, layout.split};
  const AttentionParams& sizes = bound.params;
  // So many keys of one head take a third of L2, with their values.
  const int64_t cached_keys = setting.gpu.l2_bytes / 3 / (2 * (head_size + value_size));
  const int64_t heads = bound.batch * sizes.heads;
  const auto prefetched_keys = static_cast<int>(
      sizes.queries <= decoding_queries ? std::min<int64_t>(sizes.keys, cached_keys * sizes.k.group / heads)
                                        : 0);
  const int64_t fitting = cached_keys / sizes.keys * sizes.k.group;
  const auto section = static_cast<uint32_t>(bound.skips_future ? std::clamp<int64_t>(fitting, 1, heads) : 1);
  return {[=, this, stages = static_cast<int>(layout.stages)](const Frame& frame) {
    const AttentionParams in = bound.in(frame);
    const TensorMap q = heads_map(in.q, head_size, in.queries, in.heads, bound.batch, 64);
    const TensorMap k = heads_map(in.k, head_size, in.keys, in.heads, bound.batch, tile_keys_);
    const TensorMap v = heads_map(in.v, value_size, in.keys, in.heads, bound.batch, tile_keys_);
    grid.launch(frame, {&q, &k, &v, &in, &stages, &prefetched_keys, &section});
  }};
}

// Some strides of the other operands do not suit it either, but only a plan knows those.
bool has_aligned_masks(const Kernel& kernel, const Setting& setting) {
  const Shape& scores = kernel.operands.size() > 3 ? kernel.operands[3].shape : kernel.result.shape;
  return std::all_of(kernel.operands.begin() + 3, kernel.operands.end(), [&](const View& mask) {
    const int64_t width = byte_width(setting.program.buffers[mask.buffer].dtype);
    return mask.shape != scores || (mask.strides[2] == 0 && width != 2) || has_aligned_rows(mask, 16 / width);
  });
}

}  // namespace

const KernelProvider flash_attention_wgmma{
    .contract = attention_contract,
    .accepts = [](const Node& node,
                  const DeviceModel& gpu) { return gpu.has_wgmma && is_attention_within(node, 512, true); },
    .suits = has_aligned_masks,
    .make = make_step<FlashWgmma>};

}  // namespace castiron::cuda
