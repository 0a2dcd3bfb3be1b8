#include "passes/packing.hpp"

#include <algorithm>
#include <utility>

#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantized_products.hpp"
#include "builder/reduction.hpp"
#include "ir/indexing.hpp"
#include "ir/limits.hpp"

namespace castiron {
namespace {

// How far the last window reaches beyond the image, along a spatial axis.
Dim padding_after(Value conv, int axis) {
  const auto& window = conv->get<Window>();
  return (conv.size(axis + 1) - 1) * window.strides[axis] + (window.size[axis] - 1) * window.dilations[axis] +
         1 - window.padding[axis] - conv.input(0).size(axis + 1);
}

// Of each output's weights.
Value totals_of(Value weights) {
  return reshape(sum(cast(weights, DType::Int32), axis_range(1, weights.rank())), {weights.size(0)});
}

}  // namespace

bool may_pad(Value layer) {
  const auto* window = std::get_if<Window>(&layer->attributes);
  for (int axis = 0; window != nullptr && axis < std::ssize(window->size); ++axis) {
    if (window->padding[axis] != 0 || is_nonnegative(-padding_after(layer, axis)) != true) return true;
  }
  return false;
}

Value as_signed(Value codes) {
  return cast(binary(Function::Xor, codes, scalar_like(codes, 128)), DType::Int8);
}

bool Packer::holds_only(Value x, int number) {
  x = folded(x);
  const std::optional<Tensor> values = is_constant(x) ? bake(x) : std::nullopt;
  for (int64_t i = 0; values && i < values->count(); ++i) {
    if (values->at(i).real() != number) return false;
  }
  return values.has_value();
}

RecipePtr Packer::recipe_for(Value value) { return recipe_for(value, 0); }

RecipePtr Packer::recipe_for(Value value, int depth) {
  if (const auto known = recipes_.find(value->id); known != recipes_.end()) return known->second;
  const bool is_checked = value.is(Op::Gather) && value->get<GatherAttributes>().checked;
  if (depth > limits::recipe_depth || has_symbols(*value) || is_checked || is_narrow(value.dtype()))
    return recipes_[value->id] = nullptr;
  if (is_constant(value)) return recipes_[value->id] = recipe_of(value);
  if (value->inputs.empty() || info(value->op).results > 1) return nullptr;
  std::vector<RecipePtr> operands;
  for (const Value input : value->inputs) {
    if (!operands.emplace_back(recipe_for(input, depth + 1))) return recipes_[value->id] = nullptr;
  }
  return recipes_[value->id] = make_recipe(value->op, std::move(operands), value->attributes, value->type);
}

Value Packer::folded(Value value) {
  const RecipePtr recipe = target_ != nullptr && !is_constant(value) ? recipe_for(value) : nullptr;
  if (!recipe) return value;
  made_.insert(&same_bytes(*recipe));
  return weight(value.graph(), recipe);
}

Value Packer::with_kernel(Value product) {
  if (target_ == nullptr) return product;
  if (product.is(Op::Reshape)) {
    const Value inner = with_kernel(product.input(0));
    return inner ? reshape(inner, product.shape()) : Value();
  }
  const bool is_integer_product = !product.is(Op::QuantizedMatMul);
  std::vector<Value> operands = product->inputs;
  for (size_t i = 1; i < (is_integer_product ? 2 : operands.size()); ++i) operands[i] = folded(operands[i]);
  if (!target_->has_half_matmuls()) operands[0] = widen(operands[0]);
  const DType dtype = is_integer_product ? product.dtype() : operands[0].dtype();
  const Value node =
      product.graph().add(product->op, operands, product->attributes, {dtype, product.shape()});
  if (target_->has_kernel(*node)) return cast(node, product.dtype());
  return is_integer_product ? without_zero_points(node) : Value();
}

// The weights become int8 around 0. The other zero point then adds a multiple of each output's sum of
// weights.
Value Packer::without_zero_points(Value product) {
  Value x = product.input(0);
  Value weights = product.input(1);
  const int middle = weights.dtype() == DType::UInt8 ? 128 : 0;
  const bool is_conv = product.is(Op::IntegerConv);
  if (!is_constant(weights)) return {};
  if (middle != 0) weights = folded(as_signed(weights));
  const auto multiplied = [&](Attributes attributes) {
    return x.graph().add(product->op, {x, weights, scalar_like(x, 0), scalar_like(weights, 0)},
                         std::move(attributes), product->type);
  };
  Value sums = multiplied(product->attributes);
  if (!target_->has_kernel(*sums)) return {};
  const bool is_symmetric = holds_only(product.input(3), middle);
  if (is_conv && !is_symmetric) return {};

  const auto whole = [](Value codes) { return cast(codes, DType::Int32); };
  const Value zero_point = product.input(2);
  if (!holds_only(zero_point, 0)) {
    // A kernel pads with zeros, so padding that stands for another code is stored.
    if (may_pad(product)) {
      Window window = product->get<Window>();
      Shape before(x.rank(), 0);
      Shape after = before;
      for (int axis = 0; axis < std::ssize(window.size); ++axis) {
        before[axis + 1] = std::exchange(window.padding[axis], 0);
        after[axis + 1] = padding_after(product, axis);
      }
      x = pad(x, before, after, zero_point);
      sums = multiplied(window);
    }
    sums = sums - folded(folded(totals_of(weights)) * whole(zero_point));
  }
  if (is_symmetric) return sums;
  return sums - sum(whole(x) - whole(zero_point), {x.rank() - 1}) * folded(whole(product.input(3)) - middle);
}

Value Packer::scaled(Value layer, const Codes& x, Value weights, Value scales) {
  // A constant would be folded on the host, which has no such product.
  if (!has_tensor_cores() || x.values.rank() < 2 || recipe_for(x.values) || uniform_value(x.values))
    return {};
  scales = broadcast_to(scales, {weights.size(0)});
  const Value offsets =
      x.zero_point ? -scales * cast(totals_of(weights), DType::Float32) * cast(x.zero_point, DType::Float32)
                   : broadcast_to(scalar_like(scales, 0), scales.shape());
  const Value product = scaled_product(x.values, weights, scales, offsets,
                                       std::get_if<Window>(&layer->attributes), layer->type);
  const Value node = view_base(product);
  std::vector<Value> operands = node->inputs;
  for (size_t i = 1; i < operands.size(); ++i) operands[i] = folded(operands[i]);
  if (!std::all_of(operands.begin() + 1, operands.end(), is_constant)) return {};
  const Value packed = node.graph().add(node->op, std::move(operands), node->attributes, node->type);
  return target_->has_kernel(*packed) ? reshape(packed, layer.shape()) : Value();
}

bool Packer::is_never_slower(Value product) const {
  constexpr int64_t few_rows = 4;
  return target_ == nullptr || !target_->has_half_matmuls() ||
         is_nonnegative(product.size(-1) * few_rows - product.count()) == true;
}

bool Packer::rounds_rows(Value x, const Shape& weights) const {
  if (!has_tensor_cores() || x.rank() < 2) return false;
  const Value codes = full(x.graph(), Scalar::from_integer(DType::Int8, 0), weights);
  return target_->has_kernel(*integer_matmul({cast(x, DType::Int8), {}}, {codes, {}}));
}

Value Packer::expanded(Value product) {
  const Value a = product.input(0);
  return matmul(a, transpose(folded(cast(expand(weights_of(product), a.size(-1)), a.dtype())), {1, 0}));
}

}  // namespace castiron
