#include "builder/sampling.hpp"

#include <algorithm>

#include "builder/gather.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "ir/indexing.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

using Outside = Sampling::Outside;

// One pixel along one axis. No weight stands for 1, and no `is_inside` for true.
struct Tap {
  Value index;
  Value weight;
  Value is_inside;
};

Tap tap_at(Value whole, Value weight, const Dim& size, const Sampling& sampling) {
  const auto number = [&](const Dim& dim) { return size_scalar(whole.graph(), dim); };
  const Value index = cast(whole, DType::Int64);
  if (sampling.outside == Outside::Reflection) {
    const Dim period = sampling.align_corners ? max(size * 2 - 2, 1) : size * 2;
    const Value turned = binary(Function::Modulo, index, number(period));
    return {minimum(turned, number(sampling.align_corners ? period : period - 1) - turned), weight, {}};
  }
  const Value clamped = minimum(maximum(index, number(0)), number(size - 1));
  return {clamped, weight,
          sampling.outside == Outside::Zeros ? equal(cast(clamped, whole.dtype()), whole) : Value()};
}

std::vector<Tap> taps_at(Value position, const Dim& size, const Sampling& sampling) {
  if (!is_float(position.dtype())) return {{position, {}, {}}};
  if (sampling.method == Interpolation::Nearest)
    return {tap_at(unary(Function::Round, position), {}, size, sampling)};
  // Far outside every tap is the edge, and an infinite position would have no fraction.
  if (sampling.outside != Outside::Reflection) {
    position = minimum(maximum(position, scalar_like(position, -3)),
                       size_as(position.graph(), size + 2, position.dtype()));
  }
  const Value below = unary(Function::Floor, position);
  const int radius = sampling.method == Interpolation::Cubic ? 2 : 1;
  std::vector<Tap> taps;
  for (int tap = 1 - radius; tap <= radius; ++tap) {
    taps.push_back(
        tap_at(below + tap, tap_weight(sampling.method, position - below, tap, -0.75), size, sampling));
  }
  return taps;
}

Value join(Function function, Value a, Value b) {
  if (!a || !b) return a ? a : b;
  return binary(function, a, b);
}

}  // namespace

Value sample(Value data, const std::vector<Value>& indices, const Shape& shape, const Sampling& sampling,
             Function combine) {
  std::vector<std::vector<Tap>> taps;
  Extents counts;
  for (int axis = 0; axis < data.rank(); ++axis) {
    taps.push_back(taps_at(indices[axis], data.size(axis), sampling));
    counts.push_back(std::ssize(taps.back()));
  }
  const bool checked = std::ranges::any_of(
      indices, [](Value index) { return !is_float(index.dtype()) && !view_base(index).is(Op::Iota); });
  Value total;
  Extents corner(counts.size(), 0);
  do {
    std::vector<Value> position;
    Value weight;
    Value is_inside;
    for (size_t axis = 0; axis < taps.size(); ++axis) {
      const Tap& tap = taps[axis][corner[axis]];
      position.push_back(tap.index);
      weight = join(Function::Multiply, weight, tap.weight);
      is_inside = join(Function::And, is_inside, tap.is_inside);
    }
    Value pixel = gather(data, std::move(position), shape, {checked});
    if (is_inside) pixel = select(is_inside, pixel, scalar_like(pixel, 0));
    total = join(combine, total, join(Function::Multiply, pixel, weight));
  } while (advance(corner, counts));
  return total;
}

Value grid_sample(Value x, Value grid, const Sampling& sampling) {
  constexpr int most_axes = 5;
  const int axes = x.rank() - 2;
  if (axes < 1 || grid.rank() != x.rank() || !is_float(grid.dtype())) {
    fail(Fault::Model, "the grid {} does not fit the image {}", grid->type, x->type);
  }
  if (axes > most_axes)
    fail(Fault::Unsupported, "it has {} spatial axes, and the most is {}", axes, most_axes);
  Graph& graph = x.graph();
  const DType real =
      x.dtype() == DType::Float64 || grid.dtype() == DType::Float64 ? DType::Float64 : DType::Float32;
  grid = with_size(with_size(grid, 0, x.size(0), "the grid"), -1, axes, "the grid");
  // With the channels last, the elements that share a position are neighbours in an image that is a weight.
  const int channels = is_constant(view_base(x)) ? axes + 1 : 1;
  const Value planes = move_axis(cast(grid, real), -1, channels);
  Shape shape = planes.shape();
  shape[channels] = x.size(1);
  std::vector<Value> indices = {iota(graph, shape, 0)};
  for (int axis = 0; axis < axes; ++axis) {
    const Value shifted = slice_exactly(planes, channels, axes - 1 - axis, 1) + 1.0;
    const Dim& size = x.size(axis + 2);
    indices.push_back(sampling.align_corners ? shifted / 2.0 * size_as(graph, size - 1, real)
                                             : (shifted * size_as(graph, size, real) - 1.0) / 2.0);
  }
  indices.insert(indices.begin() + channels, iota(graph, shape, channels));
  const Value image = move_axis(sampling.method == Interpolation::Nearest ? x : cast(x, real), 1, channels);
  return cast(move_axis(sample(image, indices, shape, sampling), channels, 1), x.dtype());
}

Value affine_grid(Value matrices, const Shape& space, bool align_corners) {
  const int axes = static_cast<int>(space.size());
  if (matrices.rank() != 3) fail(Fault::Model, "expected a batch of matrices, but found {}", matrices->type);
  Graph& graph = matrices.graph();
  const Value wide = widen(with_size(with_size(matrices, 1, axes, "theta"), 2, axes + 1, "theta"));
  const auto column = [&](int position) {
    return unsqueeze(squeeze(slice_exactly(wide, 2, position, 1), {2}), axis_range(1, axes + 1));
  };
  Value grid = column(axes);
  for (int axis = 0; axis < axes; ++axis) {
    const Dim& size = space[axis];
    graph.assumptions().require(at_most(0, size), [&] { return text("the size {} is negative", space); });
    Shape shape(axes + 2, 1);
    shape[axis + 1] = size;
    const Value doubled = cast(iota(graph, shape, axis + 1), wide.dtype()) * 2.0;
    const Value position = align_corners ? doubled / size_as(graph, max(size - 1, 1), wide.dtype())
                                         : (doubled + 1.0) / size_as(graph, size, wide.dtype());
    grid = grid + (position - 1.0) * column(axes - 1 - axis);
  }
  return cast(grid, matrices.dtype());
}

Value convolve_deformed(Value x, Value filters, Value offsets, Value mask, const WindowSpec& spec,
                        int64_t offset_groups) {
  Graph& graph = x.graph();
  const Window& window = spec.window;
  const Shape slid = slid_shape(move_axis(x, 1, -1), spec);
  const Shape space(slid.begin() + 1, slid.end() - 1);
  const int axes = static_cast<int>(space.size());
  if (filters.rank() != x.rank() || window.groups < 1 || offset_groups < 1) {
    fail(Fault::Model, "the filters {} do not fit {} in {} groups and {} offset groups", filters->type,
         x->type, window.groups, offset_groups);
  }
  const Shape taps = to_shape(window.size);
  // [batch, offset group, what is asked for, taps..., result space...]
  const auto spread = [&](const Dim& third) {
    Shape shape = {x.size(0), offset_groups, third};
    shape.insert(shape.end(), taps.begin(), taps.end());
    shape.insert(shape.end(), space.begin(), space.end());
    return shape;
  };
  Shape grouped = x.shape();
  grouped[1] = floor_div(x.size(1), offset_groups);
  grouped.insert(grouped.begin() + 1, offset_groups);
  const Shape shape = spread(grouped[2]);
  const Value moves =
      reshape(widen(offsets), {x.size(0), offset_groups, product(taps), axes, product(space)});
  std::vector<Value> indices = {iota(graph, shape, 0), iota(graph, shape, 1), iota(graph, shape, 2)};
  for (int axis = 0; axis < axes; ++axis) {
    const Value usual = iota(graph, spread(1), 3 + axes + axis) * size_scalar(graph, window.strides[axis]) +
                        iota(graph, spread(1), 3 + axis) * size_scalar(graph, window.dilations[axis]) -
                        size_scalar(graph, window.padding[axis]);
    indices.push_back(cast(usual, moves.dtype()) + reshape(slice_exactly(moves, 3, axis, 1), spread(1)));
  }
  Value seen = sample(reshape(widen(x), grouped), indices, shape, {});
  if (mask) seen = seen * reshape(widen(mask), spread(1));
  const Dim depth = filters.size(1) * product(taps);
  const Value y = matmul(reshape(filters, {window.groups, floor_div(filters.size(0), window.groups), depth}),
                         reshape(cast(seen, x.dtype()), {x.size(0), window.groups, depth, product(space)}));
  Shape result = {x.size(0), filters.size(0)};
  result.insert(result.end(), space.begin(), space.end());
  return reshape(y, result);
}

}  // namespace castiron
