#include "passes/weights.hpp"

#include <cmath>
#include <cstring>

#include "builder/movement.hpp"
#include "passes/matching.hpp"

namespace castiron {

bool is_constant_within(Value value, double limit) {
  const Value base = view_base(value);
  if (!base.is(Op::Constant) || !is_float(base.dtype())) return false;
  const auto& tensor = base->get<Tensor>();
  int64_t inside = 0;
  if (tensor.dtype() == DType::Float32) {
    for (int64_t i = 0; i < tensor.count(); ++i) {
      float element = 0;
      std::memcpy(&element, tensor.data() + i * sizeof element, sizeof element);
      inside += std::fabs(element) <= limit ? 1 : 0;
    }
  } else {
    for (int64_t i = 0; i < tensor.count(); ++i) inside += std::fabs(tensor.at(i).real()) <= limit ? 1 : 0;
  }
  return inside == tensor.count();
}

bool is_channel_constant(Value value) {
  const Value small = unbroadcast(value);
  return view_base(small).is(Op::Constant) && small.rank() > 0 && small.count() == small.size(-1);
}

Value channel_vector(Value value) {
  const Value small = unbroadcast(value);
  return broadcast_to(reshape(small, {small.count()}), {value.size(-1)});
}

}  // namespace castiron
