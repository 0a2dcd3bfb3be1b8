// The CPU's kernels on every instruction set that the host has, against plain loops in double precision.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <utility>

#include "backend/cpu/cpu.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/sampling.hpp"
#include "builder/window.hpp"

namespace castiron {
namespace {

const float* floats(const Tensor& tensor) { return reinterpret_cast<const float*>(tensor.data()); }
float* floats(Tensor& tensor) { return reinterpret_cast<float*>(tensor.mutable_data()); }

// A graph under construction, with data for its inputs.
class Trial {
 public:
  Tensor normal(const Extents& shape, double deviation = 1) {
    Tensor tensor(DType::Float32, shape);
    std::normal_distribution<float> distribution(0, static_cast<float>(deviation));
    std::generate_n(floats(tensor), tensor.count(), [&] { return distribution(random_); });
    return tensor;
  }

  Value input(const Tensor& data) {
    inputs_.push_back(data);
    return graph_.add_input(std::to_string(inputs_.size()),
                            {DType::Float32, {data.shape().begin(), data.shape().end()}});
  }
  Value weight(const Tensor& data) { return constant(graph_, data); }

  // `expected` takes a position in the result. One thread and three cut the work differently.
  template <class Expected>
  void check(Value result, double absolute, double relative, const Expected& expected) {
    graph_.add_output("result", result);
    const Tensor results[] = {make_cpu_evaluator(1)->evaluate(graph_, inputs_)[0],
                              make_cpu_evaluator(3)->evaluate(graph_, inputs_)[0]};
    Extents at(result.rank());
    for (int64_t i = 0; i < results[0].count(); ++i, advance(at, results[0].shape())) {
      const double wanted = expected(at);
      for (const Tensor& tensor : results) {
        const double found = floats(tensor)[i];
        const bool matches =
            std::isfinite(static_cast<float>(wanted))
                ? std::abs(found - wanted) <= absolute + relative * std::abs(wanted)
                : found == static_cast<float>(wanted) || (std::isnan(found) && std::isnan(wanted));
        ASSERT_TRUE(matches) << "element " << i << " of " << to_string(result->type) << " is " << found
                             << ", not " << wanted;
      }
    }
  }

 private:
  std::mt19937 random_{1};
  Graph graph_;
  std::vector<Tensor> inputs_;
};

class CpuKernels : public testing::TestWithParam<int64_t> {
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_EQ(cpu_instruction_set(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Host, CpuKernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& set) { return hwy::TargetName(set.param); });

double rectified(double x) { return x < 0 ? 0 : x; }

void check_product(int64_t rows, int64_t depth, int64_t columns, bool is_weight, bool is_transposed) {
  Trial trial;
  const Tensor a = trial.normal({rows, depth});
  const Tensor b =
      trial.normal(is_transposed ? Extents{columns, depth} : Extents{depth, columns}, 1 / std::sqrt(depth));
  const Tensor bias = trial.normal({columns});
  const Tensor residual = trial.normal({rows, columns});
  const Value right = is_weight ? trial.weight(b) : trial.input(b);
  const Value product = matmul(trial.input(a), is_transposed ? transpose(right, {1, 0}) : right);
  const Value linear = relu(product + trial.weight(bias) + trial.input(residual));
  // With a tail, the sums pass through a tile program on their way.
  const bool has_tail = (rows + columns) % 2 == 0;
  trial.check(has_tail ? -linear : linear, 1e-5, 0, [&](const Extents& at) {
    double sum = floats(bias)[at[1]] + double{floats(residual)[at[0] * columns + at[1]]};
    for (int64_t k = 0; k < depth; ++k)
      sum += double{floats(a)[at[0] * depth + k]} *
             floats(b)[is_transposed ? at[1] * depth + k : k * columns + at[1]];
    return has_tail ? -rectified(sum) : rectified(sum);
  });
}

TEST_P(CpuKernels, MultiplyWithEveryShapeOfTile) {
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 17}) {
    for (const int64_t columns : {1, 8, 21, 32, 48, 63, 219})
      check_product(rows, 23, columns, true, rows % 2 == 0);
  }
}

TEST_P(CpuKernels, MultiplyInBlocksAndSlices) {
  check_product(301, 37, 70, true, false);
  check_product(7, 2101, 149, true, true);
  check_product(8, 1100, 149, false, false);
}

TEST_P(CpuKernels, MultiplyByDeepWeightsOfFewColumns) {
  for (const int64_t rows : {1, 7, 8, 531}) {
    for (const int64_t columns : {1, 2, 3, 4}) check_product(rows, 131, columns, true, columns > 2);
  }
  check_product(10, 4099, 3, true, false);
}

TEST_P(CpuKernels, MultiplyAFewRowsByAnInputInPlace) {
  for (const bool is_transposed : {false, true}) {
    for (const int64_t rows : {1, 4, 5}) check_product(rows, 83, 141, false, is_transposed);
  }
}

struct Convolution {
  Extents image;  // [batch, height, width, channels]
  int64_t filters;
  int64_t size;
  int64_t stride = 1;
  int64_t padding = size / 2;
  int64_t groups = 1;
  int64_t dilation = 1;
};

void check_convolution(const Convolution& conv, std::optional<float> planted = std::nullopt,
                       double relative = 0) {
  Trial trial;
  const int64_t channels = conv.image[3] / conv.groups;
  Tensor x = trial.normal(conv.image);
  if (planted) floats(x)[x.count() / 2] = *planted;
  const Tensor w = trial.normal({conv.filters, channels, conv.size, conv.size},
                                1 / std::sqrt(channels * conv.size * conv.size));
  const Tensor bias = trial.normal({conv.filters});
  const Shape padding = {conv.padding, conv.padding};
  const Window window{{conv.size, conv.size},
                      {conv.stride, conv.stride},
                      {conv.dilation, conv.dilation},
                      padding,
                      conv.groups};
  const Value sums = convolve(trial.input(x), transpose(trial.weight(w), {0, 2, 3, 1}), {window, padding});
  trial.check(relu(sums + trial.weight(bias)), 2e-5, relative,
              [&, in = floats(std::as_const(x)), weights = floats(w)](const Extents& at) {
                double sum = floats(bias)[at[3]];
                for (int64_t tap = 0; tap < conv.size * conv.size; ++tap) {
                  const int64_t y = at[1] * conv.stride + tap / conv.size * conv.dilation - conv.padding;
                  const int64_t left = at[2] * conv.stride + tap % conv.size * conv.dilation - conv.padding;
                  if (y < 0 || y >= conv.image[1] || left < 0 || left >= conv.image[2]) continue;
                  const float* pixel = in +
                                       ((at[0] * conv.image[1] + y) * conv.image[2] + left) * conv.image[3] +
                                       at[3] / (conv.filters / conv.groups) * channels;
                  const float* filter = weights + at[3] * channels * conv.size * conv.size + tap;
                  for (int64_t c = 0; c < channels; ++c)
                    sum += double{pixel[c]} * filter[c * conv.size * conv.size];
                }
                return rectified(sum);
              });
}

TEST_P(CpuKernels, ConvolveDirectly) {
  check_convolution({{2, 19, 23, 3}, 20, 7, 2});
  check_convolution({{1, 3, 2, 5}, 8, 5, 1, 6});
  check_convolution({{1, 9, 8, 150}, 33, 3, 2});
  check_convolution({{1, 9, 8, 40}, 16, 1, 2});
  check_convolution({{2, 7, 9, 12}, 18, 3, 1, 2, 3, 2});
}

TEST_P(CpuKernels, ConvolveByWinogradsMethod) {
  check_convolution({{2, 23, 26, 35}, 77, 3});
  check_convolution({{1, 14, 18, 270}, 40, 3, 1, 0});
  check_convolution({{1, 14, 13, 64}, 64, 3, 1, 2});
  check_convolution({{2, 27, 28, 72}, 60, 3, 1, 1, 3});
}

TEST_P(CpuKernels, KeepAnInfinityOrANanToTheWindowsThatHoldIt) {
  check_convolution({{1, 15, 15, 64}, 64, 3}, INFINITY);
  check_convolution({{1, 15, 15, 64}, 64, 3}, NAN);
  check_convolution({{1, 27, 27, 96}, 80, 3, 1, 1, 2}, NAN);
}

TEST_P(CpuKernels, KeepAHugeValuesRoundingToTheWindowsThatHoldIt) {
  check_convolution({{1, 15, 15, 35}, 77, 3}, 1e8F, 1e-5);
}

TEST_P(CpuKernels, ConvolveEachChannelAlone) {
  for (const int64_t size : {3, 4, 5, 7}) {
    for (const int64_t stride : {1, 2}) {
      check_convolution({{2, 6, 37, 19}, 19, size, stride, size / 2, 19});
      check_convolution({{1, 7, 7, 32}, 32, size, stride, 0, 32});
    }
  }
  check_convolution({{1, 2, 2, 16}, 16, 3, 1, 4, 16});
  check_convolution({{1, 30, 40, 291}, 291, 3, 1, 1, 291});
  check_convolution({{1, 9, 9, 20}, 20, 3, 3, 1, 20, 2});
  check_convolution({{1, 9, 9, 3}, 3, 3, 1, 1, 3});
}

TEST_P(CpuKernels, ConvolveInNarrowGroups) {
  for (const auto& [channels, filters] : {std::pair(1, 2), {1, 5}, {2, 1}, {3, 3}, {4, 4}, {7, 2}, {16, 3}}) {
    for (const int64_t groups : {9, 19}) {
      check_convolution({{2, 6, 17, groups * channels}, groups * filters, 3, 1, 1, groups});
      check_convolution({{1, 11, 9, groups * channels}, groups * filters, 4, 2, 0, groups});
      check_convolution({{1, 12, 9, groups * channels}, groups * filters, 3, 2, 4, groups, 3});
    }
  }
  check_convolution({{1, 9, 9, 3}, 48, 3, 1, 1, 3});
  check_convolution({{1, 5, 333, 40}, 40, 3, 2, 70, 10});
  check_convolution({{1, 5, 333, 40}, 40, 5, 1, 2, 40});
  check_convolution({{1, 40, 30, 300}, 600, 3, 1, 2, 150, 2});
  check_convolution({{1, 9, 9, 12}, 24, 3, 1, 1, 6}, INFINITY);
}

// Each row of the bias hides its first `hidden` keys.
void check_attention(int64_t queries, int64_t keys, int64_t size, int64_t hidden,
                     std::optional<float> future_bias) {
  Trial trial;
  const Tensor q = trial.normal({1, 2, queries, size});
  const Tensor k = trial.normal({1, 2, keys, size});
  const Tensor v = trial.normal({1, 2, keys, size});
  Tensor bias = trial.normal({1, 1, 1, keys});
  std::fill_n(floats(bias), hidden, -INFINITY);
  const AttentionAttributes attributes{0.25, future_bias.has_value(), future_bias ? keys - queries : 0,
                                       future_bias.value_or(0)};
  std::vector<double> scores(keys);
  const Value result =
      attention(trial.input(q), trial.input(k), trial.input(v), trial.input(bias), attributes);
  trial.check(result, 1e-5, 0, [&](const Extents& at) {
    for (int64_t key = 0; at[3] == 0 && key < keys; ++key) {
      double dot = 0;
      for (int64_t i = 0; i < size; ++i)
        dot += double{floats(q)[(at[1] * queries + at[2]) * size + i]} *
               floats(k)[(at[1] * keys + key) * size + i];
      scores[key] =
          dot / 4 + (future_bias && key > at[2] + keys - queries ? *future_bias : floats(bias)[key]);
    }
    if (at[3] == 0) {
      const double largest = std::ranges::max(scores);
      for (double& score : scores) score = std::exp(score - largest);
    }
    double total = 0;
    double sum = 0;
    for (int64_t key = 0; key < keys; ++key) {
      total += scores[key];
      sum += scores[key] * floats(v)[(at[1] * keys + key) * size + at[3]];
    }
    return sum / total;
  });
}

TEST_P(CpuKernels, AttendAcrossChunksOfKeys) {
  for (const int64_t queries : {1, 3, 53}) {
    check_attention(queries, 301, 20, 0, std::nullopt);
    check_attention(queries, 301, 16, 200, -INFINITY);
  }
}

TEST_P(CpuKernels, AttendToTheFutureOnlyWhereAllElseIsMasked) {
  check_attention(140, 140, 8, 5, -3e38F);
  check_attention(140, 140, 8, 5, -INFINITY);
  check_attention(140, 140, 8, 0, -2);
}

// Queries see the keys within 20 of them. `spoil` may change the keys, the values and the bias.
void check_window(float mask, bool causal, void (*spoil)(float* k, float* v, float* bias)) {
  constexpr int64_t length = 290;
  constexpr int64_t size = 8;
  Trial trial;
  Tensor q = trial.normal({1, 1, length, size});
  Tensor k = trial.normal({1, 1, length, size});
  Tensor v = trial.normal({1, 1, length, size});
  Tensor bias = trial.normal({1, 1, length, length});
  for (int64_t i = 0; i < length * length; ++i) {
    if (std::abs(i / length - i % length) > 20) floats(bias)[i] = mask;
  }
  for (int64_t query = 0; query < length; ++query) floats(q)[query * size] = 1;
  spoil(floats(k), floats(v), floats(bias));
  const Value result =
      attention(trial.input(q), trial.input(k), trial.input(v), trial.input(bias), {1, causal, 0, mask});
  std::vector<double> weights(length);
  trial.check(result, 1e-5, 0, [&, values = floats(std::as_const(v))](const Extents& at) {
    if (at[3] == 0) {
      const float* query = floats(std::as_const(q)) + at[2] * size;
      for (int64_t key = 0; key < length; ++key) {
        weights[key] = std::inner_product(query, query + size, floats(std::as_const(k)) + key * size, 0.0) +
                       (causal && key > at[2] ? mask : floats(std::as_const(bias))[at[2] * length + key]);
      }
      const double largest = std::ranges::max(weights);
      for (double& weight : weights) weight = std::exp(weight - largest);
    }
    double sum = 0;
    for (int64_t key = 0; key < length; ++key) sum += weights[key] * values[key * size + at[3]];
    return sum / std::accumulate(weights.begin(), weights.end(), 0.0);
  });
}

TEST_P(CpuKernels, SkipMaskedKeysOnlyWhereThatChangesNothing) {
  for (const bool causal : {false, true}) {
    for (const float mask : {-INFINITY, -3e38F, -1e4F})
      check_window(mask, causal, [](float* /*k*/, float* /*v*/, float* /*bias*/) {});
    check_window(-INFINITY, causal, [](float* k, float* /*v*/, float* /*bias*/) { k[3] = NAN; });
    check_window(-INFINITY, causal, [](float* /*k*/, float* v, float* /*bias*/) { v[3] = INFINITY; });
    check_window(-INFINITY, causal,
                 [](float* /*k*/, float* /*v*/, float* bias) { bias[250 * 290 + 7] = NAN; });
    // A score that outweighs its mask, and a row that is masked whole.
    check_window(-1e4F, causal, [](float* k, float* /*v*/, float* /*bias*/) { k[0] = 3e4F; });
    check_window(-3e38F, causal, [](float* /*k*/, float* /*v*/, float* bias) {
      std::fill_n(bias + 150L * 290, 290, -3e38F);
    });
  }
}

TEST_P(CpuKernels, ApplyARampInOnePass) {
  for (const int form : {0, 1, 2}) {
    Trial trial;
    Tensor x = trial.normal({5, 37}, 4);
    floats(x)[3] = NAN;
    floats(x)[4] = INFINITY;
    const Value input = trial.input(x);
    const Value shifted = input * 0.25 + 0.5;
    // The last gates something else than the ramp's own input.
    const Value forms[] = {clamp(input, 0, 6), input * clamp(shifted, 0, 1),
                           shifted * clamp(input + 3.0, -1, 2)};
    trial.check(forms[form], 1e-6, 1e-6, [&](const Extents& at) {
      const double v = floats(x)[at[0] * 37 + at[1]];
      const double values[] = {std::clamp(v, 0.0, 6.0), v * std::clamp(v / 4 + 0.5, 0.0, 1.0),
                               (v / 4 + 0.5) * std::clamp(v + 3, -1.0, 2.0)};
      return values[form];
    });
  }
}

// A tap beyond the edge is zero, even beside an infinity.
TEST_P(CpuKernels, InterpolateWithEitherAxisAlongTheVectors) {
  for (const Extents& sizes : {Extents{37, 70}, {300, 3}}) {
    const int64_t points = sizes[0], channels = sizes[1];
    Trial trial;
    Tensor image = trial.normal({5, channels});
    floats(image)[0] = INFINITY;
    const Tensor positions = trial.normal({points, 1}, 4);
    const Value x = trial.input(image);
    const Shape shape = {points, channels};
    const Value seen = sample(x, {trial.input(positions), iota(x.graph(), shape, 1)}, shape, {});
    trial.check(seen, 1e-5, 0, [&](const Extents& at) {
      const double position = floats(positions)[at[0]];
      double sum = 0;
      for (const double row : {std::floor(position), std::floor(position) + 1}) {
        if (row >= 0 && row < 5)
          sum += (1 - std::abs(position - row)) * floats(image)[std::lround(row) * channels + at[1]];
      }
      return sum;
    });
  }
}

TEST_P(CpuKernels, CompareAndSelect) {
  Trial trial;
  Tensor x = trial.normal({5, 37});
  const Tensor limits = trial.normal({5, 1});
  floats(x)[3] = NAN;
  floats(x)[4] = floats(limits)[0];
  const Value input = trial.input(x);
  const Value limit = trial.input(limits);
  const Value inner = select(less_equal(limit, input), scalar_like(input, 7), limit);
  trial.check(select(less(input, limit), -input, inner), 0, 0, [&](const Extents& at) {
    const float value = floats(x)[at[0] * 37 + at[1]];
    const float bound = floats(limits)[at[0]];
    return value < bound ? -value : bound <= value ? 7 : bound;
  });
}

TEST_P(CpuKernels, ReduceRowsOfEveryLengthAndKeepTheirNans) {
  for (const Function function : {Function::Add, Function::Minimum, Function::Maximum}) {
    for (const int64_t length : {33, 48, 70, 300}) {
      Trial trial;
      Tensor x = trial.normal({4, length});
      floats(x)[length + 5] = NAN;
      floats(x)[3 * length - 1] = NAN;
      std::fill_n(floats(x) + 3 * length, length, function == Function::Minimum ? INFINITY : -INFINITY);
      trial.check(reduce(function, trial.input(x), {1}), 1e-5, 0, [&](const Extents& at) -> double {
        const std::span<const float> row(floats(x) + at[0] * length, length);
        if (at[0] == 1 || at[0] == 2) return NAN;
        if (function == Function::Add) return std::accumulate(row.begin(), row.end(), 0.0);
        return function == Function::Minimum ? std::ranges::min(row) : std::ranges::max(row);
      });
    }
  }
}

TEST_P(CpuKernels, CopyPatchesWhoseRowsAreNotContiguous) {
  Trial trial;
  const Tensor x = trial.normal({3, 5, 4, 7, 4});
  trial.check(reshape(transpose(trial.input(x), {1, 3, 0, 2, 4}), {35, 48}), 0, 0, [&](const Extents& at) {
    return floats(x)[(((at[1] / 16 * 5 + at[0] / 7) * 4 + at[1] / 4 % 4) * 7 + at[0] % 7) * 4 + at[1] % 4];
  });
}

TEST_P(CpuKernels, CutAConcatenationAndItsPaddingAtTheSeams) {
  Trial trial;
  const Tensor parts[] = {trial.normal({9, 1}), trial.normal({9, 20}), trial.normal({9, 3})};
  const Value joined = concat({trial.input(parts[0]), -trial.input(parts[1]), trial.input(parts[2])}, 1);
  trial.check(pad(joined, {2, 1}, {1, 4}, scalar_like(joined, 7)) * 2.0, 0, 0, [&](const Extents& at) {
    const int64_t row = at[0] - 2;
    const int64_t column = at[1] - 1;
    if (row < 0 || row >= 9 || column < 0 || column >= 24) return 14.0F;
    if (column == 0) return 2 * floats(parts[0])[row];
    return column < 21 ? -2 * floats(parts[1])[row * 20 + column - 1]
                       : 2 * floats(parts[2])[row * 3 + column - 21];
  });
}

void check_function(Function function, double absolute, double relative, double (*exact)(double)) {
  SCOPED_TRACE(to_string(function));
  Trial trial;
  std::vector<float> numbers = {0, 1e-20F, -1e-6F, 80, -80, 100, -100, 1e30F, -1e30F, 3e38F, INFINITY, NAN};
  for (int step = -10000; step <= 10000; ++step) numbers.push_back(static_cast<float>(step) * 0.00201F);
  for (int step = 0; step < 1000; ++step) numbers.push_back(-20 - static_cast<float>(step) * 0.0907F);
  Tensor x(DType::Float32, {std::ssize(numbers)});
  std::ranges::copy(numbers, floats(x));
  trial.check(unary(function, trial.input(x)), absolute, relative,
              [&](const Extents& at) { return exact(numbers[at[0]]); });
}

TEST_P(CpuKernels, KeepFunctionsWithinTheirStatedErrors) {
  check_function(Function::Exp, 0x1p-149, 1e-6, [](double x) { return std::exp(x); });
  check_function(Function::Tanh, 0, 1e-6, [](double x) { return std::tanh(x); });
  check_function(Function::Erf, 0, 1e-6, [](double x) { return std::erf(x); });
  check_function(Function::Sigmoid, 0x1p-149, 1e-6, [](double x) { return 1 / (1 + std::exp(-x)); });
  check_function(Function::Silu, 0x1p-149, 1e-6, [](double x) { return x / (1 + std::exp(-x)); });
  check_function(Function::Gelu, 3e-7, 1e-6, [](double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; });
  check_function(Function::GeluTanh, 3e-7, 1e-6, [](double x) {
    return x * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))) / 2;
  });
}

}  // namespace
}  // namespace castiron
