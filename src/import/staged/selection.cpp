#include "import/staged/selection.hpp"

#include <algorithm>
#include <numeric>

#include "builder/contents.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/sort.hpp"

namespace castiron {
namespace {

// From int64 [slices, width], the first positions, the inverse and the counts.
Data find_distinct(const Tensor& keys, bool sorted) {
  const int64_t slices = keys.shape()[0];
  const int64_t width = keys.shape()[1];
  const auto slice_at = [&](int64_t position) {
    return std::span(reinterpret_cast<const int64_t*>(keys.data()) + position * width, width);
  };
  const auto is_before = [&](int64_t a, int64_t b) {
    return std::ranges::lexicographical_compare(slice_at(a), slice_at(b));
  };
  Extents order(slices);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, is_before);
  Extents firsts;
  Extents first_of(slices);
  for (const int64_t position : order) {
    if (firsts.empty() || is_before(firsts.back(), position)) firsts.push_back(position);
    first_of[position] = firsts.back();
  }
  if (!sorted) std::ranges::sort(firsts);
  Extents inverse(slices);
  Extents counts(firsts.size());
  for (int64_t group = 0; group < std::ssize(firsts); ++group) inverse[firsts[group]] = group;
  for (int64_t position = 0; position < slices; ++position) {
    inverse[position] = inverse[first_of[position]];
    ++counts[inverse[position]];
  }
  return {host_datum(Tensor::of_integers(firsts)), host_datum(Tensor::of_integers(inverse)),
          host_datum(Tensor::of_integers(counts))};
}

}  // namespace

Value flat_nonzero(const Call& call, Value x) {
  const Value mask = reshape(cast(x, DType::Bool), {x.count()});
  const Value count = reshape(sum(cast(mask, DType::Int64), {0}), {});
  if (uniform_value(count)) {
    call.skip_suspension();
    return arg_sort(mask, 0, true, uniform_value(count).value().integer());
  }
  const std::vector<Value> measured = call.suspend({{count, mask}});
  return arg_sort(measured[1], 0, true, symbolic_contents(measured[0])[0]);
}

std::vector<Value> nonzero(const Call& call, Value x) {
  Value rest = flat_nonzero(call, x);
  std::vector<Value> positions(x.rank());
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    const Value size = size_scalar(call.graph(), x.size(axis));
    positions[axis] = axis == 0 ? rest : binary(Function::Remainder, rest, size);
    rest = rest / size;
  }
  return positions;
}

Distinct distinct(const Call& call, Value x, bool sorted) {
  if (x.rank() == 0) fail(Fault::Model, "{} has no axis to take slices along", x->type);
  const Dim width = product(std::span(x.shape()).subspan(1));
  const Value keys = reshape(cast(sort_keys(x), DType::Int64), {x.size(0), width});
  const std::vector<Value> found = call.suspend(
      {{keys},
       {},
       [sorted](Host& host, const Data& data) { return find_distinct(host.read(data[0]), sorted); },
       true});
  return {take(x, found[0], 0, {.checked = false}), found[0],
          with_size(found[1], 0, x.size(0), "the inverse"),
          with_size(found[2], 0, found[0].size(0), "the counts")};
}

}  // namespace castiron
