// A model's local functions, which are expanded where they are called.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "import/source_graph.hpp"

namespace castiron::onnx {

struct LocalFunction {
  SourceGraph body;
  std::map<std::string, SourceAttribute, std::less<>> defaults;
};

// By dialect and op.
using Functions = std::map<std::pair<std::string, std::string>, LocalFunction>;

// Replaces every call in the graph and its subgraphs by the function's nodes.
void expand_functions(SourceGraph& graph, const Functions& functions);

}  // namespace castiron::onnx
