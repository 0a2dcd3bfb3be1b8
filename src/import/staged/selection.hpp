// Ops whose result's size depends on the data.
#pragma once

#include <vector>

#include "import/converter.hpp"

namespace castiron {

// The int64 positions, in the flattened `x`, of the elements that are not zero: [count].
Value flat_nonzero(const Call& call, Value x);
// Their positions along each axis of `x`, each [count].
std::vector<Value> nonzero(const Call& call, Value x);

// The distinct slices of `x` along its first axis. The last three are int64.
struct Distinct {
  Value values;
  Value first_positions;  // where each first occurs in x
  Value inverse;          // for each slice of x, its position among the values
  Value counts;
};
// In ascending order if `sorted`, else in the order in which they first occur.
Distinct distinct(const Call& call, Value x, bool sorted);

}  // namespace castiron
