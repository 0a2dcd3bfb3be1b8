// Ops that write elements at computed positions. Updates apply in row-major order on every back end, so of
// two that replace one element the later wins.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace castiron {

// How an update meets what is there: Add, Multiply, Minimum or Maximum; or nothing, to replace it.
using Combining = std::optional<Function>;

// A copy of `data` with data[indices[0][i], indices[1][i], ...] updated by updates[i]. The indices pick along
// the first axes of `data`, and broadcast together; `updates` broadcasts to their shape followed by the axes
// that remain. A negative index counts from the end, and one out of range is an InputError.
Value scatter(Value data, std::vector<Value> indices, Value updates, Combining combining = {});

// The inverses of take_along_axis and gather_nd.
Value scatter_along_axis(Value data, Value indices, Value updates, int axis, Combining combining = {});
Value scatter_nd(Value data, Value indices, Value updates, Combining combining = {});

}  // namespace castiron
