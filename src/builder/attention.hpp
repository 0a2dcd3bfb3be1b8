// The parts of an attention layer. Heads are [batch, heads, length, size].
#pragma once

#include "ir/graph.hpp"

namespace castiron {

// From and to [batch, length, heads * size].
Value split_heads(Value x, const Dim& heads);
Value merge_heads(Value x);
// Repeats each head in place, so that a group of query heads shares it.
Value share_heads(Value x, const Dim& heads);

// Rotates the first 2 * n elements of each head in pairs, which are neighbours if `interleaved`, or else n
// apart. The cosines and sines are [batch, length, n], where the batch may be 1.
Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved);

// The float bias that hides the keys that are not `allowed`, on top of `bias` if there is one.
Value hide_keys(Value bias, Value allowed);

// Attention and what leads to it. Whatever is left unused is never computed.
struct AttentionSteps {
  Value scores;  // scaled
  Value capped;
  Value biased;
  Value weights;
  Value result;
};
// In plain ops, and in at least float32. Where `kept` is false, the bias replaces the score.
AttentionSteps spell_attention(Value q, Value k, Value v, Value bias, const AttentionAttributes& attributes,
                               Value kept = {});
// Checks the sizes and shares the heads. The result has q's dtype, and is the fused op wherever it can be.
AttentionSteps attend(Value q, Value k, Value v, Value bias, const AttentionAttributes& attributes,
                      Value kept = {});

}  // namespace castiron
