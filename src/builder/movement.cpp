#include "builder/movement.hpp"

#include <algorithm>

#include "builder/sources.hpp"
#include "ir/indexing.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

Value emit_view(Op op, Value x, Attributes attributes, Shape shape) {
  return emit(x.graph(), op, {x}, std::move(attributes), {x.dtype(), std::move(shape)});
}

Dim clamp_bound(Assumptions& assumptions, Dim bound, const Dim& size, const Dim& low, const Dim& high) {
  // Exporters write an open end as some huge number.
  constexpr int64_t open = int64_t{1} << 48;
  constexpr int64_t probably_open = 1 << 20;
  if (bound.constant() >= open) return high;
  if (bound.constant() <= -open) return low;
  const bool usually_inside = std::abs(bound.constant()) < probably_open;
  if (!assumptions.decide(at_most(0, bound), true)) {
    bound = bound + size;
    if (!assumptions.decide(at_most(low, bound), usually_inside)) return low;
  }
  return assumptions.decide(at_most(bound, high), usually_inside) ? bound : high;
}

}  // namespace

Value reshape(Value x, const Shape& shape) {
  if (shape == x.shape()) return x;
  Assumptions& assumptions = x.graph().assumptions();
  const auto complaint = [&] { return text("cannot reshape {} to {}", x.shape(), shape); };
  for (const Dim& size : shape) assumptions.require(at_most(0, size), complaint);
  assumptions.require(same(x.count(), product(shape)), complaint);
  if (x.is(Op::Reshape)) x = x.input(0);
  if (shape == x.shape()) return x;
  if (is_constant(x) && static_extents(shape)) return reinterpret_constant(x, {x.dtype(), shape});
  return emit_view(Op::Reshape, x, {}, shape);
}

Value reshape_inferring(Value x, Shape shape) {
  Assumptions& assumptions = x.graph().assumptions();
  Dim* unknown = nullptr;
  Dim others = 1;
  for (Dim& size : shape) {
    if (unknown == nullptr && assumptions.decide(same(size, -1), false)) {
      unknown = &size;
    } else {
      others = others * size;
    }
  }
  if (unknown != nullptr) {
    assumptions.require(at_most(1, others),
                        [&] { return text("cannot infer the -1 in {} from {}", shape, x.shape()); });
    *unknown = divide_by_extent(x.count(), others);
  }
  return reshape(x, shape);
}

Value squeeze(Value x, const Axes& axes) {
  for (const int axis : axes) x = with_size(x, axis, 1, "the squeezed value");
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(x.size(axis));
  }
  return reshape(x, shape);
}

Value unsqueeze(Value x, const Axes& axes) {
  Shape shape = x.shape();
  for (const int axis : axes) {
    shape.insert(shape.begin() + normalise_axis(axis, static_cast<int>(shape.size()) + 1), 1);
  }
  return reshape(x, shape);
}

Value transpose(Value x, const Axes& order) {
  const Axes unchanged = axis_range(0, x.rank());
  if (!std::ranges::is_permutation(order, unchanged)) {
    fail(Fault::Model, "{} is not an order of the {} axes of {}", order, x.rank(), x->type);
  }
  if (order == unchanged) return x;
  if (x.is(Op::Transpose)) return transpose(x.input(0), permuted(x->get<Axes>(), order));
  if (x.is(Op::Broadcast)) return broadcast_to(transpose(x.input(0), order), permuted(x.shape(), order));
  return emit_view(Op::Transpose, x, order, permuted(x.shape(), order));
}

Value move_axis(Value x, int from, int to) {
  Axes order = axis_range(0, x.rank());
  from = normalise_axis(from, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + normalise_axis(to, x.rank()), from);
  return transpose(x, order);
}

Shape broadcast_shapes(Graph& graph, Shape a, Shape b) {
  Assumptions& assumptions = graph.assumptions();
  const auto complaint = [=] { return text("the shapes {} and {} do not broadcast together", a, b); };
  a.insert(a.begin(), std::max(a.size(), b.size()) - a.size(), 1);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (size_t axis = 0; axis < a.size(); ++axis) {
    if (a[axis] == b[axis] || b[axis] == 1) continue;
    if (a[axis] != 1 && assumptions.decide(same(a[axis], b[axis]), true)) {
      if (b[axis].is_constant()) a[axis] = b[axis];
    } else if (assumptions.decide(same(a[axis], 1), true)) {
      a[axis] = b[axis];
    } else if (!assumptions.decide(same(b[axis], 1), true)) {
      assumptions.require(same(a[axis], b[axis]), complaint);
    }
  }
  return a;
}

Value broadcast_to(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (x.rank() > std::ssize(shape)) fail(Fault::Model, "cannot broadcast {} to {}", x.shape(), shape);
  Assumptions& assumptions = x.graph().assumptions();
  x = unsqueeze(x, axis_range(0, static_cast<int>(shape.size()) - x.rank()));
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) == 1 || x.size(axis) == shape[axis]) continue;
    const bool stretches = !assumptions.decide(same(x.size(axis), shape[axis]), true) &&
                           assumptions.decide(same(x.size(axis), 1), true);
    x = with_size(x, axis, stretches ? Dim(1) : shape[axis], "the broadcast value");
  }
  if (x.shape() == shape) return x;
  return emit_view(Op::Broadcast, x.is(Op::Broadcast) ? x.input(0) : x, {}, shape);
}

Value full(Graph& graph, const Scalar& fill, const Shape& shape) {
  for (const Dim& size : shape) {
    graph.assumptions().require(at_most(0, size),
                                [&] { return text("the shape {} has a negative size", shape); });
  }
  return broadcast_to(constant(graph, Tensor::filled(fill)), shape);
}

Value with_size(Value x, int axis, const Dim& size, std::string_view role) {
  axis = normalise_axis(axis, x.rank());
  if (x.size(axis) == size) return x;
  x.graph().assumptions().require(same(x.size(axis), size), [&] {
    return text("{} has shape {}, but its axis {} must be {}", role, x.shape(), axis, size);
  });
  return slice_exactly(x, axis, 0, size);
}

Value slice_exactly(Value x, int axis, const Dim& start, const Dim& length, int64_t step) {
  if (start == 0 && step == 1 && length == x.size(axis)) return x;
  if (x.is(Op::Concat) && x->get<Position>().value == axis && step == 1) {
    Dim offset = start;
    for (const Value part : x->inputs) {
      if (is_nonnegative(offset) == true && is_nonnegative(part.size(axis) - offset - length) == true) {
        return slice_exactly(part, axis, offset, length);
      }
      offset = offset - part.size(axis);
    }
  }
  SliceAttributes slicing{Shape(x.rank(), 0), Extents(x.rank(), 1)};
  slicing.starts[axis] = start;
  slicing.steps[axis] = length == 1 ? 1 : step;
  Shape shape = x.shape();
  shape[axis] = length;
  return emit_view(Op::Slice, x, std::move(slicing), std::move(shape));
}

Value slice(Value x, int axis, Dim start, Dim end, int64_t step) {
  if (step == 0) fail(Fault::Model, "a slice's step cannot be 0");
  step = std::clamp<int64_t>(step, -INT32_MAX, INT32_MAX);
  Assumptions& assumptions = x.graph().assumptions();
  const Dim size = x.size(axis);
  if (size == 0) return x;
  const Dim last = step > 0 ? size : size - 1;
  start = clamp_bound(assumptions, start, size, 0, last);
  end = clamp_bound(assumptions, end, size, step > 0 ? 0 : -1, last);
  return slice_exactly(x, axis, start, ceil_div(step > 0 ? end - start : start - end, std::abs(step)), step);
}

std::vector<Value> split(Value x, int axis, const Shape& lengths) {
  Assumptions& assumptions = x.graph().assumptions();
  const auto complaint = [&] { return text("cannot split axis {} of {} into {}", axis, x.shape(), lengths); };
  Shape starts = {0};
  for (const Dim& length : lengths) {
    assumptions.require(at_most(0, length), complaint);
    starts.push_back(starts.back() + length);
  }
  assumptions.require(same(starts.back(), x.size(axis)), complaint);
  std::vector<Value> parts;
  for (size_t i = 0; i < lengths.size(); ++i) parts.push_back(slice_exactly(x, axis, starts[i], lengths[i]));
  return parts;
}

Value concat(std::vector<Value> parts, int axis) {
  const Value first = parts.at(0);
  for (Value& part : parts) {
    if (part.dtype() != first.dtype() || part.rank() != first.rank()) {
      fail(Fault::Model, "cannot concatenate {} and {}", first->type, part->type);
    }
    for (int other = 0; other < first.rank(); ++other) {
      if (other != axis) part = with_size(part, other, first.size(other), "a concatenated value");
    }
  }
  // A kernel takes each part as an argument, so a long list becomes a tree.
  if (constexpr int widest = 16; parts.size() > widest) {
    const auto middle = parts.begin() + std::ssize(parts) / 2;
    parts = {concat({parts.begin(), middle}, axis), concat({middle, parts.end()}, axis)};
  }
  Type type = first->type;
  type.shape[axis] = 0;
  for (const Value part : parts) type.shape[axis] = type.shape[axis] + part.size(axis);
  std::erase_if(parts, is_empty);
  if (parts.size() == 1) return parts[0];
  return emit(first.graph(), Op::Concat, std::move(parts), Position{axis}, std::move(type));
}

Value pad(Value x, const Shape& before, const Shape& after, Value fill) {
  if (fill.dtype() != x.dtype()) fail(Fault::Model, "cannot pad {} with {}", x.dtype(), fill.dtype());
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape[axis] = shape[axis] + before[axis] + after[axis];
    x.graph().assumptions().require(at_most(0, shape[axis]), [&] {
      return text("padding {} by {} and {} leaves a negative size", x.shape(), before, after);
    });
  }
  if (shape == x.shape() && before == Shape(x.rank(), 0)) return x;
  fill = reshape(fill, {});
  if (is_empty(x)) return broadcast_to(fill, shape);
  return emit(x.graph(), Op::Pad, {x, fill}, before, {x.dtype(), std::move(shape)});
}

Value tile(Value x, const Shape& repeats) {
  if (std::ssize(repeats) != x.rank()) fail(Fault::Model, "cannot tile {} by {}", x.shape(), repeats);
  Shape spread;
  Shape stretched;
  Shape result;
  for (int axis = 0; axis < x.rank(); ++axis) {
    x.graph().assumptions().require(at_most(0, repeats[axis]),
                                    [&] { return text("cannot tile by {}", repeats); });
    spread.insert(spread.end(), {1, x.size(axis)});
    stretched.insert(stretched.end(), {repeats[axis], x.size(axis)});
    result.push_back(repeats[axis] * x.size(axis));
  }
  return reshape(broadcast_to(reshape(x, spread), stretched), result);
}

}  // namespace castiron
