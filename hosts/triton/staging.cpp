#include "hosts/triton/staging.hpp"

#include "hosts/triton/buffer.hpp"
#include "hosts/triton/status.hpp"

namespace castiron::triton {

Staging::Staging(InstanceHandle* instance, int device) {
  if (device == host) return;
  ModelHandle* model = nullptr;
  BackendHandle* backend = nullptr;
  check(TRITONBACKEND_ModelInstanceModel(instance, &model));
  check(TRITONBACKEND_ModelBackend(model, &backend));
  check(TRITONBACKEND_BackendMemoryManager(backend, &pool_));
}

std::byte* Staging::allocate(size_t size) {
  constexpr int pinned = TRITONSERVER_MEMORY_CPU_PINNED;
  void* data = nullptr;
  if (pool_ != nullptr && size > 0 &&
      !discard(TRITONBACKEND_MemoryManagerAllocate(pool_, &data, pinned, 0, size))) {
    blocks_.emplace_back(data, [pool = pool_](void* block) {
      log_error(TRITONBACKEND_MemoryManagerFree(pool, block, pinned, 0));
    });
  } else {
    blocks_.emplace_back(::operator new(size), [](void* block) { ::operator delete(block); });
  }
  return static_cast<std::byte*>(blocks_.back().get());
}

}  // namespace castiron::triton
