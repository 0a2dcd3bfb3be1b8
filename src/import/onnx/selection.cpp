// Ops that choose elements by their values, and those that write elements at computed positions.
#include "import/staged/selection.hpp"

#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/scatter.hpp"
#include "builder/sort.hpp"
#include "import/onnx/converters.hpp"
#include "import/staged/nms.hpp"

namespace castiron::onnx {
namespace {

Value flattened(Value x) { return reshape(x, {x.count()}); }

// A scalar has no axes, and so no rows of positions.
Value nonzero_op(const Call& call) {
  if (call.input(0).rank() == 0)
    return full(call.graph(), Scalar::from_integer(DType::Int64, 0),
                {0, flat_nonzero(call, call.input(0)).size(0)});
  std::vector<Value> rows = nonzero(call, call.input(0));
  for (Value& row : rows) row = unsqueeze(row, {0});
  return concat(std::move(rows), 0);
}

Value compress(const Call& call) {
  const auto given = call.optional_attribute<int64_t>("axis");
  const Value x = given ? call.input(0) : flattened(call.input(0));
  const int axis = normalise_axis(given.value_or(0), x.rank());
  const Value condition = call.input(1);
  if (condition.rank() != 1) fail(Fault::Model, "the condition must be a vector, not {}", condition->type);
  return take(x, flat_nonzero(call, slice(condition, 0, 0, x.size(axis))), axis, {.checked = false});
}

std::vector<Value> unique(const Call& call) {
  const auto given = call.optional_attribute<int64_t>("axis");
  const Value x = given ? call.input(0) : flattened(call.input(0));
  const int axis = normalise_axis(given.value_or(0), x.rank());
  const Distinct found = distinct(call, move_axis(x, axis, 0), call.flag("sorted", true));
  return {move_axis(found.values, 0, axis), found.first_positions, found.inverse, found.counts};
}

// If `sorted` is 0 any order will do, and so this one does.
std::vector<Value> top_k(const Call& call) {
  const Value x = call.input(0);
  const Dim count =
      call.version() < 10 ? call.attribute<int64_t>("k") : only(symbolic_contents(call.input(1)), "K");
  const Sorted sorted =
      sort(x, normalise_axis(call.integer("axis", -1), x.rank()), call.flag("largest", true), count);
  return {sorted.values, sorted.positions};
}

Value non_max_suppression(const Call& call) {
  Value boxes = call.input(0);
  if (boxes.rank() != 3) fail(Fault::Model, "the boxes must have three axes, but are {}", boxes->type);
  if (call.flag("center_point_box")) {
    const std::vector<Value> parts = split(boxes, 2, {2, 2});
    boxes = concat({parts[0] - parts[1] * 0.5, parts[0] + parts[1] * 0.5}, 2);
  }
  const auto given = [&](size_t input) {
    const Value value = call.optional_input(input);
    return value && !is_empty(value) ? value : Value();
  };
  const Dim limit = given(2) ? only(symbolic_contents(given(2)), "max_output_boxes_per_class") : 0;
  return hard_nms(call, {boxes, call.input(1), limit, given(3) ? given(3) : scalar_like(boxes, 0), given(4)});
}

Combining combining_of(const Call& call) {
  return call.choice<Combining>("reduction", {{"none", std::nullopt},
                                              {"add", Function::Add},
                                              {"mul", Function::Multiply},
                                              {"max", Function::Maximum},
                                              {"min", Function::Minimum}});
}

// `scatter_into` takes the data, the updates, and how they combine. A mean counts the data's own element.
Value scattered(const Call& call, const std::function<Value(Value, Value, Combining)>& scatter_into) {
  const Value data = call.input(0);
  const Value updates = call.input(2);
  if (call.optional_attribute<std::string>("reduction") != "mean")
    return scatter_into(data, updates, combining_of(call));
  const bool is_whole = !is_float(data.dtype());
  const DType wide = !is_whole                       ? widened(data.dtype())
                     : data.dtype() == DType::UInt64 ? DType::UInt64
                                                     : DType::Int64;
  const auto ones = [&](Value like) {
    return full(call.graph(), Scalar::from_integer(wide, 1), like.shape());
  };
  return cast(binary(is_whole ? Function::FloorDivide : Function::Divide,
                     scatter_into(cast(data, wide), cast(updates, wide), Function::Add),
                     scatter_into(ones(data), ones(updates), Function::Add)),
              data.dtype());
}

Value scatter_elements(const Call& call) {
  const int axis = normalise_axis(call.integer("axis", 0), call.input(0).rank());
  return scattered(call, [&](Value data, Value updates, Combining combining) {
    return scatter_along_axis(data, call.input(1), updates, axis, combining);
  });
}

}  // namespace

void add_selection(Ops& ops) {
  ops.add("NonZero", all_dtypes, {}, nonzero_op);
  ops.add("Compress", all_dtypes, {"axis"}, compress);
  ops.add("Unique", all_dtypes, {"axis", "sorted"}, unique);
  ops.add("TopK", numbers, {"axis", "k", "largest", "sorted"}, top_k);
  ops.add("NonMaxSuppression", floats, {"center_point_box"}, non_max_suppression);
  ops.add("Scatter", all_dtypes, {"axis"}, scatter_elements);
  ops.add("ScatterElements", all_dtypes, {"axis", "reduction"}, scatter_elements);
  ops.add("ScatterND", all_dtypes, {"reduction"}, [](const Call& call) {
    return scattered(call, [&](Value data, Value updates, Combining combining) {
      return scatter_nd(data, call.input(1), updates, combining);
    });
  });
}

}  // namespace castiron::onnx
