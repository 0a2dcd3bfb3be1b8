#include "builder/nms.hpp"

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/sort.hpp"
#include "support/error.hpp"

namespace castiron {

Value padded_nms(const NmsSpec& nms) {
  Value boxes = cast(nms.boxes, DType::Float32);
  const Value scores = cast(nms.scores, DType::Float32);
  if (scores.rank() != 3 || (boxes.rank() != 3 && boxes.rank() != 4))
    fail(Fault::Model, "the boxes {} and the scores {} have the wrong ranks", boxes.shape(), scores.shape());
  const Dim lists = scores.size(0) * scores.size(1);
  const Dim& count = scores.size(2);
  boxes = with_size(boxes, 0, scores.size(0), "the boxes");
  if (boxes.rank() == 4) boxes = with_size(boxes, 1, scores.size(1), "the boxes");
  boxes = with_size(with_size(boxes, -2, count, "the boxes"), -1, 4, "the boxes");
  const Dim sets = boxes.rank() == 4 ? lists : scores.size(0);

  const Value takes_part = nms.least_score ? less(cast(reshape(nms.least_score, {}), DType::Float32), scores)
                                           : equal(scores, scores);
  const Value order = unary(Function::Not, sort_keys(scores));
  std::vector<Value> operands = {
      reshape(boxes, {sets, count, 4}),
      reshape(select(takes_part, order, scalar_like(order, INT32_MAX)), {lists, count}),
      cast(reshape(nms.overlap, {1}), DType::Float32)};
  if (nms.groups) operands.push_back(cast(reshape(nms.groups, {sets, count}), DType::Int64));
  // Exporters write the largest int64 for no limit.
  const bool is_unlimited = nms.limit.is_constant() && nms.limit.constant() >= INT32_MAX;
  const Dim room = is_unlimited ? count : min(count, max(nms.limit, 0));
  const Value kept = emit(scores.graph(), Op::Nms, std::move(operands), {}, {DType::Int32, {lists, room}});
  return cast(reshape(kept, {scores.size(0), scores.size(1), room}), DType::Int64);
}

}  // namespace castiron
