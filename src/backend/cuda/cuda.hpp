#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"

namespace castiron {

class WeightStore;

struct CudaOptions {
  int ordinal = 0;
  int architecture = 0;  // if not 0, only compile, for this compute capability
  bool allow_tf32 = false;
  bool tune = false;
  std::string cache_dir;

  bool uses_tensor_cores(DType dtype) const {
    return is_half(dtype) || (dtype == DType::Float32 && allow_tf32);
  }
};

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options, std::shared_ptr<WeightStore> weights);

// Folders to search for NVIDIA's libraries, after those already loaded and before the system's.
void set_cuda_library_folders(std::vector<std::string> folders);

struct CudaDevice {
  std::string name;
  int architecture;
  int64_t memory;
};
// Empty if there is no driver.
std::vector<CudaDevice> cuda_devices();

// The GPU whose context is current on this thread, as cudaSetDevice leaves it; else 0.
int cuda_current_device();

struct CudaLibrary {
  std::string name;
  std::string version;  // empty if it was not found
  std::string detail;   // its path, or how to get it
};
std::vector<CudaLibrary> cuda_libraries();

// Device memory for a caller who has no allocator of their own.
std::shared_ptr<std::byte> cuda_allocate(int ordinal, int64_t size);
// Copies from a device to the host, after the work on `stream`.
void cuda_download(int ordinal, const std::byte* from, std::byte* to, int64_t size, uintptr_t stream);
// Copies between a device and the host, or within one device, and waits for that.
void cuda_copy(const Array& from, const Array& to);
// Makes later work on `waiter` wait for the work so far on `stream`.
void cuda_order_streams(int ordinal, uintptr_t stream, uintptr_t waiter);

}  // namespace castiron
