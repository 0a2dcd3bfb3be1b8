#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "backend/cuda/driver/toolchain.hpp"
#include "support/disk_cache.hpp"

namespace castiron::cuda {

// Turns sources into loaded kernels, each once. A source's entry point is named `kernel`. Thread-safe.
class KernelStore {
 public:
  // With no device, kernels are compiled and cached, but not loaded.
  KernelStore(const Device* device, const DeviceModel& gpu, const DiskCache& cache)
      : device_(device), gpu_(gpu), cache_(cache) {}

  // Compiles those that are new, in parallel.
  void build(std::vector<std::string> sources);
  Handle function(const std::string& source);
  // The same kernel, with a large L1 and little shared memory. It cannot overlap its neighbours, so
  // this is for long launches that read their data several times.
  Handle function_with_large_l1(const std::string& source);
  // Those that it has loaded so far, for whatever may launch them after it has gone.
  std::vector<Owned> modules();

 private:
  struct Loaded {
    Owned module;
    Handle function = nullptr;
    std::string binary;
  };

  std::string binary_of(const Toolchain& toolchain, const std::string& source) const;
  Loaded load(const std::string& binary, bool overlaps) const;

  const Device* device_;
  const DeviceModel& gpu_;
  const DiskCache& cache_;
  std::mutex mutex_;
  std::map<std::string, Loaded> kernels_;
  std::map<std::string, Loaded> with_large_l1_;
};

}  // namespace castiron::cuda
