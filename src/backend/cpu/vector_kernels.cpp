#include "backend/cpu/vector_kernels.hpp"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/vector_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

// Two FMA units with a latency of 4 or 5 cycles need 10 independent sums. 6 x 2 sums, 2 vectors of b and one
// of a fill AVX2's 16 registers; with 32 registers there is room for 6 x 4.
constexpr int tile_rows = 6;
constexpr int tile_vectors = lanes == 8 ? 2 : 4;
constexpr int64_t panel_width = tile_vectors * lanes;

// A block of Rows by Vectors whole vectors. `upcoming` is fetched into L2 on the way, a line for every 4
// steps.
template <int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const Block& tile, const float* upcoming) {
  Vector sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = splat(0);
  const float* a = tile.a;
  const float* b = tile.panels;
  const int64_t a_stride = tile.a_stride;
  const auto step = [&](int k) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector factor = splat(a[row * a_stride + k]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] = hn::MulAdd(factor, load(b + k * panel_width + v * lanes), sums[row][v]);
    }
  };
  int64_t left = tile.depth;
  for (; left >= 4; left -= 4, a += 4, b += 4 * panel_width, upcoming += 16) {
    __builtin_prefetch(upcoming, 0, 2);
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) step(k);
  }
  for (; left > 0; --left, ++a, b += panel_width) step(0);

  const auto add = [&](const float* terms, int64_t stride) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i)
      sums[i / Vectors][i % Vectors] += load(terms + i / Vectors * stride + i % Vectors * lanes);
  };
  if (tile.accumulates) add(tile.c, tile.c_stride);
  if (tile.bias != nullptr) add(tile.bias, 0);
  if (tile.residual != nullptr) add(tile.residual, tile.residual_stride);
  float* const c = tile.c;
  const int64_t c_stride = tile.c_stride;
  const Vector floor = splat(tile.relu ? 0 : -INFINITY);
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    const Vector sum = sums[i / Vectors][i % Vectors];
    store(hn::IfThenZeroElse(hn::Lt(sum, floor), sum), c + i / Vectors * c_stride + i % Vectors * lanes);
  }
}

template <int Rows = tile_rows>
HWY_INLINE void multiply_whole(const Block& tile, const float* upcoming) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return multiply_whole<Rows - 1>(tile, upcoming);
  }
  (tile.columns == panel_width ? multiply_tile<Rows, tile_vectors>
                               : multiply_tile<Rows, tile_vectors / 2>)(tile, upcoming);
}

// A tile that ends inside a vector goes through a padded copy.
void multiply_ragged(const Block& tile, const float* upcoming) {
  float padded[tile_rows * panel_width];
  multiply_whole({tile.rows, tile.columns > panel_width / 2 ? panel_width : panel_width / 2, tile.depth,
                  tile.a, tile.a_stride, tile.panels, 0, padded, panel_width},
                 upcoming);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.columns; ++i) {
      float& c = tile.c[row * tile.c_stride + i];
      float sum = padded[row * panel_width + i] + (tile.accumulates ? c : 0);
      if (tile.bias != nullptr) sum += tile.bias[i];
      if (tile.residual != nullptr) sum += tile.residual[row * tile.residual_stride + i];
      c = tile.relu && sum < 0 ? 0 : sum;
    }
  }
}

// Each panel stays in L1 while the rows stream past it, and the next one arrives from memory meanwhile.
void multiply(const Block& block) {
  Block tile = block;
  for (int64_t column = 0; column < block.columns; column += panel_width, tile.panels += block.panel_stride) {
    tile.columns = std::min(panel_width, block.columns - column);
    if (block.bias != nullptr) tile.bias = block.bias + column;
    const float* next = column + panel_width < block.columns ? tile.panels + block.panel_stride
                                                             : block.panels + block.depth * panel_width;
    int64_t fetched = 0;
    for (int64_t row = 0; row < block.rows; row += tile.rows) {
      // Two tiles of 4 rows keep the FMA units busier than one of 6 and one of 2.
      const int64_t left = block.rows - row;
      tile.rows =
          left > tile_rows && left < tile_rows + 4 ? (left + 1) / 2 : std::min<int64_t>(tile_rows, left);
      tile.a = block.a + row * block.a_stride;
      tile.c = block.c + row * block.c_stride + column;
      if (block.residual != nullptr) tile.residual = block.residual + row * block.residual_stride + column;
      const float* upcoming = fetched < block.depth * panel_width ? next + fetched : tile.panels;
      fetched += block.depth * 4;
      if (tile.columns % (panel_width / 2) == 0) {
        multiply_whole(tile, upcoming);
      } else {
        multiply_ragged(tile, upcoming);
      }
    }
  }
}

enum class Sliding : uint8_t { Weighted, Sum, Maximum };

// One vector of channels, or what is left of one, for Pixels neighbours, which share each weight's load.
template <Sliding Kind, int Pixels, bool Partial>
HWY_INLINE void slide_channels(const Taps& taps, const float* x, int64_t channel, int64_t x_step,
                               float* result) {
  const int64_t rest = taps.channels - channel;
  const auto read = [rest](const float* from)
                        HWY_ATTR { return Partial ? load_partial(from, rest) : load(from); };
  Vector totals[Pixels];
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) totals[p] = splat(Kind == Sliding::Maximum ? -INFINITY : 0);
  for (int64_t row = 0; row < taps.rows; ++row) {
    for (int64_t column = 0; column < taps.columns; ++column) {
      const float* from = x + row * taps.x_row_step + column * taps.x_column_step + channel;
      const Vector weight =
          Kind == Sliding::Weighted
              ? read(taps.weights + row * taps.weight_row_step + column * taps.channels + channel)
              : splat(1);
#pragma GCC unroll 8
      for (int p = 0; p < Pixels; ++p) {
        const Vector value = read(from + p * x_step);
        totals[p] =
            Kind == Sliding::Maximum ? maximum(totals[p], value) : hn::MulAdd(value, weight, totals[p]);
      }
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < Pixels; ++p) {
    if (Partial) {
      store_partial(totals[p], result + p * taps.channels + channel, rest);
    } else {
      store(totals[p], result + p * taps.channels + channel);
    }
  }
}

template <Sliding Kind, int Pixels>
void slide_pixels(const Taps& taps, const float* x, int64_t pixels, int64_t x_step, float* result) {
  for (; pixels >= Pixels; pixels -= Pixels, x += Pixels * x_step, result += Pixels * taps.channels) {
    int64_t channel = 0;
    for (; channel + lanes <= taps.channels; channel += lanes)
      slide_channels<Kind, Pixels, false>(taps, x, channel, x_step, result);
    if (channel < taps.channels) slide_channels<Kind, Pixels, true>(taps, x, channel, x_step, result);
  }
  if constexpr (Pixels > 1) slide_pixels<Kind, Pixels / 2>(taps, x, pixels, x_step, result);
}

void slide(Function function, const Taps& taps, int64_t pixels, int64_t x_step, float* result) {
  const auto run = taps.weights != nullptr     ? slide_pixels<Sliding::Weighted, 8>
                   : function == Function::Add ? slide_pixels<Sliding::Sum, 4>
                                               : slide_pixels<Sliding::Maximum, 4>;
  run(taps, taps.x, pixels, x_step, result);
}

// Both rows have room for a whole number of vectors.
bool softmax(float* scores, const float* bias, int64_t count, float scale) {
  Vector largest = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += lanes) {
    const Vector score =
        hn::IfThenElse(hn::FirstN(Floats(), std::min(count - i, lanes)),
                       hn::MulAdd(load(scores + i), splat(scale), load(bias + i)), splat(-INFINITY));
    store(score, scores + i);
    largest = hn::Max(largest, score);
  }
  largest = hn::MaxOfLanes(Floats(), largest);
  Vector total = splat(0);
  for (int64_t i = 0; i < count; i += lanes) {
    const Vector weight = exp(load(scores + i) - largest);
    store(weight, scores + i);
    total += weight;
  }
  const Vector reciprocal = splat(1) / hn::SumOfLanes(Floats(), total);
  for (int64_t i = 0; i < count; i += lanes) store(load(scores + i) * reciprocal, scores + i);
  return !std::isnan(hn::GetLane(reciprocal));
}

}  // namespace

VectorKernels own_kernels() {
  return {tile_rows, panel_width, multiply, slide, softmax, hwy::TargetName(HWY_TARGET)};
}

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(own_kernels);

const VectorKernels& vector_kernels() {
  static const VectorKernels kernels = HWY_DYNAMIC_DISPATCH(own_kernels)();
  return kernels;
}

void pack_panels(const float* b, int64_t depth, int64_t columns, int64_t depth_stride, int64_t column_stride,
                 float* panels) {
  const int64_t width = vector_kernels().panel_width;
  for (int64_t first = 0; first < columns; first += width) {
    const int64_t count = std::min(width, columns - first);
    for (int64_t k = 0; k < depth; ++k, panels += width) {
      // A weight may lie unaligned in its file.
      const auto* from = reinterpret_cast<const char*>(b + k * depth_stride + first * column_stride);
      if (column_stride == 1) {
        std::memcpy(panels, from, count * sizeof(float));
      } else {
        for (int64_t i = 0; i < count; ++i)
          std::memcpy(panels + i, from + i * column_stride * sizeof(float), sizeof(float));
      }
      std::fill(panels + count, panels + width, 0.0F);
    }
  }
}

}  // namespace castiron::cpu
#endif
