#include "import/converter.hpp"

#include <algorithm>

#include "import/onnx/converters.hpp"

namespace castiron {

Value Call::input(size_t position) const {
  const Value value = optional_input(position);
  if (!value) fail(Fault::Model, "input {} is missing", position);
  return value;
}

const std::vector<Value>& Call::inputs() const {
  for (size_t position = 0; position < std::max<size_t>(inputs_.size(), 1); ++position) input(position);
  return inputs_;
}

void Call::reject_attribute(std::string_view name, const SourceAttribute& found) {
  if (const auto* unreadable = std::get_if<Unreadable>(&found)) {
    fail(Fault::Unsupported, "the attribute '{}' {}", name, unreadable->reason);
  }
  fail(Fault::Model, "the attribute '{}' has the wrong type", name);
}

void Registry::add(std::string dialect, std::string op, Converter converter) {
  const bool is_new =
      converters_.emplace(std::pair(std::move(dialect), std::move(op)), std::move(converter)).second;
  ensure(is_new, "an op has two converters");
}

const Converter* Registry::find(const SourceNode& node) const {
  const auto found = converters_.find({node.dialect, node.op});
  return found == converters_.end() ? nullptr : &found->second;
}

std::optional<std::string> Registry::objection(const SourceNode& node) const {
  const Converter* converter = find(node);
  if (converter == nullptr) return "there is no converter for it";
  for (const auto& [name, value] : node.attributes) {
    if (std::ranges::count(converter->attributes, name) == 0) {
      return text("its attribute {} is not supported", quote(name));
    }
  }
  return std::nullopt;
}

const Registry& registry() {
  static const Registry all = [] {
    Registry filled;
    onnx::add_converters(filled);
    return filled;
  }();
  return all;
}

}  // namespace castiron
