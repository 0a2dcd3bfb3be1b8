// The CPU's quantized kernels on every instruction set that the host has, with and without dot products and
// with an emulation of AMX, against plain loops.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "backend/cpu/cpu.hpp"
#include "backend/cpu/kernels/quantized/dot_products.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantization.hpp"
#include "builder/quantized_products.hpp"
#include "emulated_tiles.hpp"
#include "ir/narrow.hpp"

namespace castiron {
namespace {

enum class Products : uint8_t { Best, Plain, EmulatedAmx };

class QuantizedKernels : public testing::TestWithParam<std::tuple<int64_t, Products>> {
 protected:
  Tensor uniform(DType dtype, const Extents& shape, double low, double high) {
    Tensor tensor(dtype, shape);
    std::uniform_real_distribution<double> distribution(low, high);
    for (int64_t i = 0; i < tensor.count(); ++i)
      tensor.set(i, Scalar::from_real(dtype, distribution(random_)));
    return tensor;
  }

  // One thread and three cut the work differently.
  template <class Build>
  static Tensor run(const Tensor& input, const Build& build) {
    Graph graph;
    graph.add_output("y", build(graph.add_input("x", {input.dtype(), to_shape(input.shape())})));
    Tensor result = make_cpu_evaluator(1)->evaluate(graph, {input})[0];
    EXPECT_TRUE(result == make_cpu_evaluator(3)->evaluate(graph, {input})[0]);
    return result;
  }

 private:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(std::get<0>(GetParam()));
    cpu::hide_dot_products(std::get<1>(GetParam()) == Products::Plain);
    if (std::get<1>(GetParam()) == Products::EmulatedAmx)
      cpu::emulate_amx(&cpu::amx_kernels_of<EmulatedTiles>);
  }
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    cpu::hide_dot_products(false);
    cpu::emulate_amx(nullptr);
  }

  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(Host, QuantizedKernels,
                         testing::Combine(testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                                          testing::Values(Products::Best, Products::Plain,
                                                          Products::EmulatedAmx)));

TEST_P(QuantizedKernels, IntegerSumsNeverSaturate) {
  for (const Extents& sizes : {Extents{1, 3, 1},
                               {5, 131, 21},
                               {13, 64, 100},
                               {4, 70, 45},
                               {200, 9, 64},
                               {33, 600, 17},
                               {49, 65, 130},
                               {300, 260, 3}}) {
    const int64_t rows = sizes[0], depth = sizes[1], columns = sizes[2];
    Tensor a = uniform(DType::UInt8, {rows, depth}, 0, 256);
    Tensor b = uniform(DType::Int8, {columns, depth}, -129, 128);
    std::fill_n(a.mutable_data(), depth, std::byte{255});
    std::fill_n(b.mutable_data(), depth, std::byte{128});
    std::fill_n(b.mutable_data() + (columns - 1) * depth, columns > 1 ? depth : 0, std::byte{127});
    const Tensor a_zeros = uniform(DType::UInt8, {rows, 1}, 0, 256);
    const Tensor b_zeros = uniform(DType::Int8, {columns}, -129, 128);
    const Tensor found = run(a, [&](Value x) {
      Graph& graph = x.graph();
      return integer_matmul({x, constant(graph, a_zeros)}, {constant(graph, b), constant(graph, b_zeros)});
    });
    for (int64_t i = 0; i < found.count(); ++i) {
      const int64_t row = i / columns, column = i % columns;
      int64_t sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += (a.at(row * depth + k).integer() - a_zeros.at(row).integer()) *
               (b.at(column * depth + k).integer() - b_zeros.at(column).integer());
      }
      ASSERT_EQ(found.at(i).integer(), sum) << "element " << i << " at depth " << depth;
    }
  }
}

struct Slide {
  int64_t channels, size, stride, dilation, padding;

  WindowSpec spec() const {
    return {Window{{size, size}, {stride, stride}, {dilation, dilation}, {padding, padding}},
            {padding, padding}};
  }

  // Calls visit(tap, where its first channel is in x) for the taps of an output pixel that are not padding.
  template <class Visit>
  void for_each_tap(const Tensor& x, const Extents& result, int64_t pixel, const Visit& visit) const {
    const int64_t height = x.shape()[1], width = x.shape()[2];
    for (int64_t tap = 0; tap < size * size; ++tap) {
      const int64_t line = pixel / result[2] % result[1] * stride + tap / size * dilation - padding;
      const int64_t column = pixel % result[2] * stride + tap % size * dilation - padding;
      if (line >= 0 && line < height && column >= 0 && column < width)
        visit(tap, ((pixel / result[2] / result[1] * height + line) * width + column) * channels);
    }
  }
};

constexpr Slide slides[] = {{3, 7, 2, 1, 3},  {1, 3, 1, 1, 4}, {70, 3, 3, 1, 1},
                            {16, 1, 2, 1, 0}, {9, 2, 1, 3, 2}, {5, 1, 1, 1, 0}};

TEST_P(QuantizedKernels, AConvolutionPadsWithTheZeroPoint) {
  constexpr int64_t filters = 35;
  for (const Slide& slide : slides) {
    const DType dtype = slide.size == 3 ? DType::Int8 : DType::UInt8;
    const double least = dtype == DType::Int8 ? -128 : 0;
    const Tensor x = uniform(dtype, {2, 6, 5, slide.channels}, least, least + 256);
    const Tensor w = uniform(DType::Int8, {filters, slide.size, slide.size, slide.channels}, -129, 128);
    const Tensor found = run(x, [&](Value image) {
      Shape shape = slid_shape(image, slide.spec());
      shape.back() = filters;
      return integer_conv({image, scalar_like(image, 77)}, {constant(image.graph(), w), {}},
                          slide.spec().window, shape);
    });
    for (int64_t i = 0; i < found.count(); ++i) {
      int64_t sum = 0;
      slide.for_each_tap(x, found.shape(), i / filters, [&](int64_t tap, int64_t at) {
        const int64_t first = (i % filters * slide.size * slide.size + tap) * slide.channels;
        for (int64_t c = 0; c < slide.channels; ++c)
          sum += (x.at(at + c).integer() - 77) * w.at(first + c).integer();
      });
      ASSERT_EQ(found.at(i).integer(), sum) << "element " << i << " of " << slide.channels << " channels";
    }
  }
}

// These shapes take Winograd's method where bytes have no dot product. The last has the largest sums that it
// may.
TEST_P(QuantizedKernels, AThreeByThreeConvolutionIsExact) {
  struct Case {
    Extents image;
    int64_t filters, padding;
    DType dtype;
    bool has_filter_zeros;
  };
  for (const Case& own :
       {Case{{2, 9, 31, 32}, 77, 1, DType::UInt8, false}, Case{{1, 6, 5, 48}, 35, 2, DType::Int8, true},
        Case{{1, 4, 5, 512}, 32, 0, DType::UInt8, true}}) {
    const Slide slide{own.image[3], 3, 1, 1, own.padding};
    const double least = own.dtype == DType::Int8 ? -128 : 0;
    const int64_t depth = 9 * slide.channels, zero = own.padding == 0 ? 0 : 77;
    Tensor x = uniform(own.dtype, own.image, least, least + 256);
    Tensor w = uniform(own.dtype, {own.filters, 3, 3, slide.channels}, least, least + 256);
    if (own.padding == 0) std::fill_n(x.mutable_data(), x.count(), std::byte{255});
    std::fill_n(w.mutable_data(), depth, std::byte{0});
    Tensor zeros = uniform(own.dtype, {own.filters}, least, least + 256);
    if (!own.has_filter_zeros) std::fill_n(zeros.mutable_data(), own.filters, std::byte{128});
    const Tensor found = run(x, [&](Value image) {
      Shape shape = slid_shape(image, slide.spec());
      shape.back() = own.filters;
      return integer_conv({image, scalar_like(image, static_cast<double>(zero))},
                          {constant(image.graph(), w), constant(image.graph(), zeros)}, slide.spec().window,
                          shape);
    });
    for (int64_t i = 0; i < found.count(); ++i) {
      const int64_t filter = i % own.filters;
      int64_t sum = 0;
      slide.for_each_tap(x, found.shape(), i / own.filters, [&](int64_t tap, int64_t at) {
        for (int64_t c = 0; c < slide.channels; ++c)
          sum += (x.at(at + c).integer() - zero) *
                 (w.at(filter * depth + tap * slide.channels + c).integer() - zeros.at(filter).integer());
      });
      ASSERT_EQ(found.at(i).integer(), sum) << "element " << i << " of " << slide.channels << " channels";
    }
  }
}

TEST_P(QuantizedKernels, AMaxPoolOfBytesIgnoresItsPadding) {
  for (const Slide& slide : slides) {
    for (const auto& [dtype, least] : {std::pair(DType::Int8, -128), std::pair(DType::UInt8, 0)}) {
      const Tensor x = uniform(dtype, {2, 6, 5, slide.channels}, least, least + 256);
      const Tensor found = run(x, [&](Value image) { return max_pool(image, slide.spec()); });
      for (int64_t i = 0; i < found.count(); ++i) {
        int64_t largest = least;
        slide.for_each_tap(x, found.shape(), i / slide.channels, [&](int64_t /*tap*/, int64_t at) {
          largest = std::max(largest, x.at(at + i % slide.channels).integer());
        });
        ASSERT_EQ(found.at(i).integer(), largest)
            << "element " << i << " of " << slide.channels << " channels";
      }
    }
  }
}

// A scale, a zero point and a dtype.
struct Grid {
  float scale;
  float zero_point;
  DType dtype;

  Value quantize(Value x) const { return saturate(unary(Function::Round, x / scale) + zero_point, dtype); }
  Value dequantize(Value codes) const { return (cast(codes, DType::Float32) - zero_point) * scale; }

  float least() const { return dtype == DType::Int8 ? -128 : 0; }
  float quantize(float x) const {
    return std::isnan(x) ? 0 : std::clamp(std::nearbyint(x / scale) + zero_point, least(), least() + 255);
  }
  float dequantize(float code) const { return alone((code - zero_point) * scale); }

  // Keeps the compiler from fusing a product with the next sum.
  static float alone(float x) {
    const volatile float stored = x;
    return stored;
  }
};

// Each bit of `steps` puts one more in the epilogue. Three columns are a NaN and the infinities.
TEST_P(QuantizedKernels, AnEpilogueRoundsAsItsSeparateStepsWould) {
  constexpr int64_t rows = 11, depth = 8, columns = 85;
  const Tensor a = uniform(DType::UInt8, {rows, depth}, 0, 256);
  const Tensor b = uniform(DType::Int8, {columns, depth}, -129, 128);
  const Tensor offsets = uniform(DType::Int32, {columns}, -9000, 9000);
  const Tensor scales = uniform(DType::Float32, {columns}, 1e-4, 2e-4);
  const Tensor row_scales = uniform(DType::Float32, {rows, 1}, 0.5, 2);
  const Tensor floats = uniform(DType::Float32, {rows, columns}, -3, 3);
  Tensor biases = uniform(DType::Float32, {columns}, -1, 1);
  for (const auto& [column, number] : {std::pair(1, NAN), std::pair(66, INFINITY), std::pair(84, -INFINITY)})
    biases.set(column, Scalar::from_real(DType::Float32, number));
  const auto real = [](const Tensor& tensor, int64_t i) { return static_cast<float>(tensor.at(i).real()); };
  for (int steps = 0; steps < 128; ++steps) {
    const auto has = [&](int bit) { return (steps >> bit & 1) != 0; };
    const bool has_extras = steps % 3 == 0, is_transposed = steps % 7 == 0;
    const Grid first{0.037F, 101, has(0) ? DType::Int8 : DType::UInt8};
    const Grid last{0.021F, has(0) ? -7.0F : 7.0F, first.dtype};
    const Tensor codes = uniform(first.dtype, {rows, columns}, first.least(), first.least() + 256);
    const Tensor found = run(a, [&](Value x) {
      const auto given = [&](const Tensor& tensor) { return constant(x.graph(), tensor); };
      const Value sums = integer_matmul({x, {}}, {given(b), {}});
      Value y = cast(has_extras ? sums + given(offsets) : sums, DType::Float32) * given(scales);
      y = (has_extras ? y * given(row_scales) : y) + given(biases);
      if (has(1)) y = first.dequantize(first.quantize(y));
      if (has(2)) y = y + (has(3) ? first.dequantize(given(codes)) : given(floats));
      if (has(4)) y = clamp(y, 0, has(3) ? 2 : 600);
      if (has(5)) y = has(6) ? last.dequantize(last.quantize(y)) : last.quantize(y);
      if (has(6) && !has(5)) y = -y;
      return is_transposed ? transpose(y, {1, 0}) : y;
    });
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns, column = i % columns;
      int64_t sum = has_extras ? offsets.at(column).integer() : 0;
      for (int64_t k = 0; k < depth; ++k)
        sum += a.at(row * depth + k).integer() * b.at(column * depth + k).integer();
      float y = Grid::alone(static_cast<float>(sum) * real(scales, column));
      y = Grid::alone(has_extras ? y * real(row_scales, row) : y) + real(biases, column);
      if (has(1)) y = first.dequantize(first.quantize(y));
      if (has(2)) y += has(3) ? first.dequantize(real(codes, i)) : real(floats, i);
      if (has(4)) y = std::clamp(y, 0.0F, has(3) ? 2.0F : 600.0F);
      if (has(5)) y = has(6) ? last.dequantize(last.quantize(y)) : last.quantize(y);
      if (has(6) && !has(5)) y = -y;
      const float result = real(found, is_transposed ? column * rows + row : i);
      ASSERT_TRUE(result == y || (std::isnan(result) && std::isnan(y)))
          << result << " for " << y << " at element " << i << " with steps " << steps;
    }
  }
}

// A product with the reciprocal alone would put some of these on the wrong side of their ties.
TEST_P(QuantizedKernels, QuantizingDividesExactly) {
  const Tensor scales = uniform(DType::Float32, {40}, 1e-3, 1);
  std::vector<float> tried = {std::nextafter(1.0F, 0.0F), std::nextafter(1.0F, 2.0F), 1e-30F, 1e30F, -0.3F};
  for (int64_t i = 0; i < scales.count(); ++i) tried.push_back(static_cast<float>(scales.at(i).real()));
  for (const float scale : tried) {
    const Grid grid{scale, 31, DType::UInt8};
    Tensor x(DType::Float32, {int64_t{5} * 256});
    for (int64_t i = 0; i < x.count(); ++i) {
      const float tie = (static_cast<float>(i % 256) - 31.5F) * scale;
      x.set(i, Scalar::from_real(DType::Float32, std::bit_cast<float>(std::bit_cast<int32_t>(tie) +
                                                                      static_cast<int32_t>(i / 256) - 2)));
    }
    const Tensor found = run(x, [&](Value input) { return grid.quantize(input); });
    for (int64_t i = 0; i < x.count(); ++i)
      ASSERT_EQ(found.at(i).real(), grid.quantize(static_cast<float>(x.at(i).real())))
          << "element " << i << " by " << scale;
  }
}

// Every run of 8 inputs is of whole numbers and reaches 127, so rounding it changes nothing.
TEST_P(QuantizedKernels, PackedWeightsMultiplyAsTheirValuesDo) {
  constexpr int64_t columns = 19, depth = 280;
  for (const BlockAttributes& blocks : {BlockAttributes{DType::UInt4, 24},
                                        {DType::UInt4, 64, true},
                                        {DType::UInt4, 8, true},
                                        {DType::UInt8, 96},
                                        {DType::Float8E4M3FN, 280}}) {
    const bool is_nibbles = blocks.codes == DType::UInt4, is_float8 = blocks.codes == DType::Float8E4M3FN;
    const int64_t count = (depth + blocks.size - 1) / blocks.size;
    const int64_t width = count * blocks.size / (is_nibbles ? 2 : 1);
    Tensor codes = uniform(DType::UInt8, {columns, width}, 0, 256);
    std::fill_n(codes.mutable_data(), width, std::byte{255});
    for (std::byte& code : std::span(codes.mutable_data(), is_float8 ? codes.count() : 0)) {
      if ((code & std::byte{127}) == std::byte{127}) code ^= std::byte{1};
    }
    const Tensor scales = uniform(DType::Float32, {columns, count}, 0.5, 1);
    const Tensor zeros = uniform(DType::Float32, {columns, count}, 0, is_float8 ? 0 : 15);
    for (const int64_t rows : {1, 7, 10}) {
      Tensor a = uniform(DType::Float32, {rows, depth}, -127, 127);
      for (int64_t i = 0; i < a.count(); ++i)
        a.set(i,
              Scalar::from_real(DType::Float32, i < depth || i % 8 == 0 ? 127 : std::round(a.at(i).real())));
      const Tensor found = run(a, [&](Value x) {
        Graph& graph = x.graph();
        return quantized_matmul(
            x, {blocks, constant(graph, codes), constant(graph, scales), constant(graph, zeros)});
      });
      for (int64_t i = 0; i < found.count(); ++i) {
        double sum = 0, size = 0;
        for (int64_t k = 0; k < depth; ++k) {
          const auto byte =
              static_cast<int>(codes.at(i % columns * width + (is_nibbles ? k / 2 : k)).integer());
          const double level = is_float8    ? narrow_float(blocks.codes).decode(byte)
                               : is_nibbles ? byte >> (k % 2 * 4) & 15
                                            : byte;
          const int64_t block = i % columns * count + k / blocks.size;
          const double term = a.at(i / columns * depth + k).real() * (level - zeros.at(block).real()) *
                              scales.at(block).real();
          sum += term;
          size += std::abs(term);
        }
        ASSERT_NEAR(found.at(i).real(), sum, 1e-5 * size)
            << to_string(blocks.codes) << ", " << rows << " rows";
      }
    }
  }
}

TEST_P(QuantizedKernels, QuantizingRoundsTiesToEvenAndSaturates) {
  Tensor x(DType::Float32, {1203});
  for (int64_t i = 0; i < x.count(); ++i)
    x.set(i, Scalar::from_real(DType::Float32, i % 100 == 7 ? NAN
                                               : i == 9     ? INFINITY
                                                            : 0.125 * static_cast<double>(i - 600)));
  const Tensor found =
      run(x, [](Value input) { return saturate(unary(Function::Round, input / 0.25) + 3, DType::Int8); });
  for (int64_t i = 0; i < x.count(); ++i) {
    const double level = std::nearbyint(x.at(i).real() * 4) + 3;
    ASSERT_EQ(found.at(i).real(), std::isnan(level) ? 0 : std::clamp(level, -128.0, 127.0))
        << "element " << i;
  }
}

}  // namespace
}  // namespace castiron
