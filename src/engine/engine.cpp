#include "engine/engine.hpp"

#include <algorithm>
#include <set>

#include "engine/execution.hpp"
#include "engine/ties.hpp"
#include "ir/rows.hpp"
#include "support/cancel.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace castiron {
namespace {

// The port that the array at `position` belongs to.
size_t port_of(const Arguments& arguments, size_t position) {
  if (arguments.layout.empty()) return position;
  size_t port = 0;
  for (size_t end = 0;; ++port) {
    const int64_t entry = arguments.layout[port];
    end += entry == Arguments::tensor ? 1 : std::max<int64_t>(entry, 0);
    if (position < end) return port;
  }
}

std::vector<KernelSummary> kernels_of(const std::vector<VariantPtr>& variants) {
  std::vector<KernelSummary> all;
  for (const VariantPtr& variant : variants) {
    for (KernelSummary& kernel : variant->kernels()) all.push_back(std::move(kernel));
  }
  return all;
}

}  // namespace

std::string declared_shape(const std::vector<AxisSpec>& axes) {
  std::vector<std::string> texts;
  for (const AxisSpec& axis : axes)
    texts.push_back(axis.size ? std::to_string(*axis.size) : axis.name.empty() ? "?" : axis.name);
  return text("{}", texts);
}

Engine::Engine(Model model, Options options)
    : compiler_(std::move(model), std::move(options)),
      store_(compiler_),
      outputs_(compiler_.source().outputs),
      states_(state_ties(compiler_.source(), compiler_.notes())) {
  if (notes().metadata.contains("generator.vocabulary")) {
    fail(Fault::Model,
         "the file holds a generator. Open it with castiron.load, `castiron generate` or "
         "castiron_generator_load.");
  }
  check_support(compiler_.source());
  std::set<std::string_view> names;
  for (const SourcePort& input : inputs()) {
    if (!names.insert(input.name).second)
      fail(Fault::Model, "the input {} is defined twice", quote(input.name));
    specs_.push_back(spec_of(input));
  }
  compile_ahead();
  separate_states();
}

void Engine::compile_ahead() {
  const std::optional<Data> results = store_.compile_ahead();
  if (!results) {
    log_message(LogLevel::Info,
                "the graph depends on its inputs, so the first call will finish compiling it");
    return;
  }
  // What the import worked out replaces what the exporter recorded.
  for (size_t i = 0; i < results->size(); ++i) {
    const DatumPtr& result = (*results)[i];
    if (!is_tensor(result) || !result->spec) continue;
    outputs_[i] = {outputs_[i].name, result->array.dtype, result->spec->axes};
  }
}

void Engine::separate_states() {
  for (const Tie& tie : states_) {
    if (tie.output < 0) continue;
    const SourcePort& input = inputs()[tie.input];
    const SourcePort& next = outputs_[tie.output];
    if (next.dtype && next.dtype != input.dtype) {
      fail(Fault::Input, "output {} is {}, so it cannot become the state {}, which is {}", quote(next.name),
           next.dtype.value(), quote(input.name), input.dtype.value());
    }
  }
  for (int i = 0; i < std::ssize(inputs()); ++i) {
    if (std::ranges::count(states_, i, &Tie::input) == 0) fed_inputs_.push_back(inputs()[i]);
  }
  for (int i = 0; i < std::ssize(outputs_); ++i) {
    if (std::ranges::count(states_, i, &Tie::output) == 0) returned_outputs_.push_back(outputs_[i]);
  }
}

// A GPU's kernels need memory that is aligned to 16 bytes.
bool Engine::can_update_in_place(const Array& array) const {
  return array.device == backend().device() &&
         (array.device == Array::host || reinterpret_cast<uintptr_t>(array.data) % 16 == 0);
}

void Engine::check_device(std::string_view role, const std::string& name, const Array& array) const {
  if (array.device == Array::host || array.device == backend().device()) return;
  fail(Fault::Input, "{} {} is on cuda:{}, but the engine runs on {}. Move it there, or to the host.", role,
       quote(name), array.device, backend().name());
}

DatumPtr Engine::accept_tensor(size_t position, const Array& array) const {
  const SourcePort& port = inputs()[position];
  if (array.dtype != port.dtype) {
    fail(Fault::Input, "input {} is {}, but the model takes {}", quote(port.name), array.dtype,
         port.dtype.value_or(array.dtype));
  }
  check_device("input", port.name, array);
  if (std::ranges::any_of(array.shape, [](int64_t size) { return size < 0; }))
    fail(Fault::Input, "input {} has a negative size in its shape {}", quote(port.name), array.shape);
  // A sequence's declared shape is often that of its first item alone.
  if (port.is_sequence) return tensor_datum(array);
  const auto fits = [](const AxisSpec& axis, int64_t size) { return axis.size.value_or(size) == size; };
  if (!port.shape || std::ranges::equal(*port.shape, array.shape, fits))
    return tensor_datum(array, nullptr, specs_[position]);
  fail(Fault::Input, "input {} has shape {}, but the model takes {}. {}", quote(port.name), array.shape,
       declared_shape(*port.shape),
       port.shape->size() == array.shape.size() + 1 ? "Add the missing axis, such as a batch of 1."
                                                    : "Reshape or resize it to fit.");
}

Data Engine::accept(const Arguments& given) const {
  const size_t count = given.layout.empty() ? given.arrays.size() : given.layout.size();
  if (count != inputs().size())
    fail(Fault::Input, "the model takes {} inputs, but was given {}", inputs().size(), count);
  Data data;
  data.reserve(count);
  size_t next = 0;
  const auto next_tensor = [&] {
    if (next == given.arrays.size()) fail(Fault::Input, "the inputs' layout needs more than {} arrays", next);
    return accept_tensor(data.size(), given.arrays[next++]);
  };
  for (const SourcePort& port : inputs()) {
    const int64_t entry = given.layout.empty() ? Arguments::tensor : given.layout[data.size()];
    if (entry == Arguments::nothing ? !port.is_optional : port.is_sequence != (entry >= 0)) {
      fail(Fault::Input, "input {} must be {}{}", quote(port.name),
           port.is_sequence ? "a list of tensors" : "a tensor", port.is_optional ? ", or None" : "");
    }
    Data items;
    for (int64_t i = 0; i < entry; ++i) items.push_back(next_tensor());
    data.push_back(entry == Arguments::nothing ? nullptr
                   : port.is_sequence          ? sequence_datum(items)
                                               : next_tensor());
  }
  return data;
}

Engine::Call Engine::bind(Arguments given, uintptr_t stream, const PendingRunsPtr& pending) {
  const Data data = accept(given);
  Call call;
  call.engine_ = this;
  call.stream_ = stream;
  call.inputs_ = std::move(given.arrays);
  Execution execution(compiler_, store_, stream, pending);
  auto whole = store_.match_whole(data, [&](const DatumPtr& tensor) { return execution.read(tensor); });
  call.first_ = whole ? std::move(*whole) : execution.start(data);
  if (call.first_.variant->is_whole) {
    call.is_repeatable_ = given.layout.empty();
    if (call.is_repeatable_) call.note_values_read();
    if (const auto& executable = call.first_.variant->executable; executable && given.layout.empty())
      call.outputs_.in_place.assign(executable->in_place().begin(), executable->in_place().end());
    for (const Type& type : call.first_.variant->outputs)
      call.outputs_.arrays.push_back({nullptr, type.dtype, evaluate(type.shape, call.first_.binding)});
    call.overlap_.reserve(call.inputs_.size() + call.outputs_.arrays.size());
    return call;
  }
  if (std::ranges::any_of(call.inputs_,
                          [](const Array& input) { return input.data == nullptr && input.byte_size() > 0; }))
    fail(Fault::Input,
         "this model's course or its sizes depend on what it computes, so its inputs need data");
  for (const DatumPtr& result : execution.finish(call.first_)) {
    call.outputs_.layout.push_back(!result             ? Arguments::nothing
                                   : is_tensor(result) ? Arguments::tensor
                                                       : std::ssize(result->items));
    if (is_tensor(result)) call.results_.push_back(result);
    if (result) std::ranges::copy(result->items.to_vector(), std::back_inserter(call.results_));
  }
  for (const DatumPtr& result : call.results_)
    call.outputs_.arrays.push_back({nullptr, result->array.dtype, result->array.shape});
  for (const Execution::Ran& stage : execution.ran()) call.stages_.push_back(stage.variant);
  return call;
}

void Engine::prepare(const Arguments& given, const PendingRunsPtr& pending) {
  check_cancelled();
  const Gate::Hold reading(weights().gate);
  const Match first = Execution(compiler_, store_, 0, pending).start(accept(given));
  if (first.variant->runners)
    first.variant->runners->with_runner(pending, [&](Runner& runner) { runner.prepare(first.binding); });
}

bool Engine::runs_in_stages(const Arguments& given) {
  const Gate::Hold reading(weights().gate);
  return !Execution(compiler_, store_, 0, nullptr).start(accept(given)).variant->is_whole;
}

std::vector<KernelSummary> Engine::kernels() const { return kernels_of(store_.list(true)); }

std::vector<std::string> Engine::host_ops() const {
  std::set<std::string> ops;
  for (const VariantPtr& variant : store_.list(false)) {
    if (backend().device() != Array::host && !variant->stage_outputs.host_op.empty())
      ops.insert(variant->stage_outputs.host_op);
  }
  return {ops.begin(), ops.end()};
}

std::optional<std::string> Engine::doubt_about_rows() const {
  const Gate::Hold reading(weights().gate);
  const std::lock_guard lock(weights().compile_mutex);
  std::optional<std::string> doubt = "its graph depends on the call";
  compiler_.dry_run([&](const Cursor& /*cursor*/, const Imported& stage) {
    if (stage.is_whole) doubt = castiron::doubt_about_rows(*stage.graph);
  });
  return doubt;
}

std::vector<std::string> Engine::updates_in_place() const {
  const std::vector<VariantPtr> variants = store_.list(false);
  std::vector<std::string> names;
  for (int input = 0; !variants.empty() && input < std::ssize(inputs()); ++input) {
    const auto updates = [&](const VariantPtr& variant) {
      return variant->executable &&
             std::ranges::count(variant->executable->in_place(), input, &Tie::input) > 0;
    };
    if (std::ranges::all_of(variants, updates)) names.push_back(inputs()[input].name);
  }
  return names;
}

std::vector<KernelSummary> Engine::Call::kernels() const {
  return first_.variant->is_whole ? first_.variant->kernels() : kernels_of(stages_);
}

// To compare values on a GPU it would have to wait, so such a call is bound each time.
void Engine::Call::note_values_read() {
  for (size_t i = 0; is_repeatable_ && i < inputs_.size(); ++i) {
    if (!first_.variant->signature.reads_elements(i)) continue;
    is_repeatable_ = inputs_[i].device == Array::host;
    if (is_repeatable_) values_read_.emplace_back(i, engine_->backend().download(inputs_[i], stream_));
  }
}

bool Engine::Call::serves(const Arguments& given) const {
  const auto is_alike = [&](const Array& own, const Array& other) {
    return own.dtype == other.dtype && own.shape == other.shape &&
           (other.device == Array::host || other.device == engine_->backend().device());
  };
  const auto is_unchanged = [&](const std::pair<size_t, Tensor>& read) {
    const Array& array = given.arrays[read.first];
    const std::span<const std::byte> bytes = read.second.bytes();
    return array.device == Array::host && array.data != nullptr &&
           std::equal(bytes.begin(), bytes.end(), array.data);
  };
  return is_repeatable_ && given.layout.empty() && std::ranges::equal(inputs_, given.arrays, is_alike) &&
         std::ranges::all_of(values_read_, is_unchanged);
}

bool Engine::Call::rebind(const Arguments& given, uintptr_t stream) {
  if (!serves(given)) return false;
  inputs_ = given.arrays;
  stream_ = stream;
  return true;
}

void Engine::Call::check_buffers(std::span<const Array> outputs) const {
  ensure(outputs.size() == outputs_.arrays.size(), "a call needs an array for each output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = engine_->outputs()[port_of(outputs_, i)].name;
    const Array& wanted = outputs_.arrays[i];
    if (outputs[i].dtype != wanted.dtype || outputs[i].shape != wanted.shape) {
      fail(Fault::Input, "the buffer for output {} is {}{}, but these inputs give {}{}", quote(name),
           outputs[i].dtype, outputs[i].shape, wanted.dtype, wanted.shape);
    }
    engine_->check_device("the buffer for output", name, outputs[i]);
  }
  overlap_.start(inputs_, outputs);
  for (const Tie& tie : outputs_.in_place) {
    const Array& replaced = inputs_[tie.input];
    if (replaced.data == outputs[tie.output].data && engine_->can_update_in_place(replaced))
      overlap_.excuse(tie.input);
  }
  if (const auto shared = overlap_.shared_output()) {
    fail(Fault::Input,
         "the buffer for output {} shares memory with an input or another output. Give it its own.",
         quote(engine_->outputs()[port_of(outputs_, *shared)].name));
  }
}

void Engine::Call::run(std::span<const Array> outputs, std::vector<KernelTime>* kernel_times,
                       RunnerPool* runners, const PendingRunsPtr& pending) const {
  check_buffers(outputs);
  if (first_.variant->is_whole) {
    // Only a sequence or an empty optional that nothing reads makes the arrays differ from the inputs.
    std::vector<Array> tensors;
    const bool has_opaque = !std::ranges::all_of(first_.inputs, is_tensor);
    for (size_t i = 0; has_opaque && i < first_.inputs.size(); ++i)
      tensors.push_back(is_tensor(first_.inputs[i]) ? first_.inputs[i]->array
                                                    : Array{nullptr, DType::Bool, {0}});
    if (runners == nullptr) return;
    return runners->with_runner(pending, [&](Runner& runner) {
      runner.run({first_.binding, has_opaque ? tensors : inputs_, outputs, stream_, kernel_times,
                  !engine_->states_.empty()});
    });
  }
  for (size_t i = 0; i < outputs.size(); ++i)
    engine_->backend().copy(results_[i]->array, outputs[i], stream_);
  if (kernel_times == nullptr) return;
  Execution again(engine_->compiler_, engine_->store_, stream_, pending, true);
  again.finish(first_);
  for (const VariantPtr& stage : stages_) {
    const auto ran = std::ranges::find(again.ran(), stage, &Execution::Ran::variant);
    const std::vector<KernelTime> times =
        ran != again.ran().end() ? ran->kernel_times : std::vector<KernelTime>(stage->kernels().size());
    kernel_times->insert(kernel_times->end(), times.begin(), times.end());
  }
}

}  // namespace castiron
