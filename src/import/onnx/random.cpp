#include "import/staged/random.hpp"

#include <bit>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "import/onnx/converters.hpp"
#include "import/onnx/element_type.hpp"

namespace castiron::onnx {
namespace {

std::optional<int64_t> seed_of(const Call& call) {
  const auto seed = call.optional_attribute<double>("seed");
  return seed ? std::optional(std::bit_cast<int64_t>(*seed)) : std::nullopt;
}

DType dtype_of(const Call& call, DType usual) {
  const auto code = call.optional_attribute<int64_t>("dtype");
  return code ? element_type(*code) : usual;
}

Type drawn_type(const Call& call) {
  if (const Value like = call.optional_input(0)) return {dtype_of(call, like.dtype()), like.shape()};
  return full(call.graph(), Scalar::from_integer(dtype_of(call, DType::Float32), 0),
              to_shape(call.attribute<Extents>("shape")))
      ->type;
}

Value uniform(const Call& call) {
  const double low = call.real("low", 0);
  const Value unit = random_uniform(call, drawn_type(call), seed_of(call));
  return cast(widen(unit) * (call.real("high", 1) - low) + low, unit.dtype());
}

Value normal(const Call& call) {
  const Value unit = random_normal(call, drawn_type(call), seed_of(call));
  return cast(widen(unit) * call.real("scale", 1) + call.real("mean", 0), unit.dtype());
}

Value bernoulli(const Call& call) {
  const Value chances = widen(call.input(0));
  return cast(less(random_uniform(call, chances->type, seed_of(call)), chances),
              dtype_of(call, call.input(0).dtype()));
}

// The class of a draw is how many running totals of the weights it is not below.
Value multinomial(const Call& call) {
  const Value logits = widen(call.input(0));
  const int64_t samples = call.integer("sample_size", 1);
  if (logits.rank() != 2 || samples < 0)
    fail(Fault::Model, "cannot draw {} samples from {}", samples, logits->type);
  const Value totals = unsqueeze(cumulative(Function::Add, softmax(logits, {1}), 1), {1});
  const Value draws = random_uniform(call, {logits.dtype(), {logits.size(0), samples, 1}}, seed_of(call)) *
                      slice(totals, 2, -1, INT64_MAX);
  const Value passed = cast(less_equal(slice(totals, 2, 0, -1), draws), DType::Int64);
  return cast(squeeze(sum(passed, {2}), {2}), dtype_of(call, DType::Int32));
}

}  // namespace

void add_random(Ops& ops) {
  ops.add("RandomUniform", all_dtypes, {"dtype", "low", "high", "seed", "shape"}, uniform);
  ops.add("RandomUniformLike", all_dtypes, {"dtype", "low", "high", "seed"}, uniform);
  ops.add("RandomNormal", all_dtypes, {"dtype", "mean", "scale", "seed", "shape"}, normal);
  ops.add("RandomNormalLike", all_dtypes, {"dtype", "mean", "scale", "seed"}, normal);
  ops.add("Bernoulli", floats, {"dtype", "seed"}, bernoulli);
  ops.add("Multinomial", floats, {"dtype", "sample_size", "seed"}, multinomial);
}

}  // namespace castiron::onnx
