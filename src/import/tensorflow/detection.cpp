// Non-maximum suppression.
#include <cmath>

#include "builder/gather.hpp"
#include "builder/reduction.hpp"
#include "builder/sort.hpp"
#include "import/staged/nms.hpp"
#include "import/tensorflow/converters.hpp"
#include "import/tensorflow/positions.hpp"

namespace castiron::tensorflow {
namespace {

Value pad_rows(Value x, const Dim& more, double fill) {
  Shape after(x.rank(), 0);
  after[0] = more;
  return pad(x, Shape(x.rank(), 0), after, scalar_like(x, fill));
}

// The five versions take ever more inputs. The fourth also gives a count, and the fifth scores before that.
std::vector<Value> single_class_nms(const Call& call) {
  Graph& graph = call.graph();
  const Value scores = ranked_input(call, 1, 1);
  const NmsSpec nms{
      unsqueeze(ranked_input(call, 0, 2), {0}), unsqueeze(scores, {0, 1}), size_input(call, 2),
      call.optional_input(3) ? call.input(3) : scalar(graph, DType::Float32, call.real("iou_threshold", 0.5)),
      call.optional_input(4) ? call.input(4) : scalar(graph, DType::Float32, -INFINITY)};
  const Value variance = call.optional_input(5);
  const std::optional<Scalar> known = variance ? uniform_value(variance) : std::nullopt;
  SoftNmsResult kept;
  if (variance && !(known && known->real() == 0)) {
    kept = soft_nms(call, nms, variance);
  } else {
    kept.positions = column(hard_nms(call, nms), 2);
    kept.scores = take(scores, kept.positions, 0, {.checked = false});
  }
  const Dim count = kept.positions.size(0);
  const auto finish = [&](Value x, DType dtype) {
    return pad_rows(cast(x, dtype), call.flag("pad_to_max_output_size") ? nms.limit - count : 0, 0);
  };
  std::vector<Value> results = {finish(kept.positions, DType::Int32)};
  if (variance) results.push_back(finish(kept.scores, scores.dtype()));
  results.push_back(sizes(graph, {count}, {}, DType::Int32));
  return results;
}

// Each image ranks the boxes that were kept for any, with those of the others at minus infinity.
std::vector<Value> combined_nms(const Call& call) {
  Graph& graph = call.graph();
  const Value boxes = move_axis(ranked_input(call, 0, 4), 2, 1);
  const Value scores = move_axis(ranked_input(call, 1, 3), 2, 1);
  const Dim& classes = scores.size(1);
  const bool shares_boxes = graph.assumptions().decide(same(boxes.size(1), 1), boxes.size(1) != classes);
  Dim total = size_input(call, 3);
  if (call.flag("pad_per_class")) total = min(total, size_input(call, 2) * classes);
  graph.assumptions().require(at_most(1, total), [&] { return text("it may keep at most {} boxes", total); });
  const Value rows = hard_nms(call, {shares_boxes ? squeeze(boxes, {1}) : boxes, scores, size_input(call, 2),
                                     call.input(4), call.input(5)});

  const Value image = column(rows, 0);
  const Value label = column(rows, 1);
  const Value kept_scores =
      gather(scores, {image, label, column(rows, 2)}, image.shape(), {.checked = false});
  const Shape corners = {rows.size(0), 4};
  const auto per_row = [](Value x) { return unsqueeze(x, {1}); };
  Value kept_boxes = gather(boxes,
                            {per_row(image), shares_boxes ? size_scalar(graph, 0) : per_row(label),
                             per_row(column(rows, 2)), iota(graph, corners, 1)},
                            corners, {.checked = false});
  if (call.flag("clip_boxes", true)) kept_boxes = clamp(kept_boxes, 0, 1);

  const Value is_own = equal(pad_rows(image, total, -1), iota(graph, {scores.size(0), 1}, 0));
  const Value ranked = select(is_own, pad_rows(kept_scores, total, 0), scalar_like(scores, -INFINITY));
  const Value best = arg_sort(ranked, 1, true, total);
  const Value is_valid = take_along_axis(is_own, best, 1);
  // The rows that were added hold zeros.
  const Value chosen = select(is_valid, best, size_scalar(graph, rows.size(0)));
  const auto pick = [&](Value x) { return take(pad_rows(x, 1, 0), chosen, 0, {.checked = false}); };
  return {pick(kept_boxes), pick(kept_scores), pick(cast(label, DType::Float32)),
          squeeze(sum(cast(is_valid, DType::Int32), {1}), {1})};
}

}  // namespace

void add_detection(Ops& ops) {
  ops.add({"NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4",
           "NonMaxSuppressionV5"},
          floats, {"iou_threshold", "pad_to_max_output_size"}, single_class_nms);
  ops.add({"CombinedNonMaxSuppression"}, floats, {"pad_per_class", "clip_boxes"}, combined_nms);
}

}  // namespace castiron::tensorflow
