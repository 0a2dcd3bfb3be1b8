// A shape's first run launches kernel by kernel. From its second, the kernels between the last to read an
// input whose address has changed and the first to write an output replay as a CUDA graph; and once a set of
// addresses has been seen twice, a graph of the whole run takes over for it. A loop's iterations are taken
// some hundreds at a time, as if they were one run. On a stream that the caller is capturing, a run is
// launched kernel by kernel into the caller's graph.
#include <algorithm>
#include <iterator>
#include <optional>
#include <thread>
#include <utility>

#include "backend/cuda/runtime/callers_graph.hpp"
#include "backend/cuda/runtime/executable.hpp"
#include "backend/cuda/runtime/fault_reporter.hpp"
#include "backend/cuda/runtime/tuning.hpp"
#include "backend/memory_demand.hpp"
#include "schedule/memory_plan.hpp"
#include "support/arithmetic.hpp"
#include "support/cancel.hpp"
#include "support/lru_cache.hpp"

namespace castiron::cuda {
namespace {

// A shape whose plan has gone runs kernel by kernel again, which costs a short program most. So one of those
// keeps more plans. Beyond the usual number, each keeps only its latest graphs.
constexpr size_t usual_plans = 64;
size_t plan_limit(const Program& program) {
  return std::clamp<size_t>(256 * usual_plans / std::max<size_t>(program.kernels.size(), 1), usual_plans,
                            512);
}

class CudaRunner : public Runner {
 public:
  explicit CudaRunner(const CudaExecutable& executable)
      : executable_(executable),
        program_(executable.program),
        device_(*executable.shared.device),
        own_stream_(make_stream(device_)),
        finished_(make_event(device_, false)),
        arena_(device_, executable.shared.pool, own_stream_.get(), finished_.get()),
        staging_(device_, executable.shared.pool, own_stream_.get(), finished_.get()),
        callers_graphs_(device_, executable.shared.pool, own_stream_),
        addresses_(program_.buffers.size() + 1),
        tail_(program_.kernels.size()) {
    if (FaultReporter::is_needed(program_))
      faults_.emplace(program_, device_, executable.shared.kernels, executable.shared.pool,
                      own_stream_.get());
    for (size_t i = program_.kernels.size(); i-- > 0;) {
      const Kernel& kernel = program_.kernels[i];
      for (const int id : kernel.buffers_read()) {
        const Buffer& buffer = program_.buffers[id];
        if (buffer.kind != Buffer::Kind::Input) continue;
        readers_end_.resize(std::max<size_t>(readers_end_.size(), buffer.position + 1));
        readers_end_[buffer.position] = std::max(readers_end_[buffer.position], i + 1);
      }
      for (const int id : kernel.buffers_written()) {
        if (program_.buffers[id].kind == Buffer::Kind::Output) tail_ = i;
      }
      if (tail_ == i + 1 && tail_ < program_.kernels.size() && program_.kernels[tail_].is_beside_previous)
        tail_ = i;
    }
  }

  ~CudaRunner() override { driver().synchronize_event.status(finished_.get()); }
  CudaRunner(const CudaRunner&) = delete;
  CudaRunner& operator=(const CudaRunner&) = delete;

  void prepare(const Binding& binding) override {
    const Current current(device_);
    demand_.note_prepared(reserve(binding).arena_bytes);
  }

  void run(const Invocation& invocation) override {
    const Current current(device_);
    const auto stream = reinterpret_cast<Handle>(invocation.stream);
    if (is_capturing(stream)) return run_in_callers_graph(invocation, stream);
    release_ended_graphs();
    Plan& plan = reserve(invocation.binding);
    // The arena is shared by all of this runner's runs, so one on another stream waits its turn.
    if (stream != std::exchange(last_stream_, stream)) driver().wait_for_event(stream, finished_.get(), 0);
    const std::vector<Address>& callers = place_arguments(invocation, stream);
    place_buffers(plan, callers, invocation.inputs.size(), arena_.address());
    if (executable_.shared.options.tune && !plan.is_tuned) {
      tune(plan, invocation.binding, stream);
      reserve(invocation.binding);  // the winners may need a larger workspace, and so another arena
      place_buffers(plan, callers, invocation.inputs.size(), arena_.address());
    }
    then_record(stream, [&] { launch(plan, invocation.binding, callers, stream); });
    if (invocation.kernel_times != nullptr) profile(plan, invocation, callers, stream);
    try {
      deliver(invocation, callers, stream);
    } catch (...) {
      undo(plan, invocation, stream);
      trim_memory(plan);
      throw;
    }
    trim_memory(plan);
  }

  void run_series(int64_t count, const std::function<Invocation(int64_t)>& nth) override {
    constexpr int64_t most_launches = 1024;
    const int64_t most_runs =
        ceil_quotient(most_launches, std::max<int64_t>(std::ssize(program_.kernels), 1));
    std::vector<Address> waiting;
    for (int64_t i = 0; i < count; ++i) {
      const Invocation invocation = nth(i);
      // The first run plans, tunes and waits its turn for all.
      const bool can_wait = i > 0 && invocation.kernel_times == nullptr &&
                            std::ranges::all_of(invocation.inputs, is_usable) &&
                            std::ranges::all_of(invocation.outputs, is_usable);
      if (can_wait) {
        for (const auto arrays : {invocation.inputs, invocation.outputs}) {
          for (const Array& array : arrays) waiting.push_back(address_of(array.data));
        }
      }
      // The host must not get far ahead, or a long loop could not be cancelled.
      if (i % most_runs == 0 && i > most_runs) wait_for_runs();
      if (!waiting.empty() && (!can_wait || i % most_runs == 0 || i + 1 == count)) {
        launch_series(invocation, waiting);
        waiting.clear();
      }
      if (!can_wait) run(invocation);
    }
  }

  void synchronize() override {
    wait_for_runs();
    if (faults_) faults_->raise();
  }

  void poll() override {
    if (faults_ && faults_->has_fault()) synchronize();
  }

 private:
  struct Replay {
    bool seen = false;
    Owned graph;
  };

  struct Plan {
    MemoryPlan memory;
    std::vector<Launch> launches;
    bool is_tuned = false;
    int64_t arena_bytes = 0;
    Address arena = 0;      // the one that its graphs point into
    int captures_left = 3;  // that may fail. One does if another thread waits for the device just then
    Replay middle;
    size_t head = 0;  // the kernels [head, tail) touch none of the caller's memory that has moved
    std::vector<Address> callers;  // when `middle` was last used
    LruCache<std::vector<Address>, Replay> wholes{32};
  };

  // The arena is freed in order after the event, so that must follow even work that failed halfway.
  template <class Enqueue>
  void then_record(Handle stream, const Enqueue& enqueue_work) const {
    try {
      enqueue_work();
    } catch (...) {
      driver().record_event.status(finished_.get(), stream);
      throw;
    }
    driver().record_event(finished_.get(), stream);
  }

  // It touches neither the runner's memory nor its event. Arrays that are not aligned are staged after the
  // arena.
  void run_in_callers_graph(const Invocation& invocation, Handle stream) {
    const RelaxedCapture relaxed;
    if (invocation.kernel_times != nullptr) fail_in_capture("a profile must wait for its kernels");
    const Plan& plan = plan_for(invocation.binding);
    for (size_t i = 0; i < plan.launches.size(); ++i) {
      if (plan.launches[i].is_capturable) continue;
      fail_in_capture(
          text("the plugin of node {} does not allow that", quote(program_.kernels[i].origins.at(0))));
    }
    std::vector<Array> arrays(invocation.inputs.begin(), invocation.inputs.end());
    const size_t input_count = arrays.size();
    for (size_t i = 0; i < input_count; ++i) {
      if (i >= readers_end_.size() || readers_end_[i] == 0) arrays[i] = {nullptr, DType::Bool, {0}};
    }
    arrays.insert(arrays.end(), invocation.outputs.begin(), invocation.outputs.end());
    // A fault record of its own ends the arena, since a replay may run beside this runner's other work.
    const int64_t arena_bytes = round_up(plan.arena_bytes, MemoryPlan::alignment) + MemoryPlan::alignment;
    int64_t bytes = arena_bytes;
    for (const Array& array : arrays) {
      if (array.device == Array::host && !is_usable(array))
        fail_in_capture("an input or an output is on the host. Put them all on the GPU");
      bytes += room_for(array);
    }
    const Address arena = callers_graphs_.join(stream, bytes, needs_of(plan));
    std::vector<Address> callers;
    Address next = arena + arena_bytes;
    for (const Array& array : arrays) {
      callers.push_back(is_usable(array) ? address_of(array.data) : next);
      next += room_for(array);
    }
    place_buffers(plan, callers, input_count, arena);
    for (size_t i = 0; i < input_count; ++i)
      copy_if_staged(callers[i], address_of(arrays[i].data), arrays[i], stream);
    Frame frame = frame_on(stream);
    if (faults_) {
      frame.fault = arena + arena_bytes - MemoryPlan::alignment;
      driver().fill_bytes(frame.fault, 0, sizeof(IndexFault), stream);
    }
    for (const Launch& step : plan.launches) step.enqueue(frame);
    if (faults_) faults_->enqueue(frame, invocation.binding);
    for (size_t i = input_count; i < arrays.size(); ++i)
      copy_if_staged(address_of(arrays[i].data), callers[i], arrays[i], stream);
  }

  // All that the plan's kernels depend on, but for the arena and the caller's arrays.
  std::vector<Owned> needs_of(const Plan& plan) const {
    std::vector<Owned> needs = executable_.shared.kernels.modules();
    needs.push_back(std::make_shared<std::vector<Launch>>(plan.launches));
    needs.insert(needs.end(), {blas_handle_, dnn_handle_});
    needs.insert(needs.end(), executable_.constants.begin(), executable_.constants.end());
    if (faults_) std::ranges::copy(faults_->memory(), std::back_inserter(needs));
    return needs;
  }

  // Copies the staged outputs to their places, and waits for the run if the caller needs that.
  void deliver(const Invocation& invocation, const std::vector<Address>& callers, Handle stream) {
    // A copy to the host would wait where nothing could cancel it.
    const bool has_host_output = std::ranges::count(invocation.outputs, Array::host, &Array::device) > 0;
    if (has_host_output) wait_for_runs();
    if (!std::ranges::all_of(invocation.outputs, is_usable)) {
      for (size_t i = 0; i < invocation.outputs.size(); ++i) {
        copy_if_staged(address_of(invocation.outputs[i].data), callers[invocation.inputs.size() + i],
                       invocation.outputs[i], stream);
      }
      driver().record_event(finished_.get(), stream);
    }
    if (has_host_output ||
        (faults_ && (invocation.waits_for_faults || writes_in_place(program_, invocation))))
      synchronize();
  }

  void undo(const Plan& plan, const Invocation& invocation, Handle stream) const {
    if (!writes_in_place(program_, invocation)) return;
    then_record(stream, [&] {
      for (auto step = plan.launches.rbegin(); step != plan.launches.rend(); ++step) {
        if (step->undo) step->undo(frame_on(stream));
      }
    });
  }

  void trim_memory(const Plan& plan) {
    if (demand_.should_release(plan.arena_bytes)) {
      arena_.release();
      arena_.reserve(demand_.prepared());
    }
    if (staging_demand_.should_release(staged_bytes_)) staging_.release();
  }

  // It spins, as the driver would, but gives way to other threads and to a cancellation.
  void wait_for_runs() const {
    const Current current(device_);
    const RelaxedCapture relaxed;
    while (driver().query_event.status(finished_.get()) == CUDA_ERROR_NOT_READY) {
      check_cancelled();
      std::this_thread::yield();
    }
    driver().synchronize_event(finished_.get());
  }

  Planner planner_for(const Binding& binding) {
    const bool is_wide = std::ranges::any_of(program_.buffers, [&](const Buffer& buffer) {
      return buffer.count.evaluate(binding) > INT32_MAX / 2;
    });
    return {binding, device_, executable_.shared.kernels, is_wide, blas_handle_, dnn_handle_};
  }

  Plan& plan_for(const Binding& binding) {
    Plan& plan = plans_.get(binding, [&] {
      Plan made{plan_memory(program_, binding)};
      const Planner planner = planner_for(binding);
      for (size_t i = 0; i < program_.kernels.size(); ++i) {
        const Step* step = executable_.step_to_launch(i);
        made.launches.push_back(step != nullptr
                                    ? first_candidate(step->candidates(planner), program_.kernels[i])
                                    : Launch{.enqueue = [](const Frame&) {}, .kernels = 0});
      }
      if (!std::ranges::all_of(made.launches, &Launch::is_capturable)) made.captures_left = 0;
      return made;
    });
    int64_t workspace = 0;
    for (const Launch& step : plan.launches) workspace = std::max(workspace, step.workspace_bytes);
    plan.arena_bytes = plan.memory.size + workspace;
    return plan;
  }

  Plan& reserve(const Binding& binding) {
    Plan& plan = plan_for(binding);
    arena_.reserve(plan.arena_bytes);
    if (std::exchange(plan.arena, arena_.address()) != arena_.address()) forget_graphs(plan);
    return plan;
  }

  static void forget_graphs(Plan& plan) {
    plan.middle = {};
    plan.wholes.clear();
  }

  void tune(Plan& plan, const Binding& binding, Handle stream) {
    driver().synchronize_stream(stream);
    const Planner planner = planner_for(binding);
    for (size_t i = 0; i < program_.kernels.size(); ++i) {
      const Step* step = executable_.step_to_launch(i);
      if (step == nullptr) continue;
      plan.launches[i] = fastest_candidate(step->candidates(planner), program_.kernels[i], planner,
                                           executable_.shared.cache, trial_frame());
    }
    if (faults_) faults_->discard();
    plan.is_tuned = true;
    forget_graphs(plan);
  }

  // Kernels that run alone read leftovers, so the run is then done again.
  void profile(Plan& plan, const Invocation& invocation, const std::vector<Address>& callers, Handle stream) {
    undo(plan, invocation, stream);
    driver().synchronize_stream(stream);
    const Ceilings ceilings = ceilings_of(device_, executable_.shared.options.allow_tf32);
    for (size_t i = 0; i < plan.launches.size(); ++i) {
      const Step& own = *executable_.steps[i];
      const Launch alone =
          executable_.step_to_launch(i) == &own
              ? plan.launches[i]
              : first_candidate(own.candidates(planner_for(invocation.binding)), program_.kernels[i]);
      const double seconds = time_launch(alone, device_, trial_frame());
      invocation.kernel_times->push_back(
          beside_roofline(seconds, program_, program_.kernels[i], invocation.binding, ceilings));
    }
    if (faults_) faults_->discard();
    then_record(stream, [&] { launch(plan, invocation.binding, callers, stream); });
  }

  // A copy from ordinary host memory has read its source when it returns. One from pinned memory has not.
  static bool is_pinned(const Array& array) {
    if (array.device != Array::host || array.byte_size() == 0) return false;
    unsigned type = 0;  // stays so for memory that the driver does not know
    void* answer = &type;
    driver().pointer_attributes(1, &CU_POINTER_ATTRIBUTE_MEMORY_TYPE, &answer, address_of(array.data));
    return type != 0;
  }

  static void copy_if_staged(Address to, Address from, const Array& array, Handle stream) {
    if (to != from && array.byte_size() > 0) driver().copy(to, from, array.byte_size(), stream);
  }

  // Kernels need device memory aligned to 16 bytes.
  static bool is_usable(const Array& array) {
    return array.device != Array::host ? address_of(array.data) % 16 == 0 : array.byte_size() == 0;
  }

  static int64_t room_for(const Array& array) {
    return is_usable(array) ? 0 : round_up(array.byte_size(), MemoryPlan::alignment);
  }

  // The device addresses of the inputs, then the outputs. Those that are not usable get a place in the
  // staging area.
  const std::vector<Address>& place_arguments(const Invocation& invocation, Handle stream) {
    int64_t total = 0;
    for (const auto arrays : {invocation.inputs, invocation.outputs}) {
      for (const Array& array : arrays) total += room_for(array);
    }
    staging_.reserve(total);
    staged_bytes_ = total;
    callers_.clear();
    Address next = staging_.address();
    for (const auto arrays : {invocation.inputs, invocation.outputs}) {
      for (const Array& array : arrays) {
        callers_.push_back(is_usable(array) ? address_of(array.data) : next);
        next += room_for(array);
      }
    }
    for (size_t i = 0; i < invocation.inputs.size(); ++i)
      copy_if_staged(callers_[i], address_of(invocation.inputs[i].data), invocation.inputs[i], stream);
    if (std::ranges::count(invocation.outputs, Array::host, &Array::device) == 0 &&
        std::ranges::any_of(invocation.inputs, is_pinned))
      driver().synchronize_stream(stream);
    return callers_;
  }

  void place_buffers(const Plan& plan, std::span<const Address> callers, size_t input_count, Address arena) {
    for (size_t id = 0; id < program_.buffers.size(); ++id) {
      const Buffer& buffer = program_.buffers[id];
      switch (buffer.kind) {
        case Buffer::Kind::Input: addresses_[id] = callers[buffer.position]; break;
        case Buffer::Kind::Output: addresses_[id] = callers[input_count + buffer.position]; break;
        case Buffer::Kind::Constant:
          if (const auto& constant = executable_.constants[id]) addresses_[id] = constant->address;
          break;
        case Buffer::Kind::Temporary: addresses_[id] = arena + plan.memory.offsets[id]; break;
      }
    }
    addresses_.back() = arena + plan.memory.size;
  }

  Frame frame_on(Handle stream) const {
    return {addresses_, stream, faults_ ? faults_->record() : 0, device_.model.has_pdl};
  }

  Frame trial_frame() const {
    Frame frame = frame_on(own_stream_.get());
    frame.is_trial = true;
    return frame;
  }

  void enqueue(const Plan& plan, size_t first, size_t end, Handle stream) const {
    for (size_t i = first; i < end; ++i) plan.launches[i].enqueue(frame_on(stream));
  }

  static int64_t kernels_in(const Plan& plan, size_t first, size_t end) {
    int64_t count = 0;
    for (size_t i = first; i < end; ++i) count += plan.launches[i].kernels;
    return count;
  }

  // Returns false the first time, for too few kernels to gain from a graph or too many to keep as one, and if
  // they cannot be captured.
  template <class Enqueue>
  bool try_replay(Plan& plan, Replay& replay, int64_t kernels, Handle stream, const Enqueue& enqueue_on) {
    if (!std::exchange(replay.seen, true) || kernels < 3 || kernels > 1 << 15) return false;
    if (!replay.graph && plan.captures_left > 0) {
      plans_.for_each_beyond(usual_plans, [](Plan& old) { old.wholes.keep_latest(2); });
      replay.graph = try_capture(device_, own_stream_.get(), [&] { enqueue_on(own_stream_.get()); });
      if (!replay.graph) --plan.captures_left;
    }
    if (!replay.graph) return false;
    driver().launch_graph(replay.graph.get(), stream);
    return true;
  }

  void report_faults(const Binding& binding, Handle stream) const {
    if (faults_) faults_->enqueue(frame_on(stream), binding);
  }

  // Inputs that stay where they are, as a module's parameters do, may be read inside the middle graph.
  void leave_out_moved_inputs(Plan& plan, const std::vector<Address>& callers) const {
    for (size_t i = 0; !plan.callers.empty() && i < readers_end_.size(); ++i) {
      if (readers_end_[i] <= plan.head || callers[i] == plan.callers[i]) continue;
      plan.head = readers_end_[i];
      plan.middle.graph = nullptr;
    }
    plan.callers = callers;
  }

  void launch(Plan& plan, const Binding& binding, const std::vector<Address>& callers, Handle stream) {
    const size_t count = plan.launches.size();
    const auto enqueue_from = [&](size_t first, Handle on) {
      enqueue(plan, first, count, on);
      report_faults(binding, on);
    };
    if (try_replay(plan, plan.wholes.get(callers, [] { return Replay(); }), kernels_in(plan, 0, count),
                   stream, [&](Handle on) { enqueue_from(0, on); }))
      return;
    leave_out_moved_inputs(plan, callers);
    enqueue(plan, 0, plan.head, stream);
    const bool has_replayed =
        tail_ > plan.head && try_replay(plan, plan.middle, kernels_in(plan, plan.head, tail_), stream,
                                        [&](Handle on) { enqueue(plan, plan.head, tail_, on); });
    enqueue_from(has_replayed ? tail_ : plan.head, stream);
  }

  // `callers` holds the addresses of several runs, each of which is like the one given.
  void launch_series(const Invocation& like, const std::vector<Address>& callers) {
    const Current current(device_);
    const auto stream = reinterpret_cast<Handle>(like.stream);
    Plan& plan = reserve(like.binding);
    const size_t width = like.inputs.size() + like.outputs.size();
    const auto enqueue_all = [&](Handle on) {
      for (size_t first = 0; first < callers.size(); first += width) {
        place_buffers(plan, std::span(callers).subspan(first, width), like.inputs.size(), arena_.address());
        enqueue(plan, 0, plan.launches.size(), on);
      }
    };
    const auto kernels =
        static_cast<int64_t>(callers.size() / width) * kernels_in(plan, 0, plan.launches.size());
    then_record(stream, [&] {
      if (!try_replay(plan, plan.wholes.get(callers, [] { return Replay(); }), kernels, stream, enqueue_all))
        enqueue_all(stream);
      report_faults(like.binding, stream);
    });
  }

  const CudaExecutable& executable_;
  const Program& program_;
  const Device& device_;
  Owned blas_handle_;
  Owned dnn_handle_;
  Owned own_stream_;  // for captures, timings and allocations
  Owned finished_;
  std::optional<FaultReporter> faults_;
  Handle last_stream_ = nullptr;
  DeviceScratch arena_;
  DeviceScratch staging_;
  CallersGraphs callers_graphs_;
  MemoryDemand demand_;
  MemoryDemand staging_demand_;
  int64_t staged_bytes_ = 0;  // in the latest run
  LruCache<Binding, Plan> plans_{plan_limit(program_)};
  std::vector<Address> addresses_;
  std::vector<Address> callers_;
  std::vector<size_t> readers_end_;  // for each input, one past the last kernel that reads it
  size_t tail_;                      // the first kernel that writes an output
};

}  // namespace

std::unique_ptr<Runner> make_runner(const CudaExecutable& executable) {
  const Current current(*executable.shared.device);
  const RelaxedCapture relaxed;
  return std::make_unique<CudaRunner>(executable);
}

}  // namespace castiron::cuda
