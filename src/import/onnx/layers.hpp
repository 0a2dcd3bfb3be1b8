// Layers that ONNX Runtime's own ops extend.
#pragma once

#include "import/converter.hpp"

namespace castiron::onnx {

Value gemm(const Call& call);
Value conv(const Call& call);
// One of Gemm's matrices, transposed if the attribute says so.
Value gemm_operand(const Call& call, Value x, std::string_view transposed);

}  // namespace castiron::onnx
