// The host side of warp_top_k.cuh, and of radix_select.cuh with group_minima.cuh.
#include <algorithm>
#include <bit>

#include "backend/cuda/codegen/code_writer.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/sort/top_k_params.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

constexpr int64_t longest_warp_row = int64_t{32} * warp_top_k_items;
constexpr int64_t most_warp_rounds = 32;
constexpr int64_t most_selected = 4096;  // they are sorted in shared memory
constexpr int64_t longest_ungrouped_row = 8192;

int64_t power_of_two_above(int64_t number) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(number)); }

bool may_be_at_most(const Dim& size, int64_t limit) {
  return !size.is_constant() || size.constant() <= limit;
}

std::string source_of(const Kernel& kernel, std::string_view name) {
  return text(
      "#include \"backend/cuda/codegen/scalar.cuh\"\nusing Key = {};\n"
      "#include \"backend/cuda/kernels/sort/{}.cuh\"\n",
      type_name(kernel.operand_dtype), name);
}

// With no team, groups or addresses yet. A row that 32 bits cannot count has the length 0.
TopKParams<void> sizes_of(const Kernel& kernel, const Binding& binding) {
  const Extents shape = evaluate(kernel.operands[0].shape, binding);
  if (shape[1] > INT32_MAX) return {};
  return {.rows = shape[0],
          .length = static_cast<uint32_t>(shape[1]),
          .count = static_cast<uint32_t>(kernel.result.shape[1].evaluate(binding))};
}

TopKParams<void> placed(TopKParams<void> params, const Kernel& kernel, const Frame& frame) {
  params.keys = frame.buffers[kernel.operands[0].buffer];
  params.minima = frame.workspace();
  params.positions = frame.buffers[kernel.result.buffer];
  return params;
}

class WarpTopKStep : public Step {
 public:
  WarpTopKStep(const Kernel& kernel, const Setting& /*setting*/) : kernel_(kernel) {}

  std::vector<std::string> sources() const override { return {source_of(kernel_, "warp_top_k")}; }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    const TopKParams<void> sizes = sizes_of(kernel_, planner.binding);
    if (sizes.length == 0 || sizes.length > longest_warp_row || sizes.count > most_warp_rounds) return {};
    return {{"warp top-k", [this, &planner, sizes] { return plan(planner, sizes); }}};
  }

 private:
  Launch plan(const Planner& planner, TopKParams<void> sizes) const {
    sizes.team = power_of_two_above(ceil_quotient(sizes.length, warp_top_k_items));
    const Grid grid{planner.kernels.function(sources()[0]), ceil_quotient(sizes.rows * sizes.team, 128), 128};
    return {[=, this](const Frame& frame) {
      const TopKParams<void> params = placed(sizes, kernel_, frame);
      grid.launch(frame, {&params});
    }};
  }

  const Kernel& kernel_;
};

class RadixSelectStep : public Step {
 public:
  RadixSelectStep(const Kernel& kernel, const Setting& setting) : kernel_(kernel), gpu_(setting.gpu) {}

  std::vector<std::string> sources() const override {
    return {source_of(kernel_, "radix_select"), source_of(kernel_, "group_minima")};
  }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    const TopKParams<void> sizes = sizes_of(kernel_, planner.binding);
    if (sizes.length == 0 || sizes.count > most_selected || sizes.count > sizes.length / 2) return {};
    return {{"radix select", [this, &planner, sizes] { return plan(planner, sizes); }}};
  }

 private:
  Launch plan(const Planner& planner, TopKParams<void> sizes) const {
    // Groups of sqrt(length / count) give the two selections equal work. Under 8 keys they save too little.
    const int64_t bits = std::bit_width(sizes.length / sizes.count) / 2;
    int64_t keys = sizes.length;  // of the larger selection
    Grid minima;
    if (sizes.length > longest_ungrouped_row && bits >= 3) {
      const int64_t group = int64_t{1} << bits;
      sizes.group_bits = bits;
      sizes.groups = ceil_quotient(sizes.length, group);
      sizes.team = std::min<int64_t>(group / minima_loads, 32);
      minima = {planner.kernels.function(sources()[1]),
                sizes.rows * ceil_quotient(sizes.groups, 256 / sizes.team), 256};
      keys = std::max<int64_t>(sizes.groups, group * sizes.count);
    }
    // Few rows want low latency, and many want few barriers.
    const int64_t keys_each = sizes.rows <= gpu_.multiprocessors ? 4 : 16;
    const int64_t threads = std::clamp<int64_t>(power_of_two_above(ceil_quotient(keys, keys_each)), 64, 1024);
    const int64_t key_bytes = byte_width(kernel_.operand_dtype);
    const Grid select{planner.kernels.function(sources()[0]), sizes.rows, threads,
                      4 * threads * select_bins + (key_bytes + 8) * sizes.count};
    return {[=, this](const Frame& frame) {
              const TopKParams<void> params = placed(sizes, kernel_, frame);
              if (params.groups > 0) minima.launch(frame, {&params});
              select.launch(frame, {&params});
            },
            sizes.rows * sizes.groups * key_bytes};
  }

  const Kernel& kernel_;
  const DeviceModel& gpu_;
};

bool is_sort(const Node& node, const DeviceModel& /*gpu*/) { return node.op == Op::Sort; }

bool suits_warps(const Kernel& kernel, const Setting& /*setting*/) {
  return may_be_at_most(kernel.operands[0].shape[1], longest_warp_row) &&
         may_be_at_most(kernel.result.shape[1], most_warp_rounds);
}

bool suits_selection(const Kernel& kernel, const Setting& /*setting*/) {
  const Dim& count = kernel.result.shape[1];
  return count != kernel.operands[0].shape[1] && may_be_at_most(count, most_selected);
}

}  // namespace

const KernelProvider warp_top_k{.accepts = is_sort, .suits = suits_warps, .make = make_step<WarpTopKStep>};
const KernelProvider radix_select{
    .accepts = is_sort, .suits = suits_selection, .make = make_step<RadixSelectStep>};

}  // namespace castiron::cuda
