#include "import/staged/nms.hpp"

#include "builder/contents.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/scatter.hpp"

namespace castiron {
namespace {

// With lists of these lengths laid end to end: each element's list and its place there, as [total, 1].
std::pair<Value, Value> places_in_lists(Value counts, const Dim& total) {
  Graph& graph = counts.graph();
  const Value element = iota(graph, {total, 1}, 0);
  const auto zeros = [&](const Shape& shape) {
    return full(graph, Scalar::from_integer(DType::Int64, 0), shape);
  };
  if (counts.size(0) == 1 || is_empty(element)) return {zeros(element.shape()), element};
  const Value ends = cumulative(Function::Add, counts, 0);
  const Value endings = scatter(zeros({total + 1, 1}), {ends}, size_scalar(graph, 1), Function::Add);
  const Value list = cumulative(Function::Add, slice_exactly(endings, 0, 0, total), 0);
  return {list, element - take(ends - counts, list, 0, {.checked = false})};
}

}  // namespace

Value hard_nms(const Call& call, const NmsSpec& nms) {
  Graph& graph = call.graph();
  const Value padded = padded_nms(nms);
  if (is_empty(padded)) {
    call.skip_suspension();
    return full(graph, Scalar::from_integer(DType::Int64, 0), {0, 3});
  }
  const Value lists = reshape(padded, {padded.size(0) * padded.size(1), padded.size(2)});
  const Value counts = squeeze(sum(cast(less_equal(size_scalar(graph, 0), lists), DType::Int64), {1}), {1});
  const std::vector<Value> measured = call.suspend({{reshape(sum(counts, {0}), {}), lists, counts}});
  const auto [list, place] = places_in_lists(measured[2], symbolic_contents(measured[0])[0]);
  const Value classes = size_scalar(graph, nms.scores.size(1));
  return concat({list / classes, binary(Function::Remainder, list, classes),
                 gather(measured[1], {list, place}, place.shape(), {.checked = false})},
                1);
}

SoftNmsResult soft_nms(const Call& call, const NmsSpec& nms, Value variance) {
  const Value boxes =
      with_size(with_size(nms.boxes, -2, nms.scores.count(), "the boxes"), -1, 4, "the boxes");
  const std::vector<Value> kept = call.suspend(
      {{cast(boxes, DType::Float32), cast(nms.scores, DType::Float32), size_scalar(call.graph(), nms.limit),
        reshape(nms.overlap, {}), reshape(nms.least_score, {}), reshape(variance, {})},
       {},
       SoftNms{},
       true});
  return {kept[0], with_size(kept[1], 0, kept[0].size(0), "the scores")};
}

}  // namespace castiron
