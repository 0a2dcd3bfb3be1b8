#include <algorithm>
#include <utility>

#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/window.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

struct Convolution {
  Value x;
  Value filters;  // none for a pool
  Window window;
  Shape result;
};

void add_unit_height(Convolution& conv) {
  conv.x = unsqueeze(conv.x, {1});
  if (conv.filters) conv.filters = unsqueeze(conv.filters, {1});
  for (Extents* list : {&conv.window.size, &conv.window.strides, &conv.window.dilations})
    list->insert(list->begin(), 1);
  conv.window.padding.insert(conv.window.padding.begin(), 0);
  conv.result.insert(conv.result.begin() + 1, 1);
}

// Pads or crops the two spatial axes to `rows` by `columns` blocks of the window's strides, and gives
// [batch, rows, columns, stride, stride, channels].
Value as_blocks(Value x, const Window& window, const Shape& before, const Dim& rows, const Dim& columns) {
  const Extents& strides = window.strides;
  x = pad(x, {0, before[0], before[1], 0},
          {0, rows * strides[0] - before[0] - x.size(1), columns * strides[1] - before[1] - x.size(2), 0},
          scalar_like(x, 0));
  return transpose(reshape(x, {x.size(0), rows, strides[0], columns, strides[1], x.size(3)}),
                   {0, 1, 3, 2, 4, 5});
}

// As [filters, depth]. Where rows need no alignment, a weight that is already in that order is not copied.
Value filter_rows(Value filters, const Target& target) {
  const Shape shape = {filters.size(0), divide_by_extent(filters.count(), filters.size(0))};
  const bool only_moves_ones =
      filters.is(Op::Transpose) && filters->get<Axes>()[0] == 0 && filters.size(3) == shape[1];
  const Value source = only_moves_ones ? filters.input(0) : filters;
  return reshape(target.row_alignment() > 1 || !is_constant(source) ? filters : source, shape);
}

Value pad_channels(Value x, int64_t multiple) {
  Shape after(x.rank(), 0);
  after.back() = mod(-x.size(-1), multiple);
  return pad(x, Shape(x.rank(), 0), after, scalar_like(x, 0));
}

// Both operands gain zeros along a depth that is not aligned, if it is deep enough for tensor cores to
// matter.
Value aligned_matmul(Value x, Value columns, const Target& target) {
  const int64_t multiple = ceil_quotient(target.row_alignment(), byte_width(x.dtype()));
  const auto shape = static_extents(columns.shape());
  if (!target.wants_aligned_depth(x.dtype()) || !is_constant(view_base(columns)) || !shape ||
      shape->size() != 2 || (*shape)[0] % multiple == 0 || std::ranges::min(*shape) < 32)
    return matmul(x, columns);
  return matmul(pad_channels(x, multiple),
                transpose(pad_channels(transpose(columns, {1, 0}), multiple), {1, 0}));
}

// Windows that do not overlap, 1x1 ones among them, are the rows of a plain matmul.
Value as_matmul(const Convolution& conv, const Target& target) {
  const bool is_pointwise = conv.window.size == Extents{1, 1} && conv.window.padding == Shape{0, 0} &&
                            conv.result[1] == conv.x.size(1) && conv.result[2] == conv.x.size(2);
  Value patches = is_pointwise
                      ? conv.x
                      : as_blocks(conv.x, conv.window, conv.window.padding, conv.result[1], conv.result[2]);
  Value filters = conv.filters;
  if (!is_pointwise && conv.x.is(Op::Transpose)) {
    // The source has its channels first, so this order copies it in runs.
    patches = move_axis(patches, 5, 3);
    filters = move_axis(filters, 3, 1);
  }
  filters = filter_rows(filters, target);
  const Value columns = transpose(filters, {1, 0});
  return aligned_matmul(reshape(patches, {conv.result[0], conv.result[1], conv.result[2], filters.size(1)}),
                        columns, target);
}

// Folds each block of stride by stride pixels into the channels, which turns the 3 of an image into 12.
void fold_strides_into_channels(Convolution& conv) {
  const Window& window = conv.window;
  const Extents size = {window.size[0] / window.strides[0], window.size[1] / window.strides[1]};
  const auto fold = [&](Value x, const Shape& before, const Dim& rows, const Dim& columns) {
    return reshape(as_blocks(x, window, before, rows, columns),
                   {x.size(0), rows, columns, x.size(3) * window.strides[0] * window.strides[1]});
  };
  conv.x = fold(conv.x, window.padding, conv.result[1] + size[0] - 1, conv.result[2] + size[1] - 1);
  conv.filters = fold(conv.filters, {0, 0}, size[0], size[1]);
  conv.window = {size, {1, 1}, {1, 1}, {0, 0}, 1, Function::Add, window.is_exact};
}

// Lays each window's taps along one axis side by side as channels, which turns the 3 of an image into 21.
void unfold_into_channels(Convolution& conv, int axis) {
  Window along{{1, 1}, {1, 1}, {1, 1}, {0, conv.window.padding[1]}};
  along.size[axis] = std::exchange(conv.window.size[axis], 1);
  along.strides[axis] = std::exchange(conv.window.strides[axis], 1);
  along.padding[axis] = conv.window.padding[axis];
  // The padding at the sides is stored too, so that each row of a window is contiguous.
  Shape shape = {conv.x.size(0), conv.x.size(1),
                 (conv.result[2] - 1) * conv.window.strides[1] + conv.window.size[1],
                 conv.x.size(3) * along.size[axis]};
  shape[axis + 1] = conv.result[axis + 1];
  conv.window.padding[1] = conv.window.padding[axis] = 0;
  conv.x = reshape(window_contents(conv.x, along, shape, Scalar::from_integer(conv.x.dtype(), 0)), shape);
  conv.filters = reshape(move_axis(conv.filters, axis + 1, 2),
                         {conv.filters.size(0), conv.window.size[0], conv.window.size[1], shape[3]});
}

// Filters are never padded with zeros beyond their window, where those would meet a NaN or an infinity.
void widen_channels(Convolution& conv) {
  const Window& window = conv.window;
  if (window.size[0] % window.strides[0] == 0 && window.size[1] % window.strides[1] == 0) {
    fold_strides_into_channels(conv);
  } else {
    unfold_into_channels(conv, window.size[0] > 1 ? 0 : 1);
  }
}

Value emit_node(const Convolution& conv) {
  std::vector<Value> operands = {conv.x};
  if (conv.filters) operands.push_back(conv.filters);
  return conv.x.graph().add(conv.filters ? Op::Conv : Op::Pool, operands, conv.window,
                            {conv.x.dtype(), conv.result});
}

// Whether each result along this spatial axis reads just its own position.
bool passes_through(const Convolution& conv, int axis) {
  return conv.window.size[axis] == 1 && conv.window.strides[axis] == 1 && conv.window.padding[axis] == 0 &&
         conv.result[axis + 1] == conv.x.size(axis + 1);
}

// Joins such an axis to the one before it, which is the batch or passes through too.
void merge_axis(Convolution& conv, int axis) {
  const auto merged = [&](Shape shape) {
    shape[axis] = shape[axis] * shape[axis + 1];
    shape.erase(shape.begin() + axis + 1);
    return shape;
  };
  conv.x = reshape(conv.x, merged(conv.x.shape()));
  conv.result = merged(conv.result);
  if (conv.filters) conv.filters = squeeze(conv.filters, {axis + 1});
  for (Extents* list : {&conv.window.size, &conv.window.strides, &conv.window.dilations})
    list->erase(list->begin() + axis);
  conv.window.padding.erase(conv.window.padding.begin() + axis);
}

// Takes the window along the outermost spatial axis out of `conv`, as one that leaves the other axes alone.
Convolution split_off_depth(Convolution& conv) {
  const Extents ones(conv.window.size.size(), 1);
  Convolution depth{
      conv.x, {}, Window{ones, ones, ones, Shape(ones.size(), 0), 1, conv.window.function}, conv.x.shape()};
  depth.result[1] = conv.result[1];
  std::swap(depth.window.size[0], conv.window.size[0]);
  std::swap(depth.window.strides[0], conv.window.strides[0]);
  std::swap(depth.window.dilations[0], conv.window.dilations[0]);
  std::swap(depth.window.padding[0], conv.window.padding[0]);
  return depth;
}

// Lays the taps along that axis side by side as each group's channels. So the input is copied once for each
// of those, and not for each tap of the whole window.
void unfold_depth(Convolution& conv) {
  const Convolution depth = split_off_depth(conv);
  const int64_t taps = depth.window.size[0];
  const int last = conv.x.rank() - 1;
  Shape shape = depth.result;
  shape.back() = taps;
  shape.insert(shape.end(), {conv.window.groups, conv.filters.size(-1)});
  const Value seen = reshape(
      window_contents(conv.x, depth.window, depth.result, Scalar::from_integer(conv.x.dtype(), 0)), shape);
  shape = depth.result;
  shape.back() = shape.back() * taps;
  conv.x = reshape(move_axis(seen, last, last + 1), shape);
  shape = conv.filters.shape();
  shape[1] = 1;
  shape.back() = shape.back() * taps;
  conv.filters = reshape(move_axis(conv.filters, 1, last - 1), shape);
}

// The elements to which a convolution's channels must be padded; 1 if they are aligned already.
int64_t channel_multiple(const Convolution& conv, const Target& target) {
  const int64_t multiple = ceil_quotient(target.row_alignment(), byte_width(conv.x.dtype()));
  const Dim& channels = conv.x.size(-1);
  return conv.window.groups == 1 && target.wants_aligned_depth(conv.x.dtype()) && channels.is_constant() &&
                 channels.constant() % multiple != 0
             ? multiple
             : 1;
}

bool has_few_channels(const Convolution& conv, const Target& target) {
  const int64_t multiple = channel_multiple(conv, target);
  return multiple > 1 && conv.x.size(-1).constant() < 2 * multiple;
}

bool is_dense(const Window& window) {
  return std::ranges::count(window.dilations, 1) == std::ssize(window.dilations);
}

bool tiles_its_input(const Window& window) {
  return window.groups == 1 && is_dense(window) && window.size == window.strides;
}

Value improved(Convolution conv, const Target& target);

// A depthwise convolution of volumes, as a sum of those of images: one for each tap along the depth.
Value summed_over_depth(Convolution conv, const Target& target) {
  const Window along = split_off_depth(conv).window;
  Shape before(conv.x.rank(), 0);
  Shape after = before;
  before[1] = along.padding[0];
  after[1] = (conv.result[1] - 1) * along.strides[0] + (along.size[0] - 1) * along.dilations[0] + 1 -
             before[1] - conv.x.size(1);
  const Value padded = pad(conv.x, before, after, scalar_like(conv.x, 0));
  Value total;
  for (int64_t tap = 0; tap < along.size[0]; ++tap) {
    Convolution plane = conv;
    plane.x = slice_exactly(padded, 1, tap * along.dilations[0], conv.result[1], along.strides[0]);
    plane.filters = slice_exactly(conv.filters, 1, tap, 1);
    merge_axis(plane, 0);
    const Value term = improved(std::move(plane), target);
    total = total ? total + term : term;
  }
  return total;
}

bool is_better_summed(const Convolution& conv, const Target& target) {
  return conv.x.rank() == 5 && conv.filters && conv.filters.size(-1) == 1 && conv.window.groups > 1 &&
         conv.x.dtype() == DType::Float32 && conv.window.size[0] <= 16 &&
         !target.has_kernel(*emit_node(conv));
}

// With a channel multiplier: the depthwise convolution of the input with each channel repeated, if only that
// has a kernel.
Value with_repeated_channels(Convolution conv, const Target& target) {
  if (checked_product(conv.window.strides) > 4) return {};  // the copy would far outgrow the result
  if (conv.window.groups == 1 || conv.filters.size(-1) != 1 || !conv.filters.size(0).is_constant() ||
      conv.filters.size(0) == conv.window.groups || target.has_kernel(*emit_node(conv)))
    return {};
  const int last = conv.x.rank() - 1;
  Shape shape = conv.x.shape();
  shape.push_back(conv.filters.size(0).constant() / conv.window.groups);
  const Value repeated = broadcast_to(unsqueeze(conv.x, {last + 1}), shape);
  shape.pop_back();
  shape.back() = conv.window.groups = conv.filters.size(0).constant();
  conv.x = reshape(repeated, shape);
  const Value depthwise = emit_node(conv);
  return target.has_kernel(*depthwise) ? depthwise : Value();
}

// A large pool whose windows overlap goes down the columns, and then along the rows.
bool is_better_separated(const Convolution& pool) {
  const Window& window = pool.window;
  return !pool.filters && pool.x.rank() == 4 && pool.x.dtype() == DType::Float32 &&
         window.size[0] * window.size[1] >= 3 * (window.size[0] * window.strides[1] + window.size[1]) &&
         window.size[1] > window.strides[1];
}

// For more than two spatial axes. False if it is best as it is.
bool remove_an_axis(Convolution& conv, const Target& target) {
  const int last = conv.x.rank() - 3;
  if (passes_through(conv, last) && passes_through(conv, last - 1)) {
    merge_axis(conv, last);
    return true;
  }
  if (!passes_through(conv, 0) && conv.filters) {
    const bool is_depthwise = conv.window.groups > 1 && conv.filters.size(-1) == 1;
    const bool has_own_kernel = target.has_kernel(*emit_node(conv)) && !tiles_its_input(conv.window) &&
                                !has_few_channels(conv, target);
    if (is_depthwise || has_own_kernel) return false;
    unfold_depth(conv);
  } else if (!passes_through(conv, 0)) {
    // A pool is separable. That gains only where an image's pool has a kernel.
    Convolution rest = conv;
    const Convolution depth = split_off_depth(rest);
    rest.x = improved(depth, target);
    if (!target.has_kernel(*rest.x)) return false;
    rest.x = reshape(rest.x, depth.result);
    conv = std::move(rest);
  }
  merge_axis(conv, 0);
  return true;
}

// It has the elements of the result, in any shape.
Value improved(Convolution conv, const Target& target) {
  if (conv.x.rank() == 3) add_unit_height(conv);
  while (conv.x.rank() > 4 && remove_an_axis(conv, target)) {
  }
  if (is_better_summed(conv, target)) return summed_over_depth(std::move(conv), target);
  if (is_better_separated(conv)) conv.x = emit_node(split_off_depth(conv));
  if (!conv.filters) return emit_node(conv);
  const bool is_image = conv.x.rank() == 4;
  if (is_image && tiles_its_input(conv.window)) return as_matmul(conv, target);
  if (const Value depthwise = with_repeated_channels(conv, target)) return depthwise;
  if (const int64_t multiple = channel_multiple(conv, target); multiple > 1) {
    if (is_image && is_dense(conv.window) && has_few_channels(conv, target)) widen_channels(conv);
    conv.x = pad_channels(conv.x, multiple);
    conv.filters = pad_channels(conv.filters, multiple);
  }
  return emit_node(conv);
}

// Channels that come first, and are too few to fill a vector, are pooled where they lie, as images of their
// own.
Value pool_by_planes(Convolution pool, const Target& target) {
  const Value planes = move_axis(pool.x, -1, 1);
  if (pool.filters || !pool.x.is(Op::Transpose) || planes != pool.x.input(0) ||
      !planes.size(1).is_constant() || planes.size(1).constant() >= 8)
    return {};
  const auto apart = [](Shape shape) {
    shape[0] = shape[0] * std::exchange(shape.back(), 1);
    return shape;
  };
  Shape result = pool.result;
  std::rotate(result.begin() + 1, result.end() - 1, result.end());
  pool.x = reshape(planes, apart(pool.x.shape()));
  pool.result = apart(pool.result);
  return move_axis(reshape(improved(pool, target), result), 1, -1);
}

Value improve(Rewriter& rewriter, Value old, const Target& target) {
  if (old.is(Op::MatMul)) return aligned_matmul(rewriter[old.input(0)], rewriter[old.input(1)], target);
  if (!old.is(Op::Conv) && !old.is(Op::Pool)) return {};
  const Convolution conv{rewriter[old.input(0)], old.is(Op::Conv) ? rewriter[old.input(1)] : Value(),
                         old->get<Window>(), old.shape()};
  if (const Value pooled = pool_by_planes(conv, target)) return pooled;
  return reshape(improved(conv, target), old.shape());
}

}  // namespace

GraphPtr reshape_convolutions(const Graph& graph, const Target& target) {
  return rewrite(graph, [&](Rewriter& rewriter, Value old) { return improve(rewriter, old, target); });
}

}  // namespace castiron
