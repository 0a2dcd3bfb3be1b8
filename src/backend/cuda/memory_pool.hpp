#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include "backend/cuda/device.hpp"

namespace castiron::cuda {

// Memory that is taken and given back in order on a stream, without waiting for the device. It comes from
// one pool for each device, whose unused memory is released when one of these goes. Thread-safe.
class MemoryPool {
 public:
  std::shared_ptr<std::byte> allocate(const Device& device, int64_t size, Handle stream) const;

 private:
  mutable std::once_flag joined_;
  mutable Owned pool_;
};

}  // namespace castiron::cuda
