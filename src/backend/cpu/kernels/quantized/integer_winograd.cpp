// int8 convolution by Winograd's F(2x2, 3x3), in int16. It is exact: the filters' transform is scaled by 4 to
// stay whole, and four times a sum fits int32. Without VNNI, x86 multiplies int16 as fast as bytes, and this
// takes 16 products for 36.
//
// Tiles: some dozens of neighbouring patches by up to 64 filters, whose transforms and sums stay in L2.
// Pipeline: a thread transforms its patches once, for all the filters that it takes with them.
#include <algorithm>

#include "backend/cpu/kernels/blocking.hpp"
#include "backend/cpu/kernels/provider.hpp"
#include "backend/cpu/kernels/quantized/integer_epilogue.hpp"
#include "backend/cpu/kernels/quantized/integer_kernels.hpp"
#include "backend/cpu/kernels/quantized/integer_winograd_kernels.hpp"
#include "backend/cpu/runtime/packed_weights.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cpu {
namespace {

constexpr int64_t points = IntegerWinogradKernels::points;
constexpr int64_t word_bytes = sizeof(int32_t);

// The transformed filters are [point][panel][pair of channels][filter][2].
struct Layout {
  int64_t filters;
  int64_t channels;
  int64_t width;

  int64_t point_size() const { return round_up(filters, width) * channels; }
  int64_t place_of(int64_t filter, int64_t channel) const {
    return filter / width * width * channels + (channel / 2 * width + filter % width) * 2 + channel % 2;
  }
};

std::array<int, 4> transform_three(int a, int b, int c) { return {2 * a, a + b + c, a - b + c, 2 * c}; }

// `from` is [filter][3][3][channel], and is int8 after an xor with `flip`.
void transform_filters(const Layout& layout, const uint8_t* from, uint8_t flip, int16_t* to) {
  std::fill_n(to, points * layout.point_size(), 0);
  for (int64_t filter = 0; filter < layout.filters; ++filter) {
    for (int64_t channel = 0; channel < layout.channels; ++channel) {
      const auto tap = [&](int i) {
        return static_cast<int8_t>(from[(9 * filter + i) * layout.channels + channel] ^ flip);
      };
      const auto line = [&](int y) { return transform_three(tap(3 * y), tap(3 * y + 1), tap(3 * y + 2)); };
      const std::array lines = {line(0), line(1), line(2)};
      int16_t* const own = to + layout.place_of(filter, channel);
      for (int64_t x = 0; x < 4; ++x) {
        const std::array column = transform_three(lines[0][x], lines[1][x], lines[2][x]);
        for (int64_t y = 0; y < 4; ++y)
          own[(4 * y + x) * layout.point_size()] = static_cast<int16_t>(column[y]);
      }
    }
  }
}

struct Problem {
  const Kernel& kernel;
  Layout layout;
  uint8_t image_flip;
  uint8_t filter_flip;
  IntegerEpilogue epilogue;
  std::shared_ptr<std::byte> filters;
};

class IntegerWinograd : public PlannedStep {
 public:
  IntegerWinograd(const Problem& problem, const Binding& binding, int threads)
      : problem_(problem),
        epilogue_(problem.epilogue, binding),
        conv_(problem.kernel, binding),
        down_(ceil_quotient(conv_.output[0], 2)),
        across_(ceil_quotient(conv_.output[1], 2)),
        patch_stride_(odd_lines(conv_.channels / 2)),
        blocking_({.rows = conv_.batch * down_ * across_,
                   .columns = conv_.filters,
                   .column_multiple = std::max<int64_t>(problem.layout.width, 32),
                   .most_rows = std::clamp<int64_t>((14 << 10) / conv_.channels, 12, 56),
                   .most_columns = 64,
                   .extra_rows = 8,
                   .extra_columns = 8,
                   .cycles_per_element = static_cast<double>(conv_.channels) / 2 + 4},
                  threads),
        inputs_step_(odd_lines(blocking_.most_rows() * patch_stride_)),
        products_step_(odd_lines(blocking_.most_rows() * blocking_.block_columns)) {
    member_bytes = round_up(epilogue_.scratch_bytes(), 64);
    const auto reserve = [&](int64_t words) {
      return std::exchange(member_bytes, member_bytes + round_up(words * word_bytes, 64));
    };
    inputs_at_ = reserve(points * inputs_step_);
    products_at_ = reserve(points * products_step_);
    sums_at_ = reserve(4 * blocking_.most_rows() * blocking_.block_columns);
    padding_at_ = reserve(conv_.channels);
    band_at_ = reserve(2);
  }

  void run(const Frame& frame) const override {
    for (int member = 0; member < frame.team.size(); ++member) *at<int64_t>(frame, member, band_at_) = -1;
    frame.team.for_each(blocking_.tasks(), [&](int64_t task, int member) {
      const Region part = blocking_.block(task);
      if (std::exchange(*at<int64_t>(frame, member, band_at_), part.row) != part.row)
        transform_band(part, frame, member);
      multiply(part, frame, member);
      for (int64_t done = 0; done < part.rows;) done += finish_line(part, done, frame, member);
    });
  }

 private:
  template <class T>
  static T* at(const Frame& frame, int member, int64_t offset) {
    return reinterpret_cast<T*>(frame.scratch_of(member) + offset);
  }

  const uint8_t* bytes_of(int operand, const Frame& frame) const {
    return reinterpret_cast<const uint8_t*>(frame.buffers[problem_.kernel.operands[operand].buffer]);
  }

  struct Place {
    int64_t image;
    int64_t y;
    int64_t x;
  };
  // Of a patch's first pixel in the result.
  Place place_of(int64_t patch) const {
    return {patch / (across_ * down_), patch / across_ % down_ * 2, patch % across_ * 2};
  }

  // Null in the padding.
  const uint8_t* pixel_under(const Place& place, int64_t tap_y, int64_t tap_x, const Frame& frame) const {
    const int64_t y = place.y + tap_y - conv_.padding[0];
    const int64_t x = place.x + tap_x - conv_.padding[1];
    if (y < 0 || y >= conv_.input[0] || x < 0 || x >= conv_.input[1]) return nullptr;
    return bytes_of(0, frame) + ((place.image * conv_.input[0] + y) * conv_.input[1] + x) * conv_.channels;
  }

  void transform_band(const Region& part, const Frame& frame, int member) const {
    const uint8_t zero = *bytes_of(2, frame);
    auto* const padding = at<uint8_t>(frame, member, padding_at_);
    std::fill_n(padding, conv_.channels, zero);
    IntegerWinogradKernels::Patch patch{
        {}, conv_.channels, problem_.image_flip, static_cast<uint8_t>(zero ^ problem_.image_flip)};
    for (int64_t i = 0; i < part.rows; ++i) {
      const Place place = place_of(part.row + i);
      for (int64_t point = 0; point < points; ++point) {
        const uint8_t* const pixel = pixel_under(place, point / 4, point % 4, frame);
        patch.pixels[point] = pixel != nullptr ? pixel : padding;
      }
      transforms_.transform_input(patch, at<int16_t>(frame, member, inputs_at_) + 2 * i * patch_stride_,
                                  2 * inputs_step_);
    }
  }

  void multiply(const Region& part, const Frame& frame, int member) const {
    const Layout& layout = problem_.layout;
    const int16_t* const filters =
        reinterpret_cast<const int16_t*>(problem_.filters.get()) + layout.place_of(part.column, 0);
    for (int64_t point = 0; point < points; ++point) {
      kernels_.multiply_shorts(
          {.rows = part.rows,
           .columns = part.columns,
           .words = conv_.channels / 2,
           .a = at<int32_t>(frame, member, inputs_at_) + point * inputs_step_,
           .a_stride = patch_stride_,
           .panels = reinterpret_cast<const int8_t*>(filters + point * layout.point_size()),
           .sums = at<int32_t>(frame, member, products_at_) + point * products_step_,
           .stride = blocking_.block_columns});
    }
  }

  // Finishes the part's patches from `first` to the end of their line, and gives their count.
  int64_t finish_line(const Region& part, int64_t first, const Frame& frame, int member) const {
    const int64_t stride = blocking_.block_columns;
    const Place place = place_of(part.row + first);
    const int64_t count = std::min(part.rows - first, across_ - place.x / 2);
    int32_t* const lines[] = {at<int32_t>(frame, member, sums_at_),
                              at<int32_t>(frame, member, sums_at_) + 2 * count * stride};
    for (int64_t i = 0; i < count; ++i) {
      transforms_.transform_output(at<int32_t>(frame, member, products_at_) + (first + i) * stride,
                                   products_step_, stride, lines[0] + 2 * i * stride,
                                   lines[1] + 2 * i * stride);
    }
    for (int64_t i = 0; i < std::min<int64_t>(2, conv_.output[0] - place.y); ++i) {
      const Region pixels{(place.image * conv_.output[0] + place.y + i) * conv_.output[1] + place.x,
                          std::min(2 * count, conv_.output[1] - place.x), part.column, part.columns};
      subtract_filter_zeros({place.image, place.y + i, place.x}, pixels, lines[i], frame);
      epilogue_.apply(pixels, lines[i], stride, frame, member);
    }
    return count;
  }

  // Each takes its multiple of the window's sum. Few models have any.
  void subtract_filter_zeros(Place place, const Region& pixels, int32_t* sums, const Frame& frame) const {
    const int64_t step = problem_.kernel.operands[3].shape.empty() ? 0 : 1;
    const uint8_t* const zeros = bytes_of(3, frame) + pixels.column * step;
    if (std::all_of(zeros, zeros + (pixels.columns - 1) * step + 1,
                    [&](uint8_t zero) { return zero == problem_.filter_flip; }))
      return;
    const uint8_t flip = problem_.image_flip;
    const int32_t image_zero = *bytes_of(2, frame) ^ flip;
    for (int64_t row = 0; row < pixels.rows; ++row, ++place.x, sums += blocking_.block_columns) {
      int32_t total = 0;
      for (int64_t tap = 0; tap < 9; ++tap) {
        const uint8_t* const pixel = pixel_under(place, tap / 3, tap % 3, frame);
        for (int64_t i = 0; pixel != nullptr && i < conv_.channels; ++i)
          total += (pixel[i] ^ flip) - image_zero;
      }
      for (int64_t i = 0; i < pixels.columns; ++i)
        sums[i] -= total * static_cast<int8_t>(zeros[i * step] ^ problem_.filter_flip);
    }
  }

  const Problem& problem_;
  const IntegerKernels kernels_ = integer_kernels();
  const IntegerWinogradKernels transforms_ = integer_winograd_kernels();
  PlannedIntegerEpilogue epilogue_;
  Geometry conv_;
  int64_t down_;  // patches in an image
  int64_t across_;
  int64_t patch_stride_;  // in words, as are the steps between points
  Blocking blocking_;
  int64_t inputs_step_;
  int64_t products_step_;
  // Within a member's scratch.
  int64_t inputs_at_;
  int64_t products_at_;
  int64_t sums_at_;
  int64_t padding_at_;
  int64_t band_at_;  // the first of the patches that it holds
};

Problem problem_of(const Kernel& kernel, const Setting& setting) {
  const Buffer& weights = setting.program.buffers[kernel.operands[1].buffer];
  const Extents shape = evaluate(kernel.operands[1].shape, {});
  const Layout layout{shape[0], shape[3], integer_kernels().panel_width};
  const uint8_t flip = weights.dtype == DType::UInt8 ? 0x80 : 0;
  const auto pack = [=](const Tensor& values, std::byte* to) {
    transform_filters(layout, reinterpret_cast<const uint8_t*>(values.data()), flip,
                      reinterpret_cast<int16_t*>(to));
  };
  return {.kernel = kernel,
          .layout = layout,
          .image_flip = static_cast<uint8_t>(kernel.operand_dtype == DType::Int8 ? 0x80 : 0),
          .filter_flip = flip,
          .epilogue = IntegerEpilogue(kernel.loop),
          .filters = pack_constant(setting.weights, weights.constant, text("integer Winograd {}", shape),
                                   2 * points * layout.point_size(), pack)};
}

class IntegerWinogradStep : public Step {
 public:
  IntegerWinogradStep(const Kernel& kernel, const Setting& setting) : problem_(problem_of(kernel, setting)) {}

  bool has_packed(int operand) const override { return operand == 1; }
  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    return std::make_unique<IntegerWinograd>(problem_, binding, threads);
  }

 private:
  Problem problem_;
};

// The transformed filters take 32 bytes for 9, so a large layer keeps its bytes.
bool accepts(const Node& node) {
  if (node.op != Op::IntegerConv || !is_constant(node.inputs[1]) ||
      integer_kernels().multiply_shorts == nullptr)
    return false;
  const auto& window = node.get<Window>();
  if (window.groups != 1 || window.size != Extents{3, 3} || window.strides != Extents{1, 1} ||
      window.dilations != Extents{1, 1})
    return false;
  const int64_t filters = node.inputs[1].size(0).constant();
  const int64_t channels = node.inputs[1].size(3).constant();
  return channels % IntegerWinogradKernels::channel_multiple == 0 && channels >= 32 && channels <= 512 &&
         filters >= 32 && channels * filters <= 1 << 16;
}

}  // namespace

const KernelProvider integer_winograd{
    .contract = {KernelContract::Operands::Dense, KernelContract::Epilogue::Full},
    .accepts = accepts,
    .make = [](const Kernel& kernel, const Setting& setting) -> std::unique_ptr<Step> {
      return std::make_unique<IntegerWinogradStep>(kernel, setting);
    }};

}  // namespace castiron::cpu
