// Products by cuBLASLt and convolutions by cuDNN. Each gives no enqueue if the library has no way to do it.
#pragma once

#include <optional>

#include "backend/cuda/step.hpp"

namespace castiron::cuda {

// Where a library writes its dense result, and where its own scratch memory starts in the workspace.
struct Destination {
  int buffer;
  int64_t scratch_offset;
};

// a b + bias + residual.
Launch plan_blas_product(const Kernel& kernel, const std::optional<View>& bias,
                         const std::optional<View>& residual, Destination destination, const Setting& setting,
                         const Planner& planner);

Launch plan_dnn_convolution(const Kernel& kernel, Destination destination, const Setting& setting,
                            const Planner& planner);

}  // namespace castiron::cuda
