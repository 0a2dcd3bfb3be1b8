#include "builder/movement.hpp"

#include <algorithm>

#include "builder/gather.hpp"
#include "builder/pointwise.hpp"
#include "import/aten/converters.hpp"
#include "ir/indexing.hpp"

namespace castiron::aten {
namespace {

Value expand(const Arguments& arguments) {
  const Value x = arguments.self();
  Shape shape = arguments.sizes("size");
  const int added = static_cast<int>(shape.size()) - x.rank();
  for (int axis = std::max(added, 0); axis < std::ssize(shape); ++axis) {
    if (shape[axis] == -1) shape[axis] = x.size(axis - added);
  }
  return broadcast_to(x, shape);
}

// Whether a free size was 1 at export shows only in the recorded rank, on which the rest of the program
// rests.
Value squeeze_ones(const Arguments& arguments, const Extents& listed) {
  const Value x = arguments.self();
  if (x.rank() == 0) return x;
  const Axes candidates = normalise_axes(listed, x.rank());
  const auto ones = std::ranges::count_if(candidates, [&](int axis) { return x.size(axis) == 1; });
  const int64_t dropped = x.rank() - arguments.recorded_rank();
  Assumptions& assumptions = x.graph().assumptions();
  Axes axes;
  for (const int axis : candidates) {
    const Condition is_one = same(x.size(axis), 1);
    if (dropped == std::ssize(candidates) || x.size(axis) == 1 ||
        (ones < dropped && assumptions.decide(is_one, std::nullopt))) {
      axes.push_back(axis);
    } else if (ones == dropped) {
      assumptions.require(is_one.negated(), [&] {
        return text("the program was exported for a squeeze that keeps axis {} of {}", axis, x.shape());
      });
    }
  }
  if (ones > dropped)
    fail(Fault::Input, "the program was exported for a squeeze that keeps more of {}", x.shape());
  return squeeze(x, axes);
}

Value slice_of(const Arguments& arguments) {
  return slice(as_row(arguments.self()), arguments.axis(),
               arguments.has("start") ? arguments.size("start") : 0,
               arguments.has("end") ? arguments.size("end") : INT64_MAX, arguments.integer("step"));
}

Value concatenate(const Arguments& arguments) {
  std::vector<Value> parts = arguments.call().inputs();
  DType dtype = parts[0].dtype();
  for (const Value part : parts) dtype = promote(dtype, part.dtype());
  // An empty vector joins with any shape.
  const Value first = cast(parts[0], dtype);
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  if (parts.empty()) return first;
  for (Value& part : parts) part = cast(part, dtype);
  return concat(parts, normalise_axis(arguments.integer("dim"), parts[0].rank()));
}

Value repeat(const Arguments& arguments) {
  const Shape repeats = arguments.sizes("repeats");
  const Value x = arguments.self();
  return tile(unsqueeze(x, axis_range(0, std::max(static_cast<int>(repeats.size()) - x.rank(), 0))), repeats);
}

Value flip(const Arguments& arguments) {
  Value x = as_row(arguments.self());
  for (const int axis : normalise_axes(arguments.integers("dims"), x.rank()))
    x = slice_exactly(x, axis, x.size(axis) - 1, x.size(axis), -1);
  return with_rank_of(arguments.self(), x);
}

// The amounts come in pairs, from the last axis backwards.
std::pair<Shape, Shape> padding_of(const Arguments& arguments, std::string_view name) {
  const Shape amounts = arguments.sizes(name);
  const size_t rank = arguments.self().rank();
  if (amounts.size() % 2 != 0 || amounts.size() > 2 * rank)
    fail(Fault::Model, "the padding {} does not fit {}", amounts, arguments.self()->type);
  std::pair padding(Shape(rank, 0), Shape(rank, 0));
  for (size_t i = 0; i < amounts.size(); i += 2) {
    padding.first[rank - 1 - i / 2] = amounts[i];
    padding.second[rank - 1 - i / 2] = amounts[i + 1];
  }
  return padding;
}

Value extend(const Arguments& arguments, Border border) {
  Value x = arguments.self();
  const auto [before, after] = padding_of(arguments, "padding");
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim most = max(before[axis], after[axis]);
    if (border == Border::Reflect && most != 0) {
      x.graph().assumptions().require(at_most(most + 1, x.size(axis)), [&] {
        return text("cannot reflect {} elements of axis {} of {}", most, axis, x.shape());
      });
    }
    x = extend_axis(x, axis, before[axis], after[axis], border);
  }
  return x;
}

Value diagonal(const Arguments& arguments) {
  const Value x = arguments.self();
  Graph& graph = x.graph();
  const int first = arguments.axis("dim1");
  const int second = arguments.axis("dim2");
  if (first == second) fail(Fault::Model, "a diagonal needs two axes");
  const int64_t offset = arguments.integer("offset");
  const auto start = [&](int axis) { return std::max<int64_t>(axis == first ? -offset : offset, 0); };
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != first && axis != second) shape.push_back(x.size(axis));
  }
  shape.push_back(max(min(x.size(first) - start(first), x.size(second) - start(second)), 0));
  std::vector<Value> positions;
  for (int axis = 0, kept = 0; axis < x.rank(); ++axis) {
    positions.push_back(axis == first || axis == second
                            ? iota(graph, shape, x.rank() - 2) + size_scalar(graph, start(axis))
                            : iota(graph, shape, kept++));
  }
  return gather(x, positions, shape, {.checked = false});
}

Value unfold(const Arguments& arguments) {
  const Value x = as_row(arguments.self());
  const int axis = arguments.axis("dimension");
  const Dim length = arguments.size("size");
  Graph& graph = x.graph();
  graph.assumptions().require(at_most(length, x.size(axis)), [&] {
    return text("a window of {} does not fit axis {} of {}", length, axis, x.shape());
  });
  const Shape shape = {floor_div(x.size(axis) - length, arguments.size("step")) + 1, length};
  const Value positions = iota(graph, shape, 0) * arguments.tensor("step") + iota(graph, shape, 1);
  const Value windows = move_axis(take(x, positions, axis, {.checked = false}), axis + 1, -1);
  return arguments.self().rank() == 0 ? reshape(windows, {length}) : windows;
}

// The reader has laid `self` out as its storage is.
Value as_strided(const Arguments& arguments) {
  Graph& graph = arguments.graph();
  const Shape shape = arguments.sizes("size");
  const Shape strides = arguments.sizes("stride");
  if (strides.size() != shape.size()) fail(Fault::Model, "the strides {} do not fit {}", strides, shape);
  Value position = size_scalar(graph, arguments.has("storage_offset") ? arguments.size("storage_offset") : 0);
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    position = position + iota(graph, shape, axis) * size_scalar(graph, strides[axis]);
  return gather(reshape(arguments.self(), {arguments.self().count()}), {position}, shape);
}

}  // namespace

void add_movement(Ops& ops) {
  ops.add({"view", "view_copy", "_unsafe_view"}, any_tensor, {"size"}, [](const Arguments& arguments) {
    return reshape_inferring(arguments.self(), arguments.sizes("size"));
  });
  ops.add({"permute", "permute_copy"}, any_tensor, {"dims"}, [](const Arguments& arguments) {
    Axes order;
    for (const int64_t axis : arguments.integers("dims"))
      order.push_back(normalise_axis(axis, arguments.self().rank()));
    return transpose(arguments.self(), order);
  });
  ops.add({"expand"}, any_tensor, {"size", "implicit"}, expand);
  ops.add({"squeeze.dim"}, any_tensor, {"dim"},
          [](const Arguments& arguments) { return squeeze_ones(arguments, {arguments.integer("dim")}); });
  ops.add({"squeeze.dims"}, any_tensor, {"dim"},
          [](const Arguments& arguments) { return squeeze_ones(arguments, arguments.integers("dim")); });
  ops.add({"unsqueeze"}, any_tensor, {"dim"}, [](const Arguments& arguments) {
    return unsqueeze(arguments.self(),
                     {normalise_axis(arguments.integer("dim"), arguments.self().rank() + 1)});
  });
  ops.add({"select.int", "select_copy.int"}, any_tensor, {"dim", "index"}, [](const Arguments& arguments) {
    return take(as_row(arguments.self()), arguments.tensor("index"), arguments.axis());
  });
  ops.add({"slice.Tensor", "slice_copy.Tensor"}, any_tensor, {"dim", "start", "end", "step"}, slice_of);
  ops.add({"split_with_sizes"}, any_tensor, {"split_sizes", "dim"}, [](const Arguments& arguments) {
    return split(as_row(arguments.self()), arguments.axis(), arguments.sizes("split_sizes"));
  });
  ops.add({"cat"}, any_tensor, {"dim"}, concatenate);
  ops.add({"repeat"}, any_tensor, {"repeats"}, repeat);
  ops.add({"flip"}, any_tensor, {"dims"}, flip);
  ops.add({"constant_pad_nd"}, all_dtypes, {"pad", "value"}, [](const Arguments& arguments) {
    const auto [before, after] = padding_of(arguments, "pad");
    return pad(arguments.self(), before, after, arguments.number("value", arguments.self().dtype()));
  });
  ops.add({"reflection_pad1d", "reflection_pad2d", "reflection_pad3d"}, all_dtypes, {"padding"},
          [](const Arguments& arguments) { return extend(arguments, Border::Reflect); });
  ops.add({"replication_pad1d", "replication_pad2d", "replication_pad3d"}, all_dtypes, {"padding"},
          [](const Arguments& arguments) { return extend(arguments, Border::Edge); });
  ops.add({"diagonal"}, any_tensor, {"offset", "dim1", "dim2"}, diagonal);
  ops.add({"unfold"}, any_tensor, {"dimension", "size", "step"}, unfold);
  ops.add({"as_strided"}, any_tensor, {"size", "stride", "storage_offset"}, as_strided);
}

}  // namespace castiron::aten
