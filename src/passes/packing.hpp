// What the passes that form quantized products share.
#pragma once

#include <map>
#include <set>

#include "builder/quantized_products.hpp"
#include "ir/recipe.hpp"
#include "ir/target.hpp"

namespace castiron {

// Deeper sums of the products of bytes could pass the range of int32.
inline constexpr int64_t deepest_integer_sum = 1 << 15;

// Whether it is a convolution of which some window may reach beyond the image.
bool may_pad(Value layer);
// uint8 codes around 128, as int8 around 0.
Value as_signed(Value codes);

// Folds the weights of one graph's quantized products. Unlike fold_constants it has no budget, since rounding
// takes many steps and a kernel cannot do without its result.
class Packer {
 public:
  // With no target, products stay as they are built, for an interpreter.
  explicit Packer(const Target* target) : target_(target) {}

  // Null unless the value is computed from constants alone.
  RecipePtr recipe_for(Value value);
  Value folded(Value value);
  bool has_folded(const Recipe& recipe) const { return made_.contains(&same_bytes(recipe)); }

  // The product, which may be reshaped, on folded weights; or no value, if the target has no kernel for that.
  Value with_kernel(Value product);
  // A float matmul or convolution, like `layer`, as a scaled product of codes; or no value, if the target has
  // no kernel for that, or a scale is not constant. `weights` are int8 or the bits of float8, with the
  // outputs first, and `scales` are those of the sums. A convolution that pads must have no zero point.
  Value scaled(Value layer, const Codes& x, Value weights, Value scales);
  // Whether a QuantizedMatMul is sure to be no slower than its float form. Beside tensor cores, packed
  // weights gain only with few rows; with more they cost a pass that expands them.
  bool is_never_slower(Value product) const;
  // Whether the target multiplies halves on tensor cores, which 8-bit operands outrun only in large layers.
  bool has_tensor_cores() const { return target_ != nullptr && target_->has_half_matmuls(); }
  // Whether it has tensor cores for the codes of `x` and of weights of this shape.
  bool rounds_rows(Value x, const Shape& weights) const;
  // A QuantizedMatMul as the MatMul of its weights' values, which are computed once.
  Value expanded(Value product);
  // Whether it is a constant, all of whose elements are that number.
  bool holds_only(Value x, int number);

 private:
  RecipePtr recipe_for(Value value, int depth);
  // An integer product for a kernel that knows no zero points; no value if there is none.
  Value without_zero_points(Value product);

  const Target* target_;
  std::map<int, RecipePtr> recipes_;
  std::set<const Recipe*> made_;
};

}  // namespace castiron
