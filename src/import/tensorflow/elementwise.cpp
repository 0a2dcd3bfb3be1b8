#include <cmath>

#include "builder/activations.hpp"
#include "import/tensorflow/converters.hpp"

namespace castiron::tensorflow {
namespace {

using enum Function;

Value is_zero(Value x) { return equal(x, scalar_like(x, 0)); }
Value or_zero(Value is_unwanted, Value x) { return select(is_unwanted, scalar_like(x, 0), x); }
Value reciprocal(Value x) { return scalar_like(x, 1) / x; }
Value is_infinite(Value x) { return equal(unary(Abs, x), scalar_like(x, INFINITY)); }

// Integer quotients stay in integers: through floats they would be wrong above 2^24.
Value floor_divide(Value a, Value b) {
  return is_integer(a.dtype()) ? binary(FloorDivide, a, b) : unary(Floor, a / b);
}
Value truncate_divide(Value a, Value b) { return is_integer(a.dtype()) ? a / b : unary(Trunc, a / b); }

int mantissa_bits(DType dtype) {
  return dtype == DType::Float64 ? 52 : dtype == DType::Float32 ? 23 : dtype == DType::Float16 ? 10 : 7;
}

// "Truncate" clears the bits that a narrower float has no room for, where a cast would round them.
Value cast_op(const Call& call) {
  Value x = call.input(0);
  const DType target = type_attribute(call, "DstT", x.dtype());
  if (call.flag("Truncate") && is_float(x.dtype()) && narrow_floats.contains(target))
    fail(Fault::Unsupported, "it cannot truncate to {}", target);
  if (call.flag("Truncate") && is_float(x.dtype()) && is_float(target) &&
      bit_width(target) < bit_width(x.dtype())) {
    const DType bits = x.dtype() == DType::Float64 ? DType::Int64 : DType::Int32;
    const Value mask =
        scalar(call.graph(), bits, -std::ldexp(1, mantissa_bits(x.dtype()) - mantissa_bits(target)));
    x = select(unary(IsNan, x), x, bitcast(binary(And, bitcast(x, bits), mask), x.dtype()));
  }
  return cast(x, target);
}

// The first Select takes a vector of conditions to be one for each row.
Value select_rows(const Call& call) {
  Value condition = call.input(0);
  const Value x = call.input(1);
  if (condition.rank() == 1 && x.rank() > 1) condition = unsqueeze(condition, axis_range(1, x.rank()));
  return select(condition, x, call.input(2));
}

Value compare(const Call& call, bool wants_equal) {
  if (!call.flag("incompatible_shape_error", true)) {
    // Shapes that do not broadcast then give one plain answer.
    const Value a = call.input(0);
    const Value b = call.input(1);
    Assumptions& assumptions = call.graph().assumptions();
    for (int axis = -1; axis >= -std::min(a.rank(), b.rank()); --axis) {
      if (a.size(axis) != 1 && b.size(axis) != 1 &&
          !assumptions.decide(same(a.size(axis), b.size(axis)), true) &&
          !assumptions.decide(same(a.size(axis), 1), true) &&
          !assumptions.decide(same(b.size(axis), 1), true))
        return scalar(call.graph(), DType::Bool, wants_equal ? 0 : 1);
    }
  }
  const Value result = equal(call.input(0), call.input(1));
  return wants_equal ? result : unary(Not, result);
}

// TensorFlow keeps the distance within the width.
Value shift(Function direction, Value x, Value distance) {
  return binary(direction, x, clamp(distance, 0, bit_width(x.dtype()) - 1));
}

Value add_all(const Call& call) {
  Value total;
  for (const Value term : call.inputs()) total = total ? total + widen(term) : widen(term);
  return cast(total, call.input(0).dtype());
}

void add_functions(Ops& ops) {
  const std::initializer_list<std::pair<std::string_view, Function>> table = {{"Neg", Negate},
                                                                              {"Abs", Abs},
                                                                              {"Sign", Sign},
                                                                              {"LogicalNot", Not},
                                                                              {"Invert", Not},
                                                                              {"Floor", Floor},
                                                                              {"Ceil", Ceil},
                                                                              {"Rint", Round},
                                                                              {"IsNan", IsNan},
                                                                              {"Sqrt", Sqrt},
                                                                              {"Exp", Exp},
                                                                              {"Expm1", Expm1},
                                                                              {"Log", Log},
                                                                              {"Log1p", Log1p},
                                                                              {"Sin", Sin},
                                                                              {"Cos", Cos},
                                                                              {"Tan", Tan},
                                                                              {"Asin", Asin},
                                                                              {"Acos", Acos},
                                                                              {"Atan", Atan},
                                                                              {"Sinh", Sinh},
                                                                              {"Cosh", Cosh},
                                                                              {"Tanh", Tanh},
                                                                              {"Asinh", Asinh},
                                                                              {"Acosh", Acosh},
                                                                              {"Atanh", Atanh},
                                                                              {"Erf", Erf},
                                                                              {"Erfc", Erfc},
                                                                              {"Lgamma", Lgamma},
                                                                              {"Sigmoid", Sigmoid},
                                                                              {"Add", Add},
                                                                              {"AddV2", Add},
                                                                              {"Sub", Subtract},
                                                                              {"Mul", Multiply},
                                                                              {"Div", Divide},
                                                                              {"RealDiv", Divide},
                                                                              {"Mod", Remainder},
                                                                              {"TruncateMod", Remainder},
                                                                              {"FloorMod", Modulo},
                                                                              {"Atan2", Atan2},
                                                                              {"Minimum", Minimum},
                                                                              {"Maximum", Maximum},
                                                                              {"LogicalAnd", And},
                                                                              {"LogicalOr", Or},
                                                                              {"BitwiseAnd", And},
                                                                              {"BitwiseOr", Or},
                                                                              {"BitwiseXor", Xor},
                                                                              {"Less", Less},
                                                                              {"LessEqual", LessEqual}};
  for (const auto& row : table) {
    ops.add({row.first}, info(row.second).accepts, {}, [function = row.second](const Call& call) {
      return info(function).arity == 1 ? unary(function, call.input(0))
                                       : binary(function, call.input(0), call.input(1));
    });
  }
}

void add_unary(Ops& ops) {
  const auto add = [&](std::initializer_list<std::string_view> names, DTypeSet dtypes,
                       Value (*function)(Value)) {
    ops.add(names, dtypes, {}, [function](const Call& call) { return function(call.input(0)); });
  };
  // Computed wide, so that a 16-bit result is rounded once.
  const auto add_wide = [&](std::string_view name, Value (*function)(Value)) {
    ops.add({name}, floats, {}, [function](const Call& call) {
      return cast(function(widen(call.input(0))), call.input(0).dtype());
    });
  };
  add({"Square"}, numbers, [](Value x) { return x * x; });
  add({"Reciprocal", "Inv"}, numbers, reciprocal);
  add({"Round"}, numbers, [](Value x) { return is_float(x.dtype()) ? unary(Round, x) : x; });
  add({"IsInf"}, floats, is_infinite);
  add({"IsFinite"}, floats, [](Value x) { return less(unary(Abs, x), scalar_like(x, INFINITY)); });
  add({"Relu"}, numbers, relu);
  add({"Relu6"}, numbers, [](Value x) { return clamp(x, 0, 6); });
  add_wide("Rsqrt", [](Value x) { return reciprocal(unary(Sqrt, x)); });
  add_wide("Elu", [](Value x) { return elu(x, 1); });
  add_wide("Selu", [](Value x) { return elu(x, 1.6732632423543772) * 1.0507009873554805; });
  add_wide("Softplus", softplus);
  add_wide("Softsign", softsign);
  ops.add({"LeakyRelu"}, floats, {"alpha"}, [](const Call& call) {
    return cast(leaky_relu(widen(call.input(0)), call.real("alpha", 0.2F)), call.input(0).dtype());
  });
}

void add_binary(Ops& ops) {
  const auto add = [&](std::string_view name, DTypeSet dtypes, Value (*function)(Value, Value)) {
    ops.add({name}, dtypes, {},
            [function](const Call& call) { return function(call.input(0), call.input(1)); });
  };
  add("FloorDiv", numbers, floor_divide);
  add("TruncateDiv", numbers, truncate_divide);
  add("Pow", numbers, power);
  add("Greater", all_dtypes, [](Value a, Value b) { return less(b, a); });
  add("GreaterEqual", all_dtypes, [](Value a, Value b) { return less_equal(b, a); });
  add("SquaredDifference", numbers, [](Value a, Value b) { return (a - b) * (a - b); });
  add("DivNoNan", floats, [](Value a, Value b) { return or_zero(is_zero(b), a / b); });
  add("MulNoNan", floats, [](Value a, Value b) { return or_zero(is_zero(b), a * b); });
  add("Xdivy", floats, [](Value a, Value b) { return or_zero(is_zero(a), a / b); });
  add("Xlogy", floats, [](Value a, Value b) { return or_zero(is_zero(a), a * unary(Log, b)); });
  add("Xlog1py", floats, [](Value a, Value b) { return or_zero(is_zero(a), a * unary(Log1p, b)); });
  add("LeftShift", integers, [](Value a, Value b) { return shift(ShiftLeft, a, b); });
  add("RightShift", integers, [](Value a, Value b) { return shift(ShiftRight, a, b); });
  ops.add({"Equal"}, all_dtypes, {"incompatible_shape_error"},
          [](const Call& call) { return compare(call, true); });
  ops.add({"NotEqual"}, all_dtypes, {"incompatible_shape_error"},
          [](const Call& call) { return compare(call, false); });
}

}  // namespace

void add_elementwise(Ops& ops) {
  add_functions(ops);
  add_unary(ops);
  add_binary(ops);
  ops.add({"AddN"}, numbers, {"N"}, add_all);
  ops.add({"Cast"}, any_tensor, {"DstT", "Truncate"}, cast_op);
  ops.add({"Select"}, all_dtypes, {}, select_rows);
  ops.add({"SelectV2"}, all_dtypes, {},
          [](const Call& call) { return select(call.input(0), call.input(1), call.input(2)); });
  ops.add({"ClipByValue"}, numbers, {},
          [](const Call& call) { return maximum(minimum(call.input(0), call.input(2)), call.input(1)); });
  ops.add({"Bitcast"}, numbers, {"type"}, [](const Call& call) {
    const DType target = type_attribute(call, "type", call.input(0).dtype());
    if (bit_width(target) != bit_width(call.input(0).dtype()))
      fail(Fault::Unsupported, "it reads {} as {}, but accepts only dtypes of one width",
           call.input(0).dtype(), target);
    return bitcast(call.input(0), target);
  });
}

}  // namespace castiron::tensorflow
