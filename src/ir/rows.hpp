// Whether a graph computes each row of a batch as it would compute that row alone.
#pragma once

#include <optional>
#include <string>

#include "ir/graph.hpp"

namespace castiron {

// Rows lie along the first axis of every input and output. Nothing if it is certain, whatever the data, that
// a row of the results depends on no other row, nor on its place in the batch or the batch's size. Else the
// reason for doubt.
std::optional<std::string> doubt_about_rows(const Graph& graph);

}  // namespace castiron
