#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

// It is a whole word, so that the parameters have no padding.
enum class ScatterMode : int64_t {  // NOLINT(performance-enum-size)
  Copy,                             // the data to the result
  Update,                           //
  DryRun,                           // as much work as an update, which leaves the result as it is
  Undo,                             // the log back to the result
};

template <class T>
struct ScatterParams {
  DevicePointer<const T> data;
  DevicePointer<const int64_t> rows;
  DevicePointer<const int64_t> order;
  DevicePointer<const T> updates;
  DevicePointer<T> result;
  DevicePointer<T> undo_log;  // like the updates, with what each overwrites. It may be null
  int64_t row_count;
  int64_t update_count;
  int64_t width;
  ScatterMode mode;
};

// What a warp of direct_scatter.cuh moves.
constexpr int direct_scatter_words = 128;

}  // namespace castiron::cuda
