#include <cmath>

#include "builder/pointwise.hpp"
#include "import/onnx/converters.hpp"
#include "import/onnx/element_type.hpp"

namespace castiron::onnx {
namespace {

// A cast of its own rounds to the nearest power of two, which the other modes correct by one step.
Value to_power_of_two(const Call& call, Value x) {
  const int direction = call.choice<int>("round_mode", {{"up", 1}, {"down", -1}, {"nearest", 0}});
  x = unary(Function::Abs, cast(x, DType::Float64));
  const Value inside = clamp(x, 0x1p-127, 0x1p127);
  Value power = cast(cast(inside, DType::Float8E8M0), DType::Float64);
  if (direction > 0) power = select(less(power, inside), power * 2, power);
  if (direction < 0) power = select(less(inside, power), power * 0.5, power);
  if (!call.flag("saturate", true)) power = select(equal(x, inside), power, scalar_like(x, NAN));
  return cast(power, DType::Float8E8M0);
}

// Before opset 24, saturating made NaN of an infinity in the formats without a negative zero.
Value cast_to(const Call& call, DType dtype) {
  Value x = call.input(0);
  if (x.dtype() == dtype) return x;
  if (dtype == DType::Float8E8M0) return to_power_of_two(call, x);
  if (!narrow_floats.contains(dtype) || !call.flag("saturate", true)) return cast(x, dtype);
  if (call.version() < 24 && (dtype == DType::Float8E4M3FNUZ || dtype == DType::Float8E5M2FNUZ)) {
    x = cast(x, DType::Float64);
    x = select(equal(unary(Function::Abs, x), scalar_like(x, INFINITY)), scalar_like(x, NAN), x);
  }
  return saturating_cast(x, dtype);
}

DType target_of(const Call& call) { return element_type(call.attribute<int64_t>("to")); }

}  // namespace

void add_casts(Ops& ops) {
  ops.add("Cast", any_tensor, {"to", "saturate", "round_mode"},
          [](const Call& call) { return cast_to(call, target_of(call)); });
  ops.add("CastLike", any_tensor, {"saturate", "round_mode"},
          [](const Call& call) { return cast_to(call, call.input(1).dtype()); });
  ops.add("BitCast", any_tensor, {"to"},
          [](const Call& call) { return bitcast(call.input(0), target_of(call)); });
}

}  // namespace castiron::onnx
