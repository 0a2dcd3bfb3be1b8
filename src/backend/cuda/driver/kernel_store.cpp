#include "backend/cuda/driver/kernel_store.hpp"

#include <algorithm>

#include "backend/cuda/driver/device_sources.hpp"
#include "backend/cuda/driver/parallel.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace castiron::cuda {
namespace {

std::string compile(const Toolchain& toolchain, const std::string& source,
                    const std::vector<std::string>& options) {
  const Nvrtc& compiler = *toolchain.nvrtc;
  std::vector<const char*> names;
  std::vector<const char*> headers;
  for (const auto& [name, content] : device_sources()) {
    names.push_back(name.data());
    headers.push_back(content.data());
  }
  Handle program = nullptr;
  compiler.create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), headers.data(),
                  names.data());
  const Owned owner(program, [&](Handle held) { compiler.destroy.status(&held); });
  std::vector<const char*> arguments(options.size());
  std::ranges::transform(options, arguments.begin(), &std::string::c_str);
  const bool failed =
      compiler.compile.status(program, static_cast<int>(arguments.size()), arguments.data()) != 0;
  size_t size = 0;
  (failed                ? compiler.log_size
   : toolchain.gives_ptx ? compiler.ptx_size
                         : compiler.binary_size)(program, &size);
  std::string result(size, '\0');
  (failed ? compiler.log : toolchain.gives_ptx ? compiler.ptx : compiler.binary)(program, result.data());
  if (failed)
    internal_error(text("NVRTC {} refused a kernel: {}\n{}", compiler.version(), result.c_str(), source));
  return result;
}

}  // namespace

std::string KernelStore::binary_of(const Toolchain& toolchain, const std::string& source) const {
  const std::vector<std::string> options = {"--gpu-architecture=" + toolchain.target, "--std=c++17",
                                            "--device-as-default-execution-space"};
  std::string key = text("{} {} {}", toolchain.nvrtc->version(), options, source);
  for (const auto& [name, content] : device_sources()) key += content;
  if (auto cached = cache_.read(key)) return std::move(*cached);
  std::string binary = compile(toolchain, source, options);
  cache_.write(key, binary);
  return binary;
}

KernelStore::Loaded KernelStore::load(const std::string& binary, bool overlaps) const {
  if (device_ == nullptr) return {};
  const Current current(*device_);
  Handle module = nullptr;
  driver().load_module(&module, binary.data());
  Loaded loaded{own(*device_, module, driver().unload_module, Release::WaitsForDevice)};
  driver().get_function(&loaded.function, module, "kernel");
  int fixed = 0;
  driver().get_function_attribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, loaded.function);
  // A GPU that stands in for an earlier one allows a block no more than that would: all but the driver's 1
  // KB.
  const int allowed = gpu_.architecture == device_->architecture
                          ? device_->attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
                          : static_cast<int>(gpu_.shared_bytes) - 1024;
  driver().set_function_attribute(loaded.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  allowed - fixed);
  // A multiprocessor changes its split between L1 and shared memory only when it is empty, so kernels that
  // are to overlap must agree on it. One that states no wish may be left with the split of the kernel before.
  if (gpu_.has_pdl) {
    driver().set_function_attribute(loaded.function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    overlaps ? 100 : 10);
  }
  if (overlaps) loaded.binary = binary;
  return loaded;
}

void KernelStore::build(std::vector<std::string> sources) {
  const std::lock_guard lock(mutex_);
  std::ranges::sort(sources);
  sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
  std::erase_if(sources, [&](const std::string& source) { return kernels_.contains(source); });
  if (sources.empty()) return;
  // The longest tend to take the longest, and should not be left for last.
  std::ranges::stable_sort(sources, std::greater(), &std::string::size);
  const Toolchain toolchain = choose_toolchain(gpu_, device_);
  log_message(LogLevel::Info, "building {} CUDA kernels for {} with NVRTC {}", sources.size(),
              toolchain.target, toolchain.nvrtc->version());
  std::vector<std::string> binaries(sources.size());
  in_parallel(sources.size(), [&](size_t i) { binaries[i] = binary_of(toolchain, sources[i]); });
  for (size_t i = 0; i < sources.size(); ++i) kernels_[sources[i]] = load(binaries[i], gpu_.has_pdl);
}

std::vector<Owned> KernelStore::modules() {
  const std::lock_guard lock(mutex_);
  std::vector<Owned> all;
  for (const auto& [source, loaded] : kernels_) all.push_back(loaded.module);
  for (const auto& [source, loaded] : with_large_l1_) all.push_back(loaded.module);
  return all;
}

Handle KernelStore::function(const std::string& source) {
  std::unique_lock lock(mutex_);
  if (const auto found = kernels_.find(source); found != kernels_.end()) return found->second.function;
  lock.unlock();
  build({source});
  lock.lock();
  return kernels_.at(source).function;
}

Handle KernelStore::function_with_large_l1(const std::string& source) {
  const Handle usual = function(source);
  if (!gpu_.has_pdl) return usual;
  const std::lock_guard lock(mutex_);
  if (!with_large_l1_.contains(source)) with_large_l1_[source] = load(kernels_.at(source).binary, false);
  return with_large_l1_[source].function;
}

}  // namespace castiron::cuda
