// Finds float8_e4m3fn again in what lower_narrow_types has spelled out.
#pragma once

#include "ir/graph.hpp"

namespace castiron {

// The uint8 codes of which `levels` are the float32 values, or no value.
Value before_decoding_float8(Value levels);
// The float32 of which `codes` are a saturating cast, after its clamp; or no value.
Value before_encoding_float8(Value codes);

}  // namespace castiron
