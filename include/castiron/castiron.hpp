// Castiron's C++17 interface: headers alone, over castiron.h. docs/c-and-cpp.md is its guide.
#pragma once

#include "castiron/builder.hpp"
#include "castiron/engine.hpp"
#include "castiron/ops.hpp"
#include "castiron/types.hpp"
