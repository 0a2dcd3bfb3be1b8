#include "builder/reduction.hpp"

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "ir/indexing.hpp"

namespace castiron {

Value reduce(Function function, Value x, Axes axes) {
  std::erase_if(axes, [&](int axis) { return x.size(axis) == 1; });
  if (axes.empty()) return x;
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  if (is_empty(x)) return full(x.graph(), identity(function, x.dtype()), shape);
  return emit(x.graph(), Op::Reduce, {x}, Reduction{function, std::move(axes)},
              {x.dtype(), std::move(shape)});
}

Value mean(Value x, const Axes& axes) {
  const Value total = sum(widen(x), axes);
  return cast(total / size_as(x.graph(), product(permuted(x.shape(), axes)), total.dtype()), x.dtype());
}

Value arg_extreme(Function function, Value x, int axis, bool last_of_ties) {
  Graph& graph = x.graph();
  Value hit = equal(x, reduce(function, x, {axis}));
  if (is_float(x.dtype())) hit = binary(Function::Or, hit, unary(Function::IsNan, x));
  const Value candidates =
      select(hit, iota(graph, x.shape(), axis), size_scalar(graph, last_of_ties ? 0 : x.size(axis)));
  return reduce(last_of_ties ? Function::Maximum : Function::Minimum, candidates, {axis});
}

// Each sum is a masked reduction, whose work is quadratic, so a long axis is summed in blocks.
Value cumulative_sum(Value x, int axis, bool exclusive) {
  constexpr int64_t longest = 512;
  constexpr int64_t block = 32;
  Graph& graph = x.graph();
  const Value row = widen(move_axis(x, axis, -1));
  const int last = row.rank() - 1;
  const Dim& length = row.size(last);
  Value sums;
  if (graph.assumptions().decide(at_most(length, longest), true)) {
    const Value counts = binary(exclusive ? Function::Less : Function::LessEqual,
                                iota(graph, {length, length}, 1), iota(graph, {length, length}, 0));
    sums = reshape(sum(select(counts, unsqueeze(row, {last}), scalar_like(row, 0)), {last + 1}), row.shape());
  } else {
    Shape after(row.rank(), 0);
    Shape blocked = row.shape();
    blocked.back() = ceil_div(length, block);
    after.back() = blocked.back() * block - length;
    blocked.emplace_back(block);
    const Value padded = pad(row, Shape(row.rank(), 0), after, scalar_like(row, 0));
    const Value blocks = reshape(padded, blocked);
    const Value totals =
        cumulative_sum(blocks, last + 1, exclusive) + cumulative_sum(sum(blocks, {last + 1}), last, true);
    sums = slice_exactly(reshape(totals, padded.shape()), last, 0, length);
  }
  return cast(move_axis(sums, -1, axis), x.dtype());
}

Value softmax(Value x, const Axes& axes) {
  return emit(x.graph(), Op::Softmax, {x}, Reduction{Function::Add, axes}, x->type);
}

Value log_softmax(Value x, const Axes& axes) {
  const Value shifted = widen(x) - reduce(Function::Maximum, widen(x), axes);
  return cast(shifted - unary(Function::Log, sum(unary(Function::Exp, shifted), axes)), x.dtype());
}

Value normalise(Op kind, Value x, const Axes& axes, double epsilon) {
  return emit(x.graph(), kind, {x}, Normalisation{axes, epsilon}, x->type);
}

}  // namespace castiron
