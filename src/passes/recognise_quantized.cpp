// Every dialect spells dequantizing as (float(codes) - zero_point) * scale. A matmul or a convolution of two
// such operands is an integer product, scaled; a matmul by such weights alone reads them packed; and a
// max pool reads the codes.
#include <algorithm>
#include <cmath>

#include "builder/decompose.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantized_products.hpp"
#include "ir/indexing.hpp"
#include "passes/float8_patterns.hpp"
#include "passes/matching.hpp"
#include "passes/packing.hpp"
#include "passes/quantization.hpp"
#include "passes/rewrite.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

using Outcome = QuantizedLayers::Outcome;

// All three have the shape of the value that they stand for. The zero point is a float, or no value.
struct Dequantized {
  Value codes;
  Value zero_point;
  Value scale;
  // The codes are then the bits of float8_e4m3fn, as uint8, or else are cast from floats to that dtype.
  bool is_float8 = false;
};

Value viewed_as(Value view, Value x) {
  if (!x) return x;
  if (view.is(Op::Reshape)) return reshape(x, view.shape());
  if (view.is(Op::Transpose)) return transpose(x, view->get<Axes>());
  return x.graph().add(view->op, {x}, view->attributes, {x.dtype(), view.shape()});
}

Value byte_beneath(Value x) {
  while (x.is(Op::Cast) && bit_width(x.dtype()) > 8 && (is_float(x.dtype()) || bit_width(x.dtype()) > 16))
    x = x.input(0);
  return x.dtype() == DType::Int8 || x.dtype() == DType::UInt8 ? x : Value();
}

std::optional<Dequantized> as_dequantized(Value value, bool is_weight, int depth = 8) {
  if (depth == 0 || !is_float(value.dtype()) || value.dtype() == DType::Float64) return std::nullopt;
  if (value.is(Op::Cast)) return as_dequantized(value.input(0), is_weight, depth - 1);
  if (is_view(value->op) && !value.is(Op::Broadcast)) {
    const auto inner = as_dequantized(value.input(0), is_weight, depth - 1);
    if (!inner) return std::nullopt;
    return Dequantized{viewed_as(value, inner->codes), viewed_as(value, inner->zero_point),
                       viewed_as(value, inner->scale), inner->is_float8};
  }
  for (int side = 0; side < 2 && value.is(Function::Multiply); ++side) {
    const Value levels = value.input(side);
    const bool is_centred = levels.is(Function::Subtract);
    const Value uncentred = is_centred ? levels.input(0) : levels;
    Dequantized found{byte_beneath(uncentred), is_centred ? levels.input(1) : Value(), value.input(1 - side)};
    if (const Value bits = before_decoding_float8(uncentred)) {
      const Value real = is_weight ? Value() : before_encoding_float8(bits);
      found.codes = real ? cast(real, DType::Float8E4M3FN) : bits;
      found.is_float8 = true;
    }
    if (found.codes) return found;
  }
  return std::nullopt;
}

// Whether a static `x` is plainly one number throughout each run of so many along an axis.
bool repeats(Value x, int axis, int64_t run) {
  if (!x || run == 1) return true;
  Shape shape = x.shape();
  shape[axis] = ceil_div(shape[axis], run);
  Index index = index_variables(shape);
  const Dim within = Dim::variable(x.rank(), run);
  index[axis] = index[axis] * run + within;
  return !may_vary(x, index, within);
}

bool repeats(const Dequantized& x, int axis, int64_t run) {
  return repeats(x.scale, axis, run) && repeats(x.zero_point, axis, run);
}

// The part of a value that does not vary along any axis but the first, as a list.
Value by_output(Value x) {
  if (!x) return x;
  if (view_base(x).count() == 1) return reshape(view_base(x), {});
  for (int axis = 1; axis < x.rank(); ++axis) x = slice_exactly(x, axis, 0, 1);
  return reshape(x, {x.size(0)});
}

// Whether a float zero point is sure to be one of the codes.
bool is_code(Value zero_point, DType dtype) {
  if (!zero_point) return true;
  Value base = view_base(zero_point);
  while (base.is(Op::Cast) && base.dtype() != dtype) base = view_base(base.input(0));
  if (base.dtype() == dtype) return true;
  if (!base.is(Op::Constant)) return false;
  const auto& tensor = base->get<Tensor>();
  const double low = dtype == DType::Int8 ? -128 : 0;
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const double number = tensor.at(i).real();
    if (number != std::floor(number) || number < low || number > low + 255) return false;
  }
  return true;
}

Codes codes_of(const Dequantized& x) {
  return {x.codes, x.zero_point ? cast(by_output(x.zero_point), x.codes.dtype()) : Value()};
}

// The least code, if they are what lower_narrow_types makes of 4-bit integers.
std::optional<int> least_nibble(Value codes) {
  const auto applies = [](Value x, Function function, int64_t number) {
    const auto found = x.is(function) ? uniform_value(x.input(1)) : std::nullopt;
    return found && found->integer() == number;
  };
  Value bits = view_base(codes);
  const bool is_signed = bits.dtype() == DType::Int8 && applies(bits, Function::Subtract, 8) &&
                         applies(bits.input(0), Function::Xor, 8);
  if (is_signed) bits = bits.input(0).input(0);
  if (bits.is(Op::Cast)) bits = bits.input(0);
  return applies(bits, Function::And, 15) ? std::optional(is_signed ? -8 : 0) : std::nullopt;
}

// Whether each window is sure to see some of the input. One that saw none would give minus infinity.
bool has_no_empty_window(Value pool) {
  const auto& window = pool->get<Window>();
  for (int axis = 0; axis < std::ssize(window.size); ++axis) {
    const Dim last_start = (pool.size(axis + 1) - 1) * window.strides[axis] - window.padding[axis];
    if (window.dilations[axis] != 1 || is_nonnegative(window.size[axis] - 1 - window.padding[axis]) != true ||
        is_nonnegative(pool.input(0).size(axis + 1) - 1 - last_start) != true)
      return false;
  }
  return true;
}

// With one positive scale, the largest code stands for the largest value.
Value as_pool_of_codes(Value pool, Value input, const Target& target) {
  const bool is_max = pool->get<Window>().function == Function::Maximum && pool.dtype() == DType::Float32;
  const auto x = is_max ? as_dequantized(input, false) : std::nullopt;
  if (!x || x->is_float8 || x->scale.dtype() != DType::Float32 || !has_no_empty_window(pool)) return {};
  const double scale = number_in(x->scale).value_or(0);
  const std::optional<double> zero_point = x->zero_point ? number_in(x->zero_point) : 0.0;
  if (scale <= 0 || !std::isfinite(scale) || !zero_point) return {};
  const Value codes =
      input.graph().add(Op::Pool, {x->codes}, pool->attributes, {x->codes.dtype(), pool.shape()});
  return target.has_kernel(*codes) ? (cast(codes, DType::Float32) - *zero_point) * scale : Value();
}

class Recogniser {
 public:
  Recogniser(const Target& target, QuantizedLayers& layers) : packer_(&target), layers_(layers) {}

  Value replace(Rewriter& rewriter, Value old) {
    if (old.is(Op::IntegerMatMul) || old.is(Op::IntegerConv) || old.is(Op::QuantizedMatMul))
      return settled(rewriter.copy(old, rewriter.inputs_of(old)), old->origin);
    const bool is_layer = old.is(Op::Conv) || (old.is(Op::MatMul) && old.input(1).rank() == 2);
    if (!is_layer || is_constant(view_base(old.input(1)))) return {};
    const Value x = rewriter[old.input(0)];
    const Value given = rewriter[old.input(1)];
    const auto weights = as_dequantized(old.is(Op::Conv) ? given : transpose(given, {1, 0}), true);
    if (!weights || !packer_.recipe_for(given)) return {};
    if (const Value product = as_product_of_codes(old, x, *weights)) {
      layers_.note(old->origin, Outcome::Packed, "8-bit weights and activations");
      return product;
    }
    if (const Value product =
            old.is(Op::MatMul) && !weights->is_float8 ? as_packed_matmul(x, *weights) : Value()) {
      layers_.note(old->origin, Outcome::Packed, describe_weights(product));
      return product;
    }
    layers_.note(old->origin, Outcome::Expanded,
                 least_nibble(weights->codes) ? "4-bit weights" : "8-bit weights");
    return rewriter.copy(old, {x, packer_.folded(given)});
  }

 private:
  static std::string describe_weights(Value product) {
    while (!product.is(Op::QuantizedMatMul)) product = product.input(0);
    const auto& blocks = product->get<BlockAttributes>();
    return text("{}-bit weights{}", bit_width(blocks.codes),
                blocks.may_round ? ", and activations may be rounded" : "");
  }

  // For a product that a converter made.
  Value settled(Value product, const std::string& origin) {
    const bool is_integer_product = !product.is(Op::QuantizedMatMul);
    // A model of halves with packed weights is one for decoding.
    const bool gains = is_integer_product || is_half(product.dtype()) || packer_.is_never_slower(product);
    const Value packed = gains ? packer_.with_kernel(product) : Value();
    layers_.note(origin, packed ? Outcome::Packed : Outcome::Expanded,
                 is_integer_product ? "8-bit weights and activations" : describe_weights(product));
    return packed ? packed : is_integer_product ? decompose(product) : packer_.expanded(product);
  }

  Value as_product_of_codes(Value old, Value input, const Dequantized& weights) {
    const auto x = as_dequantized(input, false);
    const auto is_one_number = [](Value part) { return !part || view_base(part).count() == 1; };
    if (!x || !is_one_number(x->scale) || !is_one_number(x->zero_point) ||
        weights.codes.count().constant() / weights.codes.size(0).constant() > deepest_integer_sum)
      return {};
    for (int axis = 1; axis < weights.codes.rank(); ++axis) {
      if (!repeats(weights, axis, weights.codes.size(axis).constant())) return {};
    }
    const Value scale = widen(by_output(x->scale)) * widen(by_output(weights.scale));
    if (x->is_float8 || weights.is_float8) return float8_product(old, *x, weights, scale);
    if (!is_code(x->zero_point, x->codes.dtype()) || !is_code(weights.zero_point, weights.codes.dtype()))
      return {};
    return integer_product(old, codes_of(*x), codes_of(weights), scale);
  }

  Value float8_product(Value old, const Dequantized& x, const Dequantized& weights, Value scale) {
    const auto is_zero = [&](Value point) { return !point || packer_.holds_only(by_output(point), 0); };
    const bool suits = packer_.has_tensor_cores() && is_narrow(x.codes.dtype()) && weights.is_float8 &&
                       is_zero(x.zero_point) && is_zero(weights.zero_point);
    return suits ? packer_.scaled(old, {x.codes, {}}, weights.codes, scale) : Value();
  }

  Value integer_product(Value old, const Codes& x, const Codes& weights, Value scale) {
    const auto is_at = [&](Value zero_point, int code) {
      return zero_point ? packer_.holds_only(zero_point, code) : code == 0;
    };
    const bool is_signed = weights.values.dtype() == DType::Int8;
    if (packer_.has_tensor_cores() && is_at(weights.zero_point, is_signed ? 0 : 128) &&
        (!may_pad(old) || is_at(x.zero_point, 0))) {
      if (const Value product =
              packer_.scaled(old, x, is_signed ? weights.values : as_signed(weights.values), scale))
        return product;
    }
    const Value sums =
        packer_.with_kernel(old.is(Op::Conv) ? integer_conv(x, weights, old->get<Window>(), old.shape())
                                             : integer_matmul(x, weights));
    return sums ? cast(cast(sums, DType::Float32) * scale, old.dtype()) : Value();
  }

  Value as_packed_matmul(Value x, const Dequantized& weights) {
    const int64_t depth = weights.codes.size(1).constant();
    int64_t size = round_up(depth, 8);
    if (!repeats(weights, 1, depth)) {
      for (size = 1024; size >= 8 && (size >= depth || !repeats(weights, 1, size));) size /= 2;
    }
    if (size < 8) return {};
    const int64_t count = ceil_quotient(depth, size);
    const auto by_block = [&](Value part) { return widen(slice_exactly(part, 1, 0, count, size)); };
    const std::optional<int> nibble = least_nibble(weights.codes);
    const int least = nibble.value_or(weights.codes.dtype() == DType::Int8 ? -128 : 0);
    Value codes = cast(weights.codes, DType::UInt8) + -least;
    codes = pad(codes, {0, 0}, {0, count * size - depth}, scalar_like(codes, 0));
    BlockWeights packed{BlockAttributes{nibble ? DType::UInt4 : DType::UInt8, size},
                        nibble ? pack_nibbles(codes) : codes,
                        by_block(weights.scale),
                        {}};
    const std::optional<double> zero = weights.zero_point ? number_in(weights.zero_point) : 0.0;
    if (least == 0 || zero != 0) {
      packed.zero_points =
          zero ? broadcast_to(scalar_like(packed.scales, *zero - least), packed.scales.shape())
               : by_block(weights.zero_point) - least;
    }
    const Value product = quantized_matmul(x, packed);
    return packer_.is_never_slower(product) ? packer_.with_kernel(product) : Value();
  }

  Packer packer_;
  QuantizedLayers& layers_;
};

}  // namespace

GraphPtr recognise_quantized(const Graph& graph, const Target& target, QuantizedLayers& layers) {
  Recogniser recogniser(target, layers);
  return rewrite(graph, [&](Rewriter& rewriter, Value old) {
    return old.is(Op::Pool) ? as_pool_of_codes(old, rewriter[old.input(0)], target)
                            : recogniser.replace(rewriter, old);
  });
}

}  // namespace castiron
