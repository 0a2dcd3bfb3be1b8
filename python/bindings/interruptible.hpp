#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <optional>

#include "support/cancel.hpp"

namespace castiron::python {

// Releases the GIL for work that Ctrl-C, or the thread's castiron.Cancellation, can stop.
class Interruptible : public CancelWatch {
 public:
  void poll() override;

 private:
  nanobind::gil_scoped_release released_;
  std::optional<std::chrono::steady_clock::time_point> next_look_;
};

void bind_cancellation(nanobind::module_& module);

}  // namespace castiron::python
