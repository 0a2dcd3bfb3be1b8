#pragma once

#include "import/converter.hpp"

namespace castiron {

// Of each square matrix in the last two axes, by elimination with partial pivoting.
Value determinant(const Call& call, Value x);

}  // namespace castiron
