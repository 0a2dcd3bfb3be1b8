// How many threads share each of a reduction's results, once its sizes are bound.
#pragma once

#include <cstdint>

#include "backend/cuda/driver/device_model.hpp"

namespace castiron::cuda {

// The steps whose loads a thread has under way.
constexpr int64_t round_steps = 4;

struct ReductionSizes {
  int64_t rows;
  int64_t steps;  // of each row
  bool by_columns;
  bool has_vectors;       // whether a thread loads several neighbours at once
  bool stores_each_step;  // as a norm does, and a pool does not
  int64_t reread_bytes;   // in a step, if a later pass reads them again
};

struct Teams {
  int size = 1;         // in one block
  int spread = 1;       // how many lie side by side
  int64_t cluster = 1;  // the blocks that share a row
};

Teams choose_teams(const ReductionSizes& job, const DeviceModel& gpu);

}  // namespace castiron::cuda
