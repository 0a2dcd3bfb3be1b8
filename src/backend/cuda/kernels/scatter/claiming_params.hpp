#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

constexpr int claiming_threads = 256;

// In the order of their launches.
enum class ClaimingPass : uint8_t {
  Copy,    // the data to the result
  Offer,   // each update stores its number at its row, where any one of them stays
  Claim,   // later updates take the row over
  Log,     // what each update would overwrite
  Update,  // by those that hold their rows
  DryRun,  // in place of that: as much work, which leaves the result as it is
  Undo,    // the log back to the result
};

// Sizes are in words of `word_bytes`.
struct ClaimingParams {
  DevicePointer<const void> data;
  DevicePointer<const int64_t> rows;
  DevicePointer<const void> updates;
  DevicePointer<void> result;
  DevicePointer<void> undo_log;    // like the updates
  DevicePointer<uint32_t> claims;  // for each row. Those of rows with no update are never touched
  int64_t row_count;
  int64_t items;  // of this pass: a thread has one
  int64_t width;
  uint32_t word_bytes;
  ClaimingPass pass;
};

}  // namespace castiron::cuda
