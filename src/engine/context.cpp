#include "engine/context.hpp"

#include <algorithm>
#include <exception>

#include "support/error.hpp"
#include "support/memory.hpp"

namespace castiron {
namespace {

constexpr size_t call_limit = 64;  // as many as a runner has plans

}  // namespace

std::shared_ptr<Context::OwnRunner> Context::runner_for(const Engine::Call& call) const {
  const VariantPtr& variant = call.first_variant();
  if (!variant->is_whole || !variant->executable) return nullptr;
  for (const Entry& entry : entries_) {
    if (entry.own && entry.own->variant == variant) return entry.own;
  }
  return std::make_shared<OwnRunner>(OwnRunner{variant, variant->executable->make_runner()});
}

const Engine::Call& Context::bind(const Arguments& inputs, uintptr_t stream) {
  stream_ = stream;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (!entry->call.rebind(inputs, stream)) continue;
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->call;
  }
  drop_results();
  Entry made{engine_.bind(inputs, stream)};
  made.own = runner_for(made.call);
  // One that cannot be repeated is kept only for its runner.
  entries_.remove_if([&](const Entry& old) { return old.own == made.own && !old.call.is_repeatable(); });
  entries_.push_front(std::move(made));
  if (entries_.size() > call_limit) entries_.pop_back();
  return entries_.front().call;
}

void Context::run(std::span<const Array> outputs) {
  const auto& [call, own] = entries_.front();
  call.run(outputs, nullptr, own ? own->runner.get() : nullptr);
  if (own) return;
  // No runner knows of the copies that end a call in stages, so synchronize could not wait for them.
  const auto is_queued = [](const Array& array) {
    return array.device != Array::host && array.byte_size() > 0;
  };
  if (const auto queued = std::ranges::find_if(outputs, is_queued); queued != outputs.end())
    engine_.backend().download({queued->data, DType::UInt8, {1}, queued->device}, stream_);
}

void Context::drop_results() {
  if (!entries_.empty() && !entries_.front().own) entries_.pop_front();
}

void Context::warm_up(std::span<const int> devices) {
  auto& [call, own] = entries_.front();
  if (!own) return;
  own->runner->prepare(call.binding());
  if (!call.is_repeatable()) return;
  own->runner->synchronize();
  std::vector<std::shared_ptr<std::byte>> blocks;
  Arguments inputs{call.inputs()};
  for (Array& input : inputs.arrays) {
    input.data = blocks.emplace_back(allocate_bytes(input.byte_size())).get();
    input.device = Array::host;
    std::fill_n(input.data, input.byte_size(), std::byte());
  }
  std::vector<Array> outputs = call.outputs().arrays;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t size = outputs[i].byte_size();
    outputs[i].device = devices[i];
    blocks.push_back(devices[i] == Array::host ? allocate_bytes(size) : engine_.backend().allocate(size, 0));
    outputs[i].data = blocks.back().get();
  }
  call.rebind(inputs, 0);
  // A GPU records its graph in the second run.
  for (int pass = engine_.backend().device() == Array::host ? 1 : 2; pass > 0; --pass) {
    try {
      run(outputs);
      own->runner->synchronize();
    } catch (const Error& error) {
      if (error.fault() != Fault::Input) throw;  // zeros need not be valid as indices
    }
  }
}

// Every runner is asked, so that none is left with a fault for a later call to find.
void Context::synchronize() {
  std::exception_ptr first;
  for (const Entry& entry : entries_) {
    try {
      if (entry.own) entry.own->runner->synchronize();
    } catch (const Error&) {
      if (!first) first = std::current_exception();
    }
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace castiron
