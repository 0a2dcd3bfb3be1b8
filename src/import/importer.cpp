#include "import/importer.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "builder/contents.hpp"
#include "builder/sources.hpp"
#include "import/converter.hpp"

namespace castiron {
namespace {

template <class Visit>
void for_each_subgraph(const SourceNode& node, const Visit& visit) {
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* subgraph = std::get_if<std::shared_ptr<const SourceGraph>>(&attribute)) visit(**subgraph);
  }
}

void note_reads(const SourceNode& node, std::unordered_set<std::string>& names) {
  names.insert(node.inputs.begin(), node.inputs.end());
  for_each_subgraph(node, [&](const SourceGraph& subgraph) {
    for (const SourceNode& inner : subgraph.nodes) note_reads(inner, names);
    for (const SourcePort& output : subgraph.outputs) names.insert(output.name);
  });
}

// The nodes refused for each op and reason.
using Refusals = std::map<std::pair<std::string, std::string>, std::vector<std::string>>;

void find_refusals(const SourceGraph& source, Refusals& refusals) {
  for (const SourceNode& node : source.nodes) {
    if (const auto reason = registry().objection(node)) {
      refusals[{node.dialect + "." + node.op, *reason}].push_back(node.name);
    }
    for_each_subgraph(node, [&](const SourceGraph& subgraph) { find_refusals(subgraph, refusals); });
  }
}

// The names visible in one graph or subgraph.
class Scope {
 public:
  Scope(Graph& graph, const SourceGraph& source, Scope* outer)
      : graph_(graph), source_(source), outer_(outer) {}

  void define(const std::string& name, Value value) {
    if (!values_.emplace(name, value).second)
      fail(Fault::Model, "the value {} is defined twice", quote(name));
  }

  std::vector<Value> build() {
    for (const SourceNode& node : source_.nodes) {
      const std::string context = text("node {} ({})", quote(node.name), node.op);
      try {
        graph_.set_origin(node.name);
        graph_.assumptions().set_context(context);
        convert(node);
      } catch (Error& error) {
        error.add_context(context);
        throw;
      }
    }
    std::vector<Value> outputs;
    for (const SourcePort& output : source_.outputs) outputs.push_back(find(output.name));
    return outputs;
  }

 private:
  Value find(const std::string& name) {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    if (const auto found = source_.weights.find(name); found != source_.weights.end()) {
      return values_[name] = constant(graph_, found->second);
    }
    if (outer_ == nullptr)
      fail(Fault::Model, "no input, weight or earlier node provides the value {}", quote(name));
    return outer_->find(name);
  }

  void convert(const SourceNode& node) {
    if (const auto reason = registry().objection(node)) fail(Fault::Unsupported, "{}", *reason);
    const Converter& converter = *registry().find(node);
    std::vector<Value> inputs;
    for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? Value() : find(name));
    if (!inputs.empty() && inputs[0] && !converter.dtypes.contains(inputs[0].dtype())) {
      fail(Fault::Unsupported, "its input is {}, but it accepts {}", inputs[0].dtype(), converter.dtypes);
    }
    const Call call(graph_, node, std::move(inputs),
                    [&](const SourceGraph& subgraph) { return Scope(graph_, subgraph, this).build(); });
    const std::vector<Value> results = converter.convert(call).values;
    for (size_t position = 0; position < node.outputs.size(); ++position) {
      if (node.outputs[position].empty()) continue;
      if (position >= results.size()) fail(Fault::Unsupported, "its output {} is not supported", position);
      define(node.outputs[position], results[position]);
    }
  }

  Graph& graph_;
  const SourceGraph& source_;
  Scope* outer_;
  std::unordered_map<std::string, Value> values_;
};

void build(const SourceGraph& source, const Signature& signature, Graph& graph) {
  Scope scope(graph, source, nullptr);
  const std::vector<Value> inputs = signature.add_inputs(graph);
  for (size_t i = 0; i < inputs.size(); ++i) scope.define(source.inputs[i].name, inputs[i]);
  const std::vector<Value> outputs = scope.build();
  for (size_t i = 0; i < outputs.size(); ++i) graph.add_output(source.outputs[i].name, outputs[i]);
  graph.assumptions().finish_import();
}

// Each new attempt has one symbol fewer or one host input more, so the attempts end.
Imported import_until_settled(const SourceGraph& source, std::optional<CallExample> example,
                              GraphPtr* partial) {
  Signature signature(source.inputs, example);
  while (true) {
    auto graph = std::make_unique<Graph>(std::make_shared<Assumptions>(
        signature.origins(), example ? signature.bind(*example) : std::nullopt));
    try {
      build(source, signature, *graph);
      return {std::move(signature), std::move(graph)};
    } catch (const SymbolSolved& solved) {
      signature.solve(solved.symbol, solved.value);
    } catch (const HostInputNeeded& needed) {
      if (!example) throw ExampleNeeded();
      signature.read_on_host(needed.position, (*example)[needed.position]);
    } catch (const Error&) {
      if (partial != nullptr) *partial = std::move(graph);
      throw;
    }
  }
}

}  // namespace

void prune(SourceGraph& source) {
  std::unordered_set<std::string> needed;
  for (const SourcePort& output : source.outputs) needed.insert(output.name);
  std::vector<SourceNode> kept;
  for (auto node = source.nodes.rbegin(); node != source.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs,
                             [&](const auto& name) { return !name.empty() && needed.contains(name); })) {
      continue;
    }
    note_reads(*node, needed);
    kept.push_back(std::move(*node));
  }
  source.nodes.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

void check_support(const SourceGraph& source) {
  Refusals refusals;
  find_refusals(source, refusals);
  if (refusals.empty()) return;
  std::string listing;
  for (const auto& [key, nodes] : refusals) {
    listing += text("  {} ({} {}, first {}): {}\n", quote(key.first), nodes.size(),
                    nodes.size() == 1 ? "node" : "nodes", quote(nodes[0]), key.second);
  }
  fail(Fault::Unsupported,
       "these ops are not supported:\n{}Export the model without them, or use outputs= to stop before them. "
       "docs/operators.md lists the supported ops.",
       listing);
}

std::optional<Imported> import_graph(const SourceGraph& source, std::optional<CallExample> example,
                                     GraphPtr* partial) {
  for (const auto& file : source.files) file->check_unchanged();
  try {
    return import_until_settled(source, example, partial);
  } catch (const ExampleNeeded&) {
    return std::nullopt;
  }
}

}  // namespace castiron
