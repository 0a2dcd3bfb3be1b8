#include "engine/sketch.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "ir/printer.hpp"

namespace castiron {
namespace {

class Sketcher {
 public:
  Sketcher(const Graph& graph, std::vector<SketchBox>& boxes) : graph_(graph), boxes_(boxes) {
    for (const NamedValue& input : graph.inputs())
      add({"input", {{"input", to_string(input.value->type), input.name}}}, input.value->id);
  }

  // `members` are ids, and the last is the one that other boxes read.
  void add_group(std::string kind, const std::set<int>& members) {
    SketchBox box{std::move(kind)};
    std::set<int> shown = members;
    for (const int id : members) {
      const Node& node = graph_.nodes()[id];
      for (const Value input : node.inputs) {
        if (shown.insert(input->id).second) read(box, input);
      }
      box.rows.push_back(row_of(node));
    }
    add(std::move(box), *members.rbegin());
  }

  void add_outputs() {
    for (const NamedValue& output : graph_.outputs()) {
      SketchBox box{"output"};
      read(box, output.value);
      box.rows.push_back({"output", to_string(output.value->type), output.name});
      boxes_.push_back(std::move(box));
    }
  }

 private:
  static SketchBox::Row row_of(const Node& node) {
    return {operation_text(node), to_string(node.type), node.origin};
  }

  void add(SketchBox box, int result) {
    makers_[result] = static_cast<int>(boxes_.size());
    boxes_.push_back(std::move(box));
  }

  // A view that no kernel stores is read in place.
  void read(SketchBox& box, Value value) const {
    while (!makers_.contains(value->id) && is_view(value->op)) value = value.input(0);
    const auto maker = makers_.find(value->id);
    if (maker == makers_.end()) return box.rows.push_back(row_of(*value));
    if (std::ranges::count(box.reads, maker->second) == 0) box.reads.push_back(maker->second);
  }

  const Graph& graph_;
  std::vector<SketchBox>& boxes_;
  std::map<int, int> makers_;  // the box of each value
};

}  // namespace

void sketch(const Graph& graph, const Program* program, std::vector<SketchBox>& boxes) {
  Sketcher sketcher(graph, boxes);
  if (program == nullptr) {
    for (const Node& node : graph.nodes()) {
      if (!node.inputs.empty()) sketcher.add_group("node", {node.id});
    }
  } else {
    for (const Kernel& kernel : program->kernels) {
      if (!kernel.nodes.empty())
        sketcher.add_group(kernel.kind(), {kernel.nodes.begin(), kernel.nodes.end()});
    }
  }
  sketcher.add_outputs();
}

}  // namespace castiron
