// Pools and depthwise convolutions, an output row at a time, with vectors along the channels.
#include <algorithm>

#include "backend/cpu/epilogue.hpp"
#include "backend/cpu/sliding_kernels.hpp"
#include "backend/cpu/step.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cpu {
namespace {

struct TapRange {
  int64_t first;
  int64_t count;
  bool operator==(const TapRange&) const = default;
};

// The taps of one window that fall inside the input.
TapRange taps_inside(const Geometry& geometry, int axis, int64_t position) {
  const auto taps_below = [&](int64_t limit) {
    return std::clamp<int64_t>(
        -floor_quotient(geometry.source(axis, position, 0) - limit, geometry.dilations[axis]), 0,
        geometry.size[axis]);
  };
  return {taps_below(0), taps_below(geometry.input[axis]) - taps_below(0)};
}

class PlannedSliding : public PlannedStep {
 public:
  PlannedSliding(const Kernel& kernel, const EpilogueProgram& epilogue, const float* weights,
                 const Binding& binding, int threads)
      : kernel_(kernel), epilogue_(epilogue, binding), geometry_(kernel, binding), weights_(weights) {
    for (int64_t x = 0; x < geometry_.output[1]; ++x) {
      const TapRange taps = taps_inside(geometry_, 1, x);
      if (runs_.empty() || runs_.back().taps != taps) runs_.push_back({x, 0, taps});
      ++runs_.back().pixels;
    }
    if (weights != nullptr && geometry_.dilations[1] == 1 && !epilogue.linear.residual)
      depthwise_ = kernels_.find_depthwise(geometry_.size[1], geometry_.strides[1], geometry_.channels);
    rows_ = geometry_.batch * geometry_.output[0];
    const int64_t row_size = geometry_.output[1] * geometry_.channels;
    tasks_ = std::clamp<int64_t>(rows_ * row_size / 4096, 1, std::min<int64_t>(rows_, 4L * threads));
    member_bytes = epilogue_.scratch_bytes() + row_size * float_bytes;
  }

  void run(const Frame& frame) const override {
    frame.team.for_each(tasks_, [&](int64_t task, int member) {
      for (int64_t row = rows_ * task / tasks_; row < rows_ * (task + 1) / tasks_; ++row)
        run_row(row, frame, member);
    });
  }

 private:
  // Neighbouring output pixels that have the same taps inside.
  struct Run {
    int64_t first;
    int64_t pixels;
    TapRange taps;
  };

  void run_row(int64_t row, const Frame& frame, int member) const {
    const Geometry& g = geometry_;
    auto* const sums = reinterpret_cast<float*>(frame.scratch_of(member) + epilogue_.scratch_bytes());
    const Region region{row * g.output[1], g.output[1], 0, g.channels};
    const TapRange vertical = taps_inside(g, 0, row % g.output[0]);
    const int64_t top = row / g.output[0] * g.input[0] + g.source(0, row % g.output[0], vertical.first);
    const Taps whole{frame.floats(kernel_.operands[0].buffer) + top * g.input[1] * g.channels,
                     weights_ != nullptr ? weights_ + vertical.first * g.size[1] * g.channels : nullptr,
                     vertical.count,
                     g.input[1],
                     g.dilations[0] * g.input[1] * g.channels,
                     g.dilations[1] * g.channels,
                     g.size[1] * g.channels,
                     g.channels};
    if (depthwise_ != nullptr) {
      const Output output = epilogue_.output(region, frame, sums, g.channels);
      depthwise_(whole, g.padding[1], g.output[1], output);
      return epilogue_.complete(region, output, frame, member);
    }
    for (const Run& run : runs_) {
      Taps taps = whole;
      taps.x += g.source(1, run.first, run.taps.first) * g.channels;
      if (weights_ != nullptr) taps.weights += run.taps.first * g.channels;
      taps.columns = run.taps.count;
      kernels_.slide(std::get<Window>(kernel_.attributes).function, taps, run.pixels,
                     g.strides[1] * g.channels, sums + run.first * g.channels);
    }
    epilogue_.apply(region, sums, g.channels, frame, member);
  }

  const SlidingKernels& kernels_ = sliding_kernels();
  const Kernel& kernel_;
  PlannedEpilogue epilogue_;
  DepthwiseRow depthwise_ = nullptr;
  Geometry geometry_;
  const float* weights_;
  std::vector<Run> runs_;
  int64_t rows_;
  int64_t tasks_;
};

class SlidingStep : public Step {
 public:
  SlidingStep(const Kernel& kernel, const Program& program, Weights& weights)
      : kernel_(kernel), epilogue_(kernel) {
    if (kernel.anchor == Op::Pool) return;
    const View& filters = kernel.operands[1];
    const Axes channels_last = {1, 2, 0};
    const View taps{filters.buffer, filters.offset, permuted(filters.shape, channels_last),
                    permuted(filters.strides, channels_last)};
    weights_ = weights.get(program.buffers[taps.buffer].constant,
                           text("taps {} {} {}", taps.offset, taps.shape, taps.strides),
                           [&] { return owned_bytes(dense_constant(taps, program)); });
  }

  int packed_operand() const override { return weights_ ? 1 : -1; }

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    return std::make_unique<PlannedSliding>(kernel_, epilogue_,
                                            reinterpret_cast<const float*>(weights_.get()), binding, threads);
  }

 private:
  const Kernel& kernel_;
  EpilogueProgram epilogue_;
  std::shared_ptr<std::byte> weights_;
};

}  // namespace

std::unique_ptr<Step> make_sliding_step(const Kernel& kernel, const Program& program, Weights& weights) {
  return std::make_unique<SlidingStep>(kernel, program, weights);
}

}  // namespace castiron::cpu
