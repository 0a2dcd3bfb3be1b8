// Functions of one tensor, activations, casts and copies.
#include <cmath>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "import/aten/converters.hpp"

namespace castiron::aten {
namespace {

using enum Function;

Value as_float(const Arguments& arguments) {
  const Value x = arguments.self();
  return is_float(x.dtype()) ? x : cast(x, arguments.recorded_dtype());
}

Value unless_positive(Value x, Value positive, Value otherwise) {
  return select(less(scalar_like(x, 0), x), positive, otherwise);
}

DType signed_integer_like(DType dtype) {
  return bit_width(dtype) == 16 ? DType::Int16 : bit_width(dtype) == 32 ? DType::Int32 : DType::Int64;
}

Value sign_bit(Value x) {
  if (is_float(x.dtype())) x = bitcast(x, signed_integer_like(x.dtype()));
  return less(x, scalar_like(x, 0));
}

Value sign(const Arguments& arguments) {
  const Value x = arguments.self();
  if (x.dtype() == DType::Bool) return x;
  return is_float(x.dtype()) ? select(unary(IsNan, x), scalar_like(x, 0), unary(Sign, x)) : unary(Sign, x);
}

Value reinterpret(const Arguments& arguments) {
  const Value x = arguments.self();
  const DType dtype = arguments.dtype("dtype", x.dtype());
  if (bit_width(dtype) != bit_width(x.dtype()))
    fail(Fault::Unsupported, "a view of {} as {} changes the width", x.dtype(), dtype);
  return bitcast(x, dtype);
}

void add_activations(Ops& ops) {
  // Computed wide, so that a 16-bit activation does not round its coefficients.
  const auto add = [&](std::string_view op, std::vector<std::string_view> attributes,
                       Value (*function)(const Arguments&, Value)) {
    ops.add({op}, all_dtypes, std::move(attributes), [function](const Arguments& arguments) {
      const Value x = as_float(arguments);
      return cast(function(arguments, widen(x)), x.dtype());
    });
  };
  add("leaky_relu", {"negative_slope"}, [](const Arguments& arguments, Value x) {
    return unless_positive(x, x, x * arguments.real("negative_slope"));
  });
  add("elu", {"alpha", "scale", "input_scale"}, [](const Arguments& arguments, Value x) {
    const double scale = arguments.real("scale");
    return unless_positive(
        x, x * scale, unary(Expm1, x * arguments.real("input_scale")) * (arguments.real("alpha") * scale));
  });
  add("round.decimals", {"decimals"}, [](const Arguments& arguments, Value x) {
    const int64_t decimals = arguments.integer("decimals");
    const double scale = std::pow(10, std::abs(decimals));
    return decimals < 0 ? unary(Round, x / scale) * scale : unary(Round, x * scale) / scale;
  });
  add("exp2", {}, [](const Arguments&, Value x) { return binary(Power, scalar_like(x, 2), x); });
  ops.add({"relu"}, numbers, {}, [](const Arguments& arguments) { return relu(arguments.self()); });
  ops.add({"gelu"}, floats, {"approximate"}, [](const Arguments& arguments) {
    return unary(arguments.call().choice<Function>("approximate", {{"none", Gelu}, {"tanh", GeluTanh}}),
                 arguments.self());
  });
}

}  // namespace

void add_elementwise(Ops& ops) {
  using Rows = std::initializer_list<std::pair<const char*, Function>>;
  for (const auto& [op, function] :
       Rows{{"acos", Acos},       {"acosh", Acosh}, {"asin", Asin}, {"asinh", Asinh},   {"atan", Atan},
            {"atanh", Atanh},     {"cos", Cos},     {"cosh", Cosh}, {"erf", Erf},       {"erfc", Erfc},
            {"exp", Exp},         {"expm1", Expm1}, {"log", Log},   {"lgamma", Lgamma}, {"log10", Log10},
            {"log1p", Log1p},     {"log2", Log2},   {"silu", Silu}, {"sin", Sin},       {"sinh", Sinh},
            {"sigmoid", Sigmoid}, {"sqrt", Sqrt},   {"tan", Tan},   {"tanh", Tanh}}) {
    ops.add({op}, all_dtypes, {}, [function = function](const Arguments& arguments) {
      return unary(function, as_float(arguments));
    });
  }
  for (const auto& [op, function] :
       Rows{{"floor", Floor}, {"ceil", Ceil}, {"round", Round}, {"trunc", Trunc}}) {
    ops.add({op}, numbers, {}, [function = function](const Arguments& arguments) {
      return is_float(arguments.self().dtype()) ? unary(function, arguments.self()) : arguments.self();
    });
  }
  for (const auto& [op, function] : Rows{{"abs", Abs}, {"neg", Negate}, {"bitwise_not", Not}}) {
    ops.add({op}, info(function).accepts, {},
            [function = function](const Arguments& arguments) { return unary(function, arguments.self()); });
  }
  ops.add({"sign"}, all_dtypes, {}, sign);
  ops.add({"signbit"}, all_dtypes, {}, [](const Arguments& arguments) { return sign_bit(arguments.self()); });
  ops.add({"copysign.Tensor", "copysign.Scalar"}, all_dtypes, {"other"}, [](const Arguments& arguments) {
    const Value magnitude = unary(Abs, arguments.number("self", arguments.recorded_dtype()));
    return select(sign_bit(arguments.tensor("other")), -magnitude, magnitude);
  });
  ops.add({"reciprocal"}, all_dtypes, {}, [](const Arguments& arguments) {
    const Value x = as_float(arguments);
    return scalar_like(x, 1) / x;
  });
  ops.add({"rsqrt"}, all_dtypes, {}, [](const Arguments& arguments) {
    const Value x = as_float(arguments);
    return scalar_like(x, 1) / unary(Sqrt, x);
  });
  ops.add({"isnan"}, all_dtypes, {}, [](const Arguments& arguments) {
    const Value x = arguments.self();
    return unary(IsNan, is_float(x.dtype()) ? x : cast(x, DType::Float32));
  });
  ops.add({"isinf"}, all_dtypes, {}, [](const Arguments& arguments) {
    const Value x =
        is_float(arguments.self().dtype()) ? arguments.self() : cast(arguments.self(), DType::Float32);
    return equal(unary(Abs, x), scalar_like(x, INFINITY));
  });
  ops.add({"logical_not"}, all_dtypes, {},
          [](const Arguments& arguments) { return unary(Not, cast(arguments.self(), DType::Bool)); });
  add_activations(ops);

  ops.add({"_to_copy", "prims.convert_element_type"}, any_tensor, {"dtype"}, [](const Arguments& arguments) {
    return cast(arguments.self(), arguments.dtype("dtype", arguments.self().dtype()));
  });
  ops.add({"view.dtype"}, any_tensor, {"dtype"}, reinterpret);
  ops.add({"alias", "clone", "detach", "detach_copy", "lift_fresh", "lift_fresh_copy"}, any_tensor, {},
          [](const Arguments& arguments) { return arguments.self(); });
  ops.add(
      {"copy", "fill.Tensor", "fill.Scalar"}, any_tensor, {"src", "value"}, [](const Arguments& arguments) {
        const Value x = arguments.self();
        return broadcast_to(arguments.number(arguments.has("src") ? "src" : "value", x.dtype()), x.shape());
      });
}

}  // namespace castiron::aten
