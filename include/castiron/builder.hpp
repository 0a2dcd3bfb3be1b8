// A graph, op by op. Misuse throws at the call that commits it, unless only a run's sizes can show it.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "castiron/engine.hpp"

// NOLINTBEGIN(google-explicit-constructor): numbers stand for values.
namespace castiron {
inline namespace v1 {

// An attribute of an op.
class Attribute {
 public:
  Attribute(const char* name, int64_t integer) : Attribute(name) { fields_.integer = integer; }
  Attribute(const char* name, int integer) : Attribute(name, int64_t{integer}) {}
  Attribute(const char* name, double real) : Attribute(name) {
    fields_.kind = CASTIRON_ATTRIBUTE_REAL;
    fields_.real = real;
  }
  Attribute(const char* name, std::string string) : Attribute(name) {
    fields_.kind = CASTIRON_ATTRIBUTE_STRING;
    string_ = std::move(string);
  }
  Attribute(const char* name, std::vector<int64_t> integers) : Attribute(name) {
    fields_.kind = CASTIRON_ATTRIBUTE_INTEGERS;
    integers_ = std::move(integers);
  }
  static Attribute like(castiron_dtype dtype) {
    Attribute attribute("like", dtype);
    attribute.fields_.kind = CASTIRON_ATTRIBUTE_DTYPE;
    return attribute;
  }

  castiron_attribute fields() const {
    castiron_attribute all = fields_;
    all.string = string_.c_str();
    all.integers = integers_.data();
    all.integer_count = integers_.size();
    return all;
  }

 private:
  explicit Attribute(const char* name) { fields_.name = name; }

  castiron_attribute fields_ = detail::sized<castiron_attribute>();
  std::string string_;
  std::vector<int64_t> integers_;
};

// A tensor of a builder, or a plain number, or by default an omitted input. Tensors are never promoted.
// Numbers, and sizes, take the dtype of the tensors that they meet.
class Value {
 public:
  Value() = default;
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Value(T number) : is_number_(true), is_weak_(true), real_(static_cast<double>(number)) {
    if constexpr (std::is_integral_v<T>) integer_ = static_cast<int64_t>(number);
  }

  castiron_dtype dtype() const {
    return !is_number_ ? port().dtype : integer_ ? CASTIRON_INT64 : CASTIRON_FLOAT64;
  }
  std::vector<Axis> shape() const { return is_number_ ? std::vector<Axis>() : port().shape.value(); }
  int rank() const { return static_cast<int>(shape().size()); }
  // An int64 scalar, which may be computed with, and given wherever an op takes a size.
  Value size(int axis) const {
    Value result = op("size", {*this}, {{"axis", axis}})[0];
    result.is_weak_ = true;
    return result;
  }

  // Adds any op, to the builder of its inputs. Those from `first_like` to `end_like` get one dtype.
  static std::vector<Value> op(const char* name, std::vector<Value> inputs,
                               const std::vector<Attribute>& attributes = {}, size_t first_like = 0,
                               size_t end_like = 0) {
    Handle builder;
    for (const Value& input : inputs) {
      if (builder && input.builder_ && input.builder_ != builder)
        throw Error(CASTIRON_MODEL_ERROR, std::string(name) + ": its inputs belong to different builders");
      if (!builder) builder = input.builder_;
    }
    if (!builder) throw Error(CASTIRON_MODEL_ERROR, std::string(name) + ": it needs a builder's value");
    const bool is_weak = unify(builder, inputs, first_like, end_like);
    std::vector<castiron_value> numbers;
    for (const Value& input : inputs)
      numbers.push_back(input.is_number_ ? input.as(builder, input.dtype()).number_ : input.number_);
    std::vector<castiron_attribute> fields;
    for (const Attribute& attribute : attributes) fields.push_back(attribute.fields());
    castiron_value next = 0;
    size_t count = 0;
    detail::check(castiron_builder_op(builder.get(), name, numbers.data(), numbers.size(), fields.data(),
                                      fields.size(), &next, &count));
    std::vector<Value> results;
    while (results.size() < count) results.push_back(Value(builder, next++, is_weak));
    return results;
  }

 private:
  friend class Builder;
  using Handle = std::shared_ptr<castiron_builder>;

  Value(Handle builder, castiron_value number, bool is_weak = false)
      : builder_(std::move(builder)), number_(number), is_weak_(is_weak) {}

  static Value constant(const Handle& builder, const View& view) {
    const castiron_tensor tensor = detail::to_c(view);
    castiron_value number = 0;
    detail::check(castiron_builder_constant(builder.get(), &tensor, &number));
    return {builder, number};
  }

  // Gives whether they are all numbers or sizes.
  static bool unify(const Handle& builder, std::vector<Value>& values, size_t first, size_t end) {
    const Value* strong = nullptr;
    castiron_dtype dtype = CASTIRON_INT64;
    for (size_t i = first; i < end; ++i) {
      if (strong == nullptr && !values[i].is_weak_) strong = &values[i];
      if (values[i].is_weak_ && values[i].dtype() != CASTIRON_INT64) dtype = values[i].dtype();
    }
    if (strong != nullptr) dtype = strong->dtype();
    for (size_t i = first; i < end; ++i) {
      if (values[i].is_weak_) values[i] = values[i].as(builder, dtype);
    }
    return strong == nullptr && first < end;
  }

  Value as(const Handle& builder, castiron_dtype wanted) const {
    const std::string name = castiron_dtype_name(wanted);
    if (dtype() == CASTIRON_FLOAT64 && name.find("float") == std::string::npos)
      throw Error(CASTIRON_MODEL_ERROR,
                  "a real number cannot meet a tensor of " + name + ". Cast the tensor.");
    Value own = !is_number_ ? *this : constant(builder, integer_ ? View(&*integer_, {}) : View(&real_, {}));
    return own.dtype() == wanted ? own : op("cast", {own}, {Attribute::like(wanted)})[0];
  }

  Port port() const {
    auto described = detail::sized<castiron_port>();
    detail::check(castiron_builder_describe(builder_.get(), number_, &described));
    return detail::from_c(described);
  }

  Handle builder_;
  castiron_value number_ = CASTIRON_OMITTED;
  bool is_number_ = false;
  bool is_weak_ = false;
  double real_ = 0;
  std::optional<int64_t> integer_;
};

class Builder {
 public:
  Builder() {
    castiron_builder* made = nullptr;
    detail::check(castiron_builder_create(&made));
    handle_.reset(made, castiron_builder_release);
  }

  // Free axes of one name are usually equal.
  Value input(const std::string& name, castiron_dtype dtype, const std::vector<Axis>& shape) {
    const detail::Axes axes(shape);
    const castiron_port port = axes.port(name, dtype);
    castiron_value number = 0;
    detail::check(castiron_builder_input(handle_.get(), &port, &number));
    return {handle_, number};
  }
  // It is copied.
  Value constant(const View& view) { return Value::constant(handle_, view); }
  template <class T>
  Value scalar(T number) {
    return constant(View(&number, {}));
  }

  void output(const std::string& name, const Value& value) {
    if (value.builder_ != handle_)
      throw Error(CASTIRON_MODEL_ERROR, "output '" + name + "' is not of this builder");
    detail::check(castiron_builder_output(handle_.get(), name.c_str(), value.number_));
  }

  Engine compile(const Options& options = {}) const {
    return Engine(options, [&](const castiron_options* given, castiron_engine** made) {
      return castiron_builder_compile(handle_.get(), given, made);
    });
  }

 private:
  Value::Handle handle_;
};

}  // namespace v1
}  // namespace castiron
// NOLINTEND(google-explicit-constructor)
