#pragma once

#include <memory>
#include <optional>

#include "import/source_graph.hpp"
#include "import/wire.hpp"

namespace castiron::tensorflow {

// A TensorShapeProto, with -1 for an unknown size; or nothing if the rank is unknown.
std::optional<Extents> read_shape(Message message);

// A TensorProto, as a Tensor, a list of strings, or Unreadable. Raw content is not copied: `owner` keeps it.
// Elements that only repeat the last one listed are taken from `spare_bytes`.
SourceAttribute read_tensor(Message message, const std::shared_ptr<const void>& owner, int64_t& spare_bytes);

}  // namespace castiron::tensorflow
