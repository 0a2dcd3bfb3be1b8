#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "hosts/triton/abi.hpp"

namespace castiron::triton {

// Host memory for one batch's tensors, which lasts as long as any copy of this. For a GPU it is pinned, as
// far as Triton's pool has room.
class Staging {
 public:
  Staging(InstanceHandle* instance, int device);

  std::byte* allocate(size_t size);

 private:
  MemoryManagerHandle* pool_ = nullptr;
  std::vector<std::shared_ptr<void>> blocks_;
};

}  // namespace castiron::triton
