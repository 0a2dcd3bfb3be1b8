// Ops that read elements at computed positions.
#include "import/aten/indexing.hpp"

#include <algorithm>

#include "builder/contents.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/scatter.hpp"
#include "builder/segments.hpp"
#include "import/aten/converters.hpp"
#include "import/staged/selection.hpp"
#include "ir/indexing.hpp"

namespace castiron::aten {
namespace {

Value index(const Arguments& arguments) {
  const Value x = arguments.self();
  const Subscripts subscripts = subscripts_of(arguments);
  if (subscripts.axes.size() == 1) return take(x, subscripts.positions[0], subscripts.axes[0]);
  const Axes others(subscripts.order.begin() + std::ssize(subscripts.axes), subscripts.order.end());
  Shape shape = permuted(x.shape(), others);
  shape.insert(shape.begin() + subscripts.place, subscripts.shape.begin(), subscripts.shape.end());
  std::vector<Value> positions(x.rank());
  for (int i = 0; i < std::ssize(others); ++i) {
    const int axis = i < subscripts.place ? i : i + static_cast<int>(subscripts.shape.size());
    positions[others[i]] = iota(x.graph(), shape, axis);
  }
  for (size_t i = 0; i < subscripts.axes.size(); ++i) {
    Shape spread = subscripts.positions[i].shape();
    spread.resize(spread.size() + others.size() - subscripts.place, 1);
    positions[subscripts.axes[i]] = reshape(subscripts.positions[i], spread);
  }
  return gather(x, positions, shape);
}

Value take_from_front(Value x, Value indices, int axis) {
  return take(x, from_the_front(indices, x.size(axis)), axis);
}

Value gather_along(const Arguments& arguments) {
  const Value x = as_row(arguments.self());
  const Value indices = arguments.tensor("index");
  if (is_empty(indices)) return full(x.graph(), Scalar::from_integer(x.dtype(), 0), indices.shape());
  const int axis = arguments.axis();
  return with_rank_of(indices, take_along_axis(x, from_the_front(as_row(indices), x.size(axis)), axis));
}

Value masked_select(const Arguments& arguments) {
  const Value mask = arguments.tensor("mask");
  const Shape shape = broadcast_shapes(arguments.graph(), arguments.self().shape(), mask.shape());
  const Value chosen = flat_nonzero(arguments.call(), as_row(broadcast_to(mask, shape)));
  return take(reshape(broadcast_to(arguments.self(), shape), {product(shape)}), chosen, 0);
}

Value coordinates(const Arguments& arguments) {
  std::vector<Value> columns = nonzero(arguments.call(), as_row(arguments.self()));
  for (Value& column : columns) column = unsqueeze(column, {1});
  return slice_exactly(concat(columns, 1), 1, 0, arguments.self().rank());
}

Value repeat_positions(const Arguments& arguments) {
  const Value repeats = cast(as_row(arguments.self()), DType::Int64);
  const Value total = reshape(sum(repeats, {0}), {});
  const Dim length = arguments.has("output_size")
                         ? arguments.size("output_size")
                         : symbolic_contents(arguments.call().suspend({{total}})[0])[0];
  return cast(run_of_each(cumulative(Function::Add, repeats, 0, true), length), arguments.self().dtype());
}

// Like run_of_each, but with no scatter or scan if the runs plainly have one length, as a matrix's rows do.
Value bag_of_each(Value offsets, const Dim& length) {
  const Index variables = index_variables(offsets.shape());
  const auto start = element_as_dim(offsets, variables);
  if (!start || offsets.size(0) == 1) return run_of_each(offsets, length);
  const Linear linear = split_linear(*start, variables);
  const Dim& size = linear.strides[0];
  if (linear.rest != 0 || is_nonnegative(size - 1) != true || size * offsets.size(0) != length)
    return run_of_each(offsets, length);
  Graph& graph = offsets.graph();
  return binary(Function::FloorDivide, iota(graph, {length}, 0), size_scalar(graph, size));
}

// As [bags, 1]. Offsets that descend are an InputError.
Value bag_sizes(Value offsets, const Dim& bags, const Dim& length) {
  const Value end = size_scalar(offsets.graph(), length);
  const Value bounds = minimum(concat({offsets, reshape(end, {1})}, 0), end);
  const Value sizes = slice_exactly(bounds, 0, 1, bags) - slice_exactly(bounds, 0, 0, bags);
  return unsqueeze(checked_positions(from_the_front(sizes, length + 1), length + 1), {1});
}

Value embedding_bag(const Arguments& arguments) {
  const Value table = arguments.self();
  Graph& graph = table.graph();
  const Value indices = cast(arguments.tensor("indices"), DType::Int64);
  const Value offsets = cast(arguments.tensor("offsets"), DType::Int64);
  if (table.rank() != 2 || indices.rank() != 1 || offsets.rank() != 1)
    fail(Fault::Model, "expected a matrix, and vectors of indices and offsets");
  const Dim bags = offsets.size(0) - (arguments.flag("include_last_offset") ? 1 : 0);
  const Value found = bag_of_each(offsets, indices.size(0));
  const Value bag = relu(minimum(found, size_scalar(graph, bags - 1)));
  // Padding takes no part, nor does whatever lies before the first offset or after the last bag.
  const Value none = size_scalar(graph, -1);
  Value picks = checked_positions(from_the_front(indices, table.size(0)), table.size(0));
  picks =
      select(equal(indices, arguments.tensor("padding_idx")), none, select(equal(found, bag), picks, none));
  const auto collect = [&](const SegmentTerms& terms, Function function, DType dtype) {
    return segment_reduce(constant(graph, Tensor::filled(identity(function, dtype))), bags, bag, terms,
                          {function, /*is_sorted=*/true});
  };
  const SegmentTerms rows{table, picks, arguments.optional_tensor("per_sample_weights")};
  const int64_t mode = arguments.integer("mode");
  if (mode == 0) return collect(rows, Function::Add, table.dtype());
  const DType wide = widened(table.dtype());
  const Value one = scalar(graph, wide, 1);
  const auto padding = uniform_value(arguments.tensor("padding_idx"));
  const Value counts =
      padding && padding->integer() < 0
          ? cast(bag_sizes(offsets, bags, indices.size(0)), wide)
          : collect({reshape(one, {1, 1}), minimum(picks, size_scalar(graph, 0))}, Function::Add, wide);
  if (mode == 1) return cast(collect(rows, Function::Add, wide) / maximum(counts, one), table.dtype());
  return select(less(counts, one), scalar_like(table, 0), collect(rows, Function::Maximum, table.dtype()));
}

}  // namespace

Subscripts subscripts_of(const Arguments& arguments) {
  const Value x = arguments.self();
  Subscripts subscripts;
  int axis = 0;
  for (Value subscript : arguments.tensors("indices")) {
    const bool is_mask = subscript && (subscript.dtype() == DType::Bool || subscript.dtype() == DType::UInt8);
    if (is_mask && subscript.rank() == 0) fail(Fault::Unsupported, "a mask must have an axis");
    if (axis + (is_mask ? subscript.rank() : 1) > x.rank())
      fail(Fault::Model, "there are too many indices for {}", x->type);
    for (int own = 0; is_mask && own < subscript.rank(); ++own)
      subscript = with_size(subscript, own, x.size(axis + own), "the mask");
    for (const Value positions : is_mask ? nonzero(arguments.call(), subscript) : std::vector{subscript}) {
      if (positions) {
        subscripts.axes.push_back(axis);
        subscripts.positions.push_back(positions);
        subscripts.shape = broadcast_shapes(x.graph(), subscripts.shape, positions.shape());
      }
      ++axis;
    }
  }
  const Axes& axes = subscripts.axes;
  if (axes.empty()) fail(Fault::Model, "it has no index");
  subscripts.order = axes;
  for (axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) subscripts.order.push_back(axis);
  }
  subscripts.place = axes.back() - axes.front() + 1 == std::ssize(axes) ? axes.front() : 0;
  return subscripts;
}

Value from_the_front(Value indices, const Dim& size) {
  const auto plain = element_as_dim(indices, index_variables(indices.shape()));
  if (plain && plain->range().low >= 0) return indices;
  indices = cast(indices, DType::Int64);
  return select(less(indices, scalar_like(indices, 0)), size_scalar(indices.graph(), size), indices);
}

void add_indexing(Ops& ops) {
  ops.add({"index.Tensor"}, any_tensor, {}, index);
  ops.add({"index_select"}, any_tensor, {"dim"}, [](const Arguments& arguments) {
    const Value x = arguments.self();
    return with_rank_of(x, take_from_front(as_row(x), as_row(arguments.tensor("index")), arguments.axis()));
  });
  // Here and below, the arguments about gradients change no result.
  ops.add({"embedding"}, any_tensor, {"padding_idx", "scale_grad_by_freq", "sparse"},
          [](const Arguments& arguments) {
            return take_from_front(as_row(arguments.self()), arguments.tensor("indices"), 0);
          });
  ops.add({"_embedding_bag", "_embedding_bag_forward_only"}, floats,
          {"scale_grad_by_freq", "mode", "sparse", "include_last_offset", "padding_idx"}, embedding_bag);
  ops.add({"gather"}, any_tensor, {"dim", "sparse_grad"}, gather_along);
  ops.add({"masked_select"}, all_dtypes, {}, masked_select);
  ops.add({"nonzero"}, all_dtypes, {}, coordinates);
  ops.add({"repeat_interleave.Tensor"}, integers, {"output_size"}, repeat_positions);
}

}  // namespace castiron::aten
