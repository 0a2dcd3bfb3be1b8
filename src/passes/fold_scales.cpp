#include <cfloat>
#include <map>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"
#include "passes/weights.hpp"

namespace castiron {
namespace {

// An old value that equals product * scale + shift. The scale and the shift are new values, or none.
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
    operands[1] = operands[1] * reshape(affine.scale, along_filters);
  }
  const Value product = rewriter.copy(affine.product, operands);
  return affine.shift ? product + affine.shift : product;
}

}  // namespace

// Halves are left alone, since their weights would be rounded again; an epilogue scales them instead.
GraphPtr fold_scales(const Graph& graph) {
  std::map<int, Affine> affines;
  return rewrite(graph, [&](Rewriter& rewriter, Value old) -> Value {
    if (!is_float(old.dtype()) || is_half(old.dtype())) return {};
    if ((old.is(Op::Conv) || (old.is(Op::MatMul) && old.input(1).rank() == 2)) && is_weight(old.input(1))) {
      affines[old->id] = {old, {}, {}};
    }
    for (int side = 0; side < 2 && (old.is(Function::Add) || old.is(Function::Multiply)); ++side) {
      const Value x = old.input(side);
      const Value term = old.input(1 - side);
      if (!affines.contains(x->id) || !rewriter.uses().is_private(x) || !is_channel_constant(term) ||
          !is_constant_within(term, FLT_MAX)) {
        continue;
      }
      Affine affine = affines[x->id];
      const Value vector = channel_vector(rewriter[term]);
      if (old.is(Function::Add)) {
        affine.shift = affine.shift ? affine.shift + vector : vector;
      } else {
        affine.scale = affine.scale ? affine.scale * vector : vector;
        if (affine.shift) affine.shift = affine.shift * vector;
      }
      return build(rewriter, affines[old->id] = affine);
    }
    return {};
  });
}

}  // namespace castiron
