// The diagonals of matrices, as masks and identities are made of.
#include <algorithm>

#include "builder/gather.hpp"
#include "import/tensorflow/converters.hpp"

namespace castiron::tensorflow {
namespace {

Value matrix_input(const Call& call) {
  const Value x = call.input(0);
  if (x.rank() < 2) fail(Fault::Model, "expected a matrix, but found {}", x->type);
  return x;
}

void check_is_main(const Call& call, size_t position) {
  const Extents diagonals =
      call.optional_input(position) ? integer_contents(call.input(position)) : Extents();
  if (std::ranges::any_of(diagonals, [](int64_t k) { return k != 0; }))
    fail(Fault::Unsupported, "k is {}, but only the main diagonal is supported", diagonals);
}

Value band_part(const Call& call) {
  const Value x = matrix_input(call);
  Graph& graph = call.graph();
  const Shape matrix = {x.size(-2), x.size(-1)};
  Value kept = scalar(graph, DType::Bool, 1);
  for (int side = 0; side < 2; ++side) {
    // A negative number of diagonals stands for all of them.
    const Dim diagonals = size_input(call, 1 + side);
    if (!graph.assumptions().decide(at_most(0, diagonals), true)) continue;
    kept = binary(
        Function::And, kept,
        less_equal(iota(graph, matrix, side), iota(graph, matrix, 1 - side) + size_scalar(graph, diagonals)));
  }
  return x.dtype() == DType::Bool ? binary(Function::And, x, kept) : select(kept, x, scalar_like(x, 0));
}

Value with_diagonal(Value x, Value diagonal) {
  Graph& graph = x.graph();
  const Shape matrix = {x.size(-2), x.size(-1)};
  diagonal = with_size(diagonal, -1, min(matrix[0], matrix[1]), "the diagonal");
  Shape after(diagonal.rank(), 0);
  after.back() = matrix[1] - diagonal.size(-1);
  const Value row = pad(diagonal, Shape(diagonal.rank(), 0), after, scalar_like(x, 0));
  return select(equal(iota(graph, matrix, 0), iota(graph, matrix, 1)), unsqueeze(row, {row.rank() - 1}), x);
}

// Given only one of its sizes, the matrix is as small as it can be.
Value from_diagonal(const Call& call) {
  check_is_main(call, 1);
  const Value diagonal = call.input(0);
  Shape shape = diagonal.shape();
  shape.push_back(shape.at(normalise_axis(-1, diagonal.rank())));
  for (size_t side = 0; side < 2 && call.optional_input(2); ++side) {
    const Dim size = size_input(call, 2 + side);
    if (size != -1) shape[shape.size() - 2 + side] = size;
  }
  return with_diagonal(broadcast_to(call.optional_input(4) ? call.input(4) : scalar_like(diagonal, 0), shape),
                       diagonal);
}

Value diagonal_of(const Call& call) {
  check_is_main(call, 1);
  const Value x = matrix_input(call);
  Shape shape(x.shape().begin(), x.shape().end() - 1);
  shape.back() = min(x.size(-2), x.size(-1));
  std::vector<Value> positions;
  for (int axis = 0; axis < x.rank(); ++axis)
    positions.push_back(iota(call.graph(), shape, std::min(axis, x.rank() - 2)));
  return gather(x, std::move(positions), shape, {.checked = false});
}

}  // namespace

void add_diagonals(Ops& ops) {
  ops.add({"MatrixBandPart"}, all_dtypes, {}, band_part);
  ops.add({"MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"}, all_dtypes, {"align"}, from_diagonal);
  ops.add({"MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3"}, all_dtypes, {"align"}, diagonal_of);
  ops.add({"MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3"}, all_dtypes, {"align"},
          [](const Call& call) {
            check_is_main(call, 2);
            return with_diagonal(matrix_input(call), call.input(1));
          });
}

}  // namespace castiron::tensorflow
