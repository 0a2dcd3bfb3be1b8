#include "builder/attention.hpp"

#include <cmath>

#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "support/error.hpp"

namespace castiron {

Value split_heads(Value x, const Dim& heads) {
  if (x.rank() != 3 || is_nonnegative(heads - 1) == false) {
    fail(Fault::Model, "cannot split {} into {} heads", x->type, heads);
  }
  return transpose(reshape(x, {x.size(0), x.size(1), heads, floor_div(x.size(2), heads)}), {0, 2, 1, 3});
}

Value merge_heads(Value x) {
  return reshape(transpose(x, {0, 2, 1, 3}), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

Value share_heads(Value x, const Dim& heads) {
  if (x.rank() != 4) fail(Fault::Model, "expected [batch, heads, length, size], but found {}", x->type);
  if (x.size(1) == heads) return x;
  x.graph().assumptions().require(same(mod(heads, x.size(1)), 0),
                                  [&] { return text("{} query heads cannot share {}", heads, x.size(1)); });
  const Shape grouped = {x.size(0), x.size(1), floor_div(heads, x.size(1)), x.size(2), x.size(3)};
  return reshape(broadcast_to(unsqueeze(x, {2}), grouped), {x.size(0), heads, x.size(2), x.size(3)});
}

Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved) {
  if (x.rank() != 4 || cosines.rank() != 3 || sines.rank() != 3) {
    fail(Fault::Model, "cannot rotate {} by the cosines {} and sines {}", x->type, cosines->type,
         sines->type);
  }
  const Dim& pairs = cosines.size(2);
  const std::vector<Value> parts = split(x, 3, {pairs * 2, x.size(3) - pairs * 2});
  const int member = interleaved ? 4 : 3;
  const auto spread = [&](Value angles) {
    const Value wide = cast(unsqueeze(angles, {1}), widened(x.dtype()));
    return unsqueeze(broadcast_to(wide, {x.size(0), 1, x.size(2), pairs}), {member});
  };
  Shape shape = {x.size(0), x.size(1), x.size(2), pairs};
  shape.insert(shape.begin() + member, 2);
  const Value paired = widen(reshape(parts[0], shape));
  const Value partners = slice_exactly(paired, member, 1, 2, -1);
  const Value signs = cast(sizes(x.graph(), {-1, 1}, {2, 1}), paired.dtype());
  const Value turned =
      paired * spread(cosines) + partners * (spread(sines) * (interleaved ? reshape(signs, {2}) : signs));
  return concat({cast(reshape(turned, parts[0].shape()), x.dtype()), parts[1]}, 3);
}

Value hide_keys(Value bias, Value allowed) {
  if (!bias) bias = scalar(allowed.graph(), DType::Float32, 0);
  return select(allowed, bias, scalar_like(bias, -INFINITY));
}

AttentionSteps spell_attention(Value q, Value k, Value v, Value bias, const AttentionAttributes& attributes,
                               Value kept) {
  Graph& graph = q.graph();
  const Value scores = matmul(widen(q), move_axis(widen(k), 3, 2)) * attributes.scale;
  const double cap = attributes.cap;
  const Value capped = cap > 0 ? unary(Function::Tanh, scores / cap) * cap : scores;
  if (bias) bias = cast(bias, scores.dtype());
  if (attributes.causal) {
    const Shape square = {scores.size(2), scores.size(3)};
    const Value is_past = less_equal(iota(graph, square, 1),
                                     iota(graph, square, 0) + size_scalar(graph, attributes.causal_offset));
    bias = select(is_past, bias ? bias : scalar_like(scores, 0), scalar_like(scores, attributes.future_bias));
    if (attributes.future_replaces) kept = kept ? binary(Function::And, kept, is_past) : is_past;
  }
  Value biased = bias ? capped + broadcast_to(bias, scores.shape()) : capped;
  if (kept) biased = select(kept, biased, bias);
  Value weights = attributes.zero_masked_rows && !attributes.zero_nan_rows ? safe_softmax(biased, 3)
                                                                           : softmax(biased, {3});
  if (attributes.zero_nan_rows)
    weights = select(unary(Function::IsNan, weights), scalar_like(weights, 0), weights);
  return {scores, capped, biased, weights, matmul(weights, cast(v, weights.dtype()))};
}

AttentionSteps attend(Value q, Value k, Value v, Value bias, const AttentionAttributes& attributes,
                      Value kept) {
  if (q.rank() != 4 || k.dtype() != q.dtype()) {
    fail(Fault::Model, "the query {} does not fit the key {}", q->type, k->type);
  }
  k = with_size(with_size(share_heads(k, q.size(1)), 0, q.size(0), "the key"), 3, q.size(3), "the key");
  v = with_size(with_size(share_heads(v, q.size(1)), 0, q.size(0), "the value"), 2, k.size(2), "the value");
  AttentionSteps steps = spell_attention(q, k, v, bias, attributes, kept);
  const bool fuses = v.dtype() == q.dtype() && q.dtype() != DType::Float64 && !is_empty(k);
  steps.result = fuses ? attention(q, k, v, bias, attributes, kept) : cast(steps.result, q.dtype());
  return steps;
}

}  // namespace castiron
