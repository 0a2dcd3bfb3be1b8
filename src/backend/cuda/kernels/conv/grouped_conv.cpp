// The host side of grouped_conv.cuh.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/cuda/codegen/epilogue_code.hpp"
#include "backend/cuda/kernels/conv/grouped_params.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// As width, height and depth.
std::string as_triple(Extents list) {
  std::ranges::reverse(list);
  list.resize(3, 1);
  return text("{{{}}}", join(list));
}

class GroupedConv : public Step {
 public:
  GroupedConv(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        window_(std::get<Window>(kernel.attributes)),
        position_(setting.position_of(kernel)),
        group_filters_(kernel.result.shape.back().constant() / window_.groups),
        group_warps_(ceil_quotient(group_filters_, 32)),
        filter_tiles_(ceil_quotient(group_filters_, 8 * group_warps_)),
        epilogue_(kernel.loop, static_cast<int>(std::gcd(std::gcd(2 * filter_tiles_, group_filters_), 8))) {}

  std::vector<std::string> sources() const override { return {source(false)}; }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"grouped", [this, &planner] { return plan(planner); }}};
  }

 private:
  std::string source(bool wide_indices) const {
    const int64_t channels = kernel_.operands[1].shape.back().constant();
    return text(
        "{}using T = {};\nconstexpr int groups = {}, group_channels = {}, group_filters = {}, chunk = {}, "
        "filter_tiles = {};\n"
        "constexpr int3 window_size = {}, window_strides = {}, window_dilations = {};\nconstexpr bool "
        "is_volume = {};\n"
        "#include \"backend/cuda/kernels/conv/grouped_conv.cuh\"\n",
        epilogue_.source(wide_indices), type_name(kernel_.dtype), window_.groups, channels, group_filters_,
        std::gcd(channels, 8), filter_tiles_, as_triple(window_.size), as_triple(window_.strides),
        as_triple(window_.dilations), window_.size.size() == 3);
  }

  Launch plan(const Planner& planner) const {
    std::vector<Geometry::Axis> axes = Geometry(kernel_, planner.binding).axes();
    std::ranges::reverse(axes);
    GroupedConvParams params{.pixels = iteration_count(kernel_.loop.outer).evaluate(planner.binding),
                             .input = {1, 1, 1}};
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i].input + std::abs(axes[i].padding) + std::abs(axes[i].padding_after()) > INT32_MAX)
        return {};
      params.input[i] = static_cast<int>(axes[i].input);
      params.output[i] = static_cast<int>(axes[i].output);
      params.padding[i] = static_cast<int>(axes[i].padding);
    }
    const int64_t warps =
        ceil_quotient(params.pixels, GroupedConvParams::warp_pixels) * window_.groups * group_warps_;
    const bool is_long = params.pixels * product(kernel_.operands[1].shape).constant() >= 1 << 26;
    const std::string code = source(planner.wide_indices);
    const Grid grid{is_long ? planner.kernels.function_with_large_l1(code) : planner.kernels.function(code),
                    ceil_quotient(32 * warps, GroupedConvParams::threads), GroupedConvParams::threads};
    return {
        [=, this, words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
          params.x = frame.buffers[kernel_.operands[0].buffer];
          params.filters = frame.buffers[kernel_.operands[1].buffer];
          epilogue_.layout().fill_addresses(words, frame);
          grid.launch(frame, {&params, words.data()});
        }};
  }

  const Kernel& kernel_;
  const Window& window_;
  int position_;
  int64_t group_filters_;
  int64_t group_warps_;
  int64_t filter_tiles_;
  EpilogueCode epilogue_;
};

// A GEMM is quicker for wide groups that fill its tiles. cuDNN has kernels of its own for square groups of a
// power of two, unless their window is one pixel. Long windows are left to a batched matmul.
bool accepts(const Node& node, const DeviceModel& /*gpu*/) {
  if (!(is_image_conv(node) || is_volume_conv(node)) || !is_half(node.type.dtype)) return false;
  const auto& window = node.get<Window>();
  const int64_t channels = node.inputs[1].size(-1).constant();
  const bool is_square = node.inputs[1].size(0) == channels * window.groups;
  const bool suits_cudnn =
      channels % 64 == 0 || (is_square && std::has_single_bit(static_cast<uint64_t>(channels)) &&
                             std::ranges::max(window.size) > 1);
  return window.groups > 1 && channels % 4 == 0 && !suits_cudnn && std::ranges::max(window.size) < 32;
}

}  // namespace

const KernelProvider grouped_conv{
    .contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
    .weights = {WeightLayout::Order::DepthLast},
    .accepts = accepts,
    .make = make_step<GroupedConv>};

}  // namespace castiron::cuda
