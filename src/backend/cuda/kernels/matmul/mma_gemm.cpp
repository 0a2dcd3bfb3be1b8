// The host side of mma_gemm.cuh.
#include <algorithm>
#include <cmath>

#include "backend/cuda/codegen/epilogue_code.hpp"
#include "backend/cuda/kernels/matmul/library_step.hpp"
#include "backend/cuda/kernels/matmul/mma_gemm_params.hpp"
#include "backend/cuda/kernels/matmul/weighted_gemm.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

struct MmaTile {
  int rows;
  int columns;
  int warps_down;
  int warps_across;
  int warps_deep;
  int stages;

  int warps() const { return warps_down * warps_across * warps_deep; }
  int stage_bytes() const { return 128 * (rows + columns); }
  int partial_bytes() const { return warps_deep > 1 ? 4 * rows * columns * warps_deep : 0; }
};

// Each fits the 99 KB that the smallest GPUs give a block.
constexpr MmaTile mma_tiles[] = {{32, 32, 1, 1, 4, 8},
                                 {64, 64, 2, 2, 2, 4},
                                 {128, 32, 4, 1, 1, 4},
                                 {128, 64, 4, 2, 1, 3},
                                 {128, 128, 2, 4, 1, 3}};

bool suits(const Kernel& kernel, const Setting& setting) {
  return has_aligned_operands(kernel, setting) && kernel.result.shape.size() <= 4;
}

class MmaGemm : public Step {
 public:
  MmaGemm(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        setting_(setting),
        position_(setting.position_of(kernel)),
        is_conv_(kernel.anchor == Op::Conv),
        epilogue_(kernel.loop, epilogue_lanes(kernel)),
        columns_(kernel.result.shape.back().constant()),
        depth_(product(kernel.operands[1].shape).constant() / columns_),
        next_(next_gemm(setting, position_, suits)),
        library_needs_a_pass_(!library_epilogue(kernel, !is_conv_)) {
    for (const MmaTile& tile : mma_tiles) {
      const bool fits = tile.columns == 32 ? tile.rows == 32 || columns_ <= 96 : tile.columns < 2 * columns_;
      // Large products go to a library, unless that needs a second pass or their rows are not aligned.
      if (fits && (tile.rows < 128 || library_needs_a_pass_ || !is_aligned()))
        tiles_.push_back({tile, source(tile, false)});
    }
  }

  std::vector<std::string> sources() const override {
    std::vector<std::string> all;
    for (const auto& [tile, source] : tiles_) all.push_back(source);
    return all;
  }
  bool serves_most_sizes() const override { return false; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const int64_t rows = iteration_count(kernel_.loop.outer).evaluate(planner.binding);
    if (std::max({rows, depth_, columns_}) > INT32_MAX / 2) return {};
    std::vector<const Compiled*> order;
    for (const Compiled& one : tiles_) order.push_back(&one);
    std::ranges::stable_sort(order, {},
                             [&](const Compiled* one) { return estimate_cycles(one->tile, rows); });
    if (!setting_.options.tune && library_cycles(rows) < estimate_cycles(order[0]->tile, rows)) return {};
    std::vector<Candidate> all;
    for (const Compiled* one : order) {
      all.push_back({text("mma {}x{}", one->tile.rows, one->tile.columns),
                     [this, &planner, one, rows] { return plan(planner, *one, rows); }});
    }
    return all;
  }

 private:
  struct Compiled {
    MmaTile tile;
    std::string source;
  };

  std::string source(const MmaTile& tile, bool wide_indices) const {
    return text(
        "{}using T = {};\nconstexpr bool is_conv = {};\nconstexpr int tile_rows = {}, tile_columns = {}, "
        "warps_down "
        "= {}, warps_across = {}, warps_deep = {}, stages = {};\n#include "
        "\"backend/cuda/kernels/matmul/mma_gemm.cuh\"\n",
        epilogue_.source(wide_indices), type_name(kernel_.dtype), is_conv_, tile.rows, tile.columns,
        tile.warps_down, tile.warps_across, tile.warps_deep, tile.stages);
  }

  bool is_aligned() const { return in_units(kernel_, epilogue_.lanes()) == 8; }
  int64_t steps() const { return ceil_quotient(in_units(kernel_, depth_), 64); }
  int64_t blocks_of(const MmaTile& tile, int64_t rows) const {
    return ceil_quotient(rows, tile.rows) * ceil_quotient(columns_, tile.columns);
  }

  // Both estimates leave out what any launch costs. Their constants are from random shapes on an H100 that
  // stood in for an A100.
  double library_cycles(int64_t rows) const {
    const DeviceModel& gpu = setting_.gpu;
    const double results = static_cast<double>(rows) * static_cast<double>(columns_) / gpu.multiprocessors;
    const auto depth = static_cast<double>(in_units(kernel_, depth_));
    return (is_conv_ ? 5000 + 2 * depth : 2600 + 0.8 * depth) +
           results * ((is_aligned() ? 2.2 : 6) * depth / gpu.tensor_core_rate + 0.15) +
           (library_needs_a_pass_ ? 1900 + (is_half(kernel_.dtype) ? 0.27 : 0.54) * results : 0);
  }

  // A step waits for the tensor cores, or for shared memory, which the copies write and the warps read.
  double estimate_cycles(const MmaTile& tile, int64_t rows) const {
    const DeviceModel& gpu = setting_.gpu;
    const double products = 128.0 * tile.rows * tile.columns / gpu.tensor_core_rate;
    const double moving = tile.rows * (tile.warps_across + 3) + tile.columns * (tile.warps_down + 3) - 80;
    const auto load = static_cast<double>(ceil_quotient(blocks_of(tile, rows), gpu.multiprocessors));
    return load * (std::max(1.2 * products, 0.85 * moving) * static_cast<double>(steps()) + 100 +
                   0.1 * tile.rows * tile.columns + tile.partial_bytes() / 128.0);
  }

  Launch plan(const Planner& planner, const Compiled& compiled, int64_t rows) const {
    const MmaTile& tile = compiled.tile;
    const int64_t blocks = blocks_of(tile, rows);
    MmaGemmParams params{.next_bytes = bytes_to_prefetch(next_, setting_.program, blocks),
                         .rows = static_cast<int>(rows),
                         .columns = static_cast<int>(columns_),
                         .depth = static_cast<int>(depth_)};
    const View& a = kernel_.operands[0];
    if (is_conv_) {
      const Geometry conv(kernel_, planner.binding);
      params.channels = static_cast<int>(conv.channels);
      params.window_width = static_cast<int>(conv.size[1]);
      for (int axis = 0; axis < 2; ++axis) {
        params.input[axis] = static_cast<int>(conv.input[axis]);
        params.output[axis] = static_cast<int>(conv.output[axis]);
        params.strides[axis] = static_cast<int>(conv.strides[axis]);
        params.padding[axis] = static_cast<int>(conv.padding[axis]);
        params.dilations[axis] = static_cast<int>(conv.dilations[axis]);
      }
      if (std::ranges::max(conv.input) > INT32_MAX / 2) return {};
    } else {
      params.row_stride = a.strides[1].evaluate(planner.binding);
    }
    const int64_t used_stages = std::min<int64_t>(tile.stages, steps());
    const Grid grid{planner.kernels.function(planner.wide_indices ? source(tile, true) : compiled.source),
                    blocks, int64_t{32} * tile.warps(),
                    std::max<int64_t>(used_stages * tile.stage_bytes(), tile.partial_bytes())};
    return {[=, this, offset = byte_offset(a, kernel_.dtype, planner.binding),
             words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
      params.a = frame.buffers[kernel_.operands[0].buffer] + offset;
      params.weights = frame.buffers[kernel_.operands[1].buffer];
      if (params.next_bytes > 0) params.next_weights = frame.buffers[next_->operands[1].buffer];
      epilogue_.layout().fill_addresses(words, frame);
      grid.launch(frame, {&params, words.data()});
    }};
  }

  const Kernel& kernel_;
  const Setting& setting_;
  int position_;
  bool is_conv_;
  EpilogueCode epilogue_;
  int64_t columns_;
  int64_t depth_;
  const Kernel* next_;
  bool library_needs_a_pass_;
  std::vector<Compiled> tiles_;
};

// It leaves some sizes to the next provider, so it takes only what that takes too.
template <const KernelProvider& Library>
bool accepts(const Node& node, const DeviceModel& gpu) {
  return !gpu.has_wgmma && (is_half(node.type.dtype) || node.type.dtype == DType::Float32) &&
         Library.accepts(node, gpu);
}

}  // namespace

const KernelProvider mma_gemm{
    .contract = {KernelContract::Operands::Matrices, KernelContract::Epilogue::Full},
    .weights = {WeightLayout::Order::DepthLast},
    .accepts = accepts<cublaslt_gemm>,
    .suits = suits,
    .make = make_step<MmaGemm>};

const KernelProvider mma_conv{.contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
                              .weights = {WeightLayout::Order::DepthLast},
                              .accepts = accepts<cudnn_conv>,
                              .suits = suits,
                              .make = make_step<MmaGemm>};

}  // namespace castiron::cuda
