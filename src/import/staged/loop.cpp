#include "import/staged/loop.hpp"

#include <algorithm>

#include "builder/contents.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "import/expression.hpp"
#include "import/scope.hpp"

namespace castiron {
namespace {

// An axis of the state stays as it began until an iteration changes it, and is free from then on. Its
// elements are always free. So a body has few variants, however long the loop runs.
DatumPtr widened_state(const DatumPtr& before, const DatumPtr& after) {
  if (!is_tensor(after) || !after->outline) return after;
  const bool keeps_rank =
      is_tensor(before) && before->outline && before->array.shape.size() == after->array.shape.size();
  std::shared_ptr<const Outline> outline = keeps_rank ? before->outline : after->outline;
  if (outline->elements || (keeps_rank && before->array.shape != after->array.shape)) {
    Outline wider{outline->axes};
    for (size_t axis = 0; keeps_rank && axis < wider.axes.size(); ++axis) {
      if (before->array.shape[axis] != after->array.shape[axis]) wider.axes[axis] = {};
    }
    outline = std::make_shared<const Outline>(std::move(wider));
  }
  return tensor_datum(after->array, after->owner, std::move(outline));
}

DatumPtr stack(Host& host, const Data& parts) {
  for (const DatumPtr& part : parts) {
    if (!is_tensor(part)) fail(Fault::Model, "a loop can collect only tensors");
    const Array& first = parts[0]->array;
    if (part->array.shape == first.shape && part->array.dtype == first.dtype) continue;
    fail(Fault::Input,
         "the loop collects {}{} in its first iteration and {}{} in a later one, which do not stack",
         first.dtype, first.shape, part->array.dtype, part->array.shape);
  }
  Extents shape = parts[0]->array.shape;
  shape.insert(shape.begin(), std::ssize(parts));
  return host.join(parts, std::move(shape));
}

// Its arguments are the limit, whether to start, the state, the scanned values and the captures. It gives
// what was collected only if there was an iteration.
struct Driver {
  Routine body;
  size_t states;
  size_t scanned;

  Data operator()(Host& host, const Data& arguments) const {
    const auto scalar_outline = std::make_shared<const Outline>();
    const auto number = [&](const DatumPtr& datum) { return host.read(datum).at(0).integer(); };
    Data inputs(arguments.begin() + 1, arguments.end());
    for (size_t i = 1; i <= states; ++i) inputs[i] = widened_state(nullptr, inputs[i]);
    std::vector<Data> collected(body->outputs.size() - 1 - states);
    const int64_t limit = number(arguments[0]);
    bool proceeds = number(arguments[1]) != 0;
    int64_t iteration = 0;
    for (; proceeds && iteration < limit; ++iteration) {
      inputs[0] = host_datum(Tensor::filled(Scalar::from_integer(DType::Int64, iteration)), scalar_outline);
      for (size_t i = 1 + states; i <= states + scanned; ++i)
        inputs[i] = slice_datum(arguments[i + 1], iteration);
      if (auto all = iteration == 0 ? host.repeat(body, inputs, {limit, states, scanned}) : std::nullopt) {
        for (size_t i = 0; i < states; ++i) (*all)[i] = widened_state(inputs[i + 1], (*all)[i]);
        return *all;
      }
      const Data results = host.call(body, inputs);
      proceeds = number(results[0]) != 0;
      for (size_t i = 1; i <= states; ++i) inputs[i] = widened_state(inputs[i], results[i]);
      for (size_t i = 0; i < collected.size(); ++i) collected[i].push_back(results[1 + states + i]);
    }
    Data results(inputs.begin() + 1, inputs.begin() + 1 + static_cast<int64_t>(states));
    for (size_t i = 0; iteration > 0 && i < collected.size(); ++i)
      results.push_back(stack(host, collected[i]));
    return results;
  }
};

Value one_element(Value value, DTypeSet dtypes, std::string_view role) {
  if (!dtypes.contains(value.dtype()))
    fail(Fault::Model, "{} is {}, but must be among {}", role, value->type, dtypes);
  return reshape(value, {});
}

// The types that the body would give in its first iteration, found in a graph that is thrown away. Empty if
// the body cannot be built for these values, as it may well not when there is no such iteration.
std::vector<Type> trial_types(const Call& call, const Looping& looping, const Routine& body) {
  Graph scratch(std::make_shared<Assumptions>(call.graph().assumptions()));
  scratch.assumptions().finish_import();
  std::vector<Type> types;
  try {
    std::vector<Value> inputs = {scratch.add(Op::Input, {}, Position{-1}, {DType::Int64, {}})};
    const auto add = [&](Value value) {
      inputs.push_back(insert_expression(scratch, *extract_expression(value)));
    };
    std::ranges::for_each(looping.state, add);
    for (const Value whole : looping.scanned)
      inputs.push_back(full(scratch, Scalar::from_integer(whole.dtype(), 0),
                            {whole.shape().begin() + 1, whole.shape().end()}));
    std::ranges::for_each(looping.captures, add);
    for (const Value result : Scope(scratch, *body, {}, false).invoke(body, inputs))
      types.push_back(result->type);
  } catch (const Error&) {
  } catch (const Suspended&) {
  } catch (const HostInputNeeded&) {
  }
  return types;
}

void add_empty_collections(const Call& call, const Looping& looping, const Routine& body,
                           std::vector<Value>& results) {
  const std::vector<Type> built = trial_types(call, looping, body);
  for (const std::optional<Type>& declared : looping.collected) {
    std::optional<Type> type = built.empty() ? declared : built[1 + results.size()];
    if (!type) fail(Fault::Unsupported, "the loop never runs, and nothing says what it would have collected");
    type->shape.insert(type->shape.begin(), 0);
    results.push_back(call.graph().add(Op::Empty, {}, {}, *type));
  }
}

}  // namespace

std::vector<Value> loop(const Call& call, const Looping& looping) {
  Graph& graph = call.graph();
  const size_t states = looping.state.size();
  const size_t outputs = 1 + states + looping.collected.size();
  const Routine body =
      make_routine(call, 1 + states + looping.scanned.size() + looping.captures.size(), outputs,
                   [outputs, build = looping.body](const Call& step) {
                     std::vector<Value> results = build(step);
                     if (results.size() != outputs)
                       fail(Fault::Model, "the loop's body gives {} values, not {}", results.size(), outputs);
                     results[0] = one_element(results[0], bools, "the loop's condition");
                     return results;
                   });
  Value limit = looping.limit ? cast(one_element(looping.limit, integers, "the loop's limit"), DType::Int64)
                              : size_scalar(graph, INT64_MAX);
  for (const Value whole : looping.scanned) {
    if (whole.rank() == 0) fail(Fault::Model, "cannot scan {}, which has no axes", whole->type);
    with_size(whole, 0, looping.scanned[0].size(0), "a scanned value");
  }
  if (!looping.scanned.empty()) {
    const Value length = size_scalar(graph, looping.scanned[0].size(0));
    limit = looping.limit ? minimum(limit, length) : length;
  }
  std::vector<Value> arguments = {limit, looping.proceed
                                             ? one_element(looping.proceed, bools, "the loop's condition")
                                             : scalar(graph, DType::Bool, 1)};
  arguments.insert(arguments.end(), looping.state.begin(), looping.state.end());
  arguments.insert(arguments.end(), looping.scanned.begin(), looping.scanned.end());
  std::vector<Value> results =
      call.suspend({arguments, looping.captures, Driver{body, states, looping.scanned.size()}});
  if (results.size() + 1 < outputs) add_empty_collections(call, looping, body, results);
  return results;
}

}  // namespace castiron
