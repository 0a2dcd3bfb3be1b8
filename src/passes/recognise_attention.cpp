#include <algorithm>
#include <cmath>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/product.hpp"
#include "ir/indexing.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

// Adding a number this low to a float32 score gives the number itself, so replacing and adding agree.
constexpr double absorbing = -1e30;
// A score lowered by this much has no weight beside an unmasked one, so a kernel may skip it.
constexpr double negligible = -6e4;

// Scores are kept where `keep` equals `when`, and get `fill` added elsewhere.
struct Mask {
  Value keep;
  bool when;
  double fill;
  Shape shape;  // of the scores where it is applied
};

// Walks back from the second product. Everything between the two must be private, or it would be needed
// anyway.
class Match {
 public:
  explicit Match(Rewriter& rewriter) : rewriter_(rewriter) {}

  Value build(Value result) {
    scores_shape_ = result.input(0).shape();
    const Value softmax = find_softmax(result.input(0));
    const Value first = softmax ? find_product(softmax.input(0)) : Value();
    if (!first || first.dtype() != result.dtype()) return {};
    const Value q = by_heads(unscaled(first.input(0)), first);
    const Value k = by_heads(unscaled(first.input(1)), first);
    const Value v = by_heads(rewriter_[result.input(1)], result);
    if (!std::isfinite(attending_.scale)) return {};
    const Value bias = build_bias();
    return reshape(attention(q, move_axis(k, 3, 2), v, bias, attending_), result.shape());
  }

 private:
  bool is_private(Value value) const { return rewriter_.uses().is_private(value); }

  // Steps over casts between floats, and reshapes that regroup the batch and the heads.
  Value skip_plumbing(Value value) {
    while (is_private(value) && !value->inputs.empty()) {
      const Value before = value.input(0);
      const bool regroups = value.is(Op::Reshape) && before.rank() >= 2 &&
                            before.size(-1) == value.size(-1) && before.size(-2) == value.size(-2);
      if (!regroups && !(value.is(Op::Cast) && widened(before.dtype()) == widened(value.dtype()))) break;
      if (before.rank() == 4) scores_shape_ = before.shape();
      value = before;
    }
    return value;
  }

  Value find_softmax(Value weights) {
    weights = skip_plumbing(weights);
    size_t expected_users = 1;
    if (weights.is(Op::Select) && is_private(weights) && weights.input(0).is(Function::IsNan) &&
        is_private(weights.input(0)) && weights.input(0).input(0) == weights.input(2) &&
        number_in(weights.input(1)) == 0) {
      attending_.zero_masked_rows = true;
      expected_users = 2;
      weights = weights.input(2);
    }
    const Uses& uses = rewriter_.uses();
    if (uses.of(weights).size() != expected_users || uses.is_output(weights)) return {};
    if (weights.is(Op::Cast) && is_private(weights.input(0))) weights = weights.input(0);
    const bool over_keys =
        weights.is(Op::Softmax) && weights->get<Reduction>().axes == Axes{weights.rank() - 1};
    return over_keys ? weights : Value();
  }

  static bool leads_to_product(Value value, int depth = 8) {
    if (value.is(Op::MatMul)) return true;
    if (depth == 0 || !(is_pointwise(value->op) || value.is(Op::Reshape))) return false;
    return std::ranges::any_of(value->inputs,
                               [&](Value input) { return leads_to_product(input, depth - 1); });
  }

  Value find_product(Value scores) {
    while (is_private(scores = skip_plumbing(scores))) {
      if (scores.is(Op::MatMul)) return scores;
      if (const auto scaled = as_scaled(scores)) {
        attending_.scale *= scaled->number;
        scores = scaled->value;
      } else if (scores.is(Function::Add) && !replaces_) {
        const int side = leads_to_product(scores.input(0)) ? 0 : 1;
        add_bias(scores.input(1 - side));
        scores = scores.input(side);
      } else if (const auto mask = as_mask(scores);
                 mask && mask->fill * attending_.scale <= absorbing && !replaces_) {
        replaces_ = true;
        masks_.push_back({mask->keep, mask->when, mask->fill * attending_.scale, mask->shape});
        scores = scores.input(mask->when ? 1 : 2);
      } else {
        break;
      }
    }
    return {};
  }

  // A selection between something and a very negative number.
  static std::optional<Mask> as_mask(Value value) {
    for (int side = 1; side <= 2 && value.is(Op::Select); ++side) {
      const auto fill = number_in(value.input(side));
      if (fill && *fill <= negligible) return Mask{value.input(0), side == 2, *fill, value.shape()};
    }
    return std::nullopt;
  }

  void add_bias(Value bias) {
    const Value small = before_broadcasting(bias);
    const auto mask = as_mask(small);
    if (mask && attending_.scale == 1 && number_in(small.input(mask->when ? 1 : 2)) == 0) {
      masks_.push_back({mask->keep, mask->when, mask->fill, bias.shape()});
    } else {
      biases_.push_back({bias, attending_.scale});
    }
  }

  // The new value for `old`, without a constant factor, which goes into the attention's scale.
  Value unscaled(Value old) {
    if (!is_private(old)) return rewriter_[old];
    if (is_view(old->op)) return rewriter_.copy(old, {unscaled(old.input(0))});
    const auto scaled = as_scaled(old);
    if (!scaled) return rewriter_[old];
    attending_.scale *= scaled->number;
    return unscaled(scaled->value);
  }

  Shape heads_shape(const Dim& rows, const Dim& columns) const {
    const Dim heads = scores_shape_.size() > 2 ? scores_shape_[scores_shape_.size() - 3] : 1;
    const size_t batch_axes = std::max<size_t>(scores_shape_.size(), 3) - 3;
    return {product(std::span(scores_shape_).first(batch_axes)), heads, rows, columns};
  }

  Value by_heads(Value operand, Value product_node) const {
    Shape batched = product_node.shape();
    std::copy(operand.shape().end() - 2, operand.shape().end(), batched.end() - 2);
    return reshape(broadcast_to(operand, batched), heads_shape(operand.size(-2), operand.size(-1)));
  }

  // Keeps the conditions of `keep` that are neither always true nor causal.
  void split_conditions(Value keep, const Shape& scores, bool may_be_causal, std::vector<Value>& kept) {
    keep = before_broadcasting(keep);
    if (keep.is(Function::And)) {
      for (const Value part : keep->inputs) split_conditions(part, scores, may_be_causal, kept);
      return;
    }
    const Index index = index_variables(keep.shape());
    if (element_as_dim(keep, index) == Dim(1)) return;
    const bool compares = keep.is(Function::LessEqual) || keep.is(Function::Less);
    if (may_be_causal && compares && !attending_.causal && keep.rank() >= 2 &&
        keep.size(-2) == scores[scores.size() - 2] && keep.size(-1) == scores.back()) {
      const auto key = element_as_dim(keep.input(0), index);
      const auto query = element_as_dim(keep.input(1), index);
      const Dim offset = key && query ? *query - *key - index[index.size() - 2] + index.back() : Dim();
      if (key && query && !offset.has_variables()) {
        attending_.causal = true;
        attending_.causal_offset = offset - (keep.is(Function::Less) ? 1 : 0);
        return;
      }
    }
    kept.push_back(rewriter_[keep]);
  }

  Value mask_bias(const Mask& mask) {
    Graph& graph = rewriter_.graph();
    std::vector<Value> conditions;
    if (mask.when) {
      // The future's bias replaces every other, so causality can be split only from a lone mask.
      split_conditions(mask.keep, mask.shape, masks_.size() == 1 && biases_.empty(), conditions);
      attending_.future_bias = mask.fill;
    } else {
      conditions.push_back(unary(Function::Not, rewriter_[mask.keep]));
    }
    if (conditions.empty()) return {};
    Value keep = conditions[0];
    for (size_t i = 1; i < conditions.size(); ++i) keep = binary(Function::And, keep, conditions[i]);
    return broadcast_to(
        select(keep, scalar(graph, DType::Float32, 0), scalar(graph, DType::Float32, mask.fill)), mask.shape);
  }

  Value build_bias() {
    Value total;
    const auto add = [&](Value bias) {
      if (!bias) return;
      bias = reshape(bias, heads_shape(bias.size(-2), bias.size(-1)));
      total = total ? total + bias : bias;
    };
    for (const Mask& mask : masks_) add(mask_bias(mask));
    for (const WithNumber& bias : biases_) add(cast(rewriter_[bias.value], DType::Float32) * bias.number);
    return total;
  }

  Rewriter& rewriter_;
  Attending attending_;
  Shape scores_shape_;
  bool replaces_ = false;  // a fill that replaces scores would also replace any bias beneath it
  std::vector<Mask> masks_;
  std::vector<WithNumber> biases_;
};

}  // namespace

GraphPtr recognise_attention(const Graph& graph) {
  return rewrite(graph, [](Rewriter& rewriter, Value old) {
    return old.is(Op::MatMul) && widened(old.dtype()) == DType::Float32 ? Match(rewriter).build(old)
                                                                        : Value();
  });
}

}  // namespace castiron
