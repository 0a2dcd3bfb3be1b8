// Tensors made from sizes and numbers. With no dtype given, theirs is PyTorch's default, which the record
// tells.
#include "builder/contents.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/sort.hpp"
#include "import/aten/converters.hpp"
#include "import/aten/numbers.hpp"
#include "import/staged/random.hpp"

namespace castiron::aten {
namespace {

Type type_of(const Arguments& arguments) {
  const DType dtype = arguments.dtype("dtype", arguments.recorded_dtype());
  if (arguments.has("self")) return {dtype, arguments.self().shape()};
  return {dtype, arguments.has("size") ? arguments.sizes("size") : Shape()};
}

Value filled(const Arguments& arguments, Value fill) {
  const Type type = type_of(arguments);
  const Value zeros = full(arguments.graph(), Scalar::from_integer(type.dtype, 0), type.shape);
  return fill ? broadcast_to(cast(fill, type.dtype), zeros.shape()) : zeros;
}

Dim range_length(const Arguments& arguments, bool is_whole) {
  if (is_whole) {
    const auto whole = [&](std::string_view name) {
      const Value x = arguments.tensor(name);
      return is_float(x.dtype()) ? round_to_size(Function::Trunc, x) : arguments.size(name);
    };
    const int64_t step = arguments.graph().assumptions().specialise(whole("step"));
    if (step == 0) fail(Fault::Model, "the step cannot be 0");
    const Dim span = whole("end") - whole("start");
    return ceil_div(step > 0 ? span : -span, std::abs(step));
  }
  const auto bound = [&](std::string_view name) {
    const Value x = arguments.tensor(name);
    return cast(is_float(x.dtype()) ? x : size_scalar(x.graph(), arguments.size(name)), DType::Float64);
  };
  return round_to_size(Function::Ceil, (bound("end") - bound("start")) / bound("step"));
}

Value arange(const Arguments& arguments) {
  const DType dtype = type_of(arguments).dtype;
  const auto is_real = [&](std::string_view name) { return is_float(arguments.tensor(name).dtype()); };
  // For int64 alone, PyTorch truncates the bounds before it counts.
  const bool is_whole = dtype == DType::Int64 || (!is_real("start") && !is_real("end") && !is_real("step"));
  const Dim length = range_length(arguments, is_whole);
  arguments.graph().assumptions().require(at_most(0, length),
                                          [] { return std::string("the end lies before the start"); });
  const DType working = is_whole || !is_float(dtype) ? DType::Int64 : DType::Float64;
  return cast(cast(iota(arguments.graph(), {length}, 0), working) * arguments.number("step", working) +
                  arguments.number("start", working),
              dtype);
}

Value uniform(const Arguments& arguments, const Type& type) {
  return random_uniform(arguments.call(), type, std::nullopt);
}

Value random_integers(const Arguments& arguments) {
  const Type type = type_of(arguments);
  const Value low = arguments.has("low") ? arguments.tensor("low") : size_scalar(arguments.graph(), 0);
  const Value span = cast(arguments.tensor("high") - low, DType::Float64);
  return cast(cast(uniform(arguments, {DType::Float64, type.shape}) * span, DType::Int64) + low, type.dtype);
}

std::vector<Value> dropout(const Arguments& arguments) {
  const Value x = arguments.self();
  const double rate = arguments.real("p");
  if (rate == 0 || (arguments.has("train") && !arguments.flag("train")))
    return {x, full(x.graph(), Scalar::from_integer(DType::Bool, 1), x.shape())};
  const Value draw = uniform(arguments, {DType::Float32, x.shape()});
  const Value kept = less_equal(scalar_like(draw, rate), draw);
  return {cast(widen(x) * cast(kept, widened(x.dtype())) * (rate == 1 ? 0 : 1 / (1 - rate)), x.dtype()),
          kept};
}

}  // namespace

void add_sources(Ops& ops) {
  ops.add({"full", "full_like"}, any_tensor, {"size", "fill_value", "dtype"},
          [](const Arguments& arguments) { return filled(arguments, arguments.tensor("fill_value")); });
  ops.add({"scalar_tensor"}, all_dtypes, {"s", "dtype"},
          [](const Arguments& arguments) { return filled(arguments, arguments.tensor("s")); });
  ops.add({"empty.memory_format", "empty_strided", "empty_permuted", "empty_like"}, any_tensor,
          {"size", "stride", "physical_layout", "dtype"},
          [](const Arguments& arguments) { return filled(arguments, {}); });
  ops.add({"arange.start_step"}, all_dtypes, {"start", "end", "step", "dtype"}, arange);

  ops.add({"rand", "rand_like"}, all_dtypes, {"size", "dtype"},
          [](const Arguments& arguments) { return uniform(arguments, type_of(arguments)); });
  ops.add({"randn", "randn_like"}, all_dtypes, {"size", "dtype"}, [](const Arguments& arguments) {
    return random_normal(arguments.call(), type_of(arguments), std::nullopt);
  });
  ops.add({"randint", "randint.low", "randint_like", "randint_like.low_dtype"}, all_dtypes,
          {"low", "high", "size", "dtype"}, random_integers);
  ops.add({"randperm"}, all_dtypes, {"n", "dtype"}, [](const Arguments& arguments) {
    const Dim count = arguments.size("n");
    return cast(arg_sort(uniform(arguments, {DType::Float64, {count}}), 0, false, count),
                type_of(arguments).dtype);
  });
  ops.add({"native_dropout"}, floats, {"p", "train"}, dropout);
}

}  // namespace castiron::aten
