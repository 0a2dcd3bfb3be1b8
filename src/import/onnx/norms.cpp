// Statistics are always kept in at least float32, which is all that stash_type can ask for.
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "import/onnx/converters.hpp"
#include "ir/indexing.hpp"

namespace castiron::onnx {
namespace {

double epsilon_of(const Call& call) { return call.real("epsilon", 1e-5F); }

Axes trailing_axes(const Call& call) {
  const int rank = call.input(0).rank();
  return axis_range(normalise_axis(call.integer("axis", -1), rank), rank);
}

// An input that has a value for each channel, shaped to broadcast over the first input.
Value per_channel(const Call& call, size_t input) {
  const Value x = call.input(0);
  if (x.rank() < 2) fail(Fault::Model, "expected batch and channel axes, but found {}", x->type);
  Shape shape(x.rank() - 1, 1);
  shape[0] = x.size(1);
  return reshape(call.input(input), shape);
}

Value batch_norm(const Call& call) {
  if (call.flag("training_mode") || !call.flag("spatial", true)) {
    fail(Fault::Unsupported, "only inference with statistics for each channel is supported");
  }
  const Value x = call.input(0);
  const auto parameter = [&](size_t input) { return cast(per_channel(call, input), widened(x.dtype())); };
  const Value scale = parameter(1) / unary(Function::Sqrt, parameter(4) + epsilon_of(call));
  return cast(widen(x) * scale + (parameter(2) - parameter(3) * scale), x.dtype());
}

std::vector<Value> layer_norm(const Call& call) {
  const Value x = call.input(0);
  const Axes axes = trailing_axes(call);
  Value y = normalise(Op::LayerNorm, x, axes, epsilon_of(call)) * call.input(1);
  if (const Value shift = call.optional_input(2)) y = y + shift;
  if (call.output_count() == 1) return {y};
  const Value wide = cast(x, DType::Float32);
  const Value centre = mean(wide, axes);
  const Value deviation =
      unary(Function::Sqrt, mean((wide - centre) * (wide - centre), axes) + epsilon_of(call));
  return {y, centre, scalar_like(wide, 1) / deviation};
}

Value rms_norm(const Call& call) {
  const Value scale = call.input(1);
  return cast(normalise(Op::RmsNorm, call.input(0), trailing_axes(call), epsilon_of(call)), scale.dtype()) *
         scale;
}

Value instance_norm(const Call& call) {
  const Value x = call.input(0);
  return normalise(Op::LayerNorm, x, axis_range(2, x.rank()), epsilon_of(call)) * per_channel(call, 1) +
         per_channel(call, 2);
}

Value group_norm(const Call& call) {
  const Value x = call.input(0);
  const auto groups = call.attribute<int64_t>("num_groups");
  if (x.rank() < 2 || groups < 1) fail(Fault::Model, "cannot normalise {} in {} groups", x->type, groups);
  const Value y =
      normalise(Op::LayerNorm, reshape_inferring(x, {x.size(0), groups, -1}), {2}, epsilon_of(call));
  if (call.version() >= 21) return reshape(y, x.shape()) * per_channel(call, 1) + per_channel(call, 2);
  return reshape(y * reshape(call.input(1), {groups, 1}) + reshape(call.input(2), {groups, 1}), x.shape());
}

Value lp_norm(const Call& call) {
  const Value x = widen(call.input(0));
  const Axes axes = {normalise_axis(call.integer("axis", -1), x.rank())};
  const int64_t p = call.integer("p", 2);
  if (p != 1 && p != 2) fail(Fault::Model, "'p' must be 1 or 2, but is {}", p);
  const Value norm = p == 1 ? sum(unary(Function::Abs, x), axes) : unary(Function::Sqrt, sum(x * x, axes));
  return cast(select(equal(norm, scalar_like(x, 0)), scalar_like(x, 0), x / norm), call.input(0).dtype());
}

}  // namespace

void add_norms(Ops& ops) {
  ops.add("BatchNormalization", floats, {"epsilon", "momentum", "spatial", "training_mode"}, batch_norm);
  ops.add("LayerNormalization", floats, {"axis", "epsilon", "stash_type"}, layer_norm);
  ops.add("RMSNormalization", floats, {"axis", "epsilon", "stash_type"}, rms_norm);
  ops.add("InstanceNormalization", floats, {"epsilon"}, instance_norm);
  ops.add("GroupNormalization", floats, {"epsilon", "num_groups", "stash_type"}, group_norm);
  ops.add("LpNormalization", floats, {"axis", "p"}, lp_norm);
}

}  // namespace castiron::onnx
