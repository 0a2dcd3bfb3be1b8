#include "backend/cuda/runtime/tuning.hpp"

#include <algorithm>
#include <cmath>

#include "support/error.hpp"
#include "support/log.hpp"

namespace castiron::cuda {
namespace {

// Equal for kernels that do the same work, as those of repeated layers do.
std::string work_of(const Kernel& kernel, const Binding& binding) {
  std::string work = text("{} {} {}", kernel.kind(), kernel.dtype, evaluate(kernel.result.shape, binding));
  for (const View& operand : kernel.operands) work += text(" {}", evaluate(operand.shape, binding));
  for (const Instruction& instruction : kernel.loop.code) {
    work += instruction.kind == Instruction::Kind::Load ? " load"
            : instruction.operands.empty()              ? ""
                                                        : " " + to_string(instruction.function);
  }
  return work;
}

double seconds_of(const Device& device, Handle stream, const std::function<void()>& enqueue) {
  const Owned start = make_event(device, true);
  const Owned stop = make_event(device, true);
  // The first call keeps the GPU busy while the second is queued, so the host's latency is not timed.
  enqueue();
  driver().record_event(start.get(), stream);
  enqueue();
  driver().record_event(stop.get(), stream);
  driver().synchronize_event(stop.get());
  float milliseconds = 0;
  driver().elapsed_milliseconds(&milliseconds, start.get(), stop.get());
  return milliseconds / 1e3;
}

}  // namespace

double time_launch(const Launch& launch, const Device& device, const Frame& frame) {
  constexpr double round_seconds = 3e-4;
  const double once = seconds_of(device, frame.stream, [&] { launch.enqueue(frame); });
  const int repeats = static_cast<int>(std::clamp(round_seconds / once, 2.0, 24.0));
  const auto enqueue_all = [&] {
    for (int i = 0; i < repeats; ++i) launch.enqueue(frame);
  };
  const Owned graph = launch.is_capturable ? try_capture(device, frame.stream, enqueue_all) : nullptr;
  const auto replay = [&] { graph ? driver().launch_graph(graph.get(), frame.stream) : enqueue_all(); };
  return std::min(seconds_of(device, frame.stream, replay), seconds_of(device, frame.stream, replay)) /
         repeats;
}

Ceilings ceilings_of(const Device& device, bool allows_tf32) {
  const DeviceModel& gpu = device.model;
  const double operations = gpu.float32_rate;
  const double half_matmuls = gpu.tensor_core_rate;
  const double cached_bytes = 32;
  const double cycles = 1e3 * device.attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * gpu.multiprocessors;
  // Memory moves its bus's width twice in each of its own cycles.
  const double memory_bytes = 2e3 * device.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                              device.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  return {cycles * operations,   cycles * (allows_tf32 ? half_matmuls / 2 : operations),
          cycles * half_matmuls, memory_bytes,
          cycles * cached_bytes, static_cast<double>(gpu.l2_bytes)};
}

Launch first_candidate(const std::vector<Candidate>& candidates, const Kernel& kernel) {
  for (const Candidate& candidate : candidates) {
    if (Launch launch = candidate.build(); launch.enqueue) return launch;
  }
  fail(Fault::Device,
       "NVIDIA's libraries have no kernel for the {} of node {} at these sizes. Try device='cpu'.",
       kernel.kind(), quote(kernel.origins.at(0)));
}

Launch fastest_candidate(std::vector<Candidate> candidates, const Kernel& kernel, const Planner& planner,
                         const DiskCache& cache, const Frame& frame) {
  if (candidates.size() == 1) return first_candidate(candidates, kernel);
  const std::string work = work_of(kernel, planner.binding);
  const std::string key = text("tuning {} {} {} {}", planner.device.model.architecture,
                               planner.device.model.multiprocessors, driver().version, work);
  std::optional<std::string> best = cache.read(key);
  if (!best) {
    std::vector<Address> buffers(frame.buffers.begin(), frame.buffers.end());
    Owned workspace;
    int64_t workspace_bytes = -1;
    double least = INFINITY;
    std::string timings;
    for (const Candidate& candidate : candidates) {
      const Launch launch = candidate.build();
      if (!launch.enqueue) continue;
      if (launch.workspace_bytes > workspace_bytes)
        workspace = allocate(planner.device, workspace_bytes = launch.workspace_bytes);
      buffers.back() = address_of(workspace.get());
      Frame trial = frame;
      trial.buffers = buffers;
      const double seconds = time_launch(launch, planner.device, trial);
      timings += text("; {} {:.2f}", candidate.name, seconds * 1e6);
      if (seconds < least) best = candidate.name;
      least = std::min(least, seconds);
    }
    log_message(LogLevel::Debug, "microseconds for {}{}", work, timings);
    cache.write(key, best.value_or(""));
  }
  std::stable_partition(candidates.begin(), candidates.end(),
                        [&](const Candidate& candidate) { return candidate.name == best; });
  return first_candidate(candidates, kernel);
}

}  // namespace castiron::cuda
