#include "import/aten/arguments.hpp"

#include <algorithm>

#include "builder/contents.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"

namespace castiron::aten {
namespace {

std::vector<std::string> words_of(const Call& call, std::string_view name) {
  return call.optional_attribute<std::vector<std::string>>(name).value_or(std::vector<std::string>());
}

template <class Item>
Item first_of(const std::vector<Item>& items, std::string_view name) {
  if (items.empty()) fail(Fault::Model, "'{}' is empty", name);
  return items[0];
}

DType dtype_named(const std::string& name) {
  for (int code = 0; code < dtype_count; ++code) {
    if (to_string(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  fail(Fault::Unsupported, "the dtype {} is not supported", quote(name));
}

}  // namespace

Arguments::Arguments(const Call& call)
    : call_(call),
      operands_(words_of(call, "operands")),
      numbers_(call.optional_attribute<Extents>("numbers").value_or(Extents())) {}

bool Arguments::needs(size_t output) const {
  const std::vector<std::string>& outputs = call_.node().outputs;
  return output < outputs.size() && !outputs[output].empty();
}

DType Arguments::recorded_dtype(size_t output) const {
  const std::vector<std::string> dtypes = words_of(call_, "dtypes");
  if (output >= dtypes.size()) fail(Fault::Model, "the dtype of result {} is not recorded", output);
  return dtype_named(dtypes[output]);
}

int Arguments::recorded_rank() const { return first_of(call_.attribute<Extents>("ranks"), "ranks"); }

bool Arguments::has(std::string_view name) const {
  return call_.node().attributes.contains(name) || std::ranges::count(operands_, name) > 0;
}

std::vector<Value> Arguments::tensors(std::string_view name) const {
  std::vector<Value> values;
  for (size_t position = 0; position < operands_.size(); ++position) {
    if (operands_[position] == name) values.push_back(call_.optional_input(position));
  }
  return values;
}

Operand Arguments::operand(std::string_view name) const {
  if (const auto found = std::ranges::find(operands_, name); found != operands_.end()) {
    const int64_t position = found - operands_.begin();
    return {call_.input(position), std::ranges::count(numbers_, position) > 0};
  }
  const auto found = call_.node().attributes.find(name);
  if (found == call_.node().attributes.end()) fail(Fault::Model, "the argument '{}' is missing", name);
  if (const auto* whole = std::get_if<int64_t>(&found->second)) return {size_scalar(graph(), *whole), true};
  if (const auto* truth = std::get_if<Tensor>(&found->second)) return {constant(graph(), *truth), true};
  return {scalar(graph(), DType::Float64, call_.attribute<double>(name)), true};
}

Value Arguments::number(std::string_view name, DType dtype) const { return cast(tensor(name), dtype); }

Shape Arguments::sizes(std::string_view name) const {
  const std::vector<Value> values = tensors(name);
  if (values.empty()) return to_shape(call_.attribute<Extents>(name));
  Shape dims;
  for (const Value value : values) {
    if (!value) fail(Fault::Model, "'{}' lacks an element", name);
    dims.push_back(first_of(symbolic_contents(value), name));
  }
  return dims;
}

Dim Arguments::size(std::string_view name) const { return first_of(symbolic_contents(tensor(name)), name); }

Extents Arguments::integers(std::string_view name) const {
  Extents numbers;
  for (const Dim& dim : sizes(name)) numbers.push_back(graph().assumptions().specialise(dim));
  return numbers;
}

Extents Arguments::integers(std::string_view name, int axes) const {
  Extents numbers = integers(name);
  if (numbers.size() == 1) numbers.resize(std::max(axes, 0), numbers[0]);
  if (std::ssize(numbers) != axes)
    fail(Fault::Model, "'{}' is {}, but there are {} axes", name, numbers, axes);
  return numbers;
}

int64_t Arguments::integer(std::string_view name) const {
  return first_of(integer_contents(tensor(name)), name);
}

double Arguments::real(std::string_view name) const { return first_of(real_contents(tensor(name)), name); }

std::string Arguments::word(std::string_view name) const {
  return call_.optional_attribute<std::string>(name).value_or("");
}

DType Arguments::dtype(std::string_view name, DType usual) const {
  return has(name) ? dtype_named(word(name)) : usual;
}

int Arguments::axis(std::string_view name) const {
  return normalise_axis(integer(name), std::max(self().rank(), 1));
}

Value as_row(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Value with_rank_of(Value original, Value result) {
  return original.rank() == 0 ? reshape(result, {}) : result;
}

}  // namespace castiron::aten
