// Movement as index arithmetic.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/graph.hpp"

namespace castiron {

// A position in a tensor: one expression for each axis.
using Index = std::vector<Dim>;

// One variable for each axis, numbered from `first_id`; an axis of size 1 gets the constant 0.
Index index_variables(const Shape& shape, int first_id = 0);

Dim flatten(const Index& index, const Shape& shape);
Index unflatten(Dim offset, const Shape& shape);
// The same element's position after a reshape.
Index reshape_index(const Index& index, const Shape& from, const Shape& to);

// Whether following more views from it would cost more, to compile and to run, than storing them.
bool is_intricate(const Index& index);

// The element of a view's operand that the view shows at `index`.
Index operand_index(const Node& view, const Index& index);

// The element of an integer or bool tensor at `index`, if it is plain arithmetic on positions and sizes.
std::optional<Dim> element_as_dim(Value value, const Index& index);

// An expression as rest + sum(strides[i] * variables[i]), where the strides are free of variables.
struct Linear {
  Shape strides;
  Dim rest;
};
Linear split_linear(const Dim& expression, std::span<const Dim> variables);

template <class Item>
std::vector<Item> permuted(const std::vector<Item>& items, const Axes& order) {
  std::vector<Item> result;
  result.reserve(order.size());
  for (const int axis : order) result.push_back(items[axis]);
  return result;
}

Axes inverse(const Axes& order);
// first, first + 1, ... up to but not including `end`.
Axes axis_range(int first, int end);

}  // namespace castiron
