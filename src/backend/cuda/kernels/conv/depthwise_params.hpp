#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

template <class Element>
struct DepthwiseParams {
  DevicePointer<const Element> x;
  DevicePointer<const Element> taps;  // [height][width][channel]
  int64_t threads;
  int channels;
  int slab;  // vectors of channels that neighbouring threads take
  int input[2], output[2], padding[2];
};

}  // namespace castiron::cuda
