// The private module castiron._core. _core.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>

namespace castiron::python {

void bind_engine(nanobind::module_& module);
void bind_devices(nanobind::module_& module);

}  // namespace castiron::python
