#include <cfloat>
#include <map>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"
#include "passes/weights.hpp"

namespace castiron {
namespace {

// Weights and terms within this keep float16 finite.
constexpr double safe_in_halves = 255;

// An old value that equals matmul * scale + shift, in float32 if the matmul is of halves. The scale and the
// shift are new values, or none.
struct Affine {
  Value product;
  Value scale;
  Value shift;
};

Value build(Rewriter& rewriter, const Affine& affine) {
  std::vector<Value> operands = rewriter.inputs_of(affine.product);
  if (affine.scale) {
    Shape along_filters(operands[1].rank(), 1);
    along_filters[affine.product.is(Op::Conv) ? 0 : 1] = affine.scale.size(0);
    operands[1] = cast(widen(operands[1]) * reshape(affine.scale, along_filters), affine.product.dtype());
  }
  const Value product = rewriter.copy(affine.product, operands);
  return widen(affine.shift ? product + cast(affine.shift, product.dtype()) : product);
}

// Halves take one scale, since each would round them again.
bool can_absorb_scale(const Affine& affine, RangeOracle& ranges) {
  if (!is_half(affine.product.dtype())) return true;
  return !affine.scale && is_constant_within(affine.product.input(1), safe_in_halves, ranges);
}

// Whether a float32 value goes only through more arithmetic with constants, and then back to `half`. If not,
// the model wants float32's accuracy of it, which a matmul of halves does not have.
bool returns_to(DType half, Value value, const Uses& uses) {
  while (uses.is_private(value)) {
    const Value user = uses.of(value)[0];
    if (user.is(Op::Cast)) return user.dtype() == half;
    if (!user.is(Function::Add) && !user.is(Function::Multiply)) break;
    if (!is_channel_constant(user.input(user.input(0) == value ? 1 : 0))) break;
    value = user;
  }
  return false;
}

// A scaled product takes casts and arithmetic with constants into its own dtype, scales and offsets. It
// may yet be narrowed, and keeps its name, by which `keep_fp32` can prevent that.
Value fold_into_scaled(Rewriter& rewriter, Value old, RangeOracle& ranges) {
  if (widened(old.dtype()) != DType::Float32 ||
      (!old.is(Op::Cast) && !old.is(Function::Add) && !old.is(Function::Multiply)))
    return {};
  for (int side = 0; side < std::ssize(old->inputs); ++side) {
    const Value product = rewriter[old.input(side)];
    if (!is_scaled_product(product->op) || !rewriter.uses().is_private(old.input(side))) continue;
    std::vector<Value> operands = product->inputs;
    if (old.is(Op::Binary)) {
      const Value term = old.input(1 - side);
      if (!is_channel_constant(term) || !is_constant_within(term, safe_in_halves, ranges)) continue;
      const Value vector = widen(channel_vector(rewriter[term]));
      if (old.is(Function::Multiply)) operands[2] = operands[2] * vector;
      operands[3] = binary(old->get<Function>(), operands[3], vector);
    }
    rewriter.graph().set_origin(product->origin);
    return rewriter.graph().add(product->op, std::move(operands), product->attributes, old->type);
  }
  return {};
}

}  // namespace

GraphPtr fold_scales(const Graph& graph, RangeOracle& ranges) {
  std::map<int, Affine> affines;
  return rewrite(graph, [&](Rewriter& rewriter, Value old) -> Value {
    const auto continues = [&](Value x) { return affines.contains(x->id) && rewriter.uses().is_private(x); };
    if (!is_float(old.dtype())) return {};
    if (const Value product = fold_into_scaled(rewriter, old, ranges)) return product;
    if ((old.is(Op::Conv) || (old.is(Op::MatMul) && old.input(1).rank() == 2)) && is_weight(old.input(1))) {
      affines[old->id] = {old, {}, {}};
    }
    if (old.is(Op::Cast) && continues(old.input(0)) && old.dtype() == widened(old.input(0).dtype()) &&
        returns_to(old.input(0).dtype(), old, rewriter.uses())) {
      affines[old->id] = affines[old.input(0)->id];
    }
    // Arithmetic in halves is left to the epilogue, unless a wider scale follows it, as a batch norm follows
    // a bias.
    const bool is_wide = !is_half(old.dtype());
    if (!old.is(Function::Add) && !(is_wide && old.is(Function::Multiply))) return {};
    for (int side = 0; side < 2; ++side) {
      const Value term = old.input(1 - side);
      if (!continues(old.input(side))) continue;
      Affine affine = affines[old.input(side)->id];
      const double limit = is_half(affine.product.dtype()) ? safe_in_halves : FLT_MAX;
      if (!is_channel_constant(term) || !is_constant_within(term, limit, ranges)) continue;
      const Value vector = widen(channel_vector(rewriter[term]));
      if (old.is(Function::Add)) {
        affine.shift = affine.shift ? affine.shift + vector : vector;
      } else if (can_absorb_scale(affine, ranges)) {
        affine.scale = affine.scale ? affine.scale * vector : vector;
        if (affine.shift) affine.shift = affine.shift * vector;
      } else {
        return {};
      }
      affines[old->id] = affine;
      return is_wide ? build(rewriter, affine) : Value();
    }
    return {};
  });
}

}  // namespace castiron
