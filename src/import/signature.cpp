#include "import/signature.hpp"

#include "builder/sources.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

// Values outside these ranges, such as an empty axis or an open slice bound, are fixed in their own variant.
constexpr Range size_range{1, INT32_MAX};
constexpr Range element_range{-INT32_MAX, INT32_MAX};

bool contains(Range range, int64_t value) { return value >= range.low && value <= range.high; }

}  // namespace

Signature::Signature(const std::vector<SourcePort>& inputs, std::optional<CallExample> example) {
  std::multimap<std::string, std::pair<Dim, int64_t>> named;
  for (const SourcePort& port : inputs) {
    const int position = static_cast<int>(inputs_.size());
    if (!port.shape && !example) throw ExampleNeeded();
    const auto axes = port.shape ? *port.shape : std::vector<SourceAxis>((*example)[position].shape.size());
    Shape shape;
    for (const SourceAxis& axis : axes) {
      const int index = static_cast<int>(shape.size());
      const int64_t seen = example ? (*example)[position].shape[index] : 1;
      const auto [first, last] = named.equal_range(axis.name);
      const auto twin =
          std::find_if(first, last, [&](const auto& entry) { return entry.second.second == seen; });
      if (axis.size || !contains(size_range, seen)) {
        shape.emplace_back(axis.size.value_or(seen));
      } else if (twin != last) {
        shape.push_back(twin->second.first);
      } else {
        const bool keeps_name = !axis.name.empty() && first == last;
        shape.push_back(new_symbol(keeps_name ? axis.name : text("{}[{}]", port.name, index),
                                   {position, index, false, size_range}));
        if (!axis.name.empty()) named.emplace(axis.name, std::pair(shape.back(), seen));
      }
    }
    inputs_.push_back({port.name, {port.dtype.value(), std::move(shape)}, std::nullopt, std::nullopt});
  }
}

Dim Signature::new_symbol(std::string name, Symbol symbol) {
  symbols_.push_back(symbol);
  return Dim::symbol(static_cast<int>(symbols_.size()) - 1, std::move(name), symbol.range);
}

void Signature::solve(const Dim& symbol, const Dim& value) {
  for (Input& input : inputs_) {
    for (Dim& size : input.type.shape) size = size.substitute(symbol, value);
    if (!input.elements) continue;
    for (Dim& element : *input.elements) element = element.substitute(symbol, value);
  }
}

void Signature::read_on_host(int position, const InputExample& example) {
  Input& input = inputs_[position];
  input.type.shape = to_shape(example.shape);
  const Tensor seen = example.read();
  if (seen.dtype() != DType::Int64 && seen.dtype() != DType::Int32) {
    input.fixed = seen;
    return;
  }
  Shape elements;
  for (int i = 0; i < seen.count(); ++i) {
    const int64_t value = seen.at(i).integer();
    elements.push_back(contains(element_range, value)
                           ? new_symbol(text("{}({})", input.name, i), {position, i, true, element_range})
                           : Dim(value));
  }
  input.elements = std::move(elements);
}

std::vector<Value> Signature::add_inputs(Graph& graph) const {
  std::vector<Value> values;
  for (const Input& input : inputs_) {
    values.push_back(graph.add_input(input.name, input.type));
    // A solved size, such as length - 1, is not positive by its own range.
    for (const Dim& size : input.type.shape) graph.assumptions().decide(at_most(1, size), true);
    if (input.fixed) values.back() = constant(graph, *input.fixed);
    if (input.elements) values.back() = sizes(graph, *input.elements, input.type.shape, input.type.dtype);
  }
  return values;
}

std::vector<std::string> Signature::origins() const {
  std::vector<std::string> texts;
  for (const Symbol& symbol : symbols_) {
    texts.push_back(text("{} {} of input {}", symbol.is_element ? "element" : "axis", symbol.position,
                         quote(inputs_[symbol.input].name)));
  }
  return texts;
}

std::optional<Binding> Signature::bind(CallExample call) const {
  std::map<int, Tensor> host;
  for (int position = 0; position < std::ssize(inputs_); ++position) {
    const Input& input = inputs_[position];
    if (call[position].shape.size() != input.type.shape.size()) return std::nullopt;
    if (!input.elements && !input.fixed) continue;
    if (to_shape(call[position].shape) != input.type.shape) return std::nullopt;
    host[position] = call[position].read();
  }
  Binding values;
  values.reserve(symbols_.size());
  for (const Symbol& symbol : symbols_) {
    values.push_back(symbol.is_element ? host[symbol.input].at(symbol.position).integer()
                                       : call[symbol.input].shape[symbol.position]);
    if (!contains(symbol.range, values.back())) return std::nullopt;
  }
  for (int position = 0; position < std::ssize(inputs_); ++position) {
    const Input& input = inputs_[position];
    if (evaluate(input.type.shape, values) != call[position].shape) return std::nullopt;
    if (input.fixed && *input.fixed != host[position]) return std::nullopt;
    if (!input.elements) continue;
    for (int64_t i = 0; i < std::ssize(*input.elements); ++i) {
      if ((*input.elements)[i].evaluate(values) != host[position].at(i).integer()) return std::nullopt;
    }
  }
  return values;
}

}  // namespace castiron
