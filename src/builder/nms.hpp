#pragma once

#include "ir/graph.hpp"

namespace castiron {

struct NmsSpec {
  Value boxes;    // [batch, boxes, 4], or [batch, classes, boxes, 4]: two opposite corners, in either order
  Value scores;   // [batch, classes, boxes]. A box whose score is NaN takes no part
  Dim limit;      // the most to keep of each class
  Value overlap;  // a box goes if its intersection over union with a kept one is above this
  Value least_score;  // if given, only boxes that score above it take part
  Value groups;  // if given, an integer for each of `boxes`, which then removes only those of its own group
};

// Greedy non-maximum suppression. Gives the int64 positions of the kept boxes, with the best first and ties
// in their own order, and after them -1: [batch, classes, the lesser of the limit and the boxes].
Value padded_nms(const NmsSpec& nms);

}  // namespace castiron
