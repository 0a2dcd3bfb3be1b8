#include "backend/cuda/cuda.hpp"

#include "backend/cuda/runtime/callers_graph.hpp"
#include "backend/cuda/runtime/device_recipes.hpp"
#include "backend/cuda/runtime/executable.hpp"
#include "support/text.hpp"

namespace castiron {
namespace {

// Only a model with stages, or one whose shapes depend on an input's values, allocates or copies in a call.
void refuse_capture(cuda::Handle stream) {
  if (cuda::is_capturing(stream))
    cuda::fail_in_capture(
        "the host must see this model's values, for a size, a branch, a loop or a random seed");
}

class CudaBackend : public Backend {
 public:
  CudaBackend(const CudaOptions& options, WeightStorePtr weights) : shared_(options, std::move(weights)) {}
  ~CudaBackend() override {
    if (shared_.device == nullptr) return;
    cuda::release_ended_graphs();
    cuda::result_cache(*shared_.device).clear();
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  std::string name() const override { return text("cuda:{}", device()); }
  int device() const override { return shared_.options.ordinal; }
  bool has_half_matmuls() const override { return true; }
  int64_t row_alignment() const override { return 16; }
  bool wants_aligned_depth(DType dtype) const override { return shared_.options.uses_tensor_cores(dtype); }
  bool sorts_segments() const override { return true; }

  std::optional<KernelContract> kernel_for(const Node& node) const override {
    const cuda::Providers providers = cuda::accepting(node, shared_.gpu);
    return providers.empty() ? std::nullopt : std::optional(providers.front()->contract);
  }

  std::unique_ptr<Executable> compile(const Graph& graph, std::span<const Tie> ties) override {
    return std::make_unique<cuda::CudaExecutable>(graph, schedule(graph, *this, ties), shared_);
  }

  void refill(std::span<const std::shared_ptr<Placement>> placements) override {
    cuda::fill_constants(placements, shared_);
  }

  void wait_for_device() const override { cuda::wait_for(shared_.usable_device()); }

  double magnitude_on_device(const Array& array) override {
    if (array.dtype == DType::Float64) return Backend::magnitude_on_device(array);
    const cuda::Current current(shared_.usable_device());
    return cuda::DeviceRecipes(shared_.usable_device(), shared_.kernels, shared_.pool, *shared_.weights)
        .magnitude(array);
  }

  std::shared_ptr<std::byte> allocate(int64_t size, uintptr_t stream) const override {
    const cuda::Current current(shared_.usable_device());
    refuse_capture(reinterpret_cast<cuda::Handle>(stream));
    return shared_.pool.allocate(shared_.usable_device(), size, reinterpret_cast<cuda::Handle>(stream));
  }

  void copy(const Array& from, const Array& to, uintptr_t stream) const override {
    if (from.byte_size() == 0 || (from.device == Array::host && to.device == Array::host))
      return Backend::copy(from, to, stream);
    const cuda::Current current(shared_.usable_device());
    const auto handle = reinterpret_cast<cuda::Handle>(stream);
    refuse_capture(handle);
    cuda::driver().copy(cuda::address_of(to.data), cuda::address_of(from.data), from.byte_size(), handle);
    if (to.device == Array::host) cuda::driver().synchronize_stream(handle);
  }

 private:
  cuda::Shared shared_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options, WeightStorePtr weights) {
  return std::make_unique<CudaBackend>(options, std::move(weights));
}

}  // namespace castiron
