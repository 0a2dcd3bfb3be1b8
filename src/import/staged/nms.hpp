// Non-maximum suppression whose result has just the kept boxes.
#pragma once

#include "builder/nms.hpp"
#include "import/converter.hpp"

namespace castiron {

// The int64 (batch, class, box) of each box that padded_nms keeps, as [kept, 3].
Value hard_nms(const Call& call, const NmsSpec& nms);

struct SoftNmsResult {
  Value positions;  // int64
  Value scores;     // float32
};

// For one list of boxes, with a least score, on the host. If `variance` is positive, a kept box does not
// remove those that it overlaps, but multiplies their scores by exp(-overlap^2 / (2 * variance)).
SoftNmsResult soft_nms(const Call& call, const NmsSpec& nms, Value variance);

}  // namespace castiron
