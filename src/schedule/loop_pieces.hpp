#pragma once

#include <vector>

#include "schedule/loop.hpp"

namespace castiron {

// Splits an outer variable of a map in two where an index divides it by a constant, so that addresses along
// it are linear. False if none does.
bool split_divided_variable(Loop& loop, size_t position);

// Loops that together do what this one does. It is cut at the seams of concatenations and padding, so that a
// piece reads only its own source, with no test for each element. A piece may turn out to be empty.
std::vector<Loop> cut_at_seams(const Loop& loop);

// A loop with no reduction, for one call's sizes. More of its seams and divisions are then plain to see.
Loop with_sizes(Loop loop, const Binding& binding);

}  // namespace castiron
