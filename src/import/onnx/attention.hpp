// What ONNX's attention ops share with ONNX Runtime's.
#pragma once

#include "import/converter.hpp"

namespace castiron::onnx {

// The attribute 'scale'; if it is absent or 0, one over the root of the size of q's heads.
double scale_of(const Call& call, Value q);

// The keys or values after their past, which may be no value.
Value after_past(Value past, Value current);

// A number for each row of the batch, as int64 [batch, 1, 1, 1].
Value per_row(Value numbers);

// Rotates the first input, with or without an axis for its heads, by [batch, length, pairs] angles.
Value rotate_input(const Call& call, const Dim& heads, Value cosines, Value sines);

}  // namespace castiron::onnx
