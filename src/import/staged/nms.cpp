#include "import/staged/nms.hpp"

#include "builder/contents.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"

namespace castiron {

Value hard_nms(const Call& call, const NmsSpec& nms) {
  Graph& graph = call.graph();
  const Value padded = padded_nms(nms);
  if (is_empty(padded)) {
    call.skip_suspension();
    return full(graph, Scalar::from_integer(DType::Int64, 0), {0, 3});
  }
  const Value lists = reshape(padded, {padded.size(0) * padded.size(1), padded.size(2)});
  const Value own_counts = sum(cast(less_equal(size_scalar(graph, 0), lists), DType::Int64), {1});
  const std::vector<Value> measured =
      call.suspend({{reshape(sum(own_counts, {0}), {}), lists, transpose(own_counts, {1, 0})}});
  const Value counts = measured[2];
  const Value row = iota(graph, {symbolic_contents(measured[0])[0], 1}, 0);
  const Value is_past = less_equal(cumulative(Function::Add, counts, 1), row);
  const Value list = sum(cast(is_past, DType::Int64), {1});
  const Value place = row - sum(select(is_past, counts, size_scalar(graph, 0)), {1});
  const Value classes = size_scalar(graph, nms.scores.size(1));
  return concat({list / classes, binary(Function::Remainder, list, classes),
                 gather(measured[1], {list, place}, row.shape(), {.checked = false})},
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
