#include "engine/engine.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/log.hpp"

namespace castiron {
namespace {

constexpr size_t variant_limit = 64;

std::string declared_shape(const std::vector<SourceAxis>& axes) {
  std::vector<std::string> texts;
  for (const SourceAxis& axis : axes)
    texts.push_back(axis.size ? std::to_string(*axis.size) : axis.name.empty() ? "?" : axis.name);
  return text("{}", texts);
}

bool overlap(const Array& a, const Array& b) {
  return a.device == b.device && a.byte_size() > 0 && b.byte_size() > 0 && a.data < b.data + b.byte_size() &&
         b.data < a.data + a.byte_size();
}

}  // namespace

Engine::Engine(SourceGraph source, Options options)
    : compiler_(std::move(source), std::move(options)), outputs_(compiler_.source().outputs) {
  if (!compile(std::nullopt)) {
    log_message(LogLevel::Info, "the graph depends on its inputs, so it will be compiled at the first call");
    return;
  }
  // What the import worked out replaces what the exporter recorded.
  const std::vector<Type>& types = variants_->front()->variant.outputs;
  for (size_t i = 0; i < types.size(); ++i) {
    outputs_[i].dtype = types[i].dtype;
    std::vector<SourceAxis>& axes = outputs_[i].shape.emplace();
    for (const Dim& size : types[i].shape) {
      axes.push_back(size.is_constant() ? SourceAxis{size.constant()}
                                        : SourceAxis{std::nullopt, to_string(size)});
    }
  }
}

std::shared_ptr<const Engine::Variants> Engine::variants() const {
  const std::lock_guard lock(variants_mutex_);
  return variants_;
}

bool Engine::compile(std::optional<CallExample> example) {
  std::optional<Variant> variant = compiler_.compile(example);
  if (!variant) return false;
  auto grown = std::make_shared<Variants>(*variants());
  if (grown->size() == variant_limit) grown->erase(grown->begin() + 1);
  grown->push_back(std::make_shared<Compiled>(std::move(*variant)));
  const std::lock_guard lock(variants_mutex_);
  variants_ = std::move(grown);
  ++compilations_;
  return true;
}

bool Engine::match(CallExample example, Call& call) const {
  const auto known = variants();
  for (const auto& compiled : *known) {
    std::optional<Binding> binding = compiled->variant.signature.bind(example);
    if (!binding || !compiled->variant.assumptions.admit(*binding)) continue;
    call.compiled_ = compiled;
    call.binding_ = std::move(*binding);
    return true;
  }
  return false;
}

void Engine::check_device(const std::string& role, const std::string& name, const Array& array) const {
  if (array.device == Array::host || array.device == backend().device()) return;
  fail(Fault::Input, "{} {} is on cuda:{}, but the engine runs on {}. Move it there, or to the host.", role,
       quote(name), array.device, backend().name());
}

void Engine::check_input(const SourcePort& port, const Array& array) const {
  if (array.dtype != port.dtype) {
    fail(Fault::Input, "input {} is {}, but the model takes {}", quote(port.name), array.dtype,
         port.dtype.value_or(array.dtype));
  }
  check_device("input", port.name, array);
  const auto fits = [](const SourceAxis& axis, int64_t size) {
    return size >= 0 && axis.size.value_or(size) == size;
  };
  if (!port.shape || std::ranges::equal(*port.shape, array.shape, fits)) return;
  fail(Fault::Input, "input {} has shape {}, but the model takes {}. {}", quote(port.name), array.shape,
       declared_shape(*port.shape),
       port.shape->size() == array.shape.size() + 1 ? "Add the missing axis, such as a batch of 1."
                                                    : "Reshape or resize it to fit.");
}

Engine::Call Engine::bind(std::vector<Array> arrays, uintptr_t stream) {
  if (arrays.size() != inputs().size())
    fail(Fault::Input, "the model takes {} inputs, but was given {}", inputs().size(), arrays.size());
  Call call;
  call.engine_ = this;
  call.inputs_ = std::move(arrays);
  call.stream_ = stream;
  std::vector<InputExample> example;
  for (size_t i = 0; i < call.inputs_.size(); ++i) {
    check_input(inputs()[i], call.inputs_[i]);
    example.push_back({call.inputs_[i].shape, [&call, i] {
                         const Array& array = call.inputs_[i];
                         if (array.data == nullptr && array.byte_size() > 0) {
                           fail(Fault::Input,
                                "the values of input {} decide shapes, so its shape alone cannot prepare a "
                                "call. Run one instead.",
                                quote(call.engine_->inputs()[i].name));
                         }
                         return call.engine_->compiler_.backend().download(array, call.stream_);
                       }});
  }
  if (!match(example, call)) {
    const std::lock_guard lock(compile_mutex_);
    if (!match(example, call))
      ensure(compile(example) && match(example, call), "a variant refuses the call that it was made for");
  }
  for (const Type& type : call.compiled_->variant.outputs)
    call.outputs_.push_back({nullptr, type.dtype, evaluate(type.shape, call.binding_)});
  return call;
}

void Engine::synchronize() {
  const auto known = variants();
  for (const auto& compiled : *known) compiled->runners.synchronize();
}

std::vector<KernelSummary> Engine::kernels() const {
  const auto known = variants();
  return known->empty() ? std::vector<KernelSummary>() : known->back()->variant.executable->kernels();
}

int Engine::compilations() const {
  const std::lock_guard lock(variants_mutex_);
  return compilations_;
}

void Engine::Call::prepare() const {
  compiled_->runners.with_runner([&](Runner& runner) { runner.prepare(binding_); });
}

std::vector<KernelSummary> Engine::Call::kernels() const { return compiled_->variant.executable->kernels(); }

void Engine::Call::run(std::span<const Array> outputs, std::vector<double>* kernel_times) const {
  ensure(outputs.size() == outputs_.size(), "a call needs an array for each output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = engine_->outputs()[i].name;
    if (outputs[i].dtype != outputs_[i].dtype || outputs[i].shape != outputs_[i].shape) {
      fail(Fault::Input, "the buffer for output {} is {}{}, but these inputs give {}{}", quote(name),
           outputs[i].dtype, outputs[i].shape, outputs_[i].dtype, outputs_[i].shape);
    }
    engine_->check_device("the buffer for output", name, outputs[i]);
    const auto overlaps = [&](const Array& other) { return overlap(outputs[i], other); };
    if (std::ranges::any_of(inputs_, overlaps) || std::ranges::any_of(outputs.first(i), overlaps)) {
      fail(Fault::Input,
           "the buffer for output {} shares memory with an input or another output. Give it its own.",
           quote(name));
    }
  }
  compiled_->runners.with_runner([&](Runner& runner) {
    runner.run({binding_, inputs_, outputs, stream_, kernel_times});
  });
}

}  // namespace castiron
