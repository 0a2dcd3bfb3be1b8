#pragma once

#include <map>
#include <memory>
#include <vector>

#include "backend/cuda/driver/memory_pool.hpp"
#include "backend/cuda/runtime/constants.hpp"
#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

// What the variants of an engine share.
struct Shared {
  Shared(CudaOptions given, WeightStorePtr store);
  // Raises DeviceError if there is none.
  const Device& usable_device() const;

  CudaOptions options;
  const Device* device;  // null if kernels are only compiled
  DeviceModel gpu;
  DiskCache cache;
  KernelStore kernels;
  WeightStorePtr weights;
  MemoryPool pool;
};

class CudaExecutable : public Executable {
 public:
  CudaExecutable(const Graph& graph, Program scheduled, Shared& resources);

  std::unique_ptr<Runner> make_runner() const override;
  std::vector<KernelSummary> kernels() const override { return summarise(program); }
  std::string listing() const override { return to_string(program); }
  std::span<const Tie> in_place() const override { return program.in_place; }
  // Null if an earlier kernel's launch does this one's work.
  const Step* step_to_launch(size_t kernel) const;

  Program program;
  Shared& shared;
  Setting setting;
  std::vector<std::shared_ptr<Constant>> constants;  // by buffer
  std::vector<std::unique_ptr<Step>> steps;
  std::map<size_t, std::unique_ptr<Step>> joint_steps;  // by the first of the kernels that share a launch
};

std::unique_ptr<Runner> make_runner(const CudaExecutable& executable);

}  // namespace castiron::cuda
