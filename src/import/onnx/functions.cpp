#include "import/onnx/functions.hpp"

#include "import/names.hpp"
#include "ir/limits.hpp"
#include "support/error.hpp"

namespace castiron::onnx {
namespace {

// Counts the nodes that a graph will expand to, without making them.
class Measure {
 public:
  explicit Measure(const Functions& functions) : functions_(functions) {}

  int64_t nodes_in(const SourceGraph& graph, int depth) {
    check_depth(depth);
    if (const auto known = counts_.find(&graph); known != counts_.end()) return known->second;
    int64_t count = 0;
    for (const SourceNode& node : graph.nodes) {
      for_each_subgraph(node, [&](const SourceGraph& subgraph) { count += nodes_in(subgraph, depth + 1); });
      const auto called = functions_.find({node.dialect, node.op});
      count += called == functions_.end() ? 1 : 1 + nodes_in(called->second.body, depth + 1);
      check_count(count);
    }
    return counts_[&graph] = count;
  }

  static void check_depth(int depth) {
    if (depth > limits::nesting)
      fail(Fault::Model, "local functions call each other more than {} deep", limits::nesting);
  }

  static void check_count(int64_t count) {
    if (count > limits::source_nodes)
      fail(Fault::Unsupported, "local functions expand to more than {} nodes", limits::source_nodes);
  }

 private:
  const Functions& functions_;
  std::map<const SourceGraph*, int64_t> counts_;
};

// One call: what the names and the attribute references in its function's body stand for.
struct Frame {
  const SourceNode& call;
  const LocalFunction& function;
  std::string prefix;

  std::string rename(const std::string& name) const {
    const std::vector<SourcePort>& parameters = function.body.inputs;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].name == name) return i < call.inputs.size() ? call.inputs[i] : "";
    }
    return name.empty() ? name : prefix + name;
  }

  const SourceAttribute* attribute(const std::string& name) const {
    for (const auto* given : {&call.attributes, &function.defaults}) {
      if (const auto found = given->find(name); found != given->end()) return &found->second;
    }
    return nullptr;
  }
};

class Expander {
 public:
  explicit Expander(const Functions& functions) : functions_(functions) {}

  SourceGraph expand(const SourceGraph& graph, const Frame* frame, int depth) {
    SourceGraph result{graph.inputs, graph.outputs, {}, {}, graph.files};
    for (std::vector<SourcePort>* ports : {&result.inputs, &result.outputs}) {
      for (SourcePort& port : *ports) port.name = renamed(port.name, frame);
    }
    for (const auto& [name, weight] : graph.weights) result.weights.emplace(renamed(name, frame), weight);
    for (const SourceNode& node : graph.nodes) append(node, frame, depth, result.nodes);
    return result;
  }

 private:
  static std::string renamed(const std::string& name, const Frame* frame) {
    return frame != nullptr ? frame->rename(name) : name;
  }

  SourceNode instantiate(const SourceNode& node, const Frame* frame, int depth) {
    SourceNode copy{node.dialect, node.op, node.version,
                    frame != nullptr ? frame->call.name + "/" + node.name : node.name};
    for (const std::string& name : node.inputs) copy.inputs.push_back(renamed(name, frame));
    for (const std::string& name : node.outputs) copy.outputs.push_back(renamed(name, frame));
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* subgraph = std::get_if<std::shared_ptr<const SourceGraph>>(&attribute)) {
        copy.attributes[name] = std::make_shared<const SourceGraph>(expand(**subgraph, frame, depth + 1));
      } else if (const auto* reference = std::get_if<Reference>(&attribute);
                 reference == nullptr || frame == nullptr) {
        copy.attributes[name] = attribute;
      } else if (const SourceAttribute* given = frame->attribute(reference->name)) {
        copy.attributes[name] = *given;
      }
    }
    return copy;
  }

  void append(const SourceNode& original, const Frame* frame, int depth, std::vector<SourceNode>& nodes) {
    // A subgraph that is passed as an attribute can make more than was measured.
    Measure::check_depth(depth);
    Measure::check_count(++expanded_);
    SourceNode node = instantiate(original, frame, depth);
    const auto found = functions_.find({node.dialect, node.op});
    if (found == functions_.end()) return nodes.push_back(std::move(node));
    const SourceGraph& body = found->second.body;
    if (node.inputs.size() > body.inputs.size() || node.outputs.size() > body.outputs.size()) {
      fail(Fault::Model, "node {} has more inputs or outputs than its function {}", quote(node.name),
           quote(node.op));
    }
    const Frame called{node, found->second, text("call {}/", ++calls_)};
    for (const SourceNode& inner : body.nodes) append(inner, &called, depth + 1, nodes);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      nodes.push_back(
          {"onnx", "Identity", 1, node.name, {called.rename(body.outputs[i].name)}, {node.outputs[i]}});
    }
  }

  const Functions& functions_;
  int expanded_ = 0;
  int calls_ = 0;
};

}  // namespace

void expand_functions(SourceGraph& graph, const Functions& functions) {
  if (functions.empty()) return;
  Measure(functions).nodes_in(graph, 0);
  graph = Expander(functions).expand(graph, nullptr, 0);
}

}  // namespace castiron::onnx
