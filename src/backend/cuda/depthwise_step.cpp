// The host side of device/depthwise.cuh.
#include "backend/cuda/epilogue_code.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

struct Problem {
  Address x, taps;
  int64_t threads;
  int channels;
  int input[2], output[2], padding[2];
};

class DepthwiseStep : public Step {
 public:
  DepthwiseStep(const Kernel& kernel, int position, const Setting& setting)
      : kernel_(kernel),
        position_(position),
        setting_(setting),
        epilogue_(kernel.loop, static_cast<int>(16 / byte_width(kernel.dtype))) {}

  std::vector<std::string> sources() const override { return {source(1, false), source(4, false)}; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const auto with = [&](int pixels) {
      return Candidate{text("{} pixels", pixels), [this, &planner, pixels] { return plan(planner, pixels); }};
    };
    const int64_t vectors = product(kernel_.result.shape).evaluate(planner.binding) / epilogue_.lanes();
    const bool fills_gpu = vectors >= int64_t{512} * setting_.multiprocessors;
    return {with(fills_gpu ? 4 : 1), with(fills_gpu ? 1 : 4)};
  }

 private:
  std::string source(int pixels, bool wide_indices) const {
    const auto& window = std::get<Window>(kernel_.attributes);
    return text(
        "{}using T = {};\nconstexpr int pixels = {}, size_y = {}, size_x = {}, stride_y = {}, stride_x = "
        "{};\n"
        "constexpr int dilation_y = {}, dilation_x = {};\n#include \"depthwise.cuh\"\n",
        epilogue_.source(wide_indices), type_name(kernel_.dtype), pixels, window.size[0], window.size[1],
        window.strides[0], window.strides[1], window.dilations[0], window.dilations[1]);
  }

  Launch plan(const Planner& planner, int pixels) const {
    const Geometry conv(kernel_, planner.binding);
    Problem problem{.threads = conv.batch * conv.output[0] * ceil_quotient(conv.output[1], pixels) *
                               conv.channels / epilogue_.lanes(),
                    .channels = static_cast<int>(conv.channels)};
    for (int axis = 0; axis < 2; ++axis) {
      problem.input[axis] = static_cast<int>(conv.input[axis]);
      problem.output[axis] = static_cast<int>(conv.output[axis]);
      problem.padding[axis] = static_cast<int>(conv.padding[axis]);
    }
    const int64_t threads = problem.threads >= int64_t{128} * setting_.multiprocessors ? 128 : 64;
    const Grid grid{planner.kernels.function(source(pixels, planner.wide_indices)),
                    ceil_quotient(problem.threads, threads), threads};
    return {
        [=, this, words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
          problem.x = frame.buffers[kernel_.operands[0].buffer];
          problem.taps = frame.buffers[kernel_.operands[1].buffer];
          epilogue_.layout().fill_addresses(words, frame);
          grid.launch(setting_.architecture, frame.stream, {&problem, words.data()});
        }};
  }

  const Kernel& kernel_;
  int position_;
  const Setting& setting_;
  EpilogueCode epilogue_;
};

}  // namespace

std::unique_ptr<Step> make_depthwise_step(const Kernel& kernel, int position, const Setting& setting) {
  return std::make_unique<DepthwiseStep>(kernel, position, setting);
}

}  // namespace castiron::cuda
