// The host side of wgmma_gemm.cuh. Depths and channels are counted in units of two bytes, whatever the
// operands.
#include "backend/cuda/kernels/matmul/wgmma_gemm.hpp"

#include <algorithm>
#include <array>

#include "backend/cuda/codegen/epilogue_code.hpp"
#include "backend/cuda/kernels/matmul/gemm_cost.hpp"
#include "backend/cuda/kernels/matmul/library_step.hpp"
#include "backend/cuda/kernels/matmul/weighted_gemm.hpp"
#include "backend/cuda/kernels/matmul/wgmma_params.hpp"
#include "backend/cuda/kernels/matmul/wgmma_tiling.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// How much of L2 one operand may count on.
constexpr int64_t cached_bytes = int64_t{16} << 20;

constexpr int64_t widest_tile = 256;

int narrow(int64_t number) { return static_cast<int>(number); }

bool is_conv(const Kernel& kernel) { return std::holds_alternative<Window>(kernel.attributes); }
bool is_tf32(const Kernel& kernel) { return kernel.operand_dtype == DType::Float32; }

int64_t conv_groups(const Kernel& kernel) {
  return is_conv(kernel) ? std::get<Window>(kernel.attributes).groups : 1;
}

// Whether each tile can lie in one of a convolution's groups, and no MMA reach into the next group's
// channels.
bool has_wide_groups(const Kernel& kernel) {
  if (kernel.anchor != Op::Conv || kernel.result.shape.size() != 4) return false;
  const int64_t channels = in_units(kernel, kernel.operands[1].shape.back().constant());
  const int64_t filters = kernel.result.shape.back().constant() / conv_groups(kernel);
  return (channels == 32 || channels % 64 == 0) && filters % weight_column_group == 0;
}

// Row 8q + 2t + e of each group of 32 lands at 8t + 2q + e, which is where thread q of a quad finds it in
// wgmma's result. For float32, row 4q + 2t + e of each 16 does.
TensorMap weights_map(Address address, uint64_t columns, uint64_t depth, unsigned box_columns,
                      bool is_float) {
  const uint64_t row = 2 * depth;
  const unsigned run = is_float ? 4 : 8;
  const uint64_t sizes[] = {depth, 2, 4, run / 2, (columns + 31) / 32 * 8 / run};
  const uint64_t strides[] = {row, run * row, 2 * row, 4 * row * run};
  return tiled_map({address, sizes, strides, is_float},
                   std::array{64U, 2U, 4U, run / 2, box_columns / 4 / run});
}

int upper_corner(const Geometry::Axis& axis) { return narrow(axis.padding_after() - axis.reach()); }

// TMA has 8 bits for each corner and offset of an image, and 5 for those of a volume.
int64_t corner_limit(const Geometry& conv) { return conv.depth ? 16 : 128; }

bool fits_tma(const Geometry& conv) {
  const int64_t limit = corner_limit(conv);
  return std::ranges::all_of(conv.axes(), [&](const Geometry::Axis& axis) {
    return std::abs(axis.padding) < limit && std::abs(upper_corner(axis)) < limit && axis.stride <= 8 &&
           axis.reach() < 2 * limit;
  });
}

// Whether a convolution's taps along a line can read one copy of it, shifted. Where there is no padding, few
// channels do better as one wide pixel.
bool can_share_taps(const Kernel& kernel) {
  const auto* window = std::get_if<Window>(&kernel.attributes);
  if (window == nullptr || extent_of(kernel.loop.inner[0]).divisor() % 8 != 0) return false;
  const int64_t taps = window->size.back();
  const bool is_padded = window->padding.back().is_constant() && window->padding.back().constant() > 0;
  const int64_t channels = in_units(kernel, kernel.operands[1].shape.back().divisor());
  return taps > 1 && taps <= 13 && window->strides.back() == 1 &&
         (taps - 1) * window->dilations.back() <= 64 &&
         (is_padded || window->groups > 1 || channels % 64 == 0 || taps * channels > 128);
}

class WgmmaGemm : public Step {
 public:
  // Whether the kernel can serve this MatMul or Conv, whose weights are laid out with the depth last.
  static bool suits(const Kernel& kernel, const Setting& setting);

  WgmmaGemm(const Kernel& kernel, const Setting& setting, int position, OperandTypes types);
  WgmmaGemm(const Kernel& kernel, const Setting& setting)
      : WgmmaGemm(kernel, setting, setting.position_of(kernel), {kernel.dtype, kernel.dtype}) {}

  std::vector<std::string> sources() const override { return sources_; }
  bool serves_most_sizes() const override { return !may_yield_; }
  // Best first, by a model of their cost. None if these sizes are beyond TMA, or better left to cuBLASLt.
  std::vector<Candidate> candidates(const Planner& planner) const override;

 private:
  struct Sizes;

  // Weights that come with the call have no room for a whole last group of columns.
  bool shifts_last_tile() const {
    return kernel_.anchor == Op::MatMul && work_.columns % weight_column_group != 0 &&
           !is_static_constant(kernel_.operands[1], setting_.program);
  }
  double growth_at(int64_t width) const {
    return static_cast<double>(width + work_.reach) / static_cast<double>(width);
  }
  // cuBLASLt does better with some operands that overflow L2. It does not overlap its neighbours, though.
  bool yields_to_library(const GemmWork& work, const Tiling& best) const {
    return 1.06 * estimate_library_cycles(work, library_needs_a_pass_, setting_.gpu) + 3500 < best.cycles &&
           128 * work.steps * work.columns > cached_bytes;
  }
  Sizes bind(const Binding& binding) const;
  std::string source(TileShape tile, bool wide_indices) const;
  Launch plan(const Planner& planner, const Sizes& sizes, const Tiling& tiling) const;

  const Kernel& kernel_;
  int position_;
  OperandTypes types_;
  const Setting& setting_;
  EpilogueCode epilogue_;
  Dim rows_;
  int64_t depth_;
  GemmWork work_;  // but for its rows
  std::vector<TileShape> shapes_;
  std::vector<std::string> sources_;  // for each shape, kept so that planning a new size is quick
  const Kernel* next_ = nullptr;      // the GEMM whose weights it fetches into L2
  bool is_between_gemms_ = false;
  bool library_needs_a_pass_ = false;
  bool may_yield_ = false;  // to cuBLASLt, at some sizes
};

struct WgmmaGemm::Sizes {
  GemmWork work;
  int64_t a_offset;
  std::array<uint64_t, 4> a_strides;  // in bytes: of rows, or of pixels, lines, maybe planes, and images
  Geometry conv;
  std::vector<Geometry::Axis> axes;  // the innermost first
  // TMA is slow to fill a step with zeros. Where the MMAs leave that part out, it copies what comes next in
  // memory instead.
  bool may_overread = false;

  TensorMap a_map(Address address, int64_t depth, TileShape tile, bool is_float) const {
    const auto tile_rows = static_cast<unsigned>(tile.rows);
    const auto size = [](int64_t number) { return static_cast<uint64_t>(number); };
    if (!work.is_conv) {
      return tiled_map({address, std::array{size(depth), size(work.rows)}, a_strides, is_float},
                       std::array{64U, tile_rows});
    }
    std::array<uint64_t, 5> sizes = {size(may_overread && tile.taps > 1 ? 64 : conv.channels)};
    std::array<unsigned, 5> steps = {1, 1, 1, 1, 1};
    std::array<int, 3> lower{};
    std::array<int, 3> upper{};
    for (size_t i = 0; i < axes.size(); ++i) {
      sizes[i + 1] = size(axes[i].input);
      steps[i + 1] = static_cast<unsigned>(axes[i].stride);
      lower[i] = narrow(-axes[i].padding);
      upper[i] = upper_corner(axes[i]);
    }
    // Lines then have their padding, and a tile the pixels that its last taps reach.
    upper[0] += tile.reach;
    sizes[axes.size() + 1] = size(conv.batch);
    return window_map({address, std::span(sizes).first(axes.size() + 2), a_strides, is_float}, lower, upper,
                      steps, tile_rows + tile.reach);
  }
};

bool WgmmaGemm::suits(const Kernel& kernel, const Setting& setting) {
  if (conv_groups(kernel) > 1)
    return setting.options.uses_tensor_cores(kernel.dtype) && has_wide_groups(kernel);
  if (!has_aligned_operands(kernel, setting)) return false;
  const View& a = kernel.operands[0];
  const View& b = kernel.operands[1];
  // TMA is slow to fill the rest of a step with zeros, and a volume has many such steps.
  if (a.shape.size() == 5)
    return is_nonnegative(a.shape.back() * (is_tf32(kernel) ? 2 : 1) - (can_share_taps(kernel) ? 16 : 64)) ==
           true;
  // Weights that come with the call must end with a whole group of columns, or leave room to shift the last
  // tile.
  return kernel.anchor == Op::Conv || is_static_constant(b, setting.program) ||
         b.shape[2].constant() % weight_column_group == 0 || b.shape[2].constant() >= widest_tile;
}

WgmmaGemm::WgmmaGemm(const Kernel& kernel, const Setting& setting, int position, OperandTypes types)
    : kernel_(kernel),
      position_(position),
      types_(types),
      setting_(setting),
      epilogue_(kernel.loop, epilogue_lanes(kernel)),
      rows_(iteration_count(kernel.loop.outer)),
      depth_(in_units(kernel, (is_conv(kernel) ? product(std::span(kernel.operands[1].shape).subspan(1))
                                               : kernel.operands[0].shape.back())
                                  .constant())),
      work_{.columns = kernel.result.shape.back().constant(),
            .steps = ceil_quotient(depth_, 64),
            .is_conv = is_conv(kernel),
            .has_aligned_rows = epilogue_.lanes() > 1,
            .groups = kernel.anchor == Op::GroupedMatMul ? kernel.operands[1].shape[0].constant() : 0,
            .promotes = types.a == DType::Float8E4M3FN && 2 * depth_ > deepest_float8_sum,
            .result_bytes = std::min<int64_t>(byte_width(kernel.loop.dtype), is_tf32(kernel) ? 4 : 2)} {
  for (const Instruction& instruction : kernel.loop.code) {
    work_.has_activation |= info(instruction.function).kind == FunctionClass::Costly;
    work_.has_residual |=
        instruction.kind == Instruction::Kind::Load && !setting.is_constant(instruction.buffer) &&
        std::ranges::any_of(kernel.loop.outer,
                            [&](const Dim& row) { return instruction.index.mentions(row); });
  }
  if (conv_groups(kernel) > 1) {
    const int64_t channels = in_units(kernel, kernel.operands[1].shape.back().constant());
    work_.group_columns = work_.columns / conv_groups(kernel);
    work_.slices = channels == 32 ? 2 : 4;
    work_.steps = depth_ / channels * ceil_quotient(channels, 64);
  }
  if (can_share_taps(kernel)) {
    const auto& window = std::get<Window>(kernel.attributes);
    const int64_t channels = in_units(kernel, kernel.operands[1].shape.back().constant());
    const Dim& width = kernel.result.shape[window.size.size()];
    work_.taps = narrow(window.size.back());
    work_.reach = (work_.taps - 1) * narrow(window.dilations.back());
    work_.slices = narrow(std::min<int64_t>(ceil_quotient(channels, 16), 4));
    work_.steps = depth_ / channels * ceil_quotient(channels, 64);
    work_.growth = growth_at(width.is_constant() ? width.constant() : 64);
  }
  const int64_t unit = std::clamp<int64_t>(rows_.divisor(), 1, INT32_MAX);
  const std::vector<int64_t> counts = rows_.is_constant() ? std::vector{unit} : likely_row_counts(unit);
  shapes_ = setting.options.tune ? tile_shapes(work_) : winning_shapes(work_, counts, setting.gpu);
  // Some sizes suit no tile whose taps share a step.
  if (std::ranges::count(shapes_, 1, &TileShape::taps) == 0)
    shapes_.push_back({128, work_.columns > 32 && work_.group_columns % 64 == 0 ? 64 : 32});
  for (const TileShape tile : shapes_) sources_.push_back(source(tile, false));
  // cuBLASLt is far slower where the result's rows are not aligned.
  if (kernel.anchor == Op::MatMul && in_units(kernel, epilogue_.lanes()) == 8) {
    library_needs_a_pass_ = !library_epilogue(kernel, true);
    for (GemmWork work = work_; const int64_t rows : counts) {
      work.rows = rows;
      may_yield_ = may_yield_ || yields_to_library(work, tilings(work, shapes_, setting.gpu)[0]);
    }
  }
  const auto is_alike = [](const Kernel& other, const Setting& given) {
    return suits(other, given) || (other.anchor && is_scaled_product(*other.anchor));
  };
  next_ = next_gemm(setting, position_, is_alike);
  is_between_gemms_ = next_ != nullptr && setting.position_of(*next_) == position_ + 1 && position_ > 0 &&
                      is_alike(setting.program.kernels[position_ - 1], setting);
}

std::string WgmmaGemm::source(TileShape tile, bool wide_indices) const {
  return text(
      "{}{}{}using Sum = {};\nconstexpr int window_axes = {}, group_count = {}, group_columns = {}, slices = "
      "{};\nconstexpr bool shifts_last_tile = {}, is_tf32 = {};\n"
      "#include \"backend/cuda/kernels/matmul/wgmma_gemm.cuh\"\n",
      tile.definitions(), epilogue_.source(wide_indices),
      wgmma_function("multiply", types_, tile.columns, LeftOperand::Shared),
      is_integer(types_.a) ? "int" : "float", work_.is_conv ? kernel_.result.shape.size() - 2 : 0,
      work_.groups, work_.group_columns, tile.taps > 1 || work_.group_columns > 0 ? work_.slices : 4,
      shifts_last_tile(), is_tf32(kernel_));
}

WgmmaGemm::Sizes WgmmaGemm::bind(const Binding& binding) const {
  const View& a = kernel_.operands[0];
  Sizes sizes{.work = work_, .a_offset = byte_offset(a, kernel_.operand_dtype, binding)};
  sizes.work.rows = rows_.evaluate(binding);
  if (!work_.is_conv) {
    sizes.a_strides[0] =
        2 * (kernel_.anchor == Op::MatMul ? in_units(kernel_, a.strides[1].evaluate(binding)) : depth_);
    return sizes;
  }
  Geometry& conv = sizes.conv = Geometry(kernel_, binding);
  conv.channels = in_units(kernel_, conv.channels);
  sizes.a_strides[0] = 2 * conv.channels;
  sizes.a_strides[1] = sizes.a_strides[0] * conv.input[1];
  sizes.a_strides[2] = sizes.a_strides[1] * conv.input[0];
  if (conv.depth) sizes.a_strides[3] = sizes.a_strides[2] * conv.depth->input;
  // With no padding at the sides, a window's row is contiguous, so few channels can fill a step as one wide
  // pixel.
  if (conv.groups == 1 && work_.taps == 1 && conv.channels % 64 != 0 && conv.dilations[1] == 1 &&
      conv.padding[1] == 0 && conv.padding_after(1) <= 0) {
    conv.channels *= conv.size[1];
    conv.input[1] -= conv.size[1] - 1;
    conv.size[1] = 1;
  }
  sizes.may_overread = conv.channels < 64 && conv.channels % 16 == 0 &&
                       setting_.program.buffers[a.buffer].kind == Buffer::Kind::Temporary;
  if (work_.taps > 1) sizes.work.growth = growth_at(conv.output[1]);
  sizes.axes = conv.axes();
  std::ranges::reverse(sizes.axes);
  sizes.work.steps = ceil_quotient(conv.channels / conv.groups, 64);
  for (const Geometry::Axis& axis : sizes.axes) sizes.work.steps *= axis.size;
  return sizes;
}

std::vector<Candidate> WgmmaGemm::candidates(const Planner& planner) const {
  const Sizes sizes = bind(planner.binding);
  if (static_cast<double>(sizes.work.rows) * sizes.work.growth > INT32_MAX * 0.5 ||
      (work_.is_conv && !fits_tma(sizes.conv)))
    return {};
  std::vector<Candidate> all;
  for (const Tiling& tiling : tilings(sizes.work, shapes_, setting_.gpu)) {
    if (tiling.tile.taps > 1 && upper_corner(sizes.axes[0]) + work_.reach >= corner_limit(sizes.conv))
      continue;
    if (may_yield_ && !setting_.options.tune && yields_to_library(sizes.work, tiling)) break;
    all.push_back({tiling.name(), [this, &planner, sizes, tiling] { return plan(planner, sizes, tiling); }});
    if (!setting_.options.tune) break;
  }
  return all;
}

Launch WgmmaGemm::plan(const Planner& planner, const Sizes& sizes, const Tiling& tiling) const {
  const Geometry& conv = sizes.conv;
  const TileShape tile = tiling.tile;
  const int64_t cluster = tiling.split * tiling.pair;
  const int64_t blocks = tiling.clusters * cluster;
  const bool rows_first = sizes.work.rows < work_.columns;
  const int64_t band = cached_bytes / (2 * depth_ * (rows_first ? tile.rows * tiling.pair : tile.columns));
  WgmmaParams params{.next_bytes = bytes_to_prefetch(next_, setting_.program, blocks),
                     .rows = narrow(sizes.work.rows),
                     .columns = narrow(work_.columns),
                     .steps = narrow(sizes.work.steps / tile.taps),
                     .stages = narrow(tiling.stages),
                     .pair = narrow(tiling.pair),
                     .keeps_weights = tiling.keeps_weights ? 1 : 0,
                     .row_tiles = narrow(tiling.row_tiles),
                     .column_tiles = narrow(tiling.column_tiles),
                     .rows_first = rows_first ? 1 : 0,
                     .band = narrow(std::max(band, least_band)),
                     .is_short = is_between_gemms_ && 2 * blocks <= setting_.gpu.multiprocessors ? 1 : 0,
                     .backwards = (position_ + 1) % 2,
                     .has_constant_weights = setting_.is_constant(kernel_.operands[1].buffer) ? 1 : 0,
                     .channels = work_.is_conv ? narrow(conv.channels / conv.groups) : 0};
  for (size_t i = 0; i < sizes.axes.size(); ++i) {
    const Geometry::Axis& axis = sizes.axes[i];
    params.window[i] = narrow(axis.size);
    params.output[i] = narrow(axis.output);
    params.strides[i] = narrow(axis.stride);
    params.padding[i] = narrow(axis.padding);
    params.dilations[i] = narrow(axis.dilation);
  }
  if (tile.taps > 1) {
    params.window[0] = 1;
    params.output[0] += work_.reach;
  }
  const std::string& usual = sources_[std::ranges::find(shapes_, tile) - shapes_.begin()];
  Grid grid{
      planner.wide_indices ? planner.kernels.function(source(tile, true)) : planner.kernels.function(usual),
      tiling.clusters, tile.threads(), tiling.shared_bytes, cluster};
  // With under half as many blocks as multiprocessors, enough of those are empty anyway.
  if (tile.residents() > 1 && blocks <= setting_.gpu.multiprocessors &&
      11 * blocks >= 5L * setting_.gpu.multiprocessors)
    grid.threads =
        std::clamp<int64_t>(threads_to_be_alone(grid.function), tile.threads(), tile.most_threads());
  return {[=, this, shifts = shifts_last_tile(),
           words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
            const TensorMap a = sizes.a_map(frame.buffers[kernel_.operands[0].buffer] + sizes.a_offset,
                                            depth_, tile, is_tf32(kernel_));
            const auto columns_from = [&](int64_t first, int64_t count) {
              return weights_map(frame.buffers[kernel_.operands[1].buffer] + 2 * first * depth_, count,
                                 depth_, tile.columns / params.pair, is_tf32(kernel_));
            };
            const TensorMap b = columns_from(0, std::max<int64_t>(work_.groups, 1) * work_.columns -
                                                    (shifts ? work_.columns % weight_column_group : 0));
            const TensorMap last_b = shifts ? columns_from(work_.columns - tile.columns, tile.columns) : b;
            if (work_.groups > 0) params.group_ends = frame.buffers[kernel_.operands[2].buffer];
            if (params.next_bytes > 0) params.next_weights = frame.buffers[next_->operands[1].buffer];
            epilogue_.layout().fill_addresses(words, frame);
            grid.launch(frame, {&a, &b, &params, words.data(), &last_b});
          },
          sizes.may_overread ? 128 : 0};  // the workspace follows the last temporary buffer
}

template <Op Kind>
bool accepts(const Node& node, const DeviceModel& gpu) {
  return node.op == Kind && (is_half(node.type.dtype) || node.type.dtype == DType::Float32) && gpu.has_wgmma;
}

// TMA reads whole groups of columns, and shared memory holds a table of the groups.
bool accepts_groups(const Node& node, const DeviceModel& gpu) {
  const auto shape =
      accepts<Op::GroupedMatMul>(node, gpu) ? static_extents(node.inputs[1].shape()) : std::nullopt;
  return shape && is_half(node.type.dtype) && (*shape)[0] <= 1024 && (*shape)[1] % weight_column_group == 0 &&
         (*shape)[1] < 1 << 20 && (*shape)[2] % 8 == 0;
}

}  // namespace

std::unique_ptr<Step> make_wgmma_gemm(const Kernel& kernel, const Setting& setting, int position,
                                      OperandTypes types) {
  return std::make_unique<WgmmaGemm>(kernel, setting, position, types);
}

const KernelProvider wgmma_grouped_gemm{
    .contract = {KernelContract::Operands::Dense, KernelContract::Epilogue::Full},
    .accepts = accepts_groups,
    .make = make_step<WgmmaGemm>};

const KernelProvider wgmma_gemm{
    .contract = {KernelContract::Operands::Matrices, KernelContract::Epilogue::Full},
    .weights = {WeightLayout::Order::DepthLast},
    .accepts = accepts<Op::MatMul>,
    .suits = WgmmaGemm::suits,
    .make = make_step<WgmmaGemm>};

const KernelProvider wgmma_conv{.contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
                                .weights = {WeightLayout::Order::DepthLast},
                                .accepts = accepts<Op::Conv>,
                                .suits = WgmmaGemm::suits,
                                .make = make_step<WgmmaGemm>};

}  // namespace castiron::cuda
