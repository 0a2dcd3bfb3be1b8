#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "import/tensorflow/graph_def.hpp"

namespace castiron::tensorflow {

// The names of a model's ports, where those are not its nodes' own.
struct Aliases {
  std::map<std::string, std::string> given;  // by argument
  std::set<std::string> reserved;            // a node of such a name gives "node:0"
};

// Adds a function's nodes and weights to a source graph, and gives the names of its results.
std::vector<std::string> translate(FunctionDef function, Library library, const Aliases& aliases,
                                   SourceGraph& source);

}  // namespace castiron::tensorflow
