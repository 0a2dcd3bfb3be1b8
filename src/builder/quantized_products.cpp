#include "builder/quantized_products.hpp"

#include <algorithm>
#include <utility>

#include "builder/gather.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantization.hpp"

namespace castiron {
namespace {

Value zero_point_of(const Codes& x) {
  if (!x.zero_point) return scalar_like(x.values, 0);
  return x.zero_point.count() == 1 ? reshape(x.zero_point, {}) : x.zero_point;
}

Value unless_zero(Value zero_point) {
  const auto number = uniform_value(zero_point);
  return number && number->integer() == 0 ? Value() : zero_point;
}

Value shifted(Function direction, Value x, int bits) { return binary(direction, x, scalar_like(x, bits)); }

// As float32, in any shape.
Value levels_of(Value codes, DType dtype) {
  if (dtype == DType::UInt8) return cast(codes, DType::Float32);
  if (dtype == DType::UInt4) {
    const Value pairs = unsqueeze(codes, {2});
    const Value low = binary(Function::And, pairs, scalar_like(pairs, 15));
    return cast(concat({low, shifted(Function::ShiftRight, pairs, 4)}, 2), DType::Float32);
  }
  return take(constant(codes.graph(), decoding_table(dtype)), codes, 0, {.checked = false});
}

// The window of one spatial axis, as that of an image of one line.
Window as_planar(Window window) {
  for (Extents* list : {&window.size, &window.strides, &window.dilations}) list->insert(list->begin(), 1);
  window.padding.insert(window.padding.begin(), 0);
  return window;
}

}  // namespace

Value integer_matmul(const Codes& a, const Codes& b) {
  if (a.values.rank() == 1) return squeeze(integer_matmul({unsqueeze(a.values, {0}), a.zero_point}, b), {0});
  const Value left = with_size(a.values, -1, b.values.size(1), "the left matrix");
  Shape shape = left.shape();
  shape.back() = 1;
  Value zero_point = zero_point_of(a);
  if (zero_point.rank() > 0) zero_point = broadcast_to(zero_point, shape);
  shape.back() = b.values.size(0);
  return emit(left.graph(), Op::IntegerMatMul, {left, b.values, zero_point, zero_point_of(b)}, {},
              {DType::Int32, shape});
}

Value integer_conv(const Codes& x, const Codes& filters, Window window, const Shape& shape) {
  if (shape.size() == 3) {
    return reshape(integer_conv({unsqueeze(x.values, {1}), x.zero_point},
                                {unsqueeze(filters.values, {1}), filters.zero_point},
                                as_planar(std::move(window)), {shape[0], 1, shape[1], shape[2]}),
                   shape);
  }
  window.is_exact = true;
  return emit(x.values.graph(), Op::IntegerConv,
              {x.values, filters.values, zero_point_of(x), zero_point_of(filters)}, std::move(window),
              {DType::Int32, shape});
}

Value scaled_product(Value x, Value weights, Value scales, Value offsets, const Window* window,
                     const Type& result) {
  if (window == nullptr) return emit(x.graph(), Op::ScaledMatMul, {x, weights, scales, offsets}, {}, result);
  const auto is_all = [](const auto& list, int number) {
    return std::ranges::count(list, number) == std::ssize(list);
  };
  if (window->groups == 1 && is_all(window->size, 1) && is_all(window->strides, 1) &&
      is_all(window->padding, 0) && std::equal(x.shape().begin(), x.shape().end() - 1, result.shape.begin()))
    return scaled_product(x, reshape(weights, {weights.size(0), x.size(-1)}), scales, offsets, nullptr,
                          result);
  if (x.rank() != 3) return emit(x.graph(), Op::ScaledConv, {x, weights, scales, offsets}, *window, result);
  const Shape& shape = result.shape;
  const Window planar = as_planar(*window);
  return reshape(scaled_product(unsqueeze(x, {1}), unsqueeze(weights, {1}), scales, offsets, &planar,
                                {result.dtype, {shape[0], 1, shape[1], shape[2]}}),
                 shape);
}

Value quantized_matmul(Value a, const BlockWeights& weights) {
  if (a.rank() == 1) return squeeze(quantized_matmul(unsqueeze(a, {0}), weights), {0});
  std::vector<Value> operands = {a, weights.codes, weights.scales};
  if (weights.zero_points) operands.push_back(weights.zero_points);
  Shape shape = a.shape();
  shape.back() = weights.codes.size(0);
  return emit(a.graph(), Op::QuantizedMatMul, std::move(operands), weights.blocks, {a.dtype(), shape});
}

Value quantized_matmul(Value a, BlockAttributes blocks, Value codes, Value low, Value high) {
  blocks.has_ends = true;
  return quantized_matmul(a, {blocks, codes, concat({unsqueeze(low, {2}), unsqueeze(high, {2})}, 2), {}});
}

NibbleGrid grid_between(Value low, Value high) {
  const Value step = (widen(high) - widen(low)) / 15;
  const Value scales = select(equal(step, scalar_like(step, 0)), scalar_like(step, 1), step);
  return {scales, -widen(low) / scales};
}

BlockWeights weights_of(Value quantized_matmul) {
  const std::vector<Value>& in = quantized_matmul->inputs;
  BlockAttributes blocks = quantized_matmul->get<BlockAttributes>();
  if (!std::exchange(blocks.has_ends, false)) return {blocks, in[1], in[2], in.size() > 3 ? in[3] : Value()};
  const auto end = [&](int which) { return squeeze(slice_exactly(in[2], 2, which, 1), {2}); };
  const auto [scales, zero_points] = grid_between(end(0), end(1));
  return {blocks, in[1], scales, zero_points};
}

Value expand(const BlockWeights& weights, const Dim& depth) {
  const auto& [blocks, codes, scales, zero_points] = weights;
  Value levels = reshape(levels_of(codes, blocks.codes), {scales.size(0), scales.size(1), blocks.size});
  if (zero_points) {
    levels = levels - unsqueeze(zero_points, {2});
  } else if (blocks.codes != DType::Float8E4M3FN) {
    levels = levels - (1 << (bit_width(blocks.codes) - 1));
  }
  const Value rows = reshape(levels * unsqueeze(scales, {2}), {scales.size(0), scales.size(1) * blocks.size});
  return slice_exactly(rows, 1, 0, depth);
}

Value pack_nibbles(Value codes) {
  const Dim pairs = floor_div(codes.size(1), 2);
  return binary(Function::Or, slice_exactly(codes, 1, 0, pairs, 2),
                shifted(Function::ShiftLeft, slice_exactly(codes, 1, 1, pairs, 2), 4));
}

Value decompose_integer_matmul(Value value) {
  const Value zero_point = unless_zero(value.input(3));
  return exact_matmul(centred(value.input(0), unless_zero(value.input(2))),
                      centred(transpose(value.input(1), {1, 0}), zero_point),
                      largest_sum(value.input(1), zero_point, 0), matmul);
}

// Padding stands for the zero point, so the operands are centred first.
Value decompose_integer_conv(Value value) {
  const Value zero_point = unless_zero(value.input(3));
  Shape along_filters(value.rank(), 1);
  along_filters[0] = value.input(3).count();
  const Value filters = centred(value.input(1), zero_point ? reshape(zero_point, along_filters) : Value());
  return exact_matmul(
      centred(value.input(0), unless_zero(value.input(2))), filters,
      largest_sum(value.input(1), zero_point, 0), [&](Value a, Value b) {
        return emit(a.graph(), Op::Conv, {a, b}, value->attributes, {a.dtype(), value.shape()});
      });
}

Value decompose_quantized_matmul(Value value) {
  const Value a = value.input(0);
  return matmul(a, transpose(cast(expand(weights_of(value), a.size(-1)), a.dtype()), {1, 0}));
}

Value decompose_scaled_product(Value value) {
  const Value x = cast(value.input(0), DType::Float32);
  const Value codes = value.input(1);
  const Value weights =
      is_narrow(value.input(0).dtype()) ? levels_of(codes, DType::Float8E4M3FN) : cast(codes, DType::Float32);
  const Value sums = value.is(Op::ScaledConv) ? emit(x.graph(), Op::Conv, {x, weights}, value->attributes,
                                                     {x.dtype(), value.shape()})
                                              : matmul(x, transpose(weights, {1, 0}));
  return sums * value.input(2) + value.input(3);
}

}  // namespace castiron
