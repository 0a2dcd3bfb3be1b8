// The elements of small tensors, known while the graph is built.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace castiron {

// Thrown to start the import again with this graph input read on the host.
struct HostInputNeeded {
  int position;
};

// A Constant or Sizes equal to `value`, if it is small and computed directly from such; else no value.
Value fold_small(Value value);

// The elements of a value that decides a shape. These guard or specialise whatever they must, and raise
// UnsupportedError if the value depends on the data of a large tensor.
Shape symbolic_contents(Value value);
Extents integer_contents(Value value);
std::vector<double> real_contents(Value value);

}  // namespace castiron
