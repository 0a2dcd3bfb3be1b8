// Soft non-maximum suppression, on the host.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/box.hpp"
#include "stages/action.hpp"
#include "support/cancel.hpp"

namespace castiron {

Data perform(const SoftNms& /*action*/, Host& host, const Data& arguments) {
  const Tensor boxes = host.read(arguments[0]);
  const auto box_at = [&](int64_t box) {
    return Box(reinterpret_cast<const float*>(boxes.data()) + 4 * box);
  };
  Tensor all_scores = host.read(arguments[1]).copy();
  auto* const scores = reinterpret_cast<float*>(all_scores.mutable_data());
  const int64_t limit = host.read(arguments[2]).at(0).integer();
  const auto real = [&](size_t position) {
    return static_cast<float>(host.read(arguments[position]).at(0).real());
  };
  const float most_overlap = real(3);
  const float least_score = real(4);
  const float variance = real(5);

  Extents candidates(all_scores.count());
  std::iota(candidates.begin(), candidates.end(), 0);
  Extents positions;
  while (std::ssize(positions) < limit) {
    std::erase_if(candidates, [&](int64_t box) { return !(scores[box] > least_score); });
    if (candidates.empty()) break;
    check_cancelled();
    const auto best = std::ranges::max_element(candidates, {}, [&](int64_t box) { return scores[box]; });
    const Box kept = box_at(positions.emplace_back(*best));
    candidates.erase(best);
    for (const int64_t box : candidates) {
      const float overlap = intersection_over_union(box_at(box), kept);
      if (variance > 0) {
        scores[box] *= std::exp(-0.5F / variance * overlap * overlap);
      } else if (overlap > most_overlap) {
        scores[box] = NAN;
      }
    }
  }
  Tensor last_scores(DType::Float32, {std::ssize(positions)});
  std::ranges::transform(positions, reinterpret_cast<float*>(last_scores.mutable_data()),
                         [&](int64_t box) { return scores[box]; });
  return {host_datum(Tensor::of_integers(positions), std::make_shared<const ShapeSpec>(ShapeSpec{{{}}})),
          host_datum(std::move(last_scores))};
}

}  // namespace castiron
