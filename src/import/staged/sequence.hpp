// Sequences of tensors, which are values of the dtype Opaque. One whose length is plain to see costs nothing;
// the others are lists on the host, whose tensors stay on the device. Negative positions count from the end.
#pragma once

#include <vector>

#include "import/converter.hpp"

namespace castiron {

Value make_sequence(Graph& graph, std::vector<Value> items);
// The slices of `x` along its first axis.
Value unstack(const Call& call, Value x);

Value sequence_length(const Call& call, Value sequence);
Value sequence_at(const Call& call, Value sequence, Value position);
// With no position, these two work at the end.
Value sequence_insert(const Call& call, Value sequence, Value item, Value position);
Value sequence_erase(const Call& call, Value sequence, Value position);
Value sequence_replace(const Call& call, Value sequence, Value item, Value position);
// Concatenates the items along an axis, which is a new one if `stack`.
Value sequence_join(const Call& call, Value sequence, int64_t axis, bool stack);

}  // namespace castiron
