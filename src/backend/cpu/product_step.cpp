// MatMul, and Conv as the product of its windows with its filters. The result is cut into blocks, one to a
// task; a block's sums stay in L2 while the depth is walked in slices, and its epilogue runs while they are
// hot.
#include <algorithm>
#include <cstring>

#include "backend/cpu/step.hpp"
#include "backend/cpu/tile_runner.hpp"
#include "backend/cpu/vector_kernels.hpp"
#include "backend/geometry.hpp"
#include "schedule/linear_epilogue.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cpu {
namespace {

// A slice of a panel takes half of a 32 KB L1 under AVX2. A block of a and one of sums take half of a 512 KB
// L2.
constexpr int64_t most_depth = 256;
constexpr int64_t most_rows = 144;
constexpr int64_t most_columns = 256;
constexpr int64_t float_bytes = sizeof(float);

// The size of each of `parts` nearly equal parts.
int64_t share(int64_t total, int64_t parts, int64_t multiple) {
  return round_up(ceil_quotient(total, parts), multiple);
}

// Copies part of the windows' matrix: `rows` output pixels from `first_row`, and `depth` of their elements
// from `first`, counted over [height][width][channel].
void gather_windows(const Geometry& conv, const float* x, int64_t first_row, int64_t rows, int64_t first,
                    int64_t depth, float* to, int64_t stride) {
  const int64_t channels = conv.channels / conv.groups;
  const bool taps_adjoin = conv.groups == 1 && conv.dilations[1] == 1;
  const Extents pixels = {conv.batch, conv.output[0], conv.output[1]};
  Extents pixel = {first_row / (pixels[1] * pixels[2]), first_row / pixels[2] % pixels[1],
                   first_row % pixels[2]};
  const int64_t first_tap = first / channels;
  const Geometry::Pair start = {first_tap / conv.size[1], first_tap % conv.size[1]};
  for (int64_t row = 0; row < rows; ++row, to += stride, advance(pixel, pixels)) {
    Geometry::Pair tap = start;
    for (int64_t done = 0, channel = first - first_tap * channels; done < depth; channel = 0) {
      const int64_t y = conv.source(0, pixel[1], tap[0]);
      const int64_t left = conv.source(1, pixel[2], tap[1]);
      const bool is_inside = y >= 0 && y < conv.input[0] && left >= 0 && left < conv.input[1];
      const int64_t taps =
          is_inside && taps_adjoin ? std::min(conv.size[1] - tap[1], conv.input[1] - left) : 1;
      const int64_t count = std::min(taps * channels - channel, depth - done);
      if (is_inside) {
        std::memcpy(to + done,
                    x + ((pixel[0] * conv.input[0] + y) * conv.input[1] + left) * conv.channels + channel,
                    count * float_bytes);
      } else {
        std::fill_n(to + done, count, 0.0F);
      }
      done += count;
      tap[1] += taps;
      if (tap[1] == conv.size[1]) tap = {tap[0] + 1, 0};
    }
  }
}

class ProductStep : public Step {
 public:
  ProductStep(const Kernel& kernel, const Program& program, Weights& weights)
      : kernel(kernel),
        epilogue(split_epilogue(kernel.loop, DType::Float32)),
        rest(make_tile_program(epilogue.rest, true)) {
    const View& b = kernel.operands[1];
    if (!is_static_constant(b, program) || (kernel.anchor == Op::MatMul && b.shape[0] != 1)) return;
    const Tensor& source = program.buffers[b.buffer].constant;
    const int64_t groups = kernel.anchor == Op::Conv ? std::get<Window>(kernel.attributes).groups : 1;
    packed = weights.get(source, text("panels {} {} {} {}", b.offset, b.shape, b.strides, groups), [&] {
      if (kernel.anchor == Op::MatMul) {
        return pack(reinterpret_cast<const float*>(source.data()) + b.offset.constant(),
                    evaluate(b.shape, {}), evaluate(b.strides, {}));
      }
      const Tensor filters = dense_constant(b, program);
      const int64_t depth = filters.count() / filters.shape()[0];
      return pack(reinterpret_cast<const float*>(filters.data()),
                  {groups, depth, filters.shape()[0] / groups}, {filters.count() / groups, 1, depth});
    });
  }

  int packed_operand() const override { return packed ? 1 : -1; }
  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override;

  const Kernel& kernel;
  LinearEpilogue epilogue;
  TileProgram rest;
  std::shared_ptr<std::byte> packed;

 private:
  static std::shared_ptr<std::byte> pack(const float* b, const Extents& shape, const Extents& strides) {
    const int64_t count = shape[1] * round_up(shape[2], vector_kernels().panel_width);
    std::shared_ptr<std::byte> panels = allocate_bytes(shape[0] * count * float_bytes);
    for (int64_t matrix = 0; matrix < shape[0]; ++matrix) {
      pack_panels(b + matrix * strides[0], shape[1], shape[2], strides[1], strides[2],
                  reinterpret_cast<float*>(panels.get()) + matrix * count);
    }
    return panels;
  }
};

class PlannedProduct : public PlannedStep {
 public:
  PlannedProduct(const ProductStep& step, const Binding& binding, int threads)
      : step_(step),
        rest_(step.rest, binding),
        a_(step.kernel.operands[0], binding),
        b_(step.kernel.operands[1], binding),
        is_conv_(step.kernel.anchor == Op::Conv),
        is_direct_(step.epilogue.is_complete() && step.epilogue.stores_densely(DType::Float32)) {
    if (is_conv_) conv_ = Geometry(step.kernel, binding);
    matrices_ = is_conv_ ? conv_.groups : a_.shape[0];
    rows_ = is_conv_ ? rest_.extents()[0] : a_.shape[1];
    columns_ = rest_.extents()[1] / conv_.groups;
    depth_ = is_conv_ ? checked_product(b_.shape) / b_.shape[0] : a_.shape[2];
    if (step.epilogue.bias) bias_.emplace(*step.epilogue.bias, binding);
    if (step.epilogue.residual) residual_.emplace(*step.epilogue.residual, binding);
    choose_blocks(threads);
    matrix_size_ = depth_ * round_up(columns_, vectors_.panel_width);
    window_stride_ = round_up(slice_, 16) + 16;
    shared_bytes = step.packed ? 0 : matrices_ * matrix_size_ * float_bytes;
    member_bytes = block_rows_ * (block_columns_ + window_stride_) * float_bytes + rest_.scratch_bytes();
  }

  void run(const Frame& frame) const override {
    auto* panels = reinterpret_cast<float*>(step_.packed ? step_.packed.get() : frame.shared);
    if (!step_.packed) {
      frame.team.for_each(matrices_ * column_blocks_, [&](int64_t task, int /*member*/) {
        const int64_t matrix = task / column_blocks_;
        const int64_t column = task % column_blocks_ * block_columns_;
        pack_panels(b_.in(frame) + matrix * b_.strides[0] + column * b_.strides[2], depth_,
                    std::min(block_columns_, columns_ - column), b_.strides[1], b_.strides[2],
                    panels + matrix * matrix_size_ + column * depth_);
      });
    }
    frame.team.for_each(matrices_ * row_blocks_ * column_blocks_, [&](int64_t task, int member) {
      // Neighbouring tasks share the larger operand's block.
      const int64_t block = task % (row_blocks_ * column_blocks_);
      const int64_t row = (rows_ > columns_ ? block / column_blocks_ : block % row_blocks_) * block_rows_;
      const int64_t column =
          (rows_ > columns_ ? block % column_blocks_ : block / row_blocks_) * block_columns_;
      run_block(
          task / (row_blocks_ * column_blocks_),
          {row, std::min(block_rows_, rows_ - row), column, std::min(block_columns_, columns_ - column)},
          panels, frame, frame.scratch_of(member));
    });
  }

 private:
  void choose_blocks(int threads) {
    constexpr int64_t least_work = 1 << 16;  // multiply-adds that are worth a task
    const int64_t wanted =
        threads == 1
            ? 1
            : std::clamp<int64_t>(matrices_ * (rows_ + 4) * columns_ * depth_ / least_work, 1, 4L * threads);
    int64_t row_parts = ceil_quotient(rows_, most_rows);
    int64_t column_parts = ceil_quotient(columns_, most_columns);
    while (true) {
      block_rows_ = share(rows_, row_parts, vectors_.tile_rows);
      block_columns_ = share(columns_, column_parts, vectors_.panel_width);
      row_blocks_ = ceil_quotient(rows_, block_rows_);
      column_blocks_ = ceil_quotient(columns_, block_columns_);
      const int64_t tasks = matrices_ * row_blocks_ * column_blocks_;
      const bool is_balanced = wanted < threads || tasks % threads == 0 || tasks >= 8L * threads;
      const bool can_split_rows = block_rows_ > 4 * vectors_.tile_rows;
      const bool can_split_columns = block_columns_ > vectors_.panel_width;
      if ((tasks >= wanted && is_balanced) || (!can_split_rows && !can_split_columns)) break;
      ++(can_split_rows && (block_rows_ > block_columns_ || !can_split_columns) ? row_parts : column_parts);
    }
    slice_ = share(depth_, ceil_quotient(depth_, most_depth + most_depth / 4), 16);
  }

  void run_block(int64_t matrix, const Region& part, const float* panels, const Frame& frame,
                 std::byte* scratch) const {
    // The matrices are a convolution's groups, which lie side by side, or a product's batch, which is
    // stacked.
    const Region whole{part.row + (is_conv_ ? 0 : matrix * rows_), part.rows,
                       part.column + (is_conv_ ? matrix * columns_ : 0), part.columns};
    auto* sums = reinterpret_cast<float*>(scratch + rest_.scratch_bytes());
    float* windows = sums + block_rows_ * block_columns_;
    Block block{.rows = part.rows,
                .columns = part.columns,
                .panel_stride = depth_ * vectors_.panel_width,
                .c = sums,
                .c_stride = part.columns};
    if (is_direct_) {
      block.c_stride = rest_.extents()[1];
      block.c = reinterpret_cast<float*>(frame.buffers[step_.kernel.loop.buffer]) +
                whole.row * block.c_stride + whole.column;
    }
    for (int64_t k = 0; k < depth_; k += slice_) {
      block.depth = std::min(slice_, depth_ - k);
      block.panels = panels + matrix * matrix_size_ + part.column * depth_ + k * vectors_.panel_width;
      block.accumulates = k > 0;
      block.a_stride = is_conv_ ? window_stride_ : a_.strides[1];
      block.a = is_conv_ ? windows : a_.in(frame) + matrix * a_.strides[0] + part.row * a_.strides[1] + k;
      if (is_conv_) {
        gather_windows(conv_, a_.in(frame) + matrix * (conv_.channels / conv_.groups), part.row, part.rows, k,
                       block.depth, windows, window_stride_);
      }
      if (k + slice_ >= depth_) add_linear_epilogue(block, whole, frame);
      vectors_.multiply(block);
    }
    if (!is_direct_) rest_.run(whole, frame, scratch, {reinterpret_cast<std::byte*>(sums), part.columns, 1});
  }

  void add_linear_epilogue(Block& block, const Region& region, const Frame& frame) const {
    block.relu = step_.epilogue.relu;
    if (bias_) block.bias = bias_->in(frame) + region.column;
    if (!residual_) return;
    block.residual_stride = residual_->strides[0];
    block.residual = residual_->in(frame) + region.row * block.residual_stride + region.column;
  }

  const VectorKernels& vectors_ = vector_kernels();
  const ProductStep& step_;
  TileRunner rest_;
  BoundView a_;
  BoundView b_;
  std::optional<BoundView> bias_;
  std::optional<BoundView> residual_;
  Geometry conv_;
  bool is_conv_;
  bool is_direct_;  // whether the sums are the result
  int64_t matrices_, rows_, columns_, depth_, matrix_size_, window_stride_;
  int64_t block_rows_ = 0, block_columns_ = 0, row_blocks_ = 0, column_blocks_ = 0, slice_ = 0;
};

std::unique_ptr<PlannedStep> ProductStep::plan(const Binding& binding, int threads) const {
  return std::make_unique<PlannedProduct>(*this, binding, threads);
}

}  // namespace

std::unique_ptr<Step> make_product_step(const Kernel& kernel, const Program& program, Weights& weights) {
  return std::make_unique<ProductStep>(kernel, program, weights);
}

}  // namespace castiron::cpu
