// PyTorch's rules for the dtype in which operands meet.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace castiron::aten {

struct Operand {
  Value value;
  bool is_number = false;  // a Python number, which has a kind but no width
};

// The smallest dtype that holds both.
DType promote(DType a, DType b);

// Tensors with axes decide it. A scalar tensor, and after it a number, counts only if it is of a higher kind:
// bool, then integer, then float.
DType result_dtype(const std::vector<Operand>& operands);

// The dtype to compute in, for a result of `dtype`. A scalar meets halves at its own precision, in float32.
DType working_dtype(DType dtype, const std::vector<Operand>& operands);

}  // namespace castiron::aten
