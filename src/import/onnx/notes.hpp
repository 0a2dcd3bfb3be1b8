#pragma once

#include <cstddef>
#include <span>

#include "import/model.hpp"

namespace castiron::onnx {

// What a ModelProto says about itself.
Notes read_notes(std::span<const std::byte> model);

}  // namespace castiron::onnx
