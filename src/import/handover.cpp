#include "import/handover.hpp"

#include <algorithm>

#include "builder/sources.hpp"
#include "import/expression.hpp"

namespace castiron {
namespace {

std::vector<SourceAxis> axes_of(const Shape& dims) {
  std::vector<SourceAxis> axes;
  for (const Dim& dim : dims)
    axes.push_back(dim.is_constant() ? SourceAxis{dim.constant()} : SourceAxis{std::nullopt, to_string(dim)});
  return axes;
}

std::shared_ptr<const Outline> outline_of(Value value, const Shape* elements = nullptr) {
  return std::make_shared<const Outline>(Outline{
      axes_of(value.shape()), elements != nullptr ? std::optional(axes_of(*elements)) : std::nullopt});
}

}  // namespace

DatumPtr Export::make(const Data& inputs, const Data& outputs, const Binding* binding) const {
  if (kind == Kind::Passed) return inputs[position];
  if (kind == Kind::Ready) return ready;
  if (kind == Kind::Sequence) {
    Data made;
    for (const Export& item : items) made.push_back(item.make(inputs, outputs, binding));
    return sequence_datum(std::move(made));
  }
  if (binding == nullptr) return tensor_datum({nullptr, type.dtype, {}}, nullptr, outline);
  if (kind == Kind::Computed)
    return tensor_datum(outputs[position]->array, outputs[position]->owner, outline);
  Tensor tensor(type.dtype, evaluate(type.shape, *binding));
  for (int64_t i = 0; i < tensor.count(); ++i)
    tensor.set(i, Scalar::from_integer(type.dtype, elements[i].evaluate(*binding)));
  return host_datum(std::move(tensor), outline);
}

Exporter::Exporter(Graph& graph) : graph_(graph), constants_(constant_nodes(graph)) {}

Export Exporter::as_output(const std::string& name, Value value) {
  graph_.add_output(name, value);
  return {Export::Kind::Computed,
          static_cast<int>(graph_.outputs().size()) - 1,
          value->type,
          {},
          outline_of(value)};
}

Export Exporter::as_datum(const std::string& name, Value value) {
  constexpr int64_t small = 64;
  if (value.is(Op::Input)) return {Export::Kind::Passed, value->get<Position>().value};
  if (value.is(Op::Sequence)) {
    Export sequence{Export::Kind::Sequence};
    for (const Value item : value->inputs) sequence.items.push_back(as_datum(name, item));
    return sequence;
  }
  if (is_empty(value)) return {Export::Kind::Evaluated, 0, value->type, {}, outline_of(value)};
  Value base = value;
  while (base.is(Op::Reshape)) base = base.input(0);
  if (base.is(Op::Sizes) && static_extents(value.shape()))
    return {Export::Kind::Evaluated, 0, value->type, base->get<Shape>(),
            outline_of(value, &base->get<Shape>())};
  if (value.is(Op::Constant) && value->get<Tensor>().count() <= small)
    return {.ready = host_datum(value->get<Tensor>().copy(), outline_of(value))};
  const auto& outputs = graph_.outputs();
  const auto found = std::ranges::find(outputs, value, &NamedValue::value);
  if (found == outputs.end()) return as_output(name, value);
  return {
      Export::Kind::Computed, static_cast<int>(found - outputs.begin()), value->type, {}, outline_of(value)};
}

Export Exporter::as_datum_or_constant(const std::string& name, Value value) {
  if (!is_constant(value)) return as_datum(name, value);
  return {.ready = std::make_shared<const Datum>(
              Datum{.kind = Datum::Kind::Constant, .expression = extract_expression(value)})};
}

Data Handover::apply(Environment& environment, const Data& inputs, const Data& outputs,
                     const Binding* binding) const {
  Data data;
  for (const Export& argument : handed) data.push_back(argument.make(inputs, outputs, binding));
  if (!next_node) return data;
  for (const std::string& name : dropped) environment.values.erase(name);
  for (const auto& [name, value] : named) environment.values[name] = value.make(inputs, outputs, binding);
  if (*next_node != environment.cursor.node) {
    environment.cursor = {*next_node, {}};
    environment.answers.clear();
  }
  return data;
}

void Handover::answer(Environment& environment, Data results) const {
  if (!ordinal) return;
  environment.cursor.answered.push_back({*ordinal, static_cast<int>(results.size())});
  std::ranges::move(results, std::back_inserter(environment.answers));
}

}  // namespace castiron
