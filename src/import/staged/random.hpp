#pragma once

#include <cstdint>
#include <optional>

#include "import/converter.hpp"

namespace castiron {

// With a seed, every call draws the same numbers; without one, each draws afresh.
// Uniform in [0, 1).
Value random_uniform(const Call& call, const Type& type, std::optional<int64_t> seed);
// Normal, with mean 0 and deviation 1.
Value random_normal(const Call& call, const Type& type, std::optional<int64_t> seed);

}  // namespace castiron
