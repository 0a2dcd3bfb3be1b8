#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "hosts/triton/buffer.hpp"
#include "hosts/triton/model.hpp"

namespace castiron::triton {

using Shape = std::vector<int64_t>;

size_t byte_size_of(castiron_dtype dtype, const Shape& shape);

class Input {
 public:
  Input(InputHandle* handle, const Port& port);

  const Shape& shape() const { return shape_; }
  // Triton's own buffer if an engine on that device can read it, and else a copy on the host.
  View view_for(int device);

 private:
  castiron_dtype dtype_;
  Shape shape_;
  std::vector<Buffer> pieces_;
  std::vector<std::byte> copy_;
};

// In nanoseconds of the steady clock, as Triton's statistics want them.
struct Times {
  uint64_t start;
  uint64_t compute_start;
  uint64_t compute_end;
};
uint64_t now();

struct SequenceStep {
  std::string id;
  bool is_first;
  bool is_last;
};

// A request, from its arrival to its last response.
class Request {
 public:
  Request(InstanceHandle* instance, RequestHandle* handle) : instance_(instance), handle_(handle) {}

  void read(const Config& config);
  SequenceStep sequence_step() const;
  // In the model's order. An optional one may be absent.
  std::vector<std::optional<Input>>& inputs() { return inputs_; }

  bool wants(const std::string& output) const { return wanted_.contains(output); }
  // Triton chooses where it lies. `device` is where it would best be.
  Buffer add_output(const std::string& name, castiron_dtype dtype, Shape shape, int device);

  // For a decoupled model: sends the outputs so far, as one of several responses.
  void send_part();
  bool is_cancelled() const;

  // Sends the outputs, or else the error, which it takes over. The request is then Triton's again.
  void finish(Status* error, const Times& times) noexcept;
  bool is_finished() const { return handle_ == nullptr; }

 private:
  ResponseHandle* response();
  void send_last(Status* error);

  InstanceHandle* instance_;
  RequestHandle* handle_;
  ResponseHandle* response_ = nullptr;
  bool is_streamed_ = false;
  std::vector<std::optional<Input>> inputs_;
  std::set<std::string> wanted_;
};

}  // namespace castiron::triton
