// Ops that rearrange elements. Each validates its arguments and merges with the movement before it.
#pragma once

#include <string_view>
#include <vector>

#include "ir/graph.hpp"

namespace castiron {

Value reshape(Value x, const Shape& shape);
// As reshape, but one size may be -1.
Value reshape_inferring(Value x, Shape shape);
Value squeeze(Value x, const Axes& axes);
// `axes` are ascending positions in the result.
Value unsqueeze(Value x, const Axes& axes);

Value transpose(Value x, const Axes& order);
Value move_axis(Value x, int from, int to);

// NumPy's rules. Free sizes that meet are taken to be equal, under a guard.
Shape broadcast_shapes(Graph& graph, Shape a, Shape b);
Value broadcast_to(Value x, const Shape& shape);
Value full(Graph& graph, const Scalar& fill, const Shape& shape);

// Requires that an axis have this size, and gives x a type that says so. `role` names x in the error.
Value with_size(Value x, int axis, const Dim& size, std::string_view role);

// The elements start, start + step, ... of an axis, which the caller knows to exist.
Value slice_exactly(Value x, int axis, const Dim& start, const Dim& length, int64_t step = 1);
// Negative bounds count from the end, and bounds are clamped to the axis.
Value slice(Value x, int axis, Dim start, Dim end, int64_t step = 1);
std::vector<Value> split(Value x, int axis, const Shape& lengths);
Value concat(std::vector<Value> parts, int axis);
// Negative amounts crop.
Value pad(Value x, const Shape& before, const Shape& after, Value fill);
Value tile(Value x, const Shape& repeats);

}  // namespace castiron
