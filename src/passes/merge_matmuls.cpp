#include <algorithm>
#include <map>

#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "passes/matching.hpp"
#include "passes/packing.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"
#include "passes/weights.hpp"

namespace castiron {
namespace {

struct Layer {
  Value product;
  Value bias;  // may be none
  Value result;
};

// Whether it is the same op as `like`, of the same operand, and by weights of the same format.
bool is_alike(Value product, Value like) {
  return product->op == like->op && product.dtype() == like.dtype() && product.input(0) == like.input(0) &&
         product->attributes == like->attributes && product->inputs.size() == like->inputs.size();
}

// A matmul that only views read. One that feeds arithmetic stays apart, to keep it as its epilogue.
std::optional<Layer> as_mergeable(Value product, const Uses& uses, int64_t most_elements) {
  if ((!product.is(Op::MatMul) && !is_packed_matmul(product->op)) || product.input(1).rank() != 2 ||
      !std::all_of(product->inputs.begin() + 1, product->inputs.end(), is_weight) ||
      product.input(1).count().constant() > most_elements) {
    return std::nullopt;
  }
  Layer layer{product, {}, product};
  if (uses.is_private(product)) {
    const Value user = uses.of(product)[0];
    const Value bias = other_operand(user, Function::Add, product);
    if (bias && is_channel_constant(bias)) layer = {product, bias, user};
  }
  const bool only_viewed =
      std::ranges::all_of(uses.of(layer.result), [](Value user) { return is_view(user->op); });
  return only_viewed && !uses.is_output(layer.result) ? std::optional(layer) : std::nullopt;
}

// No value if packed weights cannot be joined ahead of time, which their kernels need.
Value joint_product(Rewriter& rewriter, const std::vector<Layer>& layers) {
  const Value first = layers[0].product;
  const auto joined = [&](int operand, int axis) {
    std::vector<Value> parts;
    for (const Layer& layer : layers) parts.push_back(rewriter[layer.product.input(operand)]);
    return concat(parts, axis);
  };
  if (first.is(Op::MatMul)) return matmul(rewriter[first.input(0)], joined(1, 1));
  std::vector<Value> operands = {rewriter[first.input(0)]};
  for (int operand = 1; operand < std::ssize(first->inputs); ++operand) {
    const Value all = joined(operand, 0);
    const RecipePtr recipe = Packer(nullptr).recipe_for(all);
    if (!recipe || all.count().constant() > INT32_MAX / 2) return {};
    operands.push_back(weight(rewriter.graph(), recipe));
  }
  Shape shape = first.shape();
  shape.back() = operands[1].size(0);
  return rewriter.graph().add(first->op, std::move(operands), first->attributes, {first.dtype(), shape});
}

void merge(Rewriter& rewriter, const std::vector<Layer>& layers, std::map<int, Value>& replacements) {
  Value merged = joint_product(rewriter, layers);
  if (!merged) return;
  std::vector<Value> biases;
  Shape widths;
  for (const Layer& layer : layers) {
    widths.push_back(layer.product.size(-1));
    biases.push_back(layer.bias
                         ? channel_vector(rewriter[layer.bias])
                         : full(rewriter.graph(), Scalar::from_integer(merged.dtype(), 0), {widths.back()}));
  }
  if (std::ranges::any_of(layers, [](const Layer& layer) { return static_cast<bool>(layer.bias); })) {
    merged = merged + concat(biases, 0);
  }
  const std::vector<Value> parts = split(merged, merged.rank() - 1, widths);
  for (size_t i = 0; i < layers.size(); ++i) replacements[layers[i].result->id] = parts[i];
}

}  // namespace

GraphPtr merge_matmuls(const Graph& graph, int64_t most_elements) {
  std::map<int, Value> replacements;
  return rewrite(graph, [&](Rewriter& rewriter, Value old) {
    const auto own = as_mergeable(old, rewriter.uses(), most_elements);
    if (own && !replacements.contains(own->result->id)) {
      std::vector<Layer> layers;
      for (const Value sibling : rewriter.uses().of(old.input(0))) {
        const auto layer = as_mergeable(sibling, rewriter.uses(), most_elements);
        if (layer && is_alike(sibling, old)) layers.push_back(*layer);
      }
      if (layers.size() > 1) merge(rewriter, layers, replacements);
    }
    return replacements.contains(old->id) ? replacements[old->id] : Value();
  });
}

}  // namespace castiron
