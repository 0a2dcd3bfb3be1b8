#include "engine/engine.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.hpp"
#include "engine/machine.hpp"
#include "import/converter.hpp"
#include "import/iron/file.hpp"
#include "import/onnx/ml/labels.hpp"
#include "interruptible.hpp"
#include "ir/quantization.hpp"

namespace nb = nanobind;

namespace castiron::python {
namespace {

using AxisFields = std::pair<std::optional<int64_t>, std::string>;
using PortFields =
    std::tuple<std::string, std::optional<int>, std::optional<std::vector<AxisFields>>, bool, bool>;

std::vector<PortFields> to_fields(const std::vector<SourcePort>& ports) {
  std::vector<PortFields> fields;
  for (const SourcePort& port : ports) {
    auto& [name, dtype, shape, is_sequence, is_optional] =
        fields.emplace_back(port.name, std::nullopt, std::nullopt, port.is_sequence, port.is_optional);
    if (port.dtype) dtype = static_cast<int>(*port.dtype);
    if (!port.shape) continue;
    shape.emplace();
    for (const AxisSpec& axis : *port.shape) shape->emplace_back(axis.size, axis.name);
  }
  return fields;
}

void bind_options(nb::module_& module) {
  nb::enum_<Options::Device>(module, "Device")
      .value("cpu", Options::Device::Cpu)
      .value("cuda", Options::Device::Cuda)
      .value("reference", Options::Device::Reference);
  nb::enum_<Precision>(module, "Precision")
      .value("exact", Precision::Exact)
      .value("tf32", Precision::Tf32)
      .value("fp16", Precision::Fp16)
      .value("bf16", Precision::Bf16);
  nb::enum_<Phase>(module, "Phase")
      .value("imported", Phase::Imported)
      .value("optimized", Phase::Optimised)
      .value("kernels", Phase::Kernels);
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("device", &Options::device)
      .def_rw("ordinal", &Options::ordinal)
      .def_rw("architecture", &Options::architecture)
      .def_rw("precision", &Options::precision)
      .def_rw("keep_fp32", &Options::keep_fp32)
      .def_rw("quantization", &Options::quantization, nb::arg().none())
      .def_rw("emulates_halves", &Options::emulates_halves)
      .def_rw("outputs", &Options::outputs)
      .def_rw("states", &Options::states)
      .def_rw("written_inputs", &Options::written_inputs)
      .def("copy", [](const Options& options) { return options; })
      .def_rw("threads", &Options::threads)
      .def_rw("tune", &Options::tune)
      .def_rw("cache_dir", &Options::cache_dir)
      .def_rw("weights", &Options::weights, nb::arg().none())
      .def("set_device", set_device)
      .def("set_shape", [](Options& options, const std::string& name, const std::vector<AxisFields>& axes) {
        std::vector<AxisSpec>& shape = options.shapes[name];
        for (const auto& [size, axis_name] : axes) shape.push_back({size, axis_name});
      });
}

using States = decltype(Notes::states);

Notes notes_with(const Engine& engine, std::string calling, States states) {
  Notes notes = engine.notes();
  notes.calling = std::move(calling);
  notes.states = std::move(states);
  return notes;
}

void bind_saving(nb::class_<Engine>& engines) {
  engines.def("precision", [](const Engine& engine) { return engine.notes().precision; })
      .def("keep_fp32", [](const Engine& engine) { return engine.notes().keep_fp32; })
      .def("source", &Engine::source, nb::rv_policy::copy)
      .def("calling", [](const Engine& engine) { return engine.notes().calling; })
      .def("provenance", [](const Engine& engine) { return engine.notes().provenance; })
      .def("metadata", [](const Engine& engine) { return engine.notes().metadata; })
      .def("states",
           [](const Engine& engine) {
             std::map<std::string, std::tuple<int, Extents, nb::bytes>> states;
             for (const auto& [name, state] : engine.notes().states) {
               states[name] = {static_cast<int>(state.dtype()), state.shape(),
                               nb::bytes(state.data(), state.byte_size())};
             }
             return states;
           })
      .def("next_states", [](const Engine& engine) { return engine.notes().next_states; })
      .def("save",
           [](const Engine& engine, const nb::bytes& path, std::string calling, States states) {
             const std::string target(path.c_str(), path.size());
             const Interruptible released;
             const Gate::Hold reading(engine.weights().gate);
             iron::write_file(engine.source(), notes_with(engine, std::move(calling), std::move(states)),
                              target);
           })
      .def("to_bytes", [](const Engine& engine, std::string calling, States states) {
        std::vector<std::byte> file;
        {
          const Interruptible released;
          const Gate::Hold reading(engine.weights().gate);
          iron::write(engine.source(), notes_with(engine, std::move(calling), std::move(states)),
                      [&](std::span<const std::byte> bytes) {
                        check_cancelled();
                        file.insert(file.end(), bytes.begin(), bytes.end());
                      });
        }
        return nb::bytes(file.data(), file.size());
      });
}

void bind_kernels(nb::module_& module) {
  nb::class_<KernelSummary>(module, "Kernel")
      .def_ro("kind", &KernelSummary::kind)
      .def_ro("origins", &KernelSummary::origins);
  nb::class_<KernelTime>(module, "KernelTime")
      .def_ro("seconds", &KernelTime::seconds)
      .def_ro("operations", &KernelTime::operations)
      .def_ro("bytes", &KernelTime::bytes)
      .def_ro("arithmetic_seconds", &KernelTime::arithmetic_seconds)
      .def_ro("memory_seconds", &KernelTime::memory_seconds);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_options(module);
  bind_kernels(module);
  nb::class_<Engine> engines(module, "Engine");
  bind_saving(engines);
  engines
      .def("__init__",
           [](Engine* engine, nb::handle model, bool is_path, const Options& options) {
             Model source = read_model(model, is_path);
             const Interruptible released;
             new (engine) Engine(std::move(source), options);
           })
      .def("inputs", [](const Engine& engine) { return to_fields(engine.inputs()); })
      .def("outputs", [](const Engine& engine) { return to_fields(engine.outputs()); })
      .def("fed_inputs", [](const Engine& engine) { return to_fields(engine.fed_inputs()); })
      .def("returned_outputs", [](const Engine& engine) { return to_fields(engine.returned_outputs()); })
      .def("state_device", &Engine::state_device)
      .def("declared_outputs", [](const Engine& engine) { return to_fields(engine.source().outputs); })
      .def("spare_inputs", [](const Engine& engine) { return to_fields(engine.notes().spare_inputs); })
      .def("labelled_values",
           [](const Engine& engine) {
             std::map<std::string, std::pair<bool, decltype(onnx::ml::Labels::items)>> fields;
             for (const auto& [name, labels] : onnx::ml::labelled_values(engine.source()))
               fields[name] = {labels.are_keys, labels.items};
             return fields;
           })
      .def("device",
           [](const Engine& engine) { return std::pair(engine.backend().name(), engine.backend().device()); })
      .def("weights", &Engine::weights, nb::rv_policy::reference_internal)
      .def("kernels", &Engine::kernels)
      .def("has_dialect",
           [](const Engine& engine, const std::string& dialect) {
             return std::ranges::count(engine.source().nodes, dialect, &SourceNode::dialect) > 0;
           })
      .def("updates_in_place", &Engine::updates_in_place)
      .def("doubt_about_rows", &Engine::doubt_about_rows)
      .def("host_ops", &Engine::host_ops)
      .def("compilations", &Engine::compilations);

  module.def(
      "describe",
      [](nb::handle model, bool is_path, const Options& options, Phase phase, nb::list listing,
         std::optional<nb::list> drawn) {
        std::string lines;
        std::vector<SketchBox> boxes;
        const auto hand_over = [&] {
          listing.append(nb::bytes(lines.data(), lines.size()));
          if (drawn) drawn->extend(nb::cast(boxes));
        };
        try {
          Model source = read_model(model, is_path);
          const Interruptible released;
          Compiler(std::move(source), options).describe(phase, lines, drawn ? &boxes : nullptr);
        } catch (const Error&) {
          hand_over();
          throw;
        }
        hand_over();
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none() = nb::none());
  nb::class_<SketchBox::Row>(module, "SketchRow")
      .def_ro("operation", &SketchBox::Row::operation)
      .def_ro("type", &SketchBox::Row::type)
      .def_ro("origin", &SketchBox::Row::origin);
  nb::class_<SketchBox>(module, "SketchBox")
      .def_ro("kind", &SketchBox::kind)
      .def_ro("rows", &SketchBox::rows)
      .def_ro("reads", &SketchBox::reads);
  module.def("best_device", best_device);
  module.def("default_cache_dir", [] {
    const std::string folder = default_cache_dir();
    return nb::bytes(folder.data(), folder.size());
  });
  module.def("dtype_names", [] {
    std::vector<std::string> names;
    names.reserve(dtype_count);
    for (int code = 0; code < dtype_count; ++code) names.push_back(to_string(static_cast<DType>(code)));
    return names;
  });
  module.def("operators", [] {
    std::vector<std::tuple<std::string, std::string, std::string, std::string>> rows;
    for (const auto& [key, converter] : registry().converters()) {
      rows.emplace_back(key.first, key.second, to_string(converter->dtypes), join(converter->attributes));
    }
    return rows;
  });
}

}  // namespace castiron::python
