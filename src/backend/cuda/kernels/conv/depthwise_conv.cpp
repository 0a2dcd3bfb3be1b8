// The host side of depthwise_conv.cuh.
#include "backend/cuda/codegen/epilogue_code.hpp"
#include "backend/cuda/kernels/conv/depthwise_params.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// An even number of vectors fills whole sectors. Where a warp covers all the channels, it reads whole lines
// too.
int slab_of(int vectors) {
  for (int slab = 16; vectors > 32 && slab >= 8; slab -= 2) {
    if (vectors % slab == 0) return slab;
  }
  return vectors;
}

class DepthwiseStep : public Step {
 public:
  DepthwiseStep(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        position_(setting.position_of(kernel)),
        setting_(setting),
        epilogue_(kernel.loop, static_cast<int>(16 / byte_width(kernel.dtype))) {}

  std::vector<std::string> sources() const override { return {source(1, false), source(4, false)}; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const auto with = [&](int pixels) {
      return Candidate{text("{} pixels", pixels), [this, &planner, pixels] { return plan(planner, pixels); }};
    };
    const int64_t vectors = product(kernel_.result.shape).evaluate(planner.binding) / epilogue_.lanes();
    const bool fills_gpu = vectors >= int64_t{512} * setting_.gpu.multiprocessors;
    if (!fills_gpu) return {with(1), with(4)};
    // Under a wide window, short rows go in runs of 7 if those leave no more over.
    const auto& window = std::get<Window>(kernel_.attributes);
    const int64_t width = kernel_.result.shape[2].evaluate(planner.binding);
    if (window.strides[1] == 1 && window.dilations[1] == 1 && window.size[1] >= 5 && window.size[1] <= 7 &&
        width <= 28 && round_up(width, 7) <= round_up(width, 4))
      return {with(7), with(4), with(1)};
    return {with(4), with(1)};
  }

 private:
  std::string source(int pixels, bool wide_indices) const {
    const auto& window = std::get<Window>(kernel_.attributes);
    return text(
        "{}using T = {};\nconstexpr int pixels = {}, size_y = {}, size_x = {}, stride_y = {}, stride_x = "
        "{};\n"
        "constexpr int dilation_y = {}, dilation_x = {};\n#include "
        "\"backend/cuda/kernels/conv/depthwise_conv.cuh\"\n",
        epilogue_.source(wide_indices), type_name(kernel_.dtype), pixels, window.size[0], window.size[1],
        window.strides[0], window.strides[1], window.dilations[0], window.dilations[1]);
  }

  Launch plan(const Planner& planner, int pixels) const {
    const Geometry conv(kernel_, planner.binding);
    DepthwiseParams<void> params{.threads = conv.batch * conv.output[0] *
                                            ceil_quotient(conv.output[1], pixels) * conv.channels /
                                            epilogue_.lanes(),
                                 .channels = static_cast<int>(conv.channels),
                                 .slab = slab_of(static_cast<int>(conv.channels / epilogue_.lanes()))};
    for (int axis = 0; axis < 2; ++axis) {
      params.input[axis] = static_cast<int>(conv.input[axis]);
      params.output[axis] = static_cast<int>(conv.output[axis]);
      params.padding[axis] = static_cast<int>(conv.padding[axis]);
    }
    const int64_t threads = params.threads >= int64_t{128} * setting_.gpu.multiprocessors ? 128 : 64;
    const Grid grid{planner.kernels.function(source(pixels, planner.wide_indices)),
                    ceil_quotient(params.threads, threads), threads};
    return {
        [=, this, words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
          params.x = frame.buffers[kernel_.operands[0].buffer];
          params.taps = frame.buffers[kernel_.operands[1].buffer];
          epilogue_.layout().fill_addresses(words, frame);
          grid.launch(frame, {&params, words.data()});
        }};
  }

  const Kernel& kernel_;
  int position_;
  const Setting& setting_;
  EpilogueCode epilogue_;
};

// Generated reductions do better for odd channels and where the inputs of a run of pixels overflow the
// registers.
bool accepts(const Node& node, const DeviceModel& /*gpu*/) {
  if (!is_image_conv(node) || widened(node.type.dtype) != DType::Float32) return false;
  const auto& window = node.get<Window>();
  const int64_t span = 3 * window.strides[1] + (window.size[1] - 1) * window.dilations[1];
  return is_depthwise(node.inputs[1].shape(), window) &&
         window.groups * byte_width(node.type.dtype) % 16 == 0 && span < 1 << 16 &&
         std::min(span + 1, 4 * window.size[1]) <= 36;
}

}  // namespace

const KernelProvider depthwise_conv{
    .contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
    .weights = {WeightLayout::Order::ColumnsLast},
    .accepts = accepts,
    .make = make_step<DepthwiseStep>};

}  // namespace castiron::cuda
