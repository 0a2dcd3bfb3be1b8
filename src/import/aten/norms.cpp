// The parameters of a norm may be float32 where its input is a half.
#include <cfloat>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "import/aten/converters.hpp"
#include "ir/indexing.hpp"

namespace castiron::aten {
namespace {

// Gives the weight and the bias this shape, and applies them.
Value scale_and_shift(const Arguments& arguments, Value y, const Shape& shape) {
  for (const auto& [name, function] : {std::pair("weight", Function::Multiply), {"bias", Function::Add}}) {
    const Value parameter = arguments.optional_tensor(name);
    if (!parameter) continue;
    const DType dtype = promote(y.dtype(), parameter.dtype());
    y = binary(function, cast(y, dtype), cast(reshape(parameter, shape), dtype));
  }
  return cast(y, arguments.self().dtype());
}

Shape per_channel(Value x) {
  if (x.rank() < 2) fail(Fault::Model, "expected batch and channel axes, but found {}", x->type);
  Shape shape(x.rank() - 1, 1);
  shape[0] = x.size(1);
  return shape;
}

// The result, and then if they are needed the mean and the reciprocal of the deviation, in `shape`.
std::vector<Value> with_statistics(const Arguments& arguments, Value y, Value x, const Axes& axes,
                                   const std::optional<Shape>& shape) {
  if (!arguments.needs(1) && !arguments.needs(2)) return {y};
  const Value centre = mean(widen(x), axes);
  const Value gap = widen(x) - centre;
  const Value deviation = unary(Function::Sqrt, mean(gap * gap, axes) + arguments.real("eps"));
  const auto finish = [&](Value statistic) {
    return cast(reshape(statistic, shape.value_or(statistic.shape())), arguments.recorded_dtype(1));
  };
  return {y, finish(centre), finish(scalar_like(centre, 1) / deviation)};
}

std::vector<Value> trailing_norm(const Arguments& arguments, Op kind) {
  Value x = arguments.self();
  const Shape shape = arguments.sizes("normalized_shape");
  const int first = x.rank() - static_cast<int>(shape.size());
  if (first < 0 || shape.empty()) fail(Fault::Model, "cannot normalise {} over {}", x->type, shape);
  const Axes axes = axis_range(first, x.rank());
  for (const int axis : axes) x = with_size(x, axis, shape[axis - first], "the normalised value");
  const double usual = x.dtype() == DType::Float64 ? DBL_EPSILON : FLT_EPSILON;
  const Value y = normalise(kind, x, axes, arguments.has("eps") ? arguments.real("eps") : usual);
  return with_statistics(arguments, scale_and_shift(arguments, y, shape), x, axes, std::nullopt);
}

std::vector<Value> group_norm(const Arguments& arguments) {
  const Value x = arguments.self();
  const Shape channels = per_channel(x);
  const Dim groups = arguments.size(arguments.has("group") ? "group" : "num_groups");
  const Dim each = product(std::span(x.shape()).subspan(1));
  const Value grouped = reshape(x, {x.size(0), groups, floor_div(each, groups)});
  const Value y = reshape(normalise(Op::LayerNorm, grouped, {2}, arguments.real("eps")), x.shape());
  return with_statistics(arguments, scale_and_shift(arguments, y, channels), grouped, {2},
                         Shape{x.size(0), groups});
}

// One scale and one shift, which fold into a convolution.
Value running_norm(const Arguments& arguments) {
  const Value x = widen(arguments.self());
  const auto parameter = [&](std::string_view name, double usual) {
    return arguments.has(name) ? reshape(arguments.number(name, x.dtype()), per_channel(x))
                               : scalar_like(x, usual);
  };
  const Value scale =
      parameter("weight", 1) / unary(Function::Sqrt, parameter("running_var", 1) + arguments.real("eps"));
  return cast(x * scale + (parameter("bias", 0) - parameter("running_mean", 0) * scale),
              arguments.self().dtype());
}

std::vector<Value> batch_norm(const Arguments& arguments) {
  if (!arguments.flag("training")) {
    if (!arguments.has("running_mean")) fail(Fault::Model, "it has no statistics");
    // The CPU saves no statistics in inference.
    const Value none = full(arguments.graph(), Scalar::from_integer(arguments.recorded_dtype(1), 0), {0});
    return {running_norm(arguments), none, none, arguments.tensor("running_mean"),
            arguments.tensor("running_var")};
  }
  const Value x = arguments.self();
  const Shape channels = per_channel(x);
  Axes axes = axis_range(1, x.rank());
  axes[0] = 0;
  const Value y =
      scale_and_shift(arguments, normalise(Op::LayerNorm, x, axes, arguments.real("eps")), channels);
  std::vector<Value> results = with_statistics(arguments, y, x, axes, Shape{x.size(1)});
  if (!arguments.has("running_mean")) return results;
  const Value centre = mean(widen(x), axes);
  const Value gap = widen(x) - centre;
  const Dim count = product(permuted(x.shape(), axes));
  const Value variance = sum(gap * gap, axes) / size_as(x.graph(), count - 1, gap.dtype());
  const double momentum = arguments.real("momentum");
  results.resize(3, y);
  for (const auto& [name, seen] : {std::pair("running_mean", centre), {"running_var", variance}}) {
    const Value old = arguments.tensor(name);
    results.push_back(
        cast(cast(old, seen.dtype()) * (1 - momentum) + reshape(seen, old.shape()) * momentum, old.dtype()));
  }
  return results;
}

}  // namespace

void add_norms(Ops& ops) {
  ops.add({"layer_norm", "native_layer_norm"}, floats, {"normalized_shape", "eps", "cudnn_enable"},
          [](const Arguments& arguments) { return trailing_norm(arguments, Op::LayerNorm); });
  ops.add({"rms_norm"}, floats, {"normalized_shape", "eps"},
          [](const Arguments& arguments) { return trailing_norm(arguments, Op::RmsNorm); });
  // N, C and HxW only repeat the input's shape.
  ops.add({"group_norm", "native_group_norm"}, floats,
          {"N", "C", "HxW", "group", "num_groups", "eps", "cudnn_enabled"}, group_norm);
  ops.add({"_native_batch_norm_legit_no_training", "_native_batch_norm_legit.no_stats",
           "_native_batch_norm_legit_functional"},
          floats, {"training", "momentum", "eps"}, batch_norm);
}

}  // namespace castiron::aten
