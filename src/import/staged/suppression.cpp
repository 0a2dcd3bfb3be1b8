#include "import/staged/suppression.hpp"

#include <algorithm>
#include <cmath>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"

namespace castiron {
namespace {

struct Box {
  explicit Box(const float* corners)
      : top(std::min(corners[0], corners[2])),
        left(std::min(corners[1], corners[3])),
        bottom(std::max(corners[0], corners[2])),
        right(std::max(corners[1], corners[3])),
        area((bottom - top) * (right - left)) {}

  float top, left, bottom, right, area;
};

float intersection_over_union(const Box& a, const Box& b) {
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  if (height <= 0 || width <= 0) return 0;
  return height * width / (a.area + b.area - height * width);
}

struct Thresholds {
  int64_t limit;
  float overlap;
  bool has_least_score;
  float least_score;
};

Extents kept_boxes(const float* corners, std::span<const float> scores, const Thresholds& thresholds) {
  Extents candidates;
  for (int64_t box = 0; box < std::ssize(scores); ++box) {
    if (thresholds.has_least_score ? scores[box] > thresholds.least_score : !std::isnan(scores[box]))
      candidates.push_back(box);
  }
  std::ranges::stable_sort(candidates, std::greater(), [&](int64_t box) { return scores[box]; });
  Extents positions;
  std::vector<Box> kept;
  for (const int64_t candidate : candidates) {
    if (std::ssize(kept) >= thresholds.limit) break;
    const Box box(corners + 4 * candidate);
    const auto hides = [&](const Box& better) {
      return intersection_over_union(box, better) > thresholds.overlap;
    };
    if (std::ranges::any_of(kept, hides)) continue;
    kept.push_back(box);
    positions.push_back(candidate);
  }
  return positions;
}

Data suppress(Host& host, const Data& data) {
  const Tensor boxes = host.read(data[0]);
  const Tensor scores = host.read(data[1]);
  const auto real = [&](int position) { return static_cast<float>(host.read(data[position]).at(0).real()); };
  const Thresholds thresholds{host.read(data[2]).at(0).integer(), real(3), data.size() > 4,
                              data.size() > 4 ? real(4) : 0};
  const int64_t classes = scores.shape()[1];
  const int64_t count = scores.shape()[2];
  Extents rows;
  for (int64_t list = 0; list < scores.shape()[0] * classes; ++list) {
    const int64_t box_list = boxes.shape().size() == 4 ? list : list / classes;
    for (const int64_t box : kept_boxes(
             reinterpret_cast<const float*>(boxes.data()) + box_list * count * 4,
             {reinterpret_cast<const float*>(scores.data()) + list * count, static_cast<size_t>(count)},
             thresholds))
      rows.insert(rows.end(), {list / classes, list % classes, box});
  }
  return {host_datum(Tensor::of_integers(rows).reshaped({std::ssize(rows) / 3, 3}),
                     std::make_shared<const Outline>(Outline{{{}, {3}}}))};
}

}  // namespace

Value suppress_overlaps(const Call& call, const Suppressing& suppressing) {
  const Value boxes = suppressing.boxes;
  const Value scores = suppressing.scores;
  if (scores.rank() != 3 || (boxes.rank() != 3 && boxes.rank() != 4))
    fail(Fault::Model, "the boxes {} and the scores {} have the wrong ranks", boxes.shape(), scores.shape());
  with_size(boxes, 0, scores.size(0), "the boxes");
  if (boxes.rank() == 4) with_size(boxes, 1, scores.size(1), "the boxes");
  with_size(boxes, -2, scores.size(2), "the boxes");
  with_size(boxes, -1, 4, "the boxes");
  std::vector<Value> arguments = {cast(boxes, DType::Float32), cast(scores, DType::Float32),
                                  cast(reshape(suppressing.limit, {}), DType::Int64),
                                  reshape(suppressing.overlap, {})};
  if (suppressing.least_score) arguments.push_back(reshape(suppressing.least_score, {}));
  return call.suspend({arguments, {}, suppress, true})[0];
}

}  // namespace castiron
