// Layers that share a mask share all that is made of it here, since a graph holds no node twice.
#include <cmath>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

constexpr int head_axis = 1;
constexpr int query_axis = 2;
constexpr int key_axis = 3;

bool varies_along(Value mask, int axis) {
  const Index index = index_variables(mask.shape());
  return index[axis].has_variables() && may_vary(mask, index, index[axis]);
}

// The same numbers as halves, if they all plainly are.
Value as_halves(Value x, DType half, int depth = 8) {
  if (const std::optional<double> number = number_in(x)) {
    const Scalar narrow = Scalar::from_real(half, *number);
    return narrow.real() == *number ? full(x.graph(), narrow, x.shape()) : Value();
  }
  if (x.is(Op::Cast) && x.input(0).dtype() == half) return x.input(0);
  if (depth == 0 || !(is_view(x->op) || x.is(Op::Select))) return {};
  const Value last = as_halves(x->inputs.back(), half, depth - 1);
  if (!last) return {};
  if (is_view(x->op)) return x.graph().add(x->op, {last}, x->attributes, {half, x.shape()});
  const Value other = as_halves(x.input(1), half, depth - 1);
  return other ? select(x.input(0), other, last) : Value();
}

// With one image or head for all that are alike.
Value without_repeats(Value mask) {
  for (int axis = 0; axis < query_axis; ++axis) {
    if (!varies_along(mask, axis)) mask = slice_exactly(mask, axis, 0, 1);
  }
  return mask;
}

Value pad_to(Value mask, int64_t queries, int64_t keys, double fill) {
  const auto missing = [&](int axis, int64_t multiple) {
    return ceil_div(mask.size(axis), multiple) * multiple - mask.size(axis);
  };
  return pad(mask, {0, 0, 0, 0}, {0, 0, missing(query_axis, queries), missing(key_axis, keys)},
             scalar_like(mask, fill));
}

Value with_aligned_rows(Value small, const Target& target) {
  return slice_exactly(pad_to(small, 1, target.row_alignment(), 0), key_axis, 0, small.size(key_axis));
}

// Where the bias is added to some scores and replaces others, only those that it replaces count as hidden.
Value classify_tiles(Value bias, Value kept, DType dtype) {
  Graph& graph = bias.graph();
  // One sum counts three things, in digits of this base: the scores that are changed, faint and seen.
  constexpr int64_t base = 2 * MaskTile::size * MaskTile::size;
  const auto count = [&](int64_t number) { return size_scalar(graph, number); };
  bias = widen(bias);
  Value is_hidden = less_equal(bias, scalar_like(bias, MaskTile::faint_bias(dtype)));
  Value is_plain = equal(bias, scalar_like(bias, 0));
  if (kept) {
    is_hidden = binary(Function::And, is_hidden, unary(Function::Not, kept));
    is_plain = binary(Function::And, is_plain, kept);
  }
  const Value terms =
      select(is_hidden, select(equal(bias, scalar_like(bias, -INFINITY)), count(1), count(base + 1)),
             select(is_plain, count(base * base), count(base * base + 1)));
  const Value padded = pad_to(terms, MaskTile::size, MaskTile::size, 0);
  const Shape tiles = {terms.size(0), terms.size(1), ceil_div(terms.size(query_axis), MaskTile::size),
                       ceil_div(terms.size(key_axis), MaskTile::size)};
  const Value squares =
      reshape(padded, {tiles[0], tiles[1], tiles[2], MaskTile::size, tiles[3], MaskTile::size});
  const Value sums = reshape(sum(squares, {3, 5}), tiles);
  const auto code = [&](int number) { return scalar(graph, DType::UInt8, number); };
  const Value is_unchanged = equal(binary(Function::And, sums, count(base - 1)), count(0));
  return select(less(sums, count(base * base)),
                select(less(sums, count(base)), code(MaskTile::Hidden), code(MaskTile::Faint)),
                select(is_unchanged, code(MaskTile::Plain), code(MaskTile::Mixed)));
}

Value lay_out(Rewriter& rewriter, Value old, const Target& target) {
  if (!old.is(Op::Attention) || !is_half(old.dtype()) || old->inputs.size() < 4) return {};
  std::vector<Value> operands = rewriter.inputs_of(old);
  const Shape scores = operands[3].shape();
  if (!varies_along(operands[3], query_axis)) return {};
  if (const Value narrow = as_halves(operands[3], old.dtype())) operands[3] = narrow;
  std::vector<Value> masks;
  bool is_shared_by_heads = true;
  for (Value& operand : std::span(operands).subspan(3)) {
    is_shared_by_heads &= !varies_along(operand, head_axis);
    masks.push_back(without_repeats(operand));
    if (!varies_along(operand, query_axis)) continue;
    masks.back() = with_aligned_rows(masks.back(), target);
    operand = broadcast_to(masks.back(), scores);
  }
  // A bias for each head is seldom a mask, and looking it over would cost as much as applying it.
  const auto& attributes = old->get<AttentionAttributes>();
  const bool is_long = is_nonnegative(4 * MaskTile::size - scores[key_axis]) != true;
  if (is_shared_by_heads && is_long && is_nonnegative(256 - operands[0].size(3)) == true &&
      (!attributes.causal || attributes.future_bias <= MaskTile::faint_bias(old.dtype()))) {
    const Value tiles = classify_tiles(masks[0], masks.size() > 1 ? masks[1] : Value(), old.dtype());
    operands.push_back(broadcast_to(tiles, {scores[0], scores[1], tiles.size(2), tiles.size(3)}));
  }
  return rewriter.copy(old, std::move(operands));
}

}  // namespace

GraphPtr lay_out_masks(const Graph& graph, const Target& target) {
  return rewrite(graph, [&](Rewriter& rewriter, Value old) { return lay_out(rewriter, old, target); });
}

}  // namespace castiron
