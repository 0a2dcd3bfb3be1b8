#include <algorithm>

#include "builder/gather.hpp"
#include "import/tensorflow/converters.hpp"

namespace castiron::tensorflow {
namespace {

Value squeeze_op(const Call& call) {
  const Value x = call.input(0);
  Axes axes;
  for (const int64_t axis : call.optional_attribute<Extents>("squeeze_dims").value_or(Extents()))
    axes.push_back(normalise_axis(axis, x.rank()));
  if (!axes.empty()) return squeeze(x, axes);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (call.graph().assumptions().decide(same(x.size(axis), 1), false)) axes.push_back(axis);
  }
  return squeeze(x, axes);
}

Value transpose_op(const Call& call) {
  Axes order;
  for (const int64_t axis : integer_contents(call.input(1)))
    order.push_back(normalise_axis(axis, call.input(0).rank()));
  return transpose(call.input(0), order);
}

Value invert_permutation(const Call& call) {
  const Extents order = integer_contents(call.input(0));
  Shape inverted;
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) {
    const auto found = std::ranges::find(order, axis);
    if (found == order.end()) fail(Fault::Input, "{} is not a permutation", order);
    inverted.emplace_back(found - order.begin());
  }
  return sizes(call.graph(), inverted, {std::ssize(order)}, call.input(0).dtype());
}

Value pack(const Call& call) {
  const int axis = normalise_axis(call.integer("axis", 0), call.input(0).rank() + 1);
  std::vector<Value> parts;
  for (size_t i = 0; i < call.inputs().size(); ++i)
    parts.push_back(unsqueeze(ranked_input(call, i, call.input(0).rank()), {axis}));
  return concat(std::move(parts), axis);
}

Value concatenate(const Call& call) {
  std::vector<Value> parts = call.inputs();
  const size_t position = call.node().op == "Concat" ? 0 : parts.size() - 1;
  parts.erase(parts.begin() + static_cast<int64_t>(position));
  if (parts.empty()) fail(Fault::Model, "it has nothing to concatenate");
  const int axis = axis_input(call, position, parts[0].rank());
  return concat(std::move(parts), axis);
}

// The amounts before and after each of `axes` axes.
std::pair<Shape, Shape> margins_input(const Call& call, size_t position, int64_t axes) {
  const Shape amounts = sizes_input(call, position, 2 * axes);
  std::pair<Shape, Shape> margins;
  for (size_t i = 0; i < amounts.size(); ++i) {
    call.graph().assumptions().require(at_most(0, amounts[i]),
                                       [&] { return text("the margins {} must not be negative", amounts); });
    (i % 2 == 0 ? margins.first : margins.second).push_back(amounts[i]);
  }
  return margins;
}

Value pad_op(const Call& call) {
  const Value x = call.input(0);
  const auto [before, after] = margins_input(call, 1, x.rank());
  return pad(x, before, after, call.optional_input(2) ? call.input(2) : scalar_like(x, 0));
}

Value mirror_pad(const Call& call) {
  Value x = call.input(0);
  const int skipped = call.choice<int>("mode", {{"REFLECT", 1}, {"SYMMETRIC", 0}});
  const auto margins = margins_input(call, 1, x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim& before = margins.first[axis];
    const Dim& after = margins.second[axis];
    if (before == 0 && after == 0) continue;
    const Dim size = x.size(axis);
    call.graph().assumptions().require(at_most(max(before, after) + skipped, size), [&] {
      return text("axis {} of {} is too short to mirror {} and {} elements", axis, x.shape(), before, after);
    });
    x = concat({slice_exactly(x, axis, before + skipped - 1, before, -1), x,
                slice_exactly(x, axis, size - skipped - 1, after, -1)},
               axis);
  }
  return x;
}

Value reverse(const Call& call) {
  Value x = call.input(0);
  for (const int axis : normalise_axes(integer_contents(call.input(1)), x.rank())) x = reversed(x, axis);
  return x;
}

Value reverse_sequence(const Call& call) {
  const Value x = call.input(0);
  const int time = normalise_axis(call.attribute<int64_t>("seq_dim"), x.rank());
  const int batch = normalise_axis(call.integer("batch_dim", 0), x.rank());
  Shape rows(x.rank(), 1);
  rows[batch] = x.size(batch);
  const Value lengths = reshape(cast(call.input(1), DType::Int64), rows);
  const Value step = iota(call.graph(), x.shape(), time);
  return take_along_axis(x, select(less(step, lengths), lengths - step - 1.0, step), time);
}

Value roll(const Call& call) {
  Value x = call.input(0);
  const Extents axes = integer_contents(call.input(2));
  const Shape shifts = sizes_input(call, 1, std::ssize(axes));
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = normalise_axis(axes[i], x.rank());
    const Value source =
        binary(Function::Modulo, iota(call.graph(), {x.size(axis)}, 0) - size_scalar(call.graph(), shifts[i]),
               size_scalar(call.graph(), x.size(axis)));
    x = take(x, source, axis, {.checked = false});
  }
  return x;
}

// Moves blocks of pixels into the channels, or back.
Value regroup_pixels(const Call& call, bool to_depth) {
  const Value x = move_axis(ranked_input(call, 0, 4), channel_axis(call), -1);
  const auto block = call.attribute<int64_t>("block_size");
  if (block < 1 || block > INT32_MAX) fail(Fault::Model, "the block size is {}", block);
  const Dim& batch = x.size(0);
  const Dim rows = to_depth ? floor_div(x.size(1), block) : x.size(1);
  const Dim columns = to_depth ? floor_div(x.size(2), block) : x.size(2);
  const Dim depth = to_depth ? x.size(3) : floor_div(x.size(3), block * block);
  const Value swapped = transpose(reshape(x, to_depth ? Shape{batch, rows, block, columns, block, depth}
                                                      : Shape{batch, rows, columns, block, block, depth}),
                                  {0, 1, 3, 2, 4, 5});
  return move_axis(reshape(swapped, to_depth ? Shape{batch, rows, columns, depth * block * block}
                                             : Shape{batch, rows * block, columns * block, depth}),
                   -1, channel_axis(call));
}

// Deals the pixels of each block out to images of their own, as a dilated convolution may be spelled.
struct Blocks {
  explicit Blocks(const Call& call)
      : size(to_shape(integer_contents(call.input(1)))), axes(static_cast<int>(size.size())) {
    const int rank = call.input(0).rank();
    if (rank <= axes || std::ranges::any_of(size, [](const Dim& side) { return side.constant() < 1; }))
      fail(Fault::Model, "blocks of {} do not fit {}", size, call.input(0)->type);
    std::tie(before, after) = margins_input(call, 2, axes);
    for (Shape* margins : {&before, &after}) {
      margins->insert(margins->begin(), 0);
      margins->resize(rank, 0);
    }
    for (int axis = 0; axis < axes; ++axis) order.push_back(2 * axis + 2);
    order.push_back(0);
    for (int axis = 0; axis < axes; ++axis) order.push_back(2 * axis + 1);
    for (int axis = 2 * axes + 1; axis < rank + axes; ++axis) order.push_back(axis);
  }

  Shape size;
  int axes;
  Shape before;
  Shape after;
  Axes order;  // from [batch, (blocks, block)..., rest] to [block..., batch, blocks..., rest]
};

Value space_to_batch(const Call& call) {
  const Blocks blocks(call);
  const Value x = pad(call.input(0), blocks.before, blocks.after, scalar_like(call.input(0), 0));
  Shape apart = x.shape();
  Shape result = x.shape();
  result[0] = result[0] * product(blocks.size);
  for (int axis = blocks.axes; axis > 0; --axis) {
    apart[axis] = result[axis] = floor_div(x.size(axis), blocks.size[axis - 1]);
    apart.insert(apart.begin() + axis + 1, blocks.size[axis - 1]);
  }
  return reshape(transpose(reshape(x, apart), blocks.order), result);
}

Value batch_to_space(const Call& call) {
  const Blocks blocks(call);
  Value x = call.input(0);
  Shape apart = x.shape();
  apart[0] = floor_div(apart[0], product(blocks.size));
  Shape result = apart;
  apart.insert(apart.begin(), blocks.size.begin(), blocks.size.end());
  for (int axis = 1; axis <= blocks.axes; ++axis) result[axis] = result[axis] * blocks.size[axis - 1];
  x = reshape(transpose(reshape(x, apart), inverse(blocks.order)), result);
  for (int axis = 1; axis <= blocks.axes; ++axis) {
    const Dim& before = blocks.before[axis];
    x = split(x, axis, {before, result[axis] - before - blocks.after[axis], blocks.after[axis]})[1];
  }
  return x;
}

}  // namespace

void add_movement(Ops& ops) {
  ops.add({"Reshape"}, any_tensor, {}, [](const Call& call) {
    return reshape_inferring(call.input(0), symbolic_contents(call.input(1)));
  });
  ops.add({"ExpandDims"}, any_tensor, {}, [](const Call& call) {
    return unsqueeze(call.input(0), {axis_input(call, 1, call.input(0).rank() + 1)});
  });
  ops.add({"Squeeze"}, any_tensor, {"squeeze_dims"}, squeeze_op);
  ops.add({"Transpose", "ConjugateTranspose"}, any_tensor, {}, transpose_op);
  ops.add({"InvertPermutation"}, integers, {}, invert_permutation);
  ops.add({"Pack"}, any_tensor, {"N", "axis"}, pack);
  ops.add({"Concat", "ConcatV2"}, any_tensor, {"N"}, concatenate);
  ops.add({"Tile"}, any_tensor, {},
          [](const Call& call) { return tile(call.input(0), symbolic_contents(call.input(1))); });
  ops.add({"Pad", "PadV2"}, all_dtypes, {}, pad_op);
  ops.add({"MirrorPad"}, any_tensor, {"mode"}, mirror_pad);
  ops.add({"ReverseV2"}, any_tensor, {}, reverse);
  ops.add({"ReverseSequence"}, any_tensor, {"seq_dim", "batch_dim"}, reverse_sequence);
  ops.add({"Roll"}, any_tensor, {}, roll);
  ops.add({"SpaceToDepth"}, any_tensor, {"block_size", "data_format"},
          [](const Call& call) { return regroup_pixels(call, true); });
  ops.add({"DepthToSpace"}, any_tensor, {"block_size", "data_format"},
          [](const Call& call) { return regroup_pixels(call, false); });
  ops.add({"SpaceToBatchND"}, all_dtypes, {}, space_to_batch);
  ops.add({"BatchToSpaceND"}, all_dtypes, {}, batch_to_space);
}

}  // namespace castiron::tensorflow
