// What every function of the C interface needs: no exception may leave it, and no argument is trusted.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "castiron/castiron.h"
#include "engine/engine.hpp"
#include "support/error.hpp"

namespace castiron::api {

// Keeps the message for castiron_last_error.
castiron_status report(castiron_status status, const char* message) noexcept;
castiron_status report_current_exception() noexcept;

// `work` may return a status of its own.
template <class Work>
castiron_status guarded(const Work& work) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return CASTIRON_OK;
    } else {
      return work();
    }
  } catch (...) {
    return report_current_exception();
  }
}

template <class T>
T* required(T* pointer, const char* what) {
  if (pointer == nullptr) fail(Fault::Input, "{} is NULL", what);
  return pointer;
}

template <class T>
std::span<const T> items_of(const T* first, size_t count, const char* what) {
  return {count > 0 ? required(first, what) : nullptr, count};
}

void check_struct_size(size_t given, size_t own, const char* what);

// One of the caller's structs, which may be from a later version so long as it leaves the new fields zero.
template <class Struct>
const Struct& read_struct(const Struct* first, const char* what, size_t position = 0) {
  const size_t size = required(first, what)->struct_size;
  check_struct_size(size, sizeof(Struct), what);
  const char* bytes = reinterpret_cast<const char*>(first) + position * size;
  if (std::any_of(bytes + sizeof(Struct), bytes + size, [](char byte) { return byte != 0; }))
    fail(Fault::Unsupported, "{} sets fields that this version of Castiron does not have", what);
  return *reinterpret_cast<const Struct*>(bytes);
}

template <class Struct>
void write_struct(Struct* to, Struct value, const char* what) {
  value.struct_size = required(to, what)->struct_size;
  check_struct_size(value.struct_size, sizeof(Struct), what);
  std::memset(to, 0, value.struct_size);
  *to = value;
}

DType from_c(castiron_dtype dtype);
castiron_dtype to_c(DType dtype);
SourcePort from_c(const castiron_port& port);
Options from_c(const castiron_options* given);
// Fills `array`, whose shape may already have room. `device` is the engine's.
void read_tensor(const castiron_tensor& tensor, int device, Array& array);
int device_of(castiron_memory memory, int device);

// Holds what a castiron_port points to.
class PortText {
 public:
  explicit PortText(SourcePort port);
  PortText(const PortText&) = delete;
  PortText& operator=(const PortText&) = delete;

  void write(castiron_port* to) const;

 private:
  SourcePort port_;
  Extents sizes_;
  std::vector<const char*> names_;
};

// Compiles the model that `read` gives, and hands the engine to the caller.
castiron_status make_engine(const std::function<Model()>& read, const castiron_options* options,
                            castiron_engine** made);
const std::shared_ptr<Engine>& engine_of(const castiron_engine* handle);

}  // namespace castiron::api
