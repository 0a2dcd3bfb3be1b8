// Direct depthwise convolution, convolution in narrow groups, and pooling, with vectors along the channels.
//
// Tiles: a band of an image's rows by whole vectors of channels, whose input stays in L2; or for any other
// window, one output row. depthwise_kernels.cpp has the inner loops.
#include <algorithm>

#include "backend/cpu/kernels/blocking.hpp"
#include "backend/cpu/kernels/conv/depthwise_kernels.hpp"
#include "backend/cpu/kernels/matmul/gemm_kernels.hpp"
#include "backend/cpu/kernels/provider.hpp"
#include "backend/cpu/loops/epilogue.hpp"
#include "backend/cpu/runtime/packed_weights.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"
#include "support/cancel_meter.hpp"

namespace castiron::cpu {
namespace {

struct TapRange {
  int64_t first;
  int64_t count;
  bool operator==(const TapRange&) const = default;
};

// Null for a pool. Filters that come with the call have been arranged as constant ones are.
const float* weights_of(const Kernel& kernel, const float* constant, const Frame& frame) {
  return constant != nullptr || kernel.anchor == Op::Pool ? constant
                                                          : frame.floats(kernel.operands[1].buffer);
}

// The taps of one window that fall inside the input.
TapRange taps_inside(const Geometry& geometry, int axis, int64_t position) {
  const auto taps_below = [&](int64_t limit) {
    return std::clamp<int64_t>(
        -floor_quotient(geometry.source(axis, position, 0) - limit, geometry.dilations[axis]), 0,
        geometry.size[axis]);
  };
  return {taps_below(0), taps_below(geometry.input[axis]) - taps_below(0)};
}

// Serves any window, an output row at a time.
class PlannedWindows : public PlannedStep {
 public:
  PlannedWindows(const Kernel& kernel, const EpilogueProgram& epilogue, const float* weights,
                 const Binding& binding, int threads)
      : kernel_(kernel), epilogue_(epilogue, binding), geometry_(kernel, binding), weights_(weights) {
    for (int64_t x = 0; x < geometry_.output[1]; x += runs_.back().pixels) runs_.push_back(run_from(x));
    rows_ = geometry_.batch * geometry_.output[0];
    const int64_t row_size = geometry_.output[1] * geometry_.channels;
    tasks_ = std::clamp<int64_t>(rows_ * row_size / 4096, 1, std::min<int64_t>(rows_, 4L * threads));
    member_bytes = epilogue_.scratch_bytes() + row_size * float_bytes;
    tap_step_ = std::max(geometry_.channels, gemm_kernels().lanes);
    if (kernel.anchor == Op::Conv && tap_step_ > geometry_.channels)
      shared_bytes = geometry_.size[0] * geometry_.size[1] * tap_step_ * float_bytes;
  }

  void run(const Frame& frame) const override {
    const float* weights = weights_of(kernel_, weights_, frame);
    if (shared_bytes > 0) {
      auto* const repeated = reinterpret_cast<float*>(frame.shared);
      for (int64_t i = 0; i < shared_bytes / float_bytes; ++i)
        repeated[i] = weights[i / tap_step_ * geometry_.channels + i % tap_step_ % geometry_.channels];
      weights = repeated;
    }
    frame.team.for_each(tasks_, [&](int64_t task, int member) {
      CancelMeter meter;
      for (int64_t row = rows_ * task / tasks_; row < rows_ * (task + 1) / tasks_; ++row)
        run_row(row, weights, frame, member, meter);
    });
  }

 private:
  // Neighbouring output pixels that have the same taps inside.
  struct Run {
    int64_t first;
    int64_t pixels;
    TapRange taps;
  };

  // Both ends of the range of taps only ever fall along a row, so bisection finds where it changes.
  Run run_from(int64_t x) const {
    Run run{x, 1, taps_inside(geometry_, 1, x)};
    for (int64_t most = geometry_.output[1] - x; run.pixels < most;) {
      const int64_t tried = most - (most - run.pixels) / 2;
      if (taps_inside(geometry_, 1, x + tried - 1) == run.taps) {
        run.pixels = tried;
      } else {
        most = tried - 1;
      }
    }
    return run;
  }

  void run_row(int64_t row, const float* weights, const Frame& frame, int member, CancelMeter& meter) const {
    const Geometry& g = geometry_;
    auto* const spare = reinterpret_cast<float*>(frame.scratch_of(member) + epilogue_.scratch_bytes());
    const Region region{row * g.output[1], g.output[1], 0, g.channels};
    float* const sums = epilogue_.output(region, frame, spare, g.channels).data;
    const TapRange vertical = taps_inside(g, 0, row % g.output[0]);
    const int64_t top = row / g.output[0] * g.input[0] + g.source(0, row % g.output[0], vertical.first);
    const Taps whole{frame.floats(kernel_.operands[0].buffer) + top * g.input[1] * g.channels,
                     weights != nullptr ? weights + vertical.first * g.size[1] * tap_step_ : nullptr,
                     vertical.count,
                     g.input[1],
                     g.dilations[0] * g.input[1] * g.channels,
                     g.dilations[1] * g.channels,
                     g.size[1] * tap_step_,
                     g.channels,
                     tap_step_};
    for (const Run& run : runs_) {
      Taps taps = whole;
      taps.x += g.source(1, run.first, run.taps.first) * g.channels;
      if (weights != nullptr) taps.weights += run.taps.first * tap_step_;
      taps.columns = run.taps.count;
      // One row under a large window can be long work, so it is taken in parts.
      const int64_t work = std::max<int64_t>(taps.rows * taps.columns, 1) * g.channels;
      const int64_t part = round_up(ceil_quotient(16 * CancelMeter::interval, work), 64);
      const int64_t x_step = g.strides[1] * g.channels;
      for (int64_t done = 0; done < run.pixels; done += part) {
        const int64_t pixels = std::min(part, run.pixels - done);
        if (done > 0) taps.x += part * x_step;
        kernels_.slide(std::get<Window>(kernel_.attributes).function, taps, pixels, x_step,
                       sums + (run.first + done) * g.channels);
        meter.add(pixels * work);
      }
    }
    epilogue_.apply(region, sums, g.channels, frame, member);
  }

  const DepthwiseKernels& kernels_ = depthwise_kernels();
  const Kernel& kernel_;
  PlannedEpilogue epilogue_;
  Geometry geometry_;
  const float* weights_;
  std::vector<Run> runs_;
  int64_t rows_;
  int64_t tasks_;
  int64_t tap_step_;  // in the weights
};

// Its matrices are images, its rows those of an image, and its columns whole vectors of filters. The last
// block also takes the filters that are left over.
class PlannedDepthwise : public PlannedStep {
 public:
  PlannedDepthwise(const Kernel& kernel, const EpilogueProgram& epilogue, const float* weights,
                   const Binding& binding, int threads)
      : kernel_(kernel),
        epilogue_(epilogue, binding),
        conv_(kernel, binding),
        weights_(weights),
        ring_size_(kernels_.depthwise_scratch(conv_)) {
    const int64_t lanes = gemm_kernels().lanes;
    const int64_t width = conv_.output[1];
    const int64_t input_row = conv_.strides[0] * conv_.strides[1] * width;
    const int64_t products = conv_.size[0] * conv_.size[1] * conv_.channels / conv_.groups;
    // A band's input, which each slab of channels passes through again, should stay in L2. Each band copies
    // the rows that it shares with the next.
    blocking_ = Blocking(
        {.matrices = conv_.batch,
         .rows = conv_.output[0],
         .columns = conv_.filters / lanes * lanes,
         .column_multiple = 2 * lanes,
         .most_rows = conv_.output[0],
         .most_columns = 256,
         .most_elements = std::max<int64_t>((32 << 10) / input_row, 1),
         .extra_rows = 0.15 * static_cast<double>((conv_.size[0] - 1) * conv_.dilations[0]),
         .extra_columns = 16,
         .cycles_per_element = static_cast<double>(width * (products + 12)) / static_cast<double>(2 * lanes)},
        threads);
    const int64_t sums =
        epilogue_.is_direct() ? 0 : blocking_.most_rows() * width * (blocking_.block_columns + lanes);
    member_bytes = epilogue_.scratch_bytes() + (ring_size_ + sums) * float_bytes;
  }

  void run(const Frame& frame) const override {
    frame.team.for_each(blocking_.tasks(), [&](int64_t task, int member) {
      Region band = blocking_.block(task);
      if (band.column + band.columns == blocking_.columns) band.columns = conv_.filters - band.column;
      const Region pixels{(band.fixed * conv_.output[0] + band.row) * conv_.output[1],
                          band.rows * conv_.output[1], band.column, band.columns};
      auto* const ring = reinterpret_cast<float*>(frame.scratch_of(member) + epilogue_.scratch_bytes());
      const Output output = epilogue_.output(pixels, frame, ring + ring_size_, band.columns);
      const float* image = frame.floats(kernel_.operands[0].buffer) +
                           band.fixed * conv_.input[0] * conv_.input[1] * conv_.channels;
      kernels_.depthwise({conv_, image, weights_of(kernel_, weights_, frame) + band.column, output, band.row,
                          band.rows, band.column, band.columns},
                         ring);
      epilogue_.complete(pixels, output, frame, member);
    });
  }

 private:
  const DepthwiseKernels& kernels_ = depthwise_kernels();
  const Kernel& kernel_;
  PlannedEpilogue epilogue_;
  Geometry conv_;
  const float* weights_;
  int64_t ring_size_;
  Blocking blocking_;
};

// A depthwise convolution with gaps in its window would not repay the copy of its rows.
bool takes_bands(const Shape& filters, const Window& window) {
  return filters[0].constant() >= gemm_kernels().lanes && window.strides[1] <= 2 &&
         (!is_depthwise(filters, window) || window.dilations == Extents{1, 1});
}

class WindowStep : public Step {
 public:
  WindowStep(const Kernel& kernel, const Program& program, WeightStore& weights)
      : kernel_(kernel), epilogue_(kernel) {
    if (kernel.anchor == Op::Pool || !is_static_constant(kernel.operands[1], program)) return;
    const View& filters = kernel.operands[1];
    const Axes channels_last = {1, 2, 3, 0};
    const View taps{filters.buffer, filters.offset, permuted(filters.shape, channels_last),
                    permuted(filters.strides, channels_last)};
    weights_ = pack_constant(weights, program.buffers[taps.buffer].constant,
                             text("taps {} {} {}", taps.offset, taps.shape, taps.strides),
                             product(taps.shape).constant() * float_bytes,
                             [taps](const Tensor& values, std::byte* to) { copy_view(taps, values, to); });
  }

  bool has_packed(int operand) const override { return operand == 1 && weights_; }

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    const auto* weights = reinterpret_cast<const float*>(weights_.get());
    if (kernel_.anchor == Op::Conv &&
        takes_bands(kernel_.operands[1].shape, std::get<Window>(kernel_.attributes)))
      return std::make_unique<PlannedDepthwise>(kernel_, epilogue_, weights, binding, threads);
    return std::make_unique<PlannedWindows>(kernel_, epilogue_, weights, binding, threads);
  }

 private:
  const Kernel& kernel_;
  EpilogueProgram epilogue_;
  std::shared_ptr<std::byte> weights_;
};

std::unique_ptr<Step> make(const Kernel& kernel, const Setting& setting) {
  return std::make_unique<WindowStep>(kernel, setting.program, setting.weights);
}

bool accepts_depthwise(const Node& node) {
  return is_image_conv(node) && node.type.dtype == DType::Float32 &&
         is_depthwise(node.inputs[1].shape(), node.get<Window>());
}

// A GEMM for each group would be shallow, or fill only a part of its vectors.
bool accepts_narrow_groups(const Node& node) {
  if (!is_image_conv(node) || node.type.dtype != DType::Float32) return false;
  const Window& window = node.get<Window>();
  const Extents filters = evaluate(node.inputs[1].shape(), {});
  const int64_t lanes = gemm_kernels().lanes;
  const int64_t channels = filters[3];
  const int64_t group_filters = filters[0] / window.groups;
  const bool is_narrow = channels <= 2 || (channels < lanes && group_filters < 2 * lanes) ||
                         (channels <= lanes && 2 * group_filters <= lanes);
  return window.groups > 1 && is_narrow && std::ranges::max(window.dilations) <= 8 &&
         takes_bands(node.inputs[1].shape(), window);
}

bool accepts_pool(const Node& node) {
  return node.op == Op::Pool && node.type.dtype == DType::Float32 && node.type.shape.size() == 4;
}

}  // namespace

const KernelProvider depthwise_conv{
    .contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
    .wants_filters_last = true,
    .accepts = accepts_depthwise,
    .make = make};

const KernelProvider narrow_group_conv{
    .contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
    .wants_filters_last = true,
    .accepts = accepts_narrow_groups,
    .make = make};

const KernelProvider pooling{.contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
                             .accepts = accepts_pool,
                             .make = make};

}  // namespace castiron::cpu
