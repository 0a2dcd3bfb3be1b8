#include "hosts/triton/instance.hpp"

#include <algorithm>
#include <utility>

#include "hosts/triton/status.hpp"

namespace castiron::triton {
namespace {

using namespace std::chrono_literals;

// About as many positions as take the time of a run's fixed costs: reading the weights on a CPU, and
// launching kernels that leave most of a GPU idle.
constexpr int64_t free_padding_on_cpu = 16;
constexpr int64_t free_padding_on_gpu = 2048;
// A GPU replays a CUDA graph for each shape, so lengths are rounded up to have fewer of those.
constexpr int64_t length_step_on_gpu = 16;

int ordinal_in(const std::string& device) {
  return device.starts_with("cuda:") ? std::stoi(device.substr(device.find(':') + 1)) : host;
}

}  // namespace

Instance::Instance(InstanceHandle* handle, Model& model)
    : handle_(handle),
      config_(model.config()),
      engine_(model.engine_on(device_of(handle))),
      device_(ordinal_in(engine_.device())),
      context_(engine_) {}

void Instance::execute(std::span<RequestHandle* const> handles) {
  const Times arrival{now(), now(), now()};
  std::vector<Request> requests;
  for (RequestHandle* handle : handles) requests.emplace_back(handle_, handle);
  has_company_ = handles.size() > 1;
  Status* failure = guarded([&] {
    std::vector<Request*> readable;
    for (Request& request : requests) {
      Status* error = guarded([&] { request.read(config_); });
      error != nullptr ? finish(request, error, arrival) : readable.push_back(&request);
    }
    const int64_t free_padding = device_ == host ? free_padding_on_cpu : free_padding_on_gpu;
    for (const Batch& batch : form_batches(readable, config_, free_padding)) run_batch(batch);
  });
  if (failure != nullptr) {
    responder_.wait();
    for (Request& request : requests) {
      if (!request.is_finished())
        request.finish(TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INTERNAL, TRITONSERVER_ErrorMessage(failure)),
                       arrival);
    }
    log_error(failure);
  }
  latest_requests_ = std::move(requests);
}

// A request that came alone is answered soonest by this thread.
void Instance::finish(Request& request, Status* error, const Times& times) {
  if (has_company_)
    return responder_.start(1, [&request, error, times](size_t) { request.finish(error, times); });
  responder_.wait();
  request.finish(error, times);
}

// A batch that fails is halved, until the requests at fault are alone.
void Instance::run_batch(std::span<const Member> batch) {
  if (batch.size() == 1) return run_alone(batch[0]);
  Times times{now()};
  Staging staging(handle_, device_);
  std::vector<View> outputs;
  if (discard(guarded([&] { outputs = run_merged(batch, staging, times); }))) {
    run_batch(batch.first(batch.size() / 2));
    return run_batch(batch.subspan(batch.size() / 2));
  }
  report_batch(rows_of(batch), times);
  responder_.start(batch.size(), [&config = config_, members = Batch(batch.begin(), batch.end()), outputs,
                                  staging, times](size_t position) {
    const Member& member = members[position];
    const int64_t first_row = rows_of(std::span(members).first(position));
    const auto deal = [&] {
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (member.request->wants(config.outputs[i].name))
          deal_output(outputs[i], config.outputs[i], config, member, first_row);
      }
    };
    member.request->finish(guarded(deal), times);
  });
}

std::vector<View> Instance::run_merged(std::span<const Member> batch, Staging& staging, Times& times) {
  const int64_t step = device_ == host ? 1 : length_step_on_gpu;
  const int64_t needed = batch.back().length;
  // Beyond any length so far, rounding up might pass the model's limit.
  const int64_t length = std::min((needed + step - 1) / step * step, std::max(needed, longest_));
  for (size_t i = 0; i < config_.inputs.size(); ++i) {
    const std::string& name = config_.inputs[i].name;
    batch[0].request->inputs()[i] ? context_.set_input(name, merge_input(batch, config_, i, length, staging))
                                  : context_.clear_input(name);
  }
  times.compute_start = now();
  context_.run_into([&](const char* /*name*/, castiron_tensor& tensor) {
    tensor.data = staging.allocate(byte_size_of(tensor.dtype, {tensor.shape, tensor.shape + tensor.rank}));
    tensor.memory = CASTIRON_HOST;
  });
  context_.synchronize();
  times.compute_end = now();
  longest_ = std::max(longest_, length);
  std::vector<View> outputs;
  for (const Port& port : config_.outputs) {
    const View& output = outputs.emplace_back(context_.output(port.name));
    if (std::ranges::any_of(batch, [&](const Member& member) { return member.request->wants(port.name); }))
      check_output(output, port, config_, rows_of(batch), length);
  }
  return outputs;
}

void Instance::run_alone(const Member& member) {
  Times times{now(), now(), now()};
  Request& request = *member.request;
  Status* error =
      guarded([&] { config_.has_state ? run_in_session(request, times) : run_in(context_, request, times); });
  if (error == nullptr) report_batch(member.rows, times);
  finish(request, error, times);
}

// It reads and writes Triton's own buffers, on the host or on the GPU, wherever they suit the engine.
void Instance::run_in(Context& context, Request& request, Times& times) const {
  for (size_t i = 0; i < config_.inputs.size(); ++i) {
    std::optional<Input>& input = request.inputs()[i];
    const std::string& name = config_.inputs[i].name;
    input ? context.set_input(name, input->view_for(device_)) : context.clear_input(name);
  }
  std::vector<std::pair<std::string, Buffer>> to_copy;
  times.compute_start = now();
  context.run_into([&](const char* name, castiron_tensor& tensor) {
    if (!request.wants(name)) return;
    const Buffer buffer =
        request.add_output(name, tensor.dtype, {tensor.shape, tensor.shape + tensor.rank}, device_);
    if (buffer.suits(device_, castiron_dtype_size(tensor.dtype))) {
      tensor.data = buffer.data;
      tensor.memory = buffer.device == host ? CASTIRON_HOST : CASTIRON_GPU;
    } else {
      to_copy.emplace_back(name, buffer);
    }
  });
  context.synchronize();
  times.compute_end = now();
  for (const auto& [name, buffer] : to_copy) buffer.write(context.output(name).data);
}

void Instance::run_in_session(Request& request, Times& times) {
  const SequenceStep step = request.sequence_step();
  if (step.is_first) sessions_.insert_or_assign(step.id, Session{Context(engine_)});
  const auto found = sessions_.find(step.id);
  if (found == sessions_.end()) refuse("sequence " + step.id + " has not been started, or has ended");
  found->second.last_use = Clock::now();
  // Triton ends the sequence even if its last request fails.
  const auto ending = step.is_last ? sessions_.extract(found) : decltype(sessions_)::node_type();
  forget_idle_sessions();
  run_in(ending ? ending.mapped().context : found->second.context, request, times);
}

// Triton drops an idle sequence and does not say so. A request may wait in its queue, hence the margin.
void Instance::forget_idle_sessions() {
  const Clock::time_point present = Clock::now();
  if (present < next_sweep_) return;
  next_sweep_ = present + 1s;
  std::erase_if(sessions_, [&](const auto& entry) {
    return std::chrono::duration_cast<std::chrono::microseconds>(present - entry.second.last_use - 60s) >
           config_.idle_limit;
  });
}

void Instance::report_batch(int64_t rows, const Times& times) const {
  log_error(TRITONBACKEND_ModelInstanceReportBatchStatistics(handle_, rows, times.start, times.compute_start,
                                                             times.compute_end, now()));
}

}  // namespace castiron::triton
