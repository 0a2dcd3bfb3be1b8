#pragma once

#include <cstdint>

#include "ir/dtype.hpp"

namespace castiron::onnx {

// The dtype for a TensorProto.DataType.
DType element_type(int64_t code);

}  // namespace castiron::onnx
