#include "backend/cuda/driver/device.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "backend/cuda/cuda.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace castiron {
namespace cuda {
namespace {

int architecture_of(const Device& device) {
  return 10 * device.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         device.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

// Captures share it, and whatever waits for the whole device holds it alone.
std::shared_mutex& capture_mutex() {
  static auto* const mutex = new std::shared_mutex;
  return *mutex;
}

int device_count() {
  int count = 0;
  driver().device_count(&count);
  return count;
}

// The compute capability whose kernels it is to run: its own, or an earlier one for tests.
int chosen_architecture(const Device& device) {
  const char* setting = std::getenv("CASTIRON_CUDA_ARCH");
  if (setting == nullptr || *setting == '\0') return device.architecture;
  std::string_view digits = setting;
  if (digits.starts_with("sm_")) digits.remove_prefix(3);
  int chosen = 0;
  if (std::from_chars(digits.begin(), digits.end(), chosen).ptr != digits.end() || chosen < 80 ||
      chosen > device.architecture) {
    fail(Fault::Device, "CASTIRON_CUDA_ARCH is {}, but for cuda:{} it must be from sm_80 to sm_{}.",
         quote(setting), device.ordinal, device.architecture);
  }
  return chosen;
}

DeviceModel model_of(const Device& device) {
  DeviceModel model = typical_device(chosen_architecture(device));
  model.multiprocessors = device.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  model.l2_bytes = device.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  const int64_t shared_bytes = device.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  if (model.architecture == device.architecture) {
    model.shared_bytes = shared_bytes;
  } else {
    model.shared_bytes = std::min(model.shared_bytes, shared_bytes);
    model.has_wgmma = model.is_calibrated = false;
  }
  // A graph has had programmatic edges only since CUDA 12.3.
  if (driver().version < 12030) model.has_pdl = false;
  return model;
}

Owned capture_graph(const Device& device, Handle stream, const std::function<void()>& enqueue) {
  const std::shared_lock lock(capture_mutex());
  driver().begin_capture(stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  Handle graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (driver().end_capture.status(stream, &graph) == 0) driver().destroy_graph.status(graph);
    throw;
  }
  driver().end_capture(stream, &graph);
  const Owned recorded = own(device, graph, driver().destroy_graph);
  Handle instance = nullptr;
  driver().instantiate_graph(&instance, graph, 0);
  return own(device, instance, driver().destroy_graph_instance);
}

}  // namespace

const Device& Device::get(int ordinal) {
  static std::mutex mutex;
  static auto* const devices = new std::map<int, Device>;
  const std::lock_guard lock(mutex);
  if (const auto found = devices->find(ordinal); found != devices->end()) return found->second;
  if (ordinal < 0 || ordinal >= device_count()) {
    fail(Fault::Device, "there is no cuda:{}; this process sees {} GPUs. `castiron info` lists them.",
         ordinal, device_count());
  }
  Device device{.ordinal = ordinal, .process = getpid()};
  const int architecture = architecture_of(device);
  if (architecture < 80) {
    fail(Fault::Device, "cuda:{} has compute capability {}.{}, but 8.0 or newer is needed. Use device='cpu'.",
         ordinal, architecture / 10, architecture % 10);
  }
  device.architecture = architecture;
  size_t memory = 0;
  driver().device_memory(&memory, ordinal);
  device.memory_bytes = static_cast<int64_t>(memory);
  device.has_memory_pools = device.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
  device.model = model_of(device);
  driver().retain_context(&device.context, ordinal);
  return (*devices)[ordinal] = device;
}

int Device::attribute(int name) const {
  int value = 0;
  driver().device_attribute(&value, name, ordinal);
  return value;
}

Current::Current(const Device& device) {
  if (device.process != getpid()) {
    fail(Fault::Device,
         "CUDA cannot be used in a process forked after it started. Start workers with 'spawn'.");
  }
  driver().push_context(device.context);
}

Current::~Current() {
  Handle popped = nullptr;
  driver().pop_context.status(&popped);
}

Owned own(const Device& device, Handle handle, std::function<void(Handle)> release, Release kind) {
  return {handle, [&device, kind, release = std::move(release)](Handle held) {
            try {
              const Current current(device);
              std::unique_lock lock(capture_mutex(), std::defer_lock);
              if (kind == Release::WaitsForDevice) lock.lock();
              release(held);
            } catch (const Error&) {
              // After a fork, or as the process ends, there is nothing left to release.
            }
          }};
}

void wait_for(const Device& device) {
  const Current current(device);
  const std::lock_guard lock(capture_mutex());
  driver().synchronize_context();
}

Owned allocate(const Device& device, int64_t size) {
  Address address = 0;
  driver().allocate(&address, std::max<int64_t>(size, 1));
  return own(
      device, reinterpret_cast<Handle>(address),
      [](Handle held) {
        driver().synchronize_context.status();
        driver().free.status(address_of(held));
      },
      Release::WaitsForDevice);
}

Owned make_library_handle(const Device& device, const Entry<Handle*>& create, const Entry<Handle>& destroy) {
  const std::lock_guard lock(capture_mutex());
  Handle handle = nullptr;
  create(&handle);
  return own(device, handle, destroy, Release::WaitsForDevice);
}

Owned make_event(const Device& device, bool timed) {
  Handle event = nullptr;
  driver().create_event(&event, timed ? 0 : CU_EVENT_DISABLE_TIMING);
  return own(device, event, driver().destroy_event);
}

Owned make_stream(const Device& device) {
  Handle stream = nullptr;
  driver().create_stream(&stream, CU_STREAM_NON_BLOCKING);
  return own(device, stream, driver().destroy_stream);
}

bool is_capturing(Handle stream) {
  int status = 0;
  return driver().capture_status.status(stream, &status) == 0 && status != 0;
}

void fail_in_capture(std::string_view reason) {
  fail(Fault::Input, "the stream is being captured into a CUDA graph, but {}.", reason);
}

Owned try_capture(const Device& device, Handle stream, const std::function<void()>& enqueue) {
  try {
    return capture_graph(device, stream, enqueue);
  } catch (const Error& error) {
    log_message(LogLevel::Info, "launching kernels one by one, since their capture failed: {}", error.what());
    return nullptr;
  }
}

}  // namespace cuda

using cuda::driver;

std::vector<CudaDevice> cuda_devices() {
  std::vector<CudaDevice> devices;
  try {
    for (int ordinal = 0; ordinal < cuda::device_count(); ++ordinal) {
      std::array<char, 256> name{};
      size_t memory = 0;
      driver().device_name(name.data(), name.size(), ordinal);
      driver().device_memory(&memory, ordinal);
      devices.push_back(
          {name.data(), cuda::architecture_of({.ordinal = ordinal}), static_cast<int64_t>(memory)});
    }
  } catch (const Error&) {
    // cuda_libraries says why.
  }
  return devices;
}

int cuda_current_device() {
  int ordinal = 0;
  // A process that has not loaded the driver has no context, and need not start CUDA to learn that.
  if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) == nullptr) return 0;
  try {
    cuda::Handle context = nullptr;
    driver().current_context(&context);
    if (context != nullptr) driver().current_device(&ordinal);
    return ordinal;
  } catch (const Error&) {
    return 0;  // making the engine says why
  }
}

std::shared_ptr<std::byte> cuda_allocate(int ordinal, int64_t size) {
  const cuda::Device& device = cuda::Device::get(ordinal);
  const cuda::Current current(device);
  return std::static_pointer_cast<std::byte>(cuda::allocate(device, size));
}

void cuda_download(int ordinal, const std::byte* from, std::byte* to, int64_t size, uintptr_t stream) {
  const cuda::Current current(cuda::Device::get(ordinal));
  driver().copy(cuda::address_of(to), cuda::address_of(from), size, reinterpret_cast<cuda::Handle>(stream));
  driver().synchronize_stream(reinterpret_cast<cuda::Handle>(stream));
}

void cuda_copy(const Array& from, const Array& to) {
  if (from.byte_size() == 0) return;
  const cuda::Current current(cuda::Device::get(from.device != Array::host ? from.device : to.device));
  driver().copy(cuda::address_of(to.data), cuda::address_of(from.data), from.byte_size(), nullptr);
  driver().synchronize_stream(nullptr);
}

void cuda_order_streams(int ordinal, uintptr_t stream, uintptr_t waiter) {
  const cuda::Device& device = cuda::Device::get(ordinal);
  const cuda::Current current(device);
  const cuda::Owned event = cuda::make_event(device, false);
  driver().record_event(event.get(), reinterpret_cast<cuda::Handle>(stream));
  driver().wait_for_event(reinterpret_cast<cuda::Handle>(waiter), event.get(), 0);
}

}  // namespace castiron
