#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "import/onnx/converters.hpp"

namespace castiron::onnx {
namespace {

Value below_zero(Value x, Value negative_part) {
  return select(less(x, scalar_like(x, 0)), negative_part, x);
}

Value elu(Value x, double alpha) { return below_zero(x, unary(Function::Expm1, x) * alpha); }

Value hard_sigmoid(Value x, double alpha, double beta) { return clamp(x * alpha + beta, 0, 1); }

// Split at zero, so that the exponential cannot overflow.
Value softplus(Value x) {
  return relu(x) + unary(Function::Log1p, unary(Function::Exp, -unary(Function::Abs, x)));
}

Value shrink(const Call& call, Value x) {
  const double bias = call.real("bias", 0);
  const double limit = call.real("lambd", 0.5);
  return select(less(x, scalar_like(x, -limit)), x + bias,
                select(less(scalar_like(x, limit), x), x - bias, scalar_like(x, 0)));
}

Value dropout(const Call& call) {
  const Value training = call.optional_input(2);
  if (training && only(integer_contents(training), "training_mode") != 0) {
    fail(Fault::Unsupported, "it is in training mode. Export the model for inference");
  }
  return call.input(0);
}

}  // namespace

void add_activations(Ops& ops) {
  // Computed wide, so that a 16-bit activation does not round its coefficients.
  const auto add = [&](std::string op, std::vector<std::string_view> attributes,
                       Value (*function)(const Call&, Value)) {
    ops.add(std::move(op), floats, std::move(attributes), [function](const Call& call) {
      return cast(function(call, widen(call.input(0))), call.input(0).dtype());
    });
  };
  add("LeakyRelu", {"alpha"},
      [](const Call& call, Value x) { return below_zero(x, x * call.real("alpha", 0.01F)); });
  add("Elu", {"alpha"}, [](const Call& call, Value x) { return elu(x, call.real("alpha", 1)); });
  add("Celu", {"alpha"}, [](const Call& call, Value x) {
    const double alpha = call.real("alpha", 1);
    return below_zero(x, unary(Function::Expm1, x / alpha) * alpha);
  });
  add("Selu", {"alpha", "gamma"}, [](const Call& call, Value x) {
    return elu(x, call.real("alpha", 1.67326319217681884765625)) *
           call.real("gamma", 1.05070102214813232421875);
  });
  add("ThresholdedRelu", {"alpha"}, [](const Call& call, Value x) {
    return select(less(scalar_like(x, call.real("alpha", 1)), x), x, scalar_like(x, 0));
  });
  add("HardSigmoid", {"alpha", "beta"}, [](const Call& call, Value x) {
    return hard_sigmoid(x, call.real("alpha", 0.2F), call.real("beta", 0.5));
  });
  add("HardSwish", {}, [](const Call&, Value x) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); });
  add("Softplus", {}, [](const Call&, Value x) { return softplus(x); });
  add("Softsign", {}, [](const Call&, Value x) { return x / (unary(Function::Abs, x) + 1.0); });
  add("Mish", {}, [](const Call&, Value x) { return x * unary(Function::Tanh, softplus(x)); });
  add("Swish", {"alpha"},
      [](const Call& call, Value x) { return x * unary(Function::Sigmoid, x * call.real("alpha", 1)); });
  add("Shrink", {"bias", "lambd"}, shrink);
  ops.add("Relu", numbers, {}, [](const Call& call) { return relu(call.input(0)); });
  ops.add("PRelu", numbers, {},
          [](const Call& call) { return below_zero(call.input(0), call.input(0) * call.input(1)); });
  ops.add("Gelu", floats, {"approximate"}, [](const Call& call) {
    return unary(
        call.choice<Function>("approximate", {{"none", Function::Gelu}, {"tanh", Function::GeluTanh}}),
        call.input(0));
  });
  ops.add("Dropout", floats, {"ratio", "seed"}, [](const Call& call) {
    const Value x = dropout(call);
    const DType mask = call.version() < 10 ? x.dtype() : DType::Bool;
    return std::vector{x, full(call.graph(), Scalar::from_integer(mask, 1), x.shape())};
  });
}

}  // namespace castiron::onnx
