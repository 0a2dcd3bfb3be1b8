// Ops of several operands, which promote them.
#include <cmath>

#include "builder/pointwise.hpp"
#include "import/aten/converters.hpp"

namespace castiron::aten {
namespace {

using enum Function;

struct Pair {
  Value a;
  Value b;
  DType dtype;  // of the result
};

std::vector<Operand> operands_of(const Arguments& arguments, std::string_view second = "other") {
  return {arguments.operand("self"), arguments.operand(second)};
}

Pair cast_to(const std::vector<Operand>& operands, DType working, DType result) {
  const auto convert = [&](Value x) { return cast(x.rank() > 0 ? cast(x, result) : x, working); };
  return {convert(operands[0].value), convert(operands[1].value), result};
}

Pair promoted(const std::vector<Operand>& operands) {
  const DType dtype = result_dtype(operands);
  return cast_to(operands, dtype, dtype);
}

Pair working(const std::vector<Operand>& operands, DType dtype) {
  return cast_to(operands, working_dtype(dtype, operands), dtype);
}

// Integers become PyTorch's default float, which only the record tells.
Pair as_floats(const Arguments& arguments) {
  const std::vector<Operand> operands = operands_of(arguments);
  const DType dtype = result_dtype(operands);
  return working(operands, is_float(dtype) ? dtype : arguments.recorded_dtype());
}

Value times(Value a, Value b) { return binary(a.dtype() == DType::Bool ? And : Multiply, a, b); }

// first + alpha * second, or first - alpha * second.
Value combine(const Arguments& arguments, Function function, bool reversed) {
  std::vector<Operand> operands = operands_of(arguments);
  if (reversed) std::swap(operands[0], operands[1]);
  const DType dtype = result_dtype(operands);
  const auto alpha = uniform_value(arguments.tensor("alpha"));
  const bool scales = !alpha || alpha->real() != 1;
  const auto [a, b, result] = scales ? cast_to(operands, widened(dtype), dtype) : working(operands, dtype);
  const Value scaled = times(b, arguments.number("alpha", b.dtype()));
  return cast(binary(dtype == DType::Bool ? Or : function, a, scaled), result);
}

// Python's rule, which rounds better than floor(a / b).
Value floor_divide_floats(Value a, Value b) {
  const Value zero = scalar_like(a, 0);
  const Value rest = binary(Remainder, a, b);
  const Value borrows =
      binary(And, unary(Not, equal(rest, zero)), binary(Xor, less(b, zero), less(rest, zero)));
  const Value quotient = (a - rest) / b - cast(borrows, a.dtype());
  const Value below = unary(Floor, quotient);
  return select(equal(b, zero), a / b, below + cast(less(scalar_like(a, 0.5), quotient - below), a.dtype()));
}

// Integer quotients stay in integers: through float32 they would be wrong above 2^24.
Value divide(const Arguments& arguments, const std::string& mode) {
  const std::vector<Operand> operands = operands_of(arguments);
  if (!mode.empty() && mode != "trunc" && mode != "floor")
    fail(Fault::Model, "the rounding mode {} is unknown", quote(mode));
  if (!mode.empty() && !is_float(result_dtype(operands))) {
    const Pair whole = promoted(operands);
    return binary(mode == "trunc" ? Divide : FloorDivide, whole.a, whole.b);
  }
  const auto [a, b, dtype] = as_floats(arguments);
  if (mode == "floor") return cast(floor_divide_floats(widen(a), widen(b)), dtype);
  return cast(mode.empty() ? a / b : unary(Trunc, a / b), dtype);
}

Value raise(const Arguments& arguments) {
  const std::vector<Operand> operands = operands_of(arguments, "exponent");
  const DType dtype = result_dtype(operands);
  const auto [base, exponent, result] =
      dtype == DType::Bool ? cast_to(operands, DType::UInt8, dtype) : working(operands, dtype);
  const auto number = operands[1].is_number && is_float(dtype) ? uniform_value(exponent) : std::nullopt;
  const double fixed = number ? number->real() : NAN;
  if (fixed == 0.5) return unary(Sqrt, base);
  if (fixed == -0.5) return cast(scalar_like(widen(base), 1) / unary(Sqrt, widen(base)), dtype);
  if (fixed == -1) return scalar_like(base, 1) / base;
  return cast(power(base, exponent), result);
}

Value clamp_between(const Arguments& arguments, std::string_view low, std::string_view high) {
  std::vector<Operand> operands = {arguments.operand("self")};
  for (const std::string_view bound : {low, high}) {
    if (arguments.has(bound)) operands.push_back(arguments.operand(bound));
  }
  // hardtanh alone keeps its tensor's dtype.
  const DType dtype = low == "min_val" ? arguments.self().dtype() : result_dtype(operands);
  Value x = cast(arguments.self(), dtype);
  if (arguments.has(low)) x = maximum(x, arguments.number(low, dtype));
  return arguments.has(high) ? minimum(x, arguments.number(high, dtype)) : x;
}

// Minimum or Maximum, where NaN loses.
Value prefer_numbers(const Arguments& arguments, Function function) {
  const auto [a, b, dtype] = promoted(operands_of(arguments));
  if (!is_float(dtype)) return binary(function, a, b);
  return select(unary(IsNan, a), b, select(unary(IsNan, b), a, binary(function, a, b)));
}

void add_comparison(Ops& ops, const std::string& name, Value (*compare)(Value, Value)) {
  ops.add({name + ".Tensor", name + ".Scalar"}, all_dtypes, {"other"}, [compare](const Arguments& arguments) {
    const Pair pair = promoted(operands_of(arguments));
    return compare(pair.a, pair.b);
  });
}

}  // namespace

void add_arithmetic(Ops& ops) {
  const auto add_promoting = [&](std::initializer_list<std::string_view> names, DTypeSet dtypes,
                                 Function function) {
    ops.add(names, dtypes, {"self", "other"}, [function](const Arguments& arguments) {
      const Pair pair = promoted(operands_of(arguments));
      return binary(function, pair.a, pair.b);
    });
  };
  ops.add({"add.Tensor", "add.Scalar"}, all_dtypes, {"self", "other", "alpha"},
          [](const Arguments& arguments) { return combine(arguments, Add, false); });
  ops.add({"sub.Tensor", "sub.Scalar"}, all_dtypes, {"self", "other", "alpha"},
          [](const Arguments& arguments) { return combine(arguments, Subtract, false); });
  ops.add({"rsub.Tensor", "rsub.Scalar"}, all_dtypes, {"other", "alpha"},
          [](const Arguments& arguments) { return combine(arguments, Subtract, true); });
  ops.add({"mul.Tensor", "mul.Scalar"}, all_dtypes, {"self", "other"}, [](const Arguments& arguments) {
    const std::vector<Operand> operands = operands_of(arguments);
    const auto [a, b, dtype] = working(operands, result_dtype(operands));
    return cast(times(a, b), dtype);
  });
  ops.add({"div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode"}, all_dtypes,
          {"self", "other", "rounding_mode"},
          [](const Arguments& arguments) { return divide(arguments, arguments.word("rounding_mode")); });
  ops.add({"floor_divide", "floor_divide.Scalar"}, all_dtypes, {"self", "other"},
          [](const Arguments& arguments) { return divide(arguments, "floor"); });
  ops.add({"pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar"}, all_dtypes, {"self", "exponent"}, raise);
  ops.add({"atan2"}, all_dtypes, {}, [](const Arguments& arguments) {
    const auto [a, b, dtype] = as_floats(arguments);
    return cast(binary(Atan2, a, b), dtype);
  });
  ops.add({"hypot"}, halves | DTypeSet::of(DType::Float32), {}, [](const Arguments& arguments) {
    const Pair pair = promoted(operands_of(arguments));
    const Value a = cast(pair.a, DType::Float64);
    const Value b = cast(pair.b, DType::Float64);
    return cast(unary(Sqrt, a * a + b * b), pair.dtype);
  });
  add_promoting({"remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"}, all_dtypes, Modulo);
  add_promoting({"fmod.Tensor", "fmod.Scalar"}, all_dtypes, Remainder);
  add_promoting({"minimum"}, all_dtypes, Minimum);
  add_promoting({"maximum"}, all_dtypes, Maximum);
  ops.add({"fmin"}, all_dtypes, {},
          [](const Arguments& arguments) { return prefer_numbers(arguments, Minimum); });
  ops.add({"fmax"}, all_dtypes, {},
          [](const Arguments& arguments) { return prefer_numbers(arguments, Maximum); });

  for (const auto& [name, function] :
       {std::pair<std::string, Function>("and", And), {"or", Or}, {"xor", Xor}}) {
    const std::string op = "bitwise_" + name;
    add_promoting({op + ".Tensor", op + ".Scalar", op + ".Scalar_Tensor"}, integers | bools, function);
    ops.add({"logical_" + name}, all_dtypes, {}, [function = function](const Arguments& arguments) {
      return binary(function, arguments.number("self", DType::Bool), arguments.number("other", DType::Bool));
    });
  }
  add_promoting({"bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar",
                 "bitwise_left_shift.Scalar_Tensor", "__lshift__.Tensor", "__lshift__.Scalar"},
                integers, ShiftLeft);
  add_promoting({"bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar",
                 "bitwise_right_shift.Scalar_Tensor", "__rshift__.Tensor", "__rshift__.Scalar"},
                integers, ShiftRight);

  add_comparison(ops, "eq", equal);
  add_comparison(ops, "ne", [](Value a, Value b) { return unary(Not, equal(a, b)); });
  add_comparison(ops, "lt", less);
  add_comparison(ops, "le", less_equal);
  add_comparison(ops, "gt", [](Value a, Value b) { return less(b, a); });
  add_comparison(ops, "ge", [](Value a, Value b) { return less_equal(b, a); });

  ops.add({"clamp", "clamp.Tensor"}, all_dtypes, {"min", "max"},
          [](const Arguments& arguments) { return clamp_between(arguments, "min", "max"); });
  ops.add({"hardtanh"}, numbers, {"min_val", "max_val"},
          [](const Arguments& arguments) { return clamp_between(arguments, "min_val", "max_val"); });
  ops.add({"where.self"}, all_dtypes, {}, [](const Arguments& arguments) {
    const Pair pair = promoted(operands_of(arguments));
    return select(arguments.number("condition", DType::Bool), pair.a, pair.b);
  });
  ops.add({"masked_fill.Scalar", "masked_fill.Tensor"}, all_dtypes, {"value"},
          [](const Arguments& arguments) {
            const Value x = arguments.self();
            return select(arguments.tensor("mask"), arguments.number("value", x.dtype()), x);
          });
}

}  // namespace castiron::aten
