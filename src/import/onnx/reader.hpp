#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "import/source_graph.hpp"

namespace castiron::onnx {

// Weights are mapped, not copied. External data is found beside the model.
SourceGraph read_file(const std::string& path);

// Copies the bytes. The model cannot have external data.
SourceGraph read_bytes(std::span<const std::byte> bytes);

}  // namespace castiron::onnx
