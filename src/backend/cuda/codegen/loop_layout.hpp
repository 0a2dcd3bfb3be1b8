// How a loop's positions are dealt out to threads and their lanes, so that accesses fill their sectors.
#pragma once

#include <optional>

#include "schedule/loop.hpp"

namespace castiron::cuda {

struct LoopLayout {
  Loop loop;                // with its outer variables in the order of the threads
  bool by_columns = false;  // for a reduction: whether neighbouring threads have different results
  Dim lane = 0;             // the variable of which a thread takes `width` values at a time
  int width = 1;
  // For a map that transposes: the outer variable along which a load is contiguous.
  std::optional<size_t> transposed;

  bool lanes_are_inner() const { return loop.reduces() && !by_columns; }
};

LoopLayout lay_out(Loop loop);

// Whether it loads from places that depend on data.
bool gathers(const Loop& loop);

inline bool is_below(const Dim& size, int64_t limit) {
  return size.is_constant() && std::abs(size.constant()) < limit;
}

}  // namespace castiron::cuda
