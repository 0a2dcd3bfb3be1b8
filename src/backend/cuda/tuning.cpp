#include "backend/cuda/tuning.hpp"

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

}  // namespace

double time_launch(const Launch& launch, const Device& device, const Frame& frame) {
  constexpr int repeats = 16;
  launch.enqueue(frame);
  const Owned graph = capture_graph(device, frame.stream, [&] {
    for (int i = 0; i < repeats; ++i) launch.enqueue(frame);
  });
  const Owned start = make_event(device, true);
  const Owned stop = make_event(device, true);
  float least = INFINITY;
  for (int round = 0; round < 3; ++round) {
    // The first launch keeps the GPU busy while the second is queued, so the host's latency is not timed.
    driver().launch_graph(graph.get(), frame.stream);
    driver().record_event(start.get(), frame.stream);
    driver().launch_graph(graph.get(), frame.stream);
    driver().record_event(stop.get(), frame.stream);
    driver().synchronize_event(stop.get());
    float milliseconds = 0;
    driver().elapsed_milliseconds(&milliseconds, start.get(), stop.get());
    least = std::min(least, milliseconds);
  }
  return least / 1e3 / repeats;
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
  const std::string key = text("tuning {} {} {} {}", planner.device.architecture,
                               planner.device.multiprocessors, driver().version, work);
  std::optional<std::string> best = cache.read(key);
  if (!best) {
    std::vector<Address> buffers(frame.buffers.begin(), frame.buffers.end());
    DeviceScratch workspace;
    double least = INFINITY;
    std::string timings;
    for (const Candidate& candidate : candidates) {
      const Launch launch = candidate.build();
      if (!launch.enqueue) continue;
      workspace.reserve(planner.device, launch.workspace_bytes);
      buffers.back() = workspace.address();
      const double seconds = time_launch(launch, planner.device, {buffers, frame.stream, frame.fault});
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
