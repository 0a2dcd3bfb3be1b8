#include "backend/cuda/runtime/executable.hpp"

#include <algorithm>

#include "backend/cuda/codegen/joint_step.hpp"
#include "backend/cuda/codegen/loop_step.hpp"
#include "backend/cuda/runtime/device_recipes.hpp"
#include "backend/cuda/runtime/fault_reporter.hpp"
#include "schedule/horizontal_fusion.hpp"
#include "schedule/multi_output_fusion.hpp"
#include "support/error.hpp"

namespace castiron::cuda {

Shared::Shared(CudaOptions given, WeightStorePtr store)
    : options(std::move(given)),
      device(options.architecture == 0 ? &Device::get(options.ordinal) : nullptr),
      gpu(device != nullptr ? device->model : typical_device(options.architecture)),
      cache(options.cache_dir),
      kernels(device, gpu, cache),
      weights(std::move(store)) {}

const Device& Shared::usable_device() const {
  if (device == nullptr)
    fail(Fault::Device, "this engine was compiled for sm_{} with no GPU, so it cannot run", gpu.architecture);
  return *device;
}

CudaExecutable::CudaExecutable(const Graph& graph, Program scheduled, Shared& resources)
    : program(std::move(scheduled)), shared(resources), setting{program, shared.options, shared.gpu} {
  fuse_outputs(program, [&](const Kernel& kernel) {
    return accepting(graph.nodes()[kernel.anchor_node], shared.gpu).front()->contract.epilogue ==
           KernelContract::Epilogue::Full;
  });
  std::map<int, Providers> providers;  // by anchor
  WeightOrders orders;
  for (const Kernel& kernel : program.kernels) {
    if (!kernel.anchor) continue;
    providers[kernel.anchor_node] = serving(graph.nodes()[kernel.anchor_node], kernel, setting);
    orders[kernel.anchor_node] = providers[kernel.anchor_node].front()->weights.order;
  }
  constants = place_constants(program, orders, shared);
  fuse_horizontally(program, can_share_launch, most_joint_kernels);
  std::vector<std::string> sources;
  // So that a refit has nothing to compile.
  if (std::ranges::any_of(
          constants, [](const auto& constant) { return constant && !constant->recipe->sources.empty(); }))
    sources.push_back(DeviceRecipes::source());
  for (const Kernel& kernel : program.kernels) {
    steps.push_back(kernel.anchor ? make_step_of(providers[kernel.anchor_node], kernel, setting)
                                  : make_loop_step(kernel.loop, setting.position_of(kernel), setting));
  }
  for (size_t first = 0, end = 1; first < steps.size(); first = end++) {
    while (end < steps.size() && program.kernels[end].is_beside_previous) ++end;
    if (end > first + 1)
      joint_steps[first] =
          make_joint_step(std::span(steps).subspan(first, end - first), &program.kernels[first]);
    for (std::string& source : step_to_launch(first)->sources()) sources.push_back(std::move(source));
  }
  if (FaultReporter::is_needed(program)) sources.push_back(FaultReporter::source());
  shared.kernels.build(std::move(sources));
}

const Step* CudaExecutable::step_to_launch(size_t kernel) const {
  if (program.kernels[kernel].is_beside_previous) return nullptr;
  const auto joint = joint_steps.find(kernel);
  return joint != joint_steps.end() ? joint->second.get() : steps[kernel].get();
}

std::unique_ptr<Runner> CudaExecutable::make_runner() const {
  shared.usable_device();
  return cuda::make_runner(*this);
}

}  // namespace castiron::cuda
