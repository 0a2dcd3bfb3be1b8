// The C++ builder. Python's tests check what the ops compute; these check that each is spelled rightly.
#include <gtest/gtest.h>

#include <cmath>

#include "castiron/castiron.hpp"

namespace {

using castiron::Builder;
using castiron::Value;
using Floats = std::vector<float>;

struct Case {
  Value value;
  Floats expected;
};

// x is [[1, 2, 3], [4, 5, 6]], with both axes free.
void check(const std::function<std::vector<Case>(Builder&, const Value&)>& make) {
  Builder builder;
  const std::vector<Case> cases = make(builder, builder.input("x", CASTIRON_FLOAT32, {"rows", "columns"}));
  for (size_t i = 0; i < cases.size(); ++i)
    builder.output(std::to_string(i), cast(cases[i].value, CASTIRON_FLOAT32));
  castiron::Context context(builder.compile({"cpu"}));
  const Floats x = {1, 2, 3, 4, 5, 6};
  context.set_input("x", {x, {2, 3}});
  context.run();
  for (size_t i = 0; i < cases.size(); ++i) {
    const Floats found = context.output(std::to_string(i)).to_vector<float>();
    ASSERT_EQ(found.size(), cases[i].expected.size()) << "case " << i;
    for (size_t j = 0; j < found.size(); ++j)
      EXPECT_NEAR(found[j], cases[i].expected[j], 1e-5) << "case " << i;
  }
}

TEST(CppBuilder, NumbersAndSizesTakeTheDtypeThatTheyMeet) {
  check([](Builder& /*builder*/, const Value& x) -> std::vector<Case> {
    const Value whole = cast(x, CASTIRON_INT32);
    return {{1 - x * 0.5, {0.5, 0, -0.5, -1, -1.5, -2}},
            {x / x.size(0) + x.size(1) * 0.5, {2, 2.5, 3, 3.5, 4, 4.5}},
            {-whole / 2, {0, -1, -1, -2, -2, -3}},
            {floor_divide(-whole, 2), {-1, -1, -2, -2, -3, -3}},
            {(whole << 1) % 4, {2, 0, 2, 0, 2, 0}},
            {where((x > 2) & (x != 5), x, -1), {-1, -1, 3, 4, -1, 6}},
            {relu(sqrt(x * x) - 4), {0, 0, 0, 0, 1, 2}},
            {bitcast(x, CASTIRON_INT32) >> 23, {127, 128, 128, 129, 129, 129}}};
  });
}

TEST(CppBuilder, MovesAndIndexes) {
  check([](Builder& builder, const Value& x) -> std::vector<Case> {
    const Value last = reshape(builder.scalar<int64_t>(-1), {1});
    return {{transpose(x, {1, 0}), {1, 4, 2, 5, 3, 6}},
            {slice(x, 1, x.size(1) / 2), {2, 3, 5, 6}},
            {slice(reshape(x, {-1}), 0, {}, 2, -2), {6, 4}},
            {split(x, 1, {1, x.size(1) - 1})[0], {1, 4}},
            {tile(split_evenly(x, 0, 2)[1], {1, 2}), {4, 5, 6, 4, 5, 6}},
            {broadcast_to(iota(x.size(0)), {2, x.size(0)}), {0, 1, 0, 1}},
            {pad(x, {0, 1}, {0, 0}, "constant", 9), {9, 1, 2, 3, 9, 4, 5, 6}},
            {take(x, last, 1), {3, 6}},
            {take_along_axis(x, argmin(x, 1, true), 1), {1, 4}},
            {scatter(x, {last}, take(x, last + 1), "add"), {1, 2, 3, 5, 7, 9}},
            {nonzero(x > 4)[1], {1, 2}}};
  });
}

TEST(CppBuilder, ReducesAndRunsLayers) {
  check([](Builder& builder, const Value& x) -> std::vector<Case> {
    const Value signal = reshape(x, {1, 1, 6});
    const Value heads = reshape(x, {1, 1, 2, 3});
    const float unit = std::sqrt(1.5F);
    return {{sum(x, {0}), {5, 7, 9}},
            {product(x, {0, 1}), {720}},
            {mean(x, {-1}, true) + min(x, {1}, true), {3, 9}},
            {cumulative(x, 1), {1, 3, 6, 4, 9, 15}},
            {top_k(x, 1)[0], {3, 6}},
            {sort(x, 0, true)[1], {1, 1, 1, 0, 0, 0}},
            {castiron::einsum("ij,kj->ik", {x, x}), {14, 32, 32, 77}},
            {softmax(log(x), {0}), {1 / 5.0, 2 / 7.0, 3 / 9.0, 4 / 5.0, 5 / 7.0, 6 / 9.0}},
            {layer_norm(x, {1}, 0), {-unit, 0, unit, -unit, 0, unit}},
            {attention(heads * 0, heads, heads, 1, {}, true), {1, 2, 3, 2.5, 3.5, 4.5}},
            {conv(signal, builder.constant({Floats{1, 10}, {1, 1, 2}}), {2}), {21, 43, 65}},
            {max_pool(signal, {3}, {3}) + average_pool(signal, {3}, {3}), {5, 11}},
            {resize(signal, {3}, "linear"), {1.5, 3.5, 5.5}}};
  });
}

TEST(CppBuilder, MisuseThrowsAtThatCall) {
  Builder builder;
  const Value x = builder.input("x", CASTIRON_FLOAT32, {"batch", 3});
  const Value whole = cast(x, CASTIRON_INT32);
  EXPECT_THROW(matmul(x, builder.constant({Floats(8), {4, 2}})), castiron::Error);
  EXPECT_THROW(x + whole, castiron::Error);
  EXPECT_THROW(whole * 0.5, castiron::Error);
  EXPECT_THROW(sum(x, {2}), castiron::Error);
  EXPECT_THROW(x + Value(), castiron::Error);
  EXPECT_THROW(x + Builder().input("x", CASTIRON_FLOAT32, {}), castiron::Error);
  EXPECT_THROW(Value::op("frobnicate", {x}), castiron::Error);
  EXPECT_THROW(builder.compile(), castiron::Error);
  EXPECT_EQ(sum(x, {1}).shape().at(0).name, "batch");
}

}  // namespace
