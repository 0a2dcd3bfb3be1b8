#include "builder/reduction.hpp"
#include "import/tensorflow/converters.hpp"

namespace castiron::tensorflow {
namespace {

// With no function, it is a mean. That of integers is summed in 64 bits, and truncated.
Value reduce_op(const Call& call, std::optional<Function> function) {
  const Value x = call.input(0);
  const Axes axes = normalise_axes(integer_contents(call.input(1)), x.rank());
  const bool is_signed = signed_integers.contains(x.dtype());
  const Value y = function ? reduce(*function, x, axes)
                  : is_float(x.dtype())
                      ? mean(x, axes)
                      : cast(mean(cast(x, is_signed ? DType::Int64 : DType::UInt64), axes), x.dtype());
  return call.flag("keep_dims") ? y : squeeze(y, axes);
}

Value arg_op(const Call& call, Function function) {
  const Value x = call.input(0);
  const int axis = axis_input(call, 1, x.rank());
  call.graph().assumptions().require(at_most(1, x.size(axis)),
                                     [&] { return text("axis {} of {} is empty", axis, x.shape()); });
  return cast(squeeze(arg_extreme(function, x, axis, false), {axis}),
              type_attribute(call, "output_type", DType::Int64));
}

Value scan(const Call& call, Function function) {
  return cumulative(function, call.input(0), axis_input(call, 1, call.input(0).rank()),
                    call.flag("exclusive"), call.flag("reverse"));
}

Axes last_axis(const Call& call) { return {normalise_axis(-1, call.input(0).rank())}; }

}  // namespace

void add_reductions(Ops& ops) {
  using enum Function;
  const auto add = [&](std::string_view op, DTypeSet dtypes, std::optional<Function> function) {
    ops.add({op}, dtypes, {"keep_dims"}, [function](const Call& call) { return reduce_op(call, function); });
  };
  add("Sum", numbers, Add);
  add("Prod", numbers, Multiply);
  add("Min", numbers, Minimum);
  add("Max", numbers, Maximum);
  add("All", bools, Minimum);
  add("Any", bools, Maximum);
  add("Mean", numbers, std::nullopt);
  ops.add({"ArgMin"}, all_dtypes, {"output_type"}, [](const Call& call) { return arg_op(call, Minimum); });
  ops.add({"ArgMax"}, all_dtypes, {"output_type"}, [](const Call& call) { return arg_op(call, Maximum); });
  ops.add({"Cumsum"}, numbers, {"exclusive", "reverse"}, [](const Call& call) { return scan(call, Add); });
  ops.add({"Cumprod"}, numbers, {"exclusive", "reverse"},
          [](const Call& call) { return scan(call, Multiply); });
  ops.add({"Softmax"}, floats, {}, [](const Call& call) { return softmax(call.input(0), last_axis(call)); });
  ops.add({"LogSoftmax"}, floats, {},
          [](const Call& call) { return log_softmax(call.input(0), last_axis(call)); });
  ops.add({"L2Loss"}, floats, {}, [](const Call& call) {
    const Value x = widen(call.input(0));
    return cast(reshape(sum(x * x, axis_range(0, x.rank())), {}) * 0.5, call.input(0).dtype());
  });
}

}  // namespace castiron::tensorflow
