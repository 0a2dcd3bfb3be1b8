// Ops that read elements at computed positions.
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/scatter.hpp"
#include "import/onnx/converters.hpp"

namespace castiron::onnx {
namespace {

int axis_of(const Call& call) { return normalise_axis(call.integer("axis", 0), call.input(0).rank()); }

// A list with one entry for each position along an axis, shaped to broadcast over `x`.
Value laid_along(Value list, Value x, int axis) {
  Shape shape(x.rank(), 1);
  shape[axis] = x.size(axis);
  return reshape(list, shape);
}

Value one_hot(const Call& call) {
  Graph& graph = call.graph();
  const Dim depth = only(symbolic_contents(cast(call.input(1), DType::Int64)), "depth");
  graph.assumptions().require(at_most(0, depth), [&] { return text("the depth {} is negative", depth); });
  const int axis = normalise_axis(call.integer("axis", -1), call.input(0).rank() + 1);
  Value indices = unsqueeze(cast(call.input(0), DType::Int64), {axis});
  if (call.version() >= 11) {
    indices = select(less(indices, size_scalar(graph, 0)), indices + size_scalar(graph, depth), indices);
  }
  Shape classes(indices.rank(), 1);
  classes[axis] = depth;
  const std::vector<Value> values = split(reshape(call.input(2), {2}), 0, {1, 1});
  return select(equal(indices, iota(graph, classes, axis)), values[1], values[0]);
}

Value reverse_sequence(const Call& call) {
  const Value x = call.input(0);
  const int time = normalise_axis(call.integer("time_axis", 0), x.rank());
  const int batch = normalise_axis(call.integer("batch_axis", 1), x.rank());
  if (time == batch) fail(Fault::Model, "the time and batch axes are both {}", time);
  const Value lengths = laid_along(cast(call.input(1), DType::Int64), x, batch);
  const Value step = iota(call.graph(), x.shape(), time);
  return take_along_axis(x, select(less(step, lengths), lengths - step - 1.0, step), time);
}

Value tensor_scatter(const Call& call) {
  Graph& graph = call.graph();
  const Value cache = call.input(0);
  const int axis = normalise_axis(call.integer("axis", -2), cache.rank());
  if (axis == 0 || call.input(1).rank() != cache.rank()) {
    fail(Fault::Model, "cannot write {} along axis {} of {}", call.input(1)->type, axis, cache->type);
  }
  Shape shape = cache.shape();
  shape[axis] = call.input(1).size(axis);
  const Shape leading(shape.begin(), shape.begin() + axis + 1);
  std::vector<Value> indices;
  for (int own = 0; own <= axis; ++own) indices.push_back(iota(graph, leading, own));
  Value& position = indices.back();
  if (const Value starts = call.optional_input(2)) position = position + laid_along(starts, position, 0);
  if (call.choice<bool>("mode", {{"linear", false}, {"circular", true}})) {
    position = binary(Function::Modulo, position, size_scalar(graph, cache.size(axis)));
  }
  return scatter(cache, indices, broadcast_to(call.input(1), shape));
}

}  // namespace

void add_indexing(Ops& ops) {
  ops.add("Gather", all_dtypes, {"axis"},
          [](const Call& call) { return take(call.input(0), call.input(1), axis_of(call)); });
  ops.add("GatherElements", all_dtypes, {"axis"},
          [](const Call& call) { return take_along_axis(call.input(0), call.input(1), axis_of(call)); });
  ops.add("GatherND", all_dtypes, {"batch_dims"}, [](const Call& call) {
    return gather_nd(call.input(0), call.input(1), static_cast<int>(call.integer("batch_dims", 0)));
  });
  ops.add("OneHot", numbers, {"axis"}, one_hot);
  ops.add("ReverseSequence", all_dtypes, {"batch_axis", "time_axis"}, reverse_sequence);
  ops.add("TensorScatter", any_tensor, {"axis", "mode"}, tensor_scatter);
}

}  // namespace castiron::onnx
