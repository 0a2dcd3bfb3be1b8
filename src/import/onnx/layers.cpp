// Products, convolutions and pooling. ONNX puts channels first and the IR puts them last; the layout pass
// cancels the transposes between neighbouring layers.
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/product.hpp"
#include "builder/window.hpp"
#include "import/onnx/converters.hpp"

namespace castiron::onnx {
namespace {

enum class AutoPad : uint8_t { Explicit, Valid, SameUpper, SameLower };

Value channels_last(Value x) { return move_axis(x, 1, -1); }
Value channels_first(Value x) { return move_axis(x, -1, 1); }

AutoPad auto_pad_of(const Call& call) {
  return call.choice<AutoPad>("auto_pad", {{"NOTSET", AutoPad::Explicit},
                                           {"", AutoPad::Explicit},
                                           {"VALID", AutoPad::Valid},
                                           {"SAME_UPPER", AutoPad::SameUpper},
                                           {"SAME_LOWER", AutoPad::SameLower}});
}

Extents list_of(const Call& call, std::string_view name, size_t length, int64_t usual) {
  Extents list = call.optional_attribute<Extents>(name).value_or(Extents(length, usual));
  if (list.size() != length) fail(Fault::Model, "'{}' is {}, but must have {} elements", name, list, length);
  return list;
}

Sliding explicit_sliding(const Call& call, const Extents& size) {
  const auto axes = std::ssize(size);
  const Extents pads =
      auto_pad_of(call) == AutoPad::Explicit ? list_of(call, "pads", 2 * axes, 0) : Extents(2 * axes, 0);
  return {{size, list_of(call, "strides", axes, 1), list_of(call, "dilations", axes, 1),
           Shape(pads.begin(), pads.begin() + axes), call.integer("group", 1)},
          Shape(pads.begin() + axes, pads.end()),
          call.flag("ceil_mode") && auto_pad_of(call) == AutoPad::Explicit};
}

Sliding sliding_of(const Call& call, Value x, const Extents& size) {
  Sliding sliding = explicit_sliding(call, size);
  const AutoPad mode = auto_pad_of(call);
  if (mode >= AutoPad::SameUpper) pad_to_same(sliding, x, mode == AutoPad::SameUpper);
  return sliding;
}

Extents filter_size(const Call& call) {
  const Value filters = call.input(1);
  Extents size;
  for (int axis = 2; axis < filters.rank(); ++axis)
    size.push_back(call.graph().assumptions().specialise(filters.size(axis)));
  if (call.optional_attribute<Extents>("kernel_shape").value_or(size) != size) {
    fail(Fault::Model, "'kernel_shape' disagrees with the filters {}", filters->type);
  }
  return size;
}

Value add_bias(const Call& call, Value y) {
  const Value bias = call.optional_input(2);
  return channels_first(bias ? y + reshape(bias, {y.size(-1)}) : y);
}

Value conv(const Call& call) {
  const Value x = channels_last(call.input(0));
  return add_bias(call, convolve(x, channels_last(call.input(1)), sliding_of(call, x, filter_size(call))));
}

Value conv_transpose(const Call& call) {
  const Value x = channels_last(call.input(0));
  Sliding sliding = explicit_sliding(call, filter_size(call));
  Window& window = sliding.window;
  const int axes = static_cast<int>(window.size.size());
  if (x.rank() != axes + 2)
    fail(Fault::Model, "the filters {} do not fit {}", call.input(1)->type, call.input(0)->type);
  const Extents extra = list_of(call, "output_padding", axes, 0);
  const bool has_shape = call.optional_attribute<Extents>("output_shape").has_value();
  const AutoPad mode = auto_pad_of(call);
  for (int axis = 0; axis < axes; ++axis) {
    if (has_shape || mode >= AutoPad::SameUpper) {
      const Dim& size = x.size(axis + 1);
      const Dim wanted =
          has_shape ? list_of(call, "output_shape", axes, 0)[axis] : size * window.strides[axis];
      const Dim total = (size - 1) * window.strides[axis] + extra[axis] +
                        Dim(window.size[axis] - 1) * window.dilations[axis] + 1 - wanted;
      window.padding[axis] = floor_div(max(total, 0) + (mode == AutoPad::SameUpper ? 0 : 1), 2);
      sliding.padding_after[axis] = total - window.padding[axis];
    }
    sliding.padding_after[axis] = sliding.padding_after[axis] - extra[axis];
  }
  return add_bias(call, convolve_transposed(x, channels_last(call.input(1)), sliding));
}

Value pool(const Call& call, bool is_average) {
  const Value x = channels_last(call.input(0));
  const Sliding sliding = sliding_of(call, x, call.attribute<Extents>("kernel_shape"));
  return channels_first(is_average ? average_pool(x, sliding, call.flag("count_include_pad"))
                                   : max_pool(x, sliding));
}

Value gemm(const Call& call) {
  const auto operand = [&](size_t input, std::string_view transposed) {
    const Value x = call.input(input);
    if (x.rank() != 2) fail(Fault::Model, "expected a matrix, but found {}", x->type);
    return call.flag(transposed) ? transpose(x, {1, 0}) : x;
  };
  const Value y = matmul(operand(0, "transA"), operand(1, "transB")) * call.real("alpha", 1);
  const Value c = call.optional_input(2);
  const double beta = call.real("beta", 1);
  return c && beta != 0 ? y + broadcast_to(c * beta, y.shape()) : y;
}

}  // namespace

void add_layers(Ops& ops) {
  ops.add("MatMul", numbers, {}, [](const Call& call) { return matmul(call.input(0), call.input(1)); });
  ops.add("Gemm", floats, {"alpha", "beta", "transA", "transB"}, gemm);
  ops.add("Conv", floats, {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}, conv);
  ops.add(
      "ConvTranspose", floats,
      {"auto_pad", "dilations", "group", "kernel_shape", "output_padding", "output_shape", "pads", "strides"},
      conv_transpose);
  // storage_order bears only on the Indices output, which is refused.
  ops.add("MaxPool", numbers,
          {"auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "storage_order", "strides"},
          [](const Call& call) { return pool(call, false); });
  ops.add("AveragePool", floats,
          {"auto_pad", "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads", "strides"},
          [](const Call& call) { return pool(call, true); });
}

}  // namespace castiron::onnx
