#include "hosts/triton/request.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "hosts/triton/status.hpp"

namespace castiron::triton {
namespace {

Buffer buffer_at(const void* data, size_t size, int memory, int64_t device) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), size,
          memory == TRITONSERVER_MEMORY_GPU ? static_cast<int>(device) : host};
}

}  // namespace

size_t byte_size_of(castiron_dtype dtype, const Shape& shape) {
  size_t size = castiron_dtype_size(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, extent, &size)) refuse("a shape is negative or too large");
  }
  return size;
}

uint64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Input::Input(InputHandle* handle, const Port& port) : dtype_(port.dtype) {
  const int64_t* shape = nullptr;
  uint32_t rank = 0;
  uint32_t count = 0;
  check(TRITONBACKEND_InputProperties(handle, nullptr, nullptr, &shape, &rank, nullptr, &count));
  shape_.assign(shape, shape + rank);
  if (port.shape->empty() && shape_ == Shape{1}) shape_.clear();
  size_t total = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const void* data = nullptr;
    uint64_t size = 0;
    int memory = TRITONSERVER_MEMORY_CPU;
    int64_t device = 0;
    check(TRITONBACKEND_InputBuffer(handle, i, &data, &size, &memory, &device));
    pieces_.push_back(buffer_at(data, size, memory, device));
    total += size;
  }
  if (const size_t needed = byte_size_of(dtype_, shape_); total != needed)
    refuse("input '" + port.name + "' needs " + std::to_string(needed) + " bytes, but has " +
           std::to_string(total));
}

View Input::view_for(int device) {
  if (pieces_.size() == 1 && pieces_[0].suits(device, castiron_dtype_size(dtype_)))
    return {pieces_[0].data, dtype_, shape_, pieces_[0].device == host ? CASTIRON_HOST : CASTIRON_GPU};
  copy_.resize(byte_size_of(dtype_, shape_));
  std::byte* next = copy_.data();
  for (const Buffer& piece : pieces_) piece.read(std::exchange(next, next + piece.size));
  return {copy_.data(), dtype_, shape_};
}

void Request::read(const Config& config) {
  is_streamed_ = config.is_generator;
  inputs_.resize(config.inputs.size());
  uint32_t count = 0;
  const char* name = nullptr;
  check(TRITONBACKEND_RequestInputCount(handle_, &count));
  for (uint32_t i = 0; i < count; ++i) {
    InputHandle* input = nullptr;
    check(TRITONBACKEND_RequestInputByIndex(handle_, i, &input));
    check(TRITONBACKEND_InputProperties(input, &name, nullptr, nullptr, nullptr, nullptr, nullptr));
    // The sequence batcher may add inputs of its own.
    const auto port = std::ranges::find(config.inputs, name, &Port::name);
    if (port != config.inputs.end()) inputs_[port - config.inputs.begin()].emplace(input, *port);
  }
  check(TRITONBACKEND_RequestOutputCount(handle_, &count));
  for (uint32_t i = 0; i < count; ++i) {
    check(TRITONBACKEND_RequestOutputName(handle_, i, &name));
    wanted_.insert(name);
  }
}

SequenceStep Request::sequence_step() const {
  uint32_t flags = 0;
  check(TRITONBACKEND_RequestFlags(handle_, &flags));
  uint64_t number = 0;
  const char* word = nullptr;
  if (discard(TRITONBACKEND_RequestCorrelationId(handle_, &number)))
    check(TRITONBACKEND_RequestCorrelationIdString(handle_, &word));
  return {.id = word != nullptr ? std::string("'").append(word).append("'") : std::to_string(number),
          .is_first = (flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START) != 0,
          .is_last = (flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END) != 0};
}

ResponseHandle* Request::response() {
  if (response_ == nullptr) check(TRITONBACKEND_ResponseNew(&response_, handle_));
  return response_;
}

Buffer Request::add_output(const std::string& name, castiron_dtype dtype, Shape shape, int device) {
  if (shape.empty()) shape = {1};
  OutputHandle* output = nullptr;
  check(TRITONBACKEND_ResponseOutput(response(), &output, name.c_str(),
                                     TRITONSERVER_StringToDataType(triton_name(dtype, name)), shape.data(),
                                     shape.size()));
  const size_t size = byte_size_of(dtype, shape);
  void* data = nullptr;
  int memory = device == host ? TRITONSERVER_MEMORY_CPU : TRITONSERVER_MEMORY_GPU;
  int64_t ordinal = std::max(device, 0);
  check(TRITONBACKEND_OutputBuffer(output, &data, size, &memory, &ordinal));
  if (data == nullptr && size > 0) throw std::runtime_error("Triton has no memory for output '" + name + "'");
  return buffer_at(data, size, memory, ordinal);
}

void Request::send_part() {
  ResponseHandle* part = response();
  response_ = nullptr;
  check(TRITONBACKEND_ResponseSend(part, 0, nullptr));
}

bool Request::is_cancelled() const {
  bool is_cancelled = false;
  return !discard(TRITONBACKEND_RequestIsCancelled(handle_, &is_cancelled)) && is_cancelled;
}

// A stream that went well ends with a flag, and not with an empty response.
void Request::send_last(Status* error) {
  if (!is_streamed_ || error != nullptr)
    return check(TRITONBACKEND_ResponseSend(response(), TRITONSERVER_RESPONSE_COMPLETE_FINAL, error));
  ResponseFactoryHandle* factory = nullptr;
  check(TRITONBACKEND_ResponseFactoryNew(&factory, handle_));
  log_error(TRITONBACKEND_ResponseFactorySendFlags(factory, TRITONSERVER_RESPONSE_COMPLETE_FINAL));
  check(TRITONBACKEND_ResponseFactoryDelete(factory));
}

void Request::finish(Status* error, const Times& times) noexcept {
  // First, so that a client who has its answer finds it counted.
  log_error(TRITONBACKEND_ModelInstanceReportStatistics(instance_, handle_, error == nullptr, times.start,
                                                        times.compute_start, times.compute_end, now()));
  log_error(guarded([&] { send_last(error); }));
  discard(error);
  log_error(TRITONBACKEND_RequestRelease(std::exchange(handle_, nullptr), TRITONSERVER_REQUEST_RELEASE_ALL));
}

}  // namespace castiron::triton
