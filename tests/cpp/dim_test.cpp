#include "ir/dim.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "ir/indexing.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

const Dim batch = Dim::symbol(0, "batch", {1, INT32_MAX});
const Dim length = Dim::symbol(1, "length", {1, INT32_MAX});
const Dim shift = Dim::symbol(2, "shift", {-INT32_MAX, INT32_MAX});

TEST(Dim, EqualPolynomialsAreEqual) {
  EXPECT_EQ((batch + 1) * (length - 2), length + batch * length - batch * 2 - 2);
  EXPECT_EQ(to_string(floor_div(batch * length * 768, length * 64)), "12*batch");
}

TEST(Dim, AFactorThatMayBeZeroNeverCancels) {
  const Dim quotient = floor_div((length - 1) * 4, length - 1);
  EXPECT_EQ(quotient.evaluate(Extents{1, 1}), 0);
  EXPECT_EQ(quotient.evaluate(Extents{1, 5}), 4);
}

TEST(Dim, ComparisonsDoNotGuess) {
  EXPECT_EQ(is_nonnegative(batch * length - length), true);
  EXPECT_EQ(is_nonnegative(-batch), false);
  EXPECT_EQ(is_nonnegative(batch - length), std::nullopt);
  EXPECT_EQ(is_zero(batch * 2 - 3), false);
  EXPECT_EQ(is_zero(batch - 3), std::nullopt);
}

TEST(Dim, OverflowIsAnError) { EXPECT_THROW(batch * INT64_MAX * 2, Error); }

TEST(Dim, IndexArithmeticUndoesAReshape) {
  const Shape shape = {batch, 12, length, 64};
  const Index index = index_variables(shape);
  EXPECT_EQ(unflatten(flatten(index, shape), shape), index);
  const Dim offset = Dim::variable(0, product(shape));
  EXPECT_EQ(flatten(unflatten(offset, shape), shape), offset);
}

// An expression beside its value, which is worked out in doubles with none of Dim's code.
struct Sample {
  Dim dim;
  double value;
};

class Sampler {
 public:
  explicit Sampler(unsigned seed) : random_(seed) {
    symbols = {between(1, 9), between(1, 9), between(-9, 9)};
    variables = {between(0, symbols[1] - 1), between(0, 5)};
  }

  // Expressions with variables divide by positive sizes only, as a kernel's do.
  Sample make(int depth, bool with_variables) {
    if (depth == 0) return leaf(with_variables);
    const Sample a = make(depth - 1, with_variables);
    const int64_t choice = between(0, 6);
    const Sample b = with_variables && choice >= 5
                         ? extent()
                         : make(static_cast<int>(between(0, depth - 1)), with_variables);
    const double quotient = b.value == 0 ? 0 : std::floor(a.value / b.value);
    switch (choice) {
      case 0: return {a.dim + b.dim, a.value + b.value};
      case 1: return {a.dim - b.dim, a.value - b.value};
      case 2: return {a.dim * b.dim, a.value * b.value};
      case 3: return {min(a.dim, b.dim), std::min(a.value, b.value)};
      case 4: return {max(a.dim, b.dim), std::max(a.value, b.value)};
      case 5: return {floor_div(a.dim, b.dim), quotient};
      default: return {mod(a.dim, b.dim), b.value == 0 ? 0 : a.value - quotient * b.value};
    }
  }

  Extents symbols;
  Extents variables;

 private:
  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random_); }

  Sample extent() {
    const int64_t factor = between(1, 6);
    return between(0, 1) == 0 ? Sample{factor, static_cast<double>(factor)}
                              : Sample{length * factor, static_cast<double>(symbols[1] * factor)};
  }

  Sample leaf(bool with_variables) {
    const int64_t number = between(-6, 12);
    const std::vector<std::pair<Dim, int64_t>> leaves = {{number, number},
                                                         {batch, symbols[0]},
                                                         {length, symbols[1]},
                                                         {shift, symbols[2]},
                                                         {Dim::variable(0, length), variables[0]},
                                                         {Dim::variable(1, 6), variables[1]}};
    const auto& chosen = leaves[between(0, with_variables ? 5 : 3)];
    return {chosen.first, static_cast<double>(chosen.second)};
  }

  std::mt19937 random_;
};

TEST(Dim, AgreesWithDirectEvaluation) {
  for (unsigned seed = 0; seed < 40000; ++seed) {
    Sampler sampler(seed);
    const Sample sample = sampler.make(3, seed % 2 == 1);
    const auto expected = static_cast<int64_t>(sample.value);
    const Dim bound = recombine(sample.dim).substitute([&](const Atom& leaf) {
      return Dim((leaf.has_variables ? sampler.variables : sampler.symbols)[leaf.id]);
    });
    SCOPED_TRACE(text("seed {}: {}", seed, sample.dim));
    ASSERT_EQ(bound.constant(), expected);
    ASSERT_LE(sample.dim.range().low, expected);
    ASSERT_GE(sample.dim.range().high, expected);
    ASSERT_EQ(expected % std::max<int64_t>(sample.dim.divisor(), 1), 0);
    ASSERT_NE(is_nonnegative(sample.dim), expected < 0);
    ASSERT_NE(is_zero(sample.dim), expected != 0);
  }
}

}  // namespace
}  // namespace castiron
