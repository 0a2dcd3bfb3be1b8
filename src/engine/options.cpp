#include "engine/options.hpp"

#include <algorithm>

#include "import/names.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

void override_shape(SourcePort& input, const std::vector<SourceAxis>& axes) {
  if (!input.shape) input.shape.emplace(axes.size());
  if (input.shape->size() != axes.size()) {
    fail(Fault::Input, "shapes gives input {} {} axes, but it has {}", quote(input.name), axes.size(),
         input.shape->size());
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    SourceAxis& own = (*input.shape)[i];
    if (own.size && axes[i].size && own.size != axes[i].size) {
      fail(Fault::Input, "shapes pins axis {} of input {} to {}, but the model fixes it at {}", i,
           quote(input.name), axes[i].size.value_or(0), own.size.value_or(0));
    }
    if (axes[i].size || !axes[i].name.empty()) own = axes[i];
  }
}

bool provides(const SourceGraph& source, const std::string& name) {
  return source.weights.contains(name) || std::ranges::count(source.inputs, name, &SourcePort::name) > 0 ||
         std::ranges::any_of(source.nodes, [&](const SourceNode& node) {
           return std::ranges::count(node.outputs, name) > 0;
         });
}

}  // namespace

void apply_options(SourceGraph& source, const Options& options) {
  for (const auto& [name, axes] : options.shapes) {
    const auto input = std::ranges::find(source.inputs, name, &SourcePort::name);
    if (input == source.inputs.end()) {
      std::vector<std::string> names;
      for (const SourcePort& port : source.inputs) names.push_back(quote(port.name));
      fail(Fault::Input, "shapes names {}, but the model's inputs are {}", quote(name), join(names));
    }
    override_shape(*input, axes);
  }
  std::vector<SourcePort> outputs;
  for (const std::string& name : options.outputs) {
    if (name.empty() || !provides(source, name)) {
      fail(Fault::Input,
           "outputs names {}, but the model has no such value. `castiron inspect` lists its nodes.",
           quote(name));
    }
    const auto declared = std::ranges::find(source.outputs, name, &SourcePort::name);
    outputs.push_back(declared != source.outputs.end() ? *declared : SourcePort{name});
  }
  if (!outputs.empty()) source.outputs = std::move(outputs);
  prune(source);
}

}  // namespace castiron
