#include "backend/cuda/memory_pool.hpp"

#include <algorithm>

namespace castiron::cuda {

std::shared_ptr<std::byte> MemoryPool::allocate(const Device& device, int64_t size, Handle stream) const {
  const Current current(device);
  std::call_once(made_, [&] {
    const PoolProperties properties{
        CU_MEM_ALLOCATION_TYPE_PINNED, 0, CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal, {}};
    Handle pool = nullptr;
    driver().create_pool(&pool, &properties);
    pool_ = own(device, pool, driver().destroy_pool);
    // Whatever it holds unused beyond this goes back to the device when a stream is waited for.
    const uint64_t kept_bytes = uint64_t{256} << 20;
    driver().set_pool_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes);
  });
  Address address = 0;
  driver().allocate_from_pool(&address, std::max<int64_t>(size, 1), pool_.get(), stream);
  return std::static_pointer_cast<std::byte>(
      own(device, reinterpret_cast<Handle>(address),
          [stream, pool = pool_](Handle held) { driver().free_to_pool.status(address_of(held), stream); }));
}

}  // namespace castiron::cuda
