#pragma once

#include <string>

#include "ir/graph.hpp"

namespace castiron {

// The op with its attributes, as in "transpose<[0, 2, 1]>".
std::string operation_text(const Node& node);

// One line for each value: its type, operation, origin and users.
std::string to_string(const Graph& graph);

}  // namespace castiron
