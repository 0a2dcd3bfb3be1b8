// Winograd convolution, F(4x4, 3x3): 36 GEMMs of transformed tiles and transformed filters.
//
// Tiles: up to 66 tiles of 4 x 4 outputs by a block of filters, for each task.
// Pipeline: the filters are transformed as they are used, six planes at a time, from the panels that the
// direct GEMM reads. Stored, they would take four times the memory, and fetching them would cost about as
// much.
//
// The transforms spread a huge pixel's rounding error, an infinity or a NaN over its tile. Such a tile is
// convolved directly.
#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <utility>
#include <vector>

#include "backend/cpu/kernels/blocking.hpp"
#include "backend/cpu/kernels/conv/winograd_kernels.hpp"
#include "backend/cpu/kernels/matmul/gemm.hpp"
#include "backend/cpu/kernels/matmul/gemm_kernels.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"
#include "support/cancel.hpp"

namespace castiron::cpu {
namespace {

constexpr int64_t planes = 36;
// The widest vector, which the input transform needs whole.
constexpr int64_t least_channels = 16;
// Filters whose pixels are gathered before their epilogue runs.
constexpr int64_t gathered_filters = 64;

// In a block.
constexpr int64_t most_tiles = 66;

// An odd number of cache lines, so that planes do not share cache sets.
int64_t spaced(int64_t floats) { return round_up(floats, 32) + 16; }

// One group's convolution, whose pixels lie `groups` times as far apart as their channels need.
Geometry group_of(Geometry conv) {
  conv.channels /= conv.groups;
  conv.filters /= conv.groups;
  return conv;
}

// Its matrices are groups, its rows tiles, and its columns filters.
Workload workload_of(const Geometry& conv, const GemmKernels& kernels) {
  const int64_t tiles = conv.batch * ceil_quotient(conv.output[0], 4) * ceil_quotient(conv.output[1], 4);
  return {
      .matrices = conv.groups,
      .rows = tiles,
      .columns = conv.filters,
      .column_multiple = kernels.panel_width,
      .most_rows = std::clamp<int64_t>((2 << 20) / (planes * conv.channels * float_bytes), 24, most_tiles),
      .most_columns = round_up(conv.filters, kernels.panel_width),
      .extra_rows = 4,
      .extra_columns = 10,
      .cycles_per_element =
          static_cast<double>(planes * (conv.channels + 16)) / static_cast<double>(2 * kernels.lanes)};
}

class WinogradConv : public PlannedStep {
 public:
  WinogradConv(const GemmProblem& problem, const Binding& binding, const Geometry& conv,
               const Blocking& blocking)
      : problem_(problem),
        epilogue_(problem.epilogue, binding),
        conv_(conv),
        blocking_(blocking),
        zeros_(conv.channels),
        tile_rows_(ceil_quotient(conv.output[0], 4)),
        tile_columns_(ceil_quotient(conv.output[1], 4)),
        slice_(ceil_quotient(conv.channels, ceil_quotient(conv.channels, 128))),
        input_stride_(conv.channels % 256 == 0 ? conv.channels + 16 : conv.channels),
        input_plane_(spaced(blocking.most_rows() * input_stride_)),
        filter_plane_(spaced(slice_ * width_)),
        sum_plane_(spaced(blocking.most_rows() * width_)),
        pixel_row_(spaced(blocking.most_rows() * 4 * gathered_filters)) {
    const int64_t floats = planes * (input_plane_ + sum_plane_) + 6 * filter_plane_ + 4 * pixel_row_;
    member_bytes = epilogue_.scratch_bytes() + floats * float_bytes;
  }

  void run(const Frame& frame) const override {
    // The groups of a pixel share cache lines, so they are neighbouring tasks.
    frame.team.for_each(blocking_.tasks(), [&](int64_t task, int member) {
      Region part = blocking_.block(task / conv_.groups);
      part.fixed = task % conv_.groups;
      run_block(part, frame, member);
    });
  }

 private:
  struct Corner {
    int64_t group;
    int64_t image;
    int64_t y;
    int64_t x;
  };

  // A tile's first output pixel.
  Corner corner_of(const Region& part, int64_t position) const {
    const int64_t tile = part.row + position;
    const int64_t line = tile / tile_columns_;
    return {part.fixed, line / tile_rows_, line % tile_rows_ * 4, tile % tile_columns_ * 4};
  }

  const float* panel_of(int64_t group, int64_t filter) const {
    return reinterpret_cast<const float*>(problem_.panels.get()) +
           (group * round_up(conv_.filters, width_) + filter) * 9 * conv_.channels;
  }

  void run_block(const Region& part, const Frame& frame, int member) const {
    auto* const inputs = reinterpret_cast<float*>(frame.scratch_of(member) + epilogue_.scratch_bytes());
    float* const sums = inputs + planes * input_plane_;
    float* const filters = sums + planes * sum_plane_;
    float* const pixels = filters + 6 * filter_plane_;
    std::bitset<most_tiles> is_direct;
    for (int64_t tile = 0; tile < part.rows; ++tile)
      is_direct[tile] = !transform_tile(corner_of(part, tile), frame, inputs + tile * input_stride_);
    const int64_t end = part.column + part.columns;
    for (int64_t first = part.column; first < end; first += gathered_filters) {
      const int64_t count = std::min(gathered_filters, end - first);
      if (first > part.column) check_cancelled();
      for (int64_t done = 0; done < count && std::cmp_less(is_direct.count(), part.rows); done += width_) {
        const int64_t columns = round_up(std::min(width_, count - done), products_.lanes);
        multiply_panel({part.row, part.rows, first + done, columns, part.fixed}, inputs, filters, sums);
        for (int64_t tile = 0; tile < part.rows; ++tile) {
          if (!transforms_.transform_output(sums + tile * width_, sum_plane_, columns,
                                            pixels + tile * 4 * gathered_filters + done, pixel_row_,
                                            gathered_filters))
            is_direct[tile] = true;
        }
      }
      for (int64_t tile = 0; tile < part.rows; ++tile) {
        if (is_direct[tile])
          convolve_tile(corner_of(part, tile), first, count, frame, pixels + tile * 4 * gathered_filters);
      }
      send_pixels({part.row, part.rows, first, count, part.fixed}, pixels, frame, member);
    }
  }

  // The channels of each of a tile's 6 x 6 input pixels.
  using Pixels = std::array<const float*, planes>;

  Pixels pixels_of(const Corner& corner, const Frame& frame) const {
    const int64_t step = conv_.groups * conv_.channels;
    const float* image = frame.floats(problem_.kernel.operands[0].buffer) +
                         corner.image * conv_.input[0] * conv_.input[1] * step +
                         corner.group * conv_.channels;
    Pixels pixels;
    for (int64_t row = 0; row < 6; ++row) {
      const int64_t y = corner.y + row - conv_.padding[0];
      for (int64_t column = 0; column < 6; ++column) {
        const int64_t x = corner.x + column - conv_.padding[1];
        const bool is_inside = y >= 0 && y < conv_.input[0] && x >= 0 && x < conv_.input[1];
        pixels[row * 6 + column] = is_inside ? image + (y * conv_.input[1] + x) * step : zeros_.data();
      }
    }
    return pixels;
  }

  // False if some window's pixels are all too small beside the tile's largest.
  bool transform_tile(const Corner& corner, const Frame& frame, float* to) const {
    const Pixels pixels = pixels_of(corner, frame);
    const float* gains = problem_.gains + corner.group * conv_.channels;
    if (transforms_.transform_input(pixels.data(), gains, conv_.channels, to, input_plane_)) return true;
    std::array<float, planes> peaks;
    for (int64_t i = 0; i < planes; ++i) peaks[i] = transforms_.peak(pixels[i], gains, conv_.channels);
    const float enough = std::ranges::max(peaks) / most_contrast;
    for (int64_t y = 0; y < std::min<int64_t>(4, conv_.output[0] - corner.y); ++y) {
      for (int64_t x = 0; x < std::min<int64_t>(4, conv_.output[1] - corner.x); ++x) {
        float largest = 0;
        for (int64_t tap = 0; tap < 9; ++tap)
          largest = std::max(largest, peaks[(y + tap / 3) * 6 + x + tap % 3]);
        if (!(largest >= enough)) return false;
      }
    }
    return true;
  }

  // Writes what the output transform would, for `count` filters from `first`.
  void convolve_tile(const Corner& corner, int64_t first, int64_t count, const Frame& frame,
                     float* to) const {
    const Pixels pixels = pixels_of(corner, frame);
    const float* pieces[9 * 16];
    for (int64_t tap = 0; tap < 9; ++tap) {
      for (int64_t i = 0; i < 16; ++i) pieces[tap * 16 + i] = pixels[(i / 4 + tap / 3) * 6 + i % 4 + tap % 3];
    }
    float sums[16 * gathered_filters];
    products_.multiply({.rows = 16,
                        .columns = round_up(count, products_.lanes),
                        .depth = conv_.channels,
                        .panels = panel_of(corner.group, first),
                        .panel_stride = 9 * conv_.channels * width_,
                        .output = {sums, gathered_filters},
                        .pieces = pieces,
                        .piece_count = 9});
    for (int64_t i = 0; i < 16; ++i)
      std::copy_n(sums + i * gathered_filters, count, to + i / 4 * pixel_row_ + i % 4 * gathered_filters);
  }

  // Six planes of filters at a time, so that they are used before they leave the nearest caches.
  void multiply_panel(const Region& part, const float* inputs, float* filters, float* sums) const {
    const int64_t tap_stride = conv_.channels * width_;
    const float* panel = panel_of(part.fixed, part.column);
    const float* next_panel = part.column + width_ < conv_.filters ? panel + 9 * tap_stride : panel;
    for (int64_t channel = 0; channel < conv_.channels; channel += slice_) {
      const int64_t depth = std::min(slice_, conv_.channels - channel);
      const float* next =
          channel + slice_ < conv_.channels ? panel + (channel + slice_) * width_ : next_panel;
      for (int64_t plane = 0; plane < planes; ++plane) {
        if (plane % 6 == 0) {
          transforms_.transform_filters(static_cast<int>(plane / 6), panel + channel * width_, tap_stride,
                                        depth * width_, filters, filter_plane_);
        }
        // Each GEMM fetches a quarter of a tap of the next slice.
        const int64_t fetched = slice_ * width_ / 4;
        products_.multiply({.rows = part.rows,
                            .columns = part.columns,
                            .depth = depth,
                            .a = inputs + plane * input_plane_ + channel,
                            .a_stride = input_stride_,
                            .panels = filters + plane % 6 * filter_plane_,
                            .output = {sums + plane * sum_plane_, width_},
                            .accumulates = channel > 0,
                            .upcoming = next + plane / 4 * tap_stride + plane % 4 * fetched,
                            .upcoming_count = fetched});
      }
    }
  }

  // Tiles that lie side by side make four runs of pixels.
  void send_pixels(const Region& part, float* pixels, const Frame& frame, int member) const {
    for (int64_t tile = 0; tile < part.rows;) {
      const Corner corner = corner_of(part, tile);
      const int64_t tiles = std::min(part.rows - tile, tile_columns_ - corner.x / 4);
      for (int64_t y = corner.y; y < std::min(corner.y + 4, conv_.output[0]); ++y) {
        const Region run{(corner.image * conv_.output[0] + y) * conv_.output[1] + corner.x,
                         std::min(4 * tiles, conv_.output[1] - corner.x),
                         part.fixed * conv_.filters + part.column, part.columns};
        epilogue_.apply(run, pixels + (y - corner.y) * pixel_row_ + tile * 4 * gathered_filters,
                        gathered_filters, frame, member);
      }
      tile += tiles;
    }
  }

  const GemmKernels& products_ = gemm_kernels();
  const WinogradKernels& transforms_ = winograd_kernels();
  const int64_t width_ = products_.panel_width;
  const GemmProblem& problem_;
  PlannedEpilogue epilogue_;
  Geometry conv_;  // of one group
  Blocking blocking_;
  std::vector<float> zeros_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t slice_;  // of the channels, taken in one pass
  // Strides in a member's scratch.
  int64_t input_stride_;
  int64_t input_plane_;
  int64_t filter_plane_;
  int64_t sum_plane_;
  int64_t pixel_row_;
};

}  // namespace

bool suits_winograd(const Window& window, const Extents& filters) {
  const Extents ones = {1, 1};
  return window.size == Extents{3, 3} && window.strides == ones && window.dilations == ones &&
         filters[3] >= least_channels && !window.is_exact;
}

void write_winograd_gains(const float* panels, const Extents& filters, int64_t groups, float* gains) {
  const int64_t width = gemm_kernels().panel_width;
  const int64_t tap_size = filters[3] * width;
  std::fill_n(gains, groups * filters[3], 0.0F);
  for (int64_t group = 0; group < groups; ++group, gains += filters[3]) {
    std::vector<float> sums(tap_size);
    for (int64_t tap = 0; tap < 9 * ceil_quotient(filters[0] / groups, width); ++tap, panels += tap_size) {
      for (int64_t i = 0; i < tap_size; ++i) sums[i] += std::abs(panels[i]);
    }
    for (int64_t i = 0; i < tap_size; ++i) gains[i / width] += sums[i];
  }
}

std::unique_ptr<PlannedStep> plan_winograd(const GemmProblem& problem, const Binding& binding, int threads,
                                           CostedStep direct) {
  if (problem.gains == nullptr) return std::move(direct.step);
  const Geometry conv = group_of(Geometry(problem.kernel, binding));
  const Blocking blocking(workload_of(conv, gemm_kernels()), threads);
  if (blocking.cycles > 0.9 * direct.cycles) return std::move(direct.step);
  return std::make_unique<WinogradConv>(problem, binding, conv, blocking);
}

}  // namespace castiron::cpu
