// A graph as boxes to draw.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "schedule/program.hpp"

namespace castiron {

struct SketchBox {
  struct Row {
    std::string operation;
    std::string type;
    std::string origin;
  };

  std::string kind;  // "input", "output", "node", or a kernel's kind
  std::vector<Row> rows;
  std::vector<int> reads;  // earlier boxes
};

// Appends a box for each kernel of the graph's program, or with no program, for each node. A constant is a
// row of each box that reads it.
void sketch(const Graph& graph, const Program* program, std::vector<SketchBox>& boxes);

}  // namespace castiron
