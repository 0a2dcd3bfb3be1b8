#pragma once

#include "backend/cuda/codegen/params.hpp"

namespace castiron::cuda {

// The operands of Op::Fourier.
struct FftParams {
  // Shared memory has a gap after this many complex numbers, so that strided writes spread over its banks.
  static constexpr int run = 16;

  DevicePointer<const float> signal;
  DevicePointer<float> spectrum;
  int64_t rows;
  int64_t elements;  // in a row of the signal
  int64_t bins;
};

}  // namespace castiron::cuda
