// Precompiled loops over tiles, from which fused groups are assembled at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ir/dtype.hpp"
#include "ir/function.hpp"

namespace castiron::cpu {

// A matrix whose rows are either contiguous or one repeated element. Strides count elements.
struct Tile {
  std::byte* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;  // 0 or 1

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * row_stride;
  }
};

constexpr int most_operands = 5;

// `rows` and `columns` are those of the result, or for a reduction those of the operand.
using Routine = void (*)(const Tile& result, const Tile* operands, int64_t rows, int64_t columns);

// These take any dtype but the halves, which only casts know.
Routine function_routine(Function function, DType dtype);
Routine select_routine(DType dtype);
Routine cast_routine(DType from, DType to);
// Reduces each row to one element, or with `down_columns` each column.
Routine reduce_routine(Function function, DType dtype, bool down_columns);

// Its operands are x and a Ramp's four constants.
Routine ramp_routine(bool gates);

// Its operands are those of a WeightedTap. The product and the sum are each rounded.
Routine tap_routine();

// The float32 routines that have vector forms; null for the others.
Routine vector_function_routine(Function function);
Routine transcendental_routine(Function function);
Routine vector_select_routine();
Routine vector_reduce_routine(Function function, bool down_columns);

}  // namespace castiron::cpu
