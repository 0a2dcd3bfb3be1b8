// TensorRT's NMS plugins, whose outputs are padded to a fixed number of detections.
#include "builder/nms.hpp"

#include <cmath>

#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/sort.hpp"
#include "import/onnx/converters.hpp"
#include "import/onnx/tensorrt/converters.hpp"

namespace castiron::onnx::tensorrt {
namespace {

// A plugin's field is an array, so exporters write one number either alone or as a list.
double field(const Call& call, std::string_view name, std::optional<double> usual = {}) {
  const auto found = call.node().attributes.find(name);
  if (found == call.node().attributes.end()) return required(usual, name);
  if (const auto* number = std::get_if<int64_t>(&found->second)) return static_cast<double>(*number);
  if (const auto* list = std::get_if<Extents>(&found->second)) return static_cast<double>(only(*list, name));
  if (const auto* list = std::get_if<std::vector<double>>(&found->second)) return only(*list, name);
  return call.attribute<double>(name);
}

int64_t count_field(const Call& call, std::string_view name, std::optional<double> usual = {}) {
  const double count = field(call, name, usual);
  if (!(count >= 1 && count <= INT32_MAX))
    fail(Fault::Model, "'{}' must be positive, but is {}", name, count);
  return static_cast<int64_t>(count);
}

// [batch, boxes, classes], with minus infinity for the background and for what `passes` rejects.
Value candidate_scores(const Call& call, double background, const std::function<Value(Value)>& passes) {
  Value scores = cast(call.input(1), DType::Float32);
  if (scores.rank() == 4) scores = squeeze(with_size(scores, 3, 1, "the scores"), {3});
  if (scores.rank() != 3) fail(Fault::Model, "expected [batch, boxes, classes], but found {}", scores->type);
  const Value hidden = scalar_like(scores, -INFINITY);
  const Value label = cast(iota(call.graph(), {scores.size(2)}, 0), DType::Float32);
  return select(equal(label, scalar_like(label, background)), hidden, select(passes(scores), scores, hidden));
}

// [batch, candidates, 4]. The boxes of the batch or of the classes may be shared.
Value boxes_at(Value boxes, Value scores, Value positions, Value classes) {
  Graph& graph = boxes.graph();
  boxes = cast(boxes.rank() == 3 ? unsqueeze(boxes, {2}) : boxes, DType::Float32);
  Shape all = scores.shape();
  all.emplace_back(4);
  const Shape shape = {positions.size(0), positions.size(1), 4};
  return gather(
      broadcast_to(boxes, all),
      {iota(graph, shape, 0), unsqueeze(positions, {2}), unsqueeze(classes, {2}), iota(graph, shape, 2)},
      shape, {.checked = false});
}

std::vector<Value> halves_of(Value boxes) { return split(boxes, 2, {2, 2}); }

Value in_order(Value corners) {
  const std::vector<Value> ends = halves_of(corners);
  return concat({minimum(ends[0], ends[1]), maximum(ends[0], ends[1])}, 2);
}

// The corners of the boxes, which are offsets from the anchors if there are any.
Value decoded(Value boxes, Value anchors, bool has_centres) {
  if (!has_centres) return anchors ? in_order(boxes) + in_order(anchors) : boxes;
  std::vector<Value> parts = halves_of(boxes);
  if (anchors) {
    const std::vector<Value> own = halves_of(anchors);
    parts = {parts[0] * own[1] + own[0], unary(Function::Exp, parts[1]) * own[1]};
  }
  return concat({parts[0] - parts[1] * 0.5, parts[0] + parts[1] * 0.5}, 2);
}

// The plugins' outputs, each with room for `count` detections.
class Detections {
 public:
  // `positions` is [batch, at most count] of candidates, and then -1.
  Detections(Value positions, int64_t count)
      : count_(count),
        positions_(maximum(positions, scalar_like(positions, 0))),
        is_found_(equal(positions, positions_)) {}

  Value number() const { return sum(cast(is_found_, DType::Int32), {1}); }

  // From [batch, candidates, ...] to [batch, count, ...].
  Value of(Value x, DType dtype, double filler = 0) const {
    const auto spread = [&](Value each) { return unsqueeze(each, axis_range(2, x.rank())); };
    Shape shape = x.shape();
    shape[1] = positions_.size(1);
    Shape after(x.rank(), 0);
    after[1] = count_ - shape[1];
    const Value fill = scalar(x.graph(), dtype, filler);
    const Value picked = cast(take_along_axis(x, broadcast_to(spread(positions_), shape), 1), dtype);
    return pad(select(spread(is_found_), picked, fill), Shape(x.rank(), 0), after, fill);
  }

 private:
  int64_t count_;
  Value positions_;
  Value is_found_;
};

// Its fifth output, the boxes' positions, is that of a common fork.
std::vector<Value> efficient_nms(const Call& call) {
  constexpr int64_t most_candidates = 5000;  // as the plugin has it
  Graph& graph = call.graph();
  const DType dtype = call.input(0).dtype();
  const int64_t limit = count_field(call, "max_output_boxes", 100);
  const auto activated = [&](Value x) {
    return field(call, "score_activation", 0) != 0 ? unary(Function::Sigmoid, x) : x;
  };
  const Value scores = candidate_scores(call, field(call, "background_class", -1), [&](Value x) {
    return less_equal(scalar_like(x, field(call, "score_threshold", 0.5)), activated(x));
  });
  const Dim total = scores.size(1) * scores.size(2);
  const Dim count =
      graph.assumptions().decide(at_most(most_candidates, total), true) ? most_candidates : total;
  const Sorted best = sort(reshape(scores, {scores.size(0), total}), 1, true, count);
  const Value positions = best.positions / size_scalar(graph, scores.size(2));
  const Value classes = best.positions - positions * size_scalar(graph, scores.size(2));
  const auto picked = [&](Value all) { return all ? boxes_at(all, scores, positions, classes) : Value(); };
  const Value boxes =
      decoded(picked(call.input(0)), picked(call.optional_input(2)), field(call, "box_coding", 0) != 0);
  // An overlap that equals the threshold suppresses too.
  const float overlap = std::nextafter(static_cast<float>(field(call, "iou_threshold", 0.5)), -1.0F);
  const Value kept =
      padded_nms({boxes, unsqueeze(best.values, {1}), limit, scalar_like(scores, overlap),
                  scalar_like(scores, -INFINITY), field(call, "class_agnostic", 0) == 0 ? classes : Value()});
  const Detections found(squeeze(kept, {1}), limit);
  return {found.number(), found.of(boxes, dtype), found.of(activated(best.values), dtype),
          found.of(classes, DType::Int32), found.of(positions, DType::Int32)};
}

std::vector<Value> batched_nms(const Call& call) {
  Graph& graph = call.graph();
  const DType dtype = call.input(0).dtype();
  const int64_t limit = count_field(call, "keepTopK");
  const int64_t most = count_field(call, "topK");
  const bool counts_pixels = field(call, "isNormalized", 1) == 0;
  if (counts_pixels && field(call, "caffeSemantics", 1) == 0)
    fail(Fault::Unsupported, "'caffeSemantics' must be 1 for boxes that are not normalized");
  const Value scores = candidate_scores(call, field(call, "backgroundLabelId", -1), [&](Value x) {
    return less(scalar_like(x, field(call, "scoreThreshold")), x);
  });
  const Dim count = graph.assumptions().decide(at_most(most, scores.size(1)), true) ? most : scores.size(1);
  const Sorted best = sort(transpose(scores, {0, 2, 1}), 2, true, count);
  const auto flat = [&](Value x) { return reshape(x, {scores.size(0), scores.size(2) * count}); };
  const Value classes = flat(iota(graph, best.values.shape(), 1));
  const Value boxes = boxes_at(call.input(0), scores, flat(best.positions), classes);
  // In pixels, a box includes its last row and column.
  const Value extents =
      counts_pixels ? in_order(boxes) + real_list(graph, boxes.dtype(), {0, 0, 1, 1}) : boxes;
  const Value hidden = scalar_like(scores, -INFINITY);
  const Value kept = padded_nms({reshape(extents, {scores.size(0), scores.size(2), count, 4}), best.values,
                                 limit, scalar_like(scores, field(call, "iouThreshold")), hidden});
  const Value zero = scalar_like(kept, 0);
  const auto joined = [&](Value x, Value filler) {
    return reshape(select(less(kept, zero), filler, x), {kept.size(0), kept.size(1) * kept.size(2)});
  };
  const Value ranked = joined(take_along_axis(best.values, maximum(kept, zero), 2), hidden);
  const Value candidates =
      joined(iota(graph, kept.shape(), 1) * size_scalar(graph, count) + kept, scalar_like(kept, -1));
  const Detections found(
      take_along_axis(candidates, arg_sort(ranked, 1, true, min(ranked.size(1), limit)), 1), limit);
  return {call.node().op == "BatchedNMS_TRT" ? squeeze(found.number(), {1}) : found.number(),
          found.of(field(call, "clipBoxes", 1) != 0 ? clamp(boxes, 0, 1) : boxes, dtype),
          found.of(flat(best.values), dtype), found.of(classes, dtype, -1)};
}

}  // namespace

// TensorRT finds a plugin by its name alone, and exporters differ on the domain.
void add_converters(Registry& registry) {
  for (const char* domain : {"onnx", "TRT", "trt.plugins"}) {
    Ops ops(registry, domain);
    for (const char* op : {"EfficientNMS_TRT", "EfficientIdxNMS_TRT"}) {
      ops.add(op, floats,
              {"background_class", "box_coding", "class_agnostic", "iou_threshold", "max_output_boxes",
               "plugin_namespace", "plugin_version", "score_activation", "score_threshold"},
              efficient_nms);
    }
    // The shapes say whether boxes are shared, and how many classes there are. scoreBits only speeds up a
    // sort.
    for (const char* op : {"BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}) {
      ops.add(op, floats,
              {"backgroundLabelId", "caffeSemantics", "clipBoxes", "iouThreshold", "isNormalized", "keepTopK",
               "numClasses", "plugin_namespace", "plugin_version", "scoreBits", "scoreThreshold",
               "shareLocation", "topK"},
              batched_nms);
    }
  }
}

}  // namespace castiron::onnx::tensorrt
