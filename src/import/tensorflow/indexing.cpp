// Ops that read or write at computed positions, and those that find positions.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "builder/gather.hpp"
#include "builder/reduction.hpp"
#include "builder/scatter.hpp"
#include "builder/sort.hpp"
#include "import/staged/selection.hpp"
#include "import/tensorflow/converters.hpp"

namespace castiron::tensorflow {
namespace {

// TensorFlow does not count from the end, so a negative index is made one that the gather will refuse.
Value from_front(Value indices) {
  if (!signed_integers.contains(indices.dtype()) || is_empty(indices)) return indices;
  const auto plain = element_as_dim(indices, index_variables(indices.shape()));
  if (plain && !plain->has_variables()) {
    indices.graph().assumptions().require(at_most(0, *plain),
                                          [&] { return text("the index {} is negative", *plain); });
    return indices;
  }
  if (plain && is_nonnegative(*plain) == true) return indices;
  if (bit_width(indices.dtype()) < 32) indices = cast(indices, DType::Int32);
  return select(less(indices, scalar_like(indices, 0)), scalar_like(indices, INT32_MIN), indices);
}

Value gather_op(const Call& call) {
  const Value data = call.input(0);
  Value indices = from_front(call.input(1));
  int64_t batch = call.integer("batch_dims", 0);
  if (batch < 0) batch += indices.rank();
  int axis = call.optional_input(2) ? axis_input(call, 2, data.rank()) : 0;
  // With batch axes, the default axis is the first after them.
  if (axis == 0) axis = normalise_axis(batch, data.rank());
  if (batch < 0 || batch > axis || batch > indices.rank())
    fail(Fault::Model, "{} batch axes do not fit {} and {} along axis {}", batch, data.shape(),
         indices.shape(), axis);
  if (batch == 0) return take(data, indices, axis);
  for (int shared = 0; shared < batch; ++shared)
    indices = with_size(indices, shared, data.size(shared), "the indices");
  Shape shape = data.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin() + batch, indices.shape().end());
  const int rank = static_cast<int>(shape.size());
  Shape placed = indices.shape();
  placed.insert(placed.begin() + batch, axis - batch, 1);
  placed.resize(rank, 1);
  std::vector<Value> positions;
  for (int own = 0; own < data.rank(); ++own)
    positions.push_back(own == axis ? reshape(indices, placed)
                                    : iota(call.graph(), shape, own < axis ? own : own + rank - data.rank()));
  return gather(data, std::move(positions), shape);
}

// Only the default is accepted, which is to raise an error.
Value checked_indices(const Call& call, size_t position) {
  call.choice<bool>("bad_indices_policy", {{"", true}, {"DEFAULT", true}, {"ERROR", true}});
  return from_front(call.input(position));
}

Value scatter_into_zeros(const Call& call) {
  const Value updates = call.input(1);
  const Value zeros =
      full(call.graph(), Scalar::from_integer(updates.dtype(), 0), symbolic_contents(call.input(2)));
  return scatter_nd(zeros, checked_indices(call, 0), updates, Function::Add);
}

// Rows with a negative id go to one more segment, which is dropped.
Value reduce_segments(const Call& call, Function function) {
  const Value data = call.input(0);
  const Value ids = cast(call.input(1), DType::Int64);
  if (ids.rank() > data.rank())
    fail(Fault::Model, "the ids {} do not fit the data {}", ids.shape(), data.shape());
  Graph& graph = call.graph();
  const Dim count = size_input(call, 2);
  Shape shape(data.shape().begin() + ids.rank(), data.shape().end());
  shape.insert(shape.begin(), count + 1);
  Scalar start = identity(function, data.dtype());
  if (std::isinf(start.real())) {
    const DType dtype = data.dtype();
    const double largest = dtype == DType::Float64   ? DBL_MAX
                           : dtype == DType::Float32 ? FLT_MAX
                           : dtype == DType::Float16 ? 65504
                                                     : 0x1.fep127;
    start = Scalar::from_real(dtype, std::copysign(largest, start.real()));
  }
  const Value rows = maximum(ids, size_scalar(graph, -1)) + 1.0;
  return slice(scatter(full(graph, start, shape), {rows}, data, function), 0, 1, INT64_MAX);
}

// The ids are sorted, so the last says how many segments there are. One with no rows gives 0.
Value sum_sorted_segments(const Call& call, bool averages) {
  const Value ids = cast(from_front(ranked_input(call, 1, 1)), DType::Int64);
  const Value data = widen(with_size(call.input(0), 0, ids.size(0), "the data"));
  Graph& graph = call.graph();
  Shape shape = data.shape();
  const Value last = maximum(reduce(Function::Maximum, ids, {0}), size_scalar(graph, -1));
  shape[0] = symbolic_contents(call.suspend({{last + 1.0}})[0])[0];
  const auto total = [&](Value terms, const Shape& result) {
    return scatter(full(graph, Scalar::from_integer(data.dtype(), 0), result), {ids}, terms, Function::Add);
  };
  Value y = total(data, shape);
  std::fill(shape.begin() + 1, shape.end(), 1);
  if (averages) y = y / maximum(total(scalar_like(y, 1), shape), scalar_like(y, 1));
  return cast(y, call.input(0).dtype());
}

// Each row of a matrix has bins of its own. Values beyond them go to one more, which is dropped.
Value count_bins(const Call& call) {
  Graph& graph = call.graph();
  Value values = call.input(0);
  const Value weights = call.input(2);
  const bool by_rows = call.node().op == "DenseBincount" && values.rank() == 2;
  if (!by_rows) values = reshape(values, {1, values.count()});
  const Dim size = size_input(call, 1);
  const bool is_binary = call.flag("binary_output");
  const Value terms =
      is_binary || is_empty(weights) ? scalar_like(weights, 1) : reshape(weights, values.shape());
  const Value bins = minimum(cast(from_front(values), DType::Int64), size_scalar(graph, size));
  const Value counts =
      scatter(full(graph, Scalar::from_integer(weights.dtype(), 0), {values.size(0), size + 1}),
              {iota(graph, values.shape(), 0), bins}, terms, is_binary ? Function::Maximum : Function::Add);
  const Value kept = slice_exactly(counts, 1, 0, size);
  return by_rows ? kept : squeeze(kept, {0});
}

Value bucketize(const Call& call) {
  const Value x = call.input(0);
  const auto boundaries = call.attribute<std::vector<double>>("boundaries");
  Tensor limits(x.dtype() == DType::Float64 ? x.dtype() : DType::Float32, {std::ssize(boundaries)});
  for (int64_t i = 0; i < limits.count(); ++i)
    limits.set(i, Scalar::from_real(limits.dtype(), boundaries[i]));
  const Value is_below = less(unsqueeze(cast(x, limits.dtype()), {x.rank()}), constant(call.graph(), limits));
  return squeeze(sum(cast(unary(Function::Not, is_below), DType::Int32), {x.rank()}), {x.rank()});
}

Value where(const Call& call) {
  const Value x = call.input(0);
  if (x.rank() == 0)
    return full(call.graph(), Scalar::from_integer(DType::Int64, 0), {flat_nonzero(call, x).size(0), 0});
  std::vector<Value> columns = nonzero(call, x);
  for (Value& column : columns) column = unsqueeze(column, {1});
  return concat(std::move(columns), 1);
}

std::vector<Value> top_k(const Call& call) {
  const Value x = call.input(0);
  const int axis = normalise_axis(-1, x.rank());
  const Dim count = size_input(call, 1);
  const auto complaint = [&] { return text("cannot take the top {} of {}", count, x.shape()); };
  call.graph().assumptions().require(at_most(0, count), complaint);
  call.graph().assumptions().require(at_most(count, x.size(axis)), complaint);
  const Sorted top = sort(x, axis, true, count);
  return {top.values, cast(top.positions, type_attribute(call, "index_type", DType::Int32))};
}

std::vector<Value> unique(const Call& call) {
  const Distinct found = distinct(call, ranked_input(call, 0, 1), false);
  const DType dtype = type_attribute(call, "out_idx", DType::Int32);
  return {found.values, cast(found.inverse, dtype), cast(found.counts, dtype)};
}

// How many elements of each sorted row come before each value.
Value search_sorted(const Call& call, Function is_before) {
  const Value before =
      binary(is_before, unsqueeze(ranked_input(call, 0, 2), {1}), unsqueeze(ranked_input(call, 1, 2), {2}));
  return squeeze(sum(cast(before, type_attribute(call, "out_type", DType::Int32)), {2}), {2});
}

}  // namespace

void add_indexing(Ops& ops) {
  using enum Function;
  ops.add({"Gather", "GatherV2", "ResourceGather"}, any_tensor, {"batch_dims", "validate_indices", "dtype"},
          gather_op);
  ops.add({"GatherNd", "ResourceGatherNd"}, any_tensor, {"bad_indices_policy", "dtype"},
          [](const Call& call) { return gather_nd(call.input(0), checked_indices(call, 1), 0); });
  ops.add({"ScatterNd"}, all_dtypes, {"bad_indices_policy"}, scatter_into_zeros);
  const auto add_scatter = [&](std::string_view op, Combining combining) {
    ops.add({op}, all_dtypes, {"bad_indices_policy"}, [combining](const Call& call) {
      const Value updates = combining == Subtract ? -call.input(2) : call.input(2);
      return scatter_nd(call.input(0), checked_indices(call, 1), updates,
                        combining == Subtract ? Add : combining);
    });
  };
  add_scatter("TensorScatterUpdate", std::nullopt);
  add_scatter("TensorScatterAdd", Add);
  add_scatter("TensorScatterSub", Subtract);
  add_scatter("TensorScatterMin", Minimum);
  add_scatter("TensorScatterMax", Maximum);
  const auto add_segments = [&](std::string_view op, Function function) {
    ops.add({op}, numbers, {}, [function](const Call& call) { return reduce_segments(call, function); });
  };
  add_segments("UnsortedSegmentSum", Add);
  add_segments("UnsortedSegmentProd", Multiply);
  add_segments("UnsortedSegmentMin", Minimum);
  add_segments("UnsortedSegmentMax", Maximum);
  ops.add({"SegmentSum"}, numbers, {}, [](const Call& call) { return sum_sorted_segments(call, false); });
  ops.add({"SegmentMean"}, numbers, {}, [](const Call& call) { return sum_sorted_segments(call, true); });
  ops.add({"Bincount", "DenseBincount"}, numbers, {"binary_output"}, count_bins);
  ops.add({"Bucketize"}, numbers, {"boundaries"}, bucketize);
  ops.add({"Where"}, all_dtypes, {}, where);
  ops.add({"TopKV2"}, numbers, {"sorted", "index_type"}, top_k);
  ops.add({"Unique", "UniqueWithCounts"}, all_dtypes, {"out_idx"}, unique);
  ops.add({"LowerBound"}, numbers, {"out_type"}, [](const Call& call) { return search_sorted(call, Less); });
  ops.add({"UpperBound"}, numbers, {"out_type"},
          [](const Call& call) { return search_sorted(call, LessEqual); });
}

}  // namespace castiron::tensorflow
