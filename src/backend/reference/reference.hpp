#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace castiron {

// Runs the unoptimised graph one element at a time. It is the oracle for every pass and kernel.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace castiron
