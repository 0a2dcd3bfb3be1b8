#include "interruptible.hpp"

#include <unistd.h>

#include <atomic>
#include <memory>
#include <vector>

namespace nb = nanobind;

namespace castiron::python {
namespace {

struct Flag {
  std::shared_ptr<std::atomic<bool>> is_set = std::make_shared<std::atomic<bool>>(false);
};

thread_local std::vector<Flag> watched;

}  // namespace

void Interruptible::poll() {
  for (const Flag& flag : watched) {
    if (*flag.is_set) throw Cancelled();
  }
  // Looking for signals takes the GIL, which may mean a wait, and only the main thread ever finds one.
  const auto now = std::chrono::steady_clock::now();
  if (next_look_ && now < *next_look_) return;
  const bool is_due = next_look_.has_value();
  next_look_ = now + std::chrono::milliseconds(100);
  if (!is_due || gettid() != getpid()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_cancellation(nb::module_& module) {
  nb::class_<Flag>(module, "CancelFlag")
      .def(nb::init<>())
      .def("set", [](const Flag& flag) { *flag.is_set = true; })
      .def("is_set", [](const Flag& flag) { return flag.is_set->load(); })
      .def("watch", [](const Flag& flag) { watched.push_back(flag); })
      .def("unwatch", [](const Flag& flag) {
        std::erase_if(watched, [&](const Flag& other) { return other.is_set == flag.is_set; });
      });
}

}  // namespace castiron::python
