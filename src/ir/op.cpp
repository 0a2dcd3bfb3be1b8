#include "ir/op.hpp"

#include <algorithm>
#include <iterator>

#include "ir/plugin.hpp"
#include "ir/printer.hpp"
#include "ir/recipe.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

std::string text_of(std::monostate /*none*/) { return ""; }
std::string text_of(Function function) { return to_string(function); }
std::string text_of(const Position& position) { return text("{}", position.value); }
std::string text_of(const PluginCallPtr& call) { return quote(call->op); }
std::string text_of(const Shape& dims) { return text("{}", dims); }
std::string text_of(const Axes& axes) { return text("{}", axes); }
std::string text_of(const GatherAttributes& lookup) { return lookup.checked ? "" : "unchecked"; }
std::string text_of(const SliceAttributes& slicing) {
  return text("from {} by {}", slicing.starts, slicing.steps);
}
std::string text_of(const ReduceAttributes& reduction) {
  return text("{} over {}", reduction.function, reduction.axes);
}
std::string text_of(const NormAttributes& norm) {
  return text("over {}, epsilon {:g}", norm.axes, norm.epsilon);
}

std::string text_of(const Tensor& tensor) {
  if (tensor.count() > 8) return "";
  std::vector<Scalar> elements;
  for (int64_t position = 0; position < tensor.count(); ++position) elements.push_back(tensor.at(position));
  return join(elements);
}

std::string text_of(const RecipePtr& recipe) {
  std::vector<std::string> names;
  for (const Weight* source : recipe->sources) {
    if (!source->names().empty()) names.push_back(quote(source->names().front()));
  }
  std::ranges::sort(names);
  return (names.empty() || recipe->weight ? "" : "from ") + join(names);
}

std::string text_of(const Window& window) {
  return text("{} over {}, strides {}, dilations {}, padding {}, groups {}{}", window.function, window.size,
              window.strides, window.dilations, window.padding, window.groups,
              window.is_exact ? ", exact" : "");
}

std::string text_of(const AttentionAttributes& attention) {
  return text("scale {:g}{}{}{}", attention.scale, attention.cap > 0 ? text(", cap {:g}", attention.cap) : "",
              attention.causal ? ", causal" : "",
              attention.zero_nan_rows      ? ", NaN rows give 0"
              : attention.zero_masked_rows ? ", masked rows give 0"
                                           : "");
}

std::string text_of(const RecurrentAttributes& layer) {
  return text("{} gates{}", layer.gates(),
              layer.reversed != 0 ? text(", reversed {:b}", layer.reversed) : "");
}

std::string text_of(const RoiAttributes& roi) {
  return text("{} of {} samples", roi.takes_maximum ? "maximum" : "mean",
              roi.samples > 0 ? text("{}", roi.samples) : "adaptive");
}

std::string text_of(const SegmentAttributes& segments) {
  return text("{}{}", segments.function, segments.is_sorted ? ", sorted" : "");
}

std::string text_of(const BlockAttributes& blocks) {
  return text("{} in blocks of {}{}{}", blocks.codes, blocks.size, blocks.may_round ? ", may round" : "",
              blocks.has_ends ? ", by their ends" : "");
}

// Whether each axis of the result is what `expected` makes of the axis and the operand's size there.
template <class Rule>
bool each_axis(const Node& node, Value operand, const Rule& expected) {
  if (operand.shape().size() != node.type.shape.size()) return false;
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (!expected(axis, operand.size(axis), node.type.shape[axis])) return false;
  }
  return true;
}

bool is_well_typed_pointwise(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  if (!std::ranges::all_of(in, [&](Value input) { return input.shape() == node.type.shape; })) return false;
  if (node.op == Op::Cast) return in.size() == 1;
  if (node.op == Op::Select) {
    return in.size() == 3 && in[0].dtype() == DType::Bool && in[1]->type == node.type &&
           in[2]->type == node.type;
  }
  const FunctionInfo& function = info(node.get<Function>());
  return std::ssize(in) == function.arity && function.arity == (node.op == Op::Unary ? 1 : 2) &&
         function.accepts.contains(in[0].dtype()) && in.back().dtype() == in[0].dtype() &&
         node.type.dtype == result_dtype(function.function, in[0].dtype());
}

bool is_well_typed_matmul(const Node& node) {
  const Value a = node.inputs[0];
  const Value b = node.inputs[1];
  if (a.rank() < 2 || b.rank() < 2 || a.dtype() != b.dtype() || a.size(-1) != b.size(-2)) return false;
  if (b.rank() > 2 &&
      !std::equal(a.shape().begin(), a.shape().end() - 2, b.shape().begin(), b.shape().end() - 2)) {
    return false;
  }
  Shape shape = a.shape();
  shape.back() = b.size(-1);
  return shape == node.type.shape;
}

bool is_well_typed_window(const Node& node) {
  const Value x = node.inputs[0];
  const Shape& shape = node.type.shape;
  const auto& window = node.get<Window>();
  const size_t axes = window.size.size();
  if (x.shape().size() != axes + 2 || shape.size() != axes + 2 || shape[0] != x.size(0) ||
      window.strides.size() != axes || window.dilations.size() != axes || window.padding.size() != axes) {
    return false;
  }
  if (node.op == Op::Pool) return shape.back() == x.size(-1);
  const Value filters = node.inputs[1];
  return (filters.dtype() == x.dtype() || node.op != Op::Conv) && filters.rank() == x.rank() &&
         shape.back() == filters.size(0) && x.size(-1) == filters.size(-1) * window.groups;
}

bool is_well_typed_attention(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  if (in.size() < 3 || !std::ranges::all_of(in, [](Value input) { return input.rank() == 4; })) return false;
  const Shape& q = in[0].shape();
  const Dim& keys = in[1].size(2);
  const bool has_tiles = in.size() > 4 && in.back().dtype() == DType::UInt8;
  if (has_tiles &&
      in.back().shape() != Shape{q[0], q[1], ceil_div(q[2], MaskTile::size), ceil_div(keys, MaskTile::size)})
    return false;
  return in[1]->type == Type{node.type.dtype, {q[0], q[1], keys, q[3]}} &&
         in[2]->type == Type{node.type.dtype, {q[0], q[1], keys, in[2].size(3)}} &&
         node.type.shape == Shape{q[0], q[1], q[2], in[2].size(3)} &&
         (in.size() <= 3 || (in[3].shape() == Shape{q[0], q[1], q[2], keys} &&
                             (in[3].dtype() == DType::Float32 || in[3].dtype() == node.type.dtype))) &&
         (in.size() <= (has_tiles ? 5 : 4) || in[4]->type == Type{DType::Bool, in[3].shape()});
}

bool is_well_typed_constant(const Node& node) {
  return node.type == Type{node.get<Tensor>().dtype(), to_shape(node.get<Tensor>().shape())};
}

bool is_well_typed_sizes(const Node& node) {
  return is_integer(node.type.dtype) && product(node.type.shape) == std::ssize(node.get<Shape>());
}

bool is_well_typed_iota(const Node& node) {
  return node.type.dtype == DType::Int64 && node.get<Position>().value < std::ssize(node.type.shape);
}

bool is_well_typed_reshape(const Node& node) {
  return is_zero(node.inputs[0].count() - product(node.type.shape)) != false;
}

bool is_well_typed_transpose(const Node& node) {
  const auto& axes = node.get<Axes>();
  return each_axis(node, node.inputs[0], [&](int axis, const Dim&, const Dim& size) {
    return size == node.inputs[0].size(axes[axis]) && std::ranges::count(axes, axis) == 1;
  });
}

bool is_well_typed_broadcast(const Node& node) {
  return each_axis(node, node.inputs[0],
                   [](int, const Dim& from, const Dim& to) { return from == to || from == 1; });
}

bool is_well_typed_slice(const Node& node) {
  const size_t rank = node.type.shape.size();
  return node.inputs[0].shape().size() == rank && node.get<SliceAttributes>().starts.size() == rank;
}

bool is_well_typed_pad(const Node& node) {
  return node.inputs[1]->type == Type{node.type.dtype, {}} &&
         node.get<Shape>().size() == node.type.shape.size();
}

bool is_well_typed_concat(const Node& node) {
  return std::ranges::all_of(node.inputs, [&](Value part) {
    return part.dtype() == node.type.dtype &&
           each_axis(node, part, [&](int axis, const Dim& from, const Dim& to) {
             return axis == node.get<Position>().value || from == to;
           });
  });
}

bool is_well_typed_gather(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  return std::ssize(in) == in[0].rank() + 1 && std::all_of(in.begin() + 1, in.end(), [&](Value index) {
           return is_integer(index.dtype()) && index.shape() == node.type.shape;
         });
}

bool is_well_typed_reduce(const Node& node) {
  return each_axis(node, node.inputs[0], [&](int axis, const Dim& from, const Dim& to) {
    return to == (std::ranges::count(node.get<ReduceAttributes>().axes, axis) > 0 ? Dim(1) : from);
  });
}

bool is_well_typed_bitcast(const Node& node) {
  return node.inputs[0].shape() == node.type.shape &&
         bit_width(node.inputs[0].dtype()) == bit_width(node.type.dtype);
}

bool is_well_typed_result(const Node& node) {
  const int position = node.get<Position>().value;
  return position > 0 && position < info(node.inputs[0]->op).results;
}

bool can_combine(DType dtype) { return numbers.contains(dtype) && !is_half(dtype); }

bool is_well_typed_scan(const Node& node) {
  return node.type.shape.size() == 3 && node.inputs[0]->type == node.type && can_combine(node.type.dtype);
}

bool is_well_typed_sort(const Node& node) {
  const Value keys = node.inputs[0];
  const DTypeSet dtypes =
      node.op == Op::TopK ? DTypeSet::of(DType::Float32) : DTypeSet::of(DType::Int32, DType::Int64);
  return keys.rank() == 2 && dtypes.contains(keys.dtype()) && node.type.dtype == DType::Int64 &&
         node.type.shape.size() == 2 && node.type.shape[0] == keys.size(0);
}

bool is_well_typed_scatter(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  return in[0].rank() == 2 && in[0]->type == node.type &&
         (!std::holds_alternative<Function>(node.attributes) || can_combine(node.type.dtype)) &&
         in[1]->type == Type{DType::Int64, {in[2].size(0)}} &&
         in[2]->type == Type{node.type.dtype, {in[1].size(0), in[0].size(1)}};
}

bool is_well_typed_recurrent(const Node& node) {
  const auto& layer = node.get<RecurrentAttributes>();
  const std::vector<Value>& in = node.inputs;
  const auto& [dtype, shape] = node.type;
  if (in.size() < layer.lengths_operand() || shape.size() != 4 || widened(dtype) != DType::Float32)
    return false;
  const bool is_lstm = layer.cell == RecurrentAttributes::Cell::Lstm;
  const Shape state(shape.begin() + 1, shape.end());
  const Dim width = shape[3] * layer.gates();
  return shape[2].is_constant() && shape[3].is_constant() &&
         in[0].shape() == Shape{shape[0] - (is_lstm ? 1 : 0), shape[1], shape[2], width} &&
         in[1]->type == Type{dtype, {shape[2], width, shape[3]}} && in[2]->type == Type{dtype, state} &&
         in[3]->type == Type{DType::Float32, {shape[2], width}} &&
         (!is_lstm || in[4]->type == Type{DType::Float32, state}) &&
         (in.size() == layer.lengths_operand() || in.back()->type == Type{DType::Int64, {shape[1]}});
}

bool is_well_typed_nms(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  const auto& [dtype, shape] = node.type;
  if (in.size() < 3 || in.size() > 4 || in[0].rank() != 3 || shape.size() != 2) return false;
  const Dim& count = in[0].size(1);
  return dtype == DType::Int32 && in[0]->type == Type{DType::Float32, {in[0].size(0), count, 4}} &&
         in[1]->type == Type{DType::Int32, {shape[0], count}} && in[2]->type == Type{DType::Float32, {1}} &&
         (in.size() == 3 || in[3]->type == Type{DType::Int64, {in[0].size(0), count}});
}

bool is_well_typed_roi_align(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  const auto& [dtype, shape] = node.type;
  return in.size() == 3 && is_float(dtype) && shape.size() == 4 && in[0].rank() == 4 &&
         in[0].size(3) == shape[3] && in[1]->type == Type{widened(dtype), {shape[0], 4}} &&
         in[2]->type == Type{DType::Int64, {shape[0]}};
}

// The table may be narrower than the result, and weights are as wide as the totals.
bool is_well_typed_segment_reduce(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  const auto& [dtype, shape] = node.type;
  if (in.size() < 3 || shape.size() != 2 || in[1].rank() != 1 || in[2].rank() != 2) return false;
  return numbers.contains(dtype) && (in[0].shape() == shape || in[0].shape() == Shape{1, 1}) &&
         in[1].dtype() == DType::Int64 && in[2].size(1) == shape[1] &&
         widened(in[2].dtype()) == widened(dtype) &&
         (in.size() > 3 ? in[3]->type == in[1]->type : in[2].size(0) == in[1].size(0)) &&
         (in.size() <= 4 || in[4]->type == Type{widened(dtype), in[1].shape()});
}

Shape with_last(Shape shape, const Dim& size) {
  shape.back() = size;
  return shape;
}

bool is_well_typed_integer_product(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  if (in.size() != 4 || node.type.dtype != DType::Int32 || in[0].rank() == 0) return false;
  for (int side = 0; side < 2; ++side) {
    if (!DTypeSet::of(DType::Int8, DType::UInt8).contains(in[side].dtype()) ||
        in[side + 2].dtype() != in[side].dtype())
      return false;
  }
  if (in[3].rank() > 0 && in[3].shape() != Shape{in[1].size(0)}) return false;
  if (node.op == Op::IntegerConv) return in[2].rank() == 0 && is_well_typed_window(node);
  return in[1].shape() == Shape{node.type.shape.back(), in[0].size(-1)} &&
         node.type.shape == with_last(in[0].shape(), in[1].size(0)) &&
         (in[2].rank() == 0 || in[2].shape() == with_last(in[0].shape(), 1));
}

bool is_well_typed_quantized_matmul(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  const auto& blocks = node.get<BlockAttributes>();
  if (in.size() < 3 || in[0].rank() == 0 || blocks.size < 8 || blocks.size % 8 != 0) return false;
  const Dim& columns = in[1].size(0);
  const Dim count = ceil_div(in[0].size(-1), blocks.size);
  if (blocks.has_ends && (blocks.codes != DType::UInt4 || in.size() > 3)) return false;
  const Type scales =
      blocks.has_ends ? Type{DType::BFloat16, {columns, count, 2}} : Type{DType::Float32, {columns, count}};
  return widened(node.type.dtype) == DType::Float32 && node.type.shape == with_last(in[0].shape(), columns) &&
         in[1]->type == Type{DType::UInt8, {columns, count * (blocks.size / 8 * bit_width(blocks.codes))}} &&
         in[2]->type == scales && in.back()->type == scales;
}

bool is_well_typed_scaled_product(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  if (in.size() != 4 || widened(node.type.dtype) != DType::Float32 || in[0].rank() == 0) return false;
  const bool is_float8 = in[0].dtype() == DType::Float8E4M3FN;
  if ((!is_float8 && !DTypeSet::of(DType::Int8, DType::UInt8).contains(in[0].dtype())) ||
      in[1].dtype() != (is_float8 ? DType::UInt8 : DType::Int8) ||
      in[2]->type != Type{DType::Float32, {in[1].size(0)}} || in[3]->type != in[2]->type)
    return false;
  if (node.op == Op::ScaledConv) return is_well_typed_window(node);
  return in[1].shape() == Shape{node.type.shape.back(), in[0].size(-1)} &&
         node.type.shape == with_last(in[0].shape(), in[1].size(0));
}

bool is_well_typed_grouped_matmul(const Node& node) {
  const std::vector<Value>& in = node.inputs;
  return in.size() == 3 && in[0].rank() == 2 && in[1].rank() == 3 && in[1].dtype() == node.type.dtype &&
         in[1].size(2) == in[0].size(1) && in[2]->type == Type{DType::Int64, {in[1].size(0)}} &&
         node.type.shape == Shape{in[0].size(0), in[1].size(1)};
}

bool is_well_typed_fourier(const Node& node) {
  const Shape& signal = node.inputs[0].shape();
  const Shape& spectrum = node.type.shape;
  const auto has_parts = [](const Shape& shape) { return shape.back() == 1 || shape.back() == 2; };
  return is_float(node.type.dtype) && node.get<Shape>().size() == 2 && signal.size() >= 2 &&
         signal.size() == spectrum.size() && std::equal(signal.begin(), signal.end() - 2, spectrum.begin()) &&
         has_parts(signal) && has_parts(spectrum);
}

bool keeps_float_type(const Node& node) {
  return is_float(node.type.dtype) && node.inputs[0]->type == node.type;
}

constexpr auto of_operand = OpInfo::ResultType::OfFirstOperand;
constexpr auto own = OpInfo::ResultType::Own;

}  // namespace

constexpr OpInfo op_table[] = {
    {Op::Input, "input", OpClass::Source, own, [](const Node&) { return true; }},
    {Op::Constant, "constant", OpClass::Source, own, is_well_typed_constant},
    {Op::Weight, "weight", OpClass::Source, own,
     [](const Node& node) { return node.type == node.get<RecipePtr>()->type; }},
    {Op::Sizes, "sizes", OpClass::Source, own, is_well_typed_sizes},
    {Op::Empty, "empty", OpClass::Source, own,
     [](const Node& node) { return product(node.type.shape) == 0; }},
    {Op::Iota, "iota", OpClass::Source, own, is_well_typed_iota},
    {Op::Unary, "unary", OpClass::Pointwise, own, is_well_typed_pointwise},
    {Op::Binary, "binary", OpClass::Pointwise, own, is_well_typed_pointwise},
    {Op::Select, "select", OpClass::Pointwise, own, is_well_typed_pointwise},
    {Op::Cast, "cast", OpClass::Pointwise, own, is_well_typed_pointwise},
    {Op::Reshape, "reshape", OpClass::View, of_operand, is_well_typed_reshape},
    {Op::Transpose, "transpose", OpClass::View, of_operand, is_well_typed_transpose},
    {Op::Broadcast, "broadcast", OpClass::View, of_operand, is_well_typed_broadcast},
    {Op::Slice, "slice", OpClass::View, of_operand, is_well_typed_slice},
    {Op::Pad, "pad", OpClass::Fusible, of_operand, is_well_typed_pad},
    {Op::Concat, "concat", OpClass::Fusible, of_operand, is_well_typed_concat},
    {Op::Gather, "gather", OpClass::Fusible, of_operand, is_well_typed_gather},
    {Op::Reduce, "reduce", OpClass::Fusible, of_operand, is_well_typed_reduce},
    {Op::Bitcast, "bitcast", OpClass::Fusible, own, is_well_typed_bitcast},
    {Op::Sequence, "sequence", OpClass::Handle, own,
     [](const Node& node) {
       return node.type == Type{DType::Opaque, {}};
     }},
    {Op::Result, "result", OpClass::Handle, own, is_well_typed_result},
    {Op::Plugin, "plugin", OpClass::External, own, [](const Node& node) { return !node.type.shape.empty(); },
     PluginCall::most_results},
    {Op::Scan, "scan", OpClass::Ordered, of_operand, is_well_typed_scan},
    {Op::Sort, "sort", OpClass::Ordered, own, is_well_typed_sort},
    {Op::Scatter, "scatter", OpClass::Ordered, of_operand, is_well_typed_scatter},
    {Op::Recurrent, "recurrent", OpClass::Ordered, of_operand, is_well_typed_recurrent},
    {Op::RoiAlign, "roi_align", OpClass::Ordered, of_operand, is_well_typed_roi_align},
    {Op::Nms, "nms", OpClass::Ordered, own, is_well_typed_nms},
    {Op::MatMul, "matmul", OpClass::Primitive, of_operand, is_well_typed_matmul},
    {Op::Conv, "conv", OpClass::Primitive, of_operand, is_well_typed_window},
    {Op::Pool, "pool", OpClass::Primitive, of_operand, is_well_typed_window},
    {Op::Softmax, "softmax", OpClass::Composite, of_operand, keeps_float_type},
    {Op::LayerNorm, "layer_norm", OpClass::Composite, of_operand, keeps_float_type},
    {Op::RmsNorm, "rms_norm", OpClass::Composite, of_operand, keeps_float_type},
    {Op::TopK, "top_k", OpClass::Composite, own, is_well_typed_sort},
    {Op::Attention, "attention", OpClass::Composite, of_operand, is_well_typed_attention},
    {Op::SegmentReduce, "segment_reduce", OpClass::Composite, of_operand, is_well_typed_segment_reduce},
    {Op::IntegerMatMul, "integer_matmul", OpClass::Composite, own, is_well_typed_integer_product},
    {Op::IntegerConv, "integer_conv", OpClass::Composite, own, is_well_typed_integer_product},
    {Op::QuantizedMatMul, "quantized_matmul", OpClass::Composite, of_operand, is_well_typed_quantized_matmul},
    {Op::ScaledMatMul, "scaled_matmul", OpClass::Composite, own, is_well_typed_scaled_product},
    {Op::ScaledConv, "scaled_conv", OpClass::Composite, own, is_well_typed_scaled_product},
    {Op::GroupedMatMul, "grouped_matmul", OpClass::Composite, of_operand, is_well_typed_grouped_matmul},
    {Op::Fourier, "fourier", OpClass::Composite, of_operand, is_well_typed_fourier},
};

static_assert(std::ranges::all_of(op_table,
                                  [](const OpInfo& row) {
                                    return &row == op_table + static_cast<int>(row.op);
                                  }),
              "the rows must follow the enum");

std::string describe(const Attributes& attributes) {
  return std::visit([](const auto& held) { return text_of(held); }, attributes);
}

bool has_symbols(const Attributes& attributes) {
  if (const auto* dims = std::get_if<Shape>(&attributes)) return !static_extents(*dims);
  if (const auto* slice = std::get_if<SliceAttributes>(&attributes)) return !static_extents(slice->starts);
  if (const auto* window = std::get_if<Window>(&attributes)) return !static_extents(window->padding);
  const auto* attention = std::get_if<AttentionAttributes>(&attributes);
  return attention != nullptr && !attention->causal_offset.is_constant();
}

void verify(const Node& node) {
  ensure(static_cast<size_t>(node.op) < std::size(op_table), "an op has no row in op_table");
  const OpInfo& row = info(node.op);
  const std::vector<Value>& in = node.inputs;
  const bool is_connected =
      std::ranges::all_of(in, [&](Value input) { return input && &input.graph() == node.graph; });
  // Only a source is ever empty, and only it or a sequence can do without operands.
  const bool is_whole = row.kind == OpClass::Source || node.op == Op::Sequence ||
                        (!in.empty() && std::ranges::count(node.type.shape, Dim(0)) == 0);
  if (is_connected && is_whole && (row.result_type == own || in[0].dtype() == node.type.dtype) &&
      row.is_well_typed(node))
    return;
  std::vector<std::string> operands;
  for (const Value input : in) operands.push_back(input ? to_string(input->type) : "nothing");
  internal_error(text("ill-typed node {} {} of {}", operation_text(node), node.type, operands));
}

}  // namespace castiron
