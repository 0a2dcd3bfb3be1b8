#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

// The operands of Op::Nms.
struct NmsParams {
  static constexpr int most_threads = 1024;

  DevicePointer<const float> corners;
  DevicePointer<const int> keys;
  DevicePointer<const float> overlap;
  DevicePointer<const int64_t> groups;  // or null
  DevicePointer<const int64_t> order;   // [lists, count], by the keys
  DevicePointer<int> kept;
  int64_t lists_in_set;
  int64_t count;
  int64_t room;
};

}  // namespace castiron::cuda
