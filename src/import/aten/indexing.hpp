// What reading and writing at computed positions share.
#pragma once

#include <vector>

#include "import/aten/arguments.hpp"

namespace castiron::aten {

// The subscripts of x[:, i, mask], with masks turned into positions.
struct Subscripts {
  Axes axes;                     // those that are indexed
  std::vector<Value> positions;  // for each of them
  Shape shape;                   // that the positions broadcast to
  // The order that brings the indexed axes to the front, and keeps the others behind them.
  Axes order;
  // Where `shape` lies in the result: in place of the indexed axes if they are neighbours, or else first.
  int place = 0;
};
Subscripts subscripts_of(const Arguments& arguments);

// Outside of subscripts, PyTorch lets no index count from the end. This puts a negative one out of range.
Value from_the_front(Value indices, const Dim& size);

}  // namespace castiron::aten
