// Pointwise ops, movement and indexing.
#include "builder/contents.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/scatter.hpp"
#include "import/native/converters.hpp"
#include "import/staged/selection.hpp"

namespace castiron::native {
namespace {

Dim size_of(Value value) {
  if (value.rank() != 0 || !is_integer(value.dtype()))
    fail(Fault::Model, "a size must be an integer scalar, not {}", value->type);
  return symbolic_contents(value)[0];
}

// Python's rules. An omitted bound is open.
Value slice_op(const Call& call) {
  const Value x = call.input(0);
  const int axis = axis_of(call);
  const int64_t step = call.integer("step", 1);
  const Dim start = call.optional_input(1) ? size_of(call.input(1)) : step < 0 ? -1 : 0;
  const Dim end = call.optional_input(2) ? size_of(call.input(2)) : step < 0 ? INT64_MIN : INT64_MAX;
  if (step < 0 && !call.graph().assumptions().decide(at_most(-x.size(axis), start), true))
    return slice_exactly(x, axis, 0, 0);
  return slice(x, axis, start, end, step);
}

// Into equal sections, or into the lengths that follow.
std::vector<Value> split_op(const Call& call) {
  constexpr int64_t most_sections = 65536;
  const Value x = call.input(0);
  const int axis = axis_of(call);
  const auto sections = call.optional_attribute<int64_t>("sections");
  if (!sections) return split(x, axis, sizes_from(call, 1));
  const auto complaint = [&] {
    return text("axis {} of {} does not split into {} equal sections", axis, x.shape(), *sections);
  };
  if (*sections < 1 || *sections > most_sections) fail(Fault::Model, "{}", complaint());
  call.graph().assumptions().require(same(mod(x.size(axis), *sections), 0), complaint);
  return split(x, axis, Shape(*sections, floor_div(x.size(axis), *sections)));
}

// (x, fill, the amount before each axis, the amount after each)
Value pad_op(const Call& call) {
  Value x = call.input(0);
  const Shape amounts = sizes_from(call, 2);
  if (amounts.size() != 2 * x.shape().size())
    fail(Fault::Model, "{} needs two amounts for each axis, but has {} in all", x->type, amounts.size());
  for (const Dim& amount : amounts)
    call.graph().assumptions().require(at_most(0, amount), [&] { return text("cannot pad by {}", amount); });
  const Shape before(amounts.begin(), amounts.begin() + x.rank());
  const Shape after(amounts.begin() + x.rank(), amounts.end());
  const auto border = call.choice<std::optional<Border>>("mode", {{"constant", std::nullopt},
                                                                  {"edge", Border::Edge},
                                                                  {"reflect", Border::Reflect},
                                                                  {"wrap", Border::Wrap}});
  if (!border) return pad(x, before, after, call.input(1));
  for (int axis = 0; axis < x.rank(); ++axis) x = extend_axis(x, axis, before[axis], after[axis], *border);
  return x;
}

Value transpose_op(const Call& call) {
  Axes order;
  for (const int64_t axis : call.attribute<Extents>("axes"))
    order.push_back(normalise_axis(axis, call.input(0).rank()));
  return transpose(call.input(0), order);
}

Value broadcast_op(const Call& call) {
  const Shape shape = sizes_from(call, 1);
  // Making a tensor of the shape refuses a negative size.
  return broadcast_to(call.input(0), full(call.graph(), Scalar(), shape).shape());
}

// (data, updates, indices...)
Value scatter_op(const Call& call) {
  const Value updates = call.input(1);
  const bool combines = call.optional_attribute<std::string>("function").has_value();
  return scatter(call.input(0), {call.inputs().begin() + 2, call.inputs().end()}, updates,
                 combines ? Combining(combining_function(call)) : std::nullopt);
}

DType dtype_of(const Call& call) { return call.attribute<Tensor>("like").dtype(); }

}  // namespace

Shape sizes_from(const Call& call, size_t first) {
  Shape sizes;
  for (size_t input = first; input < call.node().inputs.size(); ++input)
    sizes.push_back(size_of(call.input(input)));
  return sizes;
}

int axis_of(const Call& call) {
  return normalise_axis(call.attribute<int64_t>("axis"), call.input(0).rank());
}

Axes axes_of(const Call& call) {
  return normalise_axes(call.attribute<Extents>("axes"), call.input(0).rank());
}

Function combining_function(const Call& call) {
  return call.choice<Function>("function", {{"add", Function::Add},
                                            {"multiply", Function::Multiply},
                                            {"minimum", Function::Minimum},
                                            {"maximum", Function::Maximum}});
}

void add_array_ops(Registry& registry) {
  const auto add = [&](std::string op, std::vector<std::string_view> attributes,
                       std::function<Results(const Call&)> convert, DTypeSet dtypes = any_tensor) {
    registry.add(dialect, std::move(op), {dtypes, std::move(attributes), std::move(convert)});
  };
  for (int code = 0; code < function_count; ++code) {
    const auto function = static_cast<Function>(code);
    add(to_string(function), {}, [function](const Call& call) {
      return info(function).arity == 1 ? unary(function, call.input(0))
                                       : binary(function, call.input(0), call.input(1));
    });
  }
  add("identity", {}, [](const Call& call) { return call.input(0); });
  add("size", {"axis"},
      [](const Call& call) { return size_scalar(call.graph(), call.input(0).size(axis_of(call))); });
  add("iota", {}, [](const Call& call) { return iota(call.graph(), {size_of(call.input(0))}, 0); });
  add("cast", {"like"}, [](const Call& call) { return cast(call.input(0), dtype_of(call)); });
  add("bitcast", {"like"}, [](const Call& call) { return bitcast(call.input(0), dtype_of(call)); });
  add("where", {}, [](const Call& call) { return select(call.input(0), call.input(1), call.input(2)); });
  add("reshape", {}, [](const Call& call) { return reshape_inferring(call.input(0), sizes_from(call, 1)); });
  add("transpose", {"axes"}, transpose_op);
  add("broadcast_to", {}, broadcast_op);
  add("slice", {"axis", "step"}, slice_op);
  add("split", {"axis", "sections"}, split_op);
  add("concatenate", {"axis"}, [](const Call& call) { return concat(call.inputs(), axis_of(call)); });
  add("pad", {"mode"}, pad_op);
  add("tile", {}, [](const Call& call) { return tile(call.input(0), sizes_from(call, 1)); });
  add("take", {"axis"}, [](const Call& call) { return take(call.input(0), call.input(1), axis_of(call)); });
  add("take_along_axis", {"axis"},
      [](const Call& call) { return take_along_axis(call.input(0), call.input(1), axis_of(call)); });
  add("scatter", {"function"}, scatter_op, all_dtypes);
  add(
      "nonzero", {}, [](const Call& call) { return nonzero(call, call.input(0)); }, all_dtypes);
}

}  // namespace castiron::native
