// The commonest call, a dict of NumPy arrays that need no conversion, without any Python in between.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>

#include "bindings.hpp"
#include "engine/engine.hpp"
#include "support/error.hpp"

namespace nb = nanobind;

namespace castiron::python {
namespace {

// Keeps an array alive and its memory in place.
class HeldBuffer {
 public:
  HeldBuffer() = default;
  HeldBuffer(const HeldBuffer&) = delete;
  HeldBuffer& operator=(const HeldBuffer&) = delete;
  ~HeldBuffer() { PyBuffer_Release(&view_); }

  // Nothing unless it is dense and aligned.
  std::optional<Array> hold(nb::handle array, DType dtype) {
    if (PyObject_GetBuffer(array.ptr(), &view_, PyBUF_C_CONTIGUOUS) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    if (reinterpret_cast<uintptr_t>(view_.buf) % byte_width(dtype) != 0) return std::nullopt;
    return Array{static_cast<std::byte*>(view_.buf), dtype, Extents(view_.shape, view_.shape + view_.ndim)};
  }

 private:
  Py_buffer view_{};
};

class NumpyCaller {
 public:
  NumpyCaller(Engine& engine, std::vector<nb::object> input_names, std::vector<nb::object> output_names,
              std::vector<nb::object> dtypes)
      : engine_(engine),
        input_names_(std::move(input_names)),
        output_names_(std::move(output_names)),
        dtypes_(std::move(dtypes)),
        blocks_(output_names_.size()) {}

  // None leaves the call to the general path, which also words the errors.
  nb::object run(nb::handle feed) {
    if (!PyDict_CheckExact(feed.ptr()) || PyDict_Size(feed.ptr()) != std::ssize(input_names_))
      return nb::none();
    std::vector<HeldBuffer> held(input_names_.size() + output_names_.size());
    Arguments given;
    given.arrays.reserve(input_names_.size());
    for (size_t i = 0; i < input_names_.size(); ++i) {
      const nb::handle value = PyDict_GetItem(feed.ptr(), input_names_[i].ptr());
      const DType dtype = engine_.inputs()[i].dtype.value();
      if (!value || !value.type().is(array_type_) || !nb::getattr(value, dtype_name_).is(numpy_dtype(dtype)))
        return nb::none();
      std::optional<Array> array = held[i].hold(value, dtype);
      if (!array) return nb::none();
      given.arrays.push_back(std::move(*array));
    }
    const Engine::Call call = [&] {
      const nb::gil_scoped_release released;
      return engine_.bind(std::move(given), 0);
    }();
    if (std::ranges::any_of(call.outputs().layout, [](int64_t entry) { return entry != Arguments::tensor; }))
      return nb::none();
    nb::dict results;
    std::vector<Array> outputs;
    outputs.reserve(output_names_.size());
    for (const Array& wanted : call.outputs().arrays) {
      const nb::object array = allocate(wanted, blocks_[outputs.size()]);
      results[output_names_[outputs.size()]] = array;
      outputs.push_back(held[input_names_.size() + outputs.size()].hold(array, wanted.dtype).value());
    }
    {
      const nb::gil_scoped_release released;
      call.run(outputs);
    }
    return results;
  }

 private:
  using Blocks = std::array<nb::object, 2>;

  nb::handle numpy_dtype(DType dtype) const { return dtypes_[static_cast<int>(dtype)]; }

  // Fresh pages are slow to fault in, so a large result is a view of a block
  // that is used again once the caller has let go of it. A loop holds one result while it makes the next.
  nb::object free_block(int64_t size, Blocks& blocks) const {
    for (nb::object& block : blocks) {
      const int64_t room = block ? PyObject_Length(block.ptr()) : 0;
      if (room < size || room / 2 > size) block.reset();
    }
    if (size < 1 << 20) return {};
    for (const nb::object& block : blocks) {
      if (block && Py_REFCNT(block.ptr()) == 1) return block;
    }
    nb::object block = empty_(size, numpy_dtype(DType::UInt8));
    blocks = {block, blocks[0] ? blocks[0] : blocks[1]};
    return block;
  }

  nb::object allocate(const Array& wanted, Blocks& blocks) const {
    const nb::object shape = nb::cast(wanted.shape);
    try {
      const nb::object block = free_block(wanted.byte_size(), blocks);
      return block ? array_type_(shape, numpy_dtype(wanted.dtype), block)
                   : empty_(shape, numpy_dtype(wanted.dtype));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_MemoryError) && !error.matches(PyExc_ValueError)) throw;
    }
    fail(Fault::Device, "out of host memory for an output of {}{}.", wanted.dtype, wanted.shape);
  }

  Engine& engine_;
  std::vector<nb::object> input_names_;
  std::vector<nb::object> output_names_;
  std::vector<nb::object> dtypes_;  // by code
  std::vector<Blocks> blocks_;      // by output. The GIL guards them
  nb::object array_type_ = nb::module_::import_("numpy").attr("ndarray");
  nb::object empty_ = nb::module_::import_("numpy").attr("empty");
  nb::object dtype_name_ = nb::steal(PyUnicode_InternFromString("dtype"));
};

}  // namespace

void bind_numpy_caller(nb::module_& module) {
  using Objects = std::vector<nb::object>;
  nb::class_<NumpyCaller>(module, "NumpyCaller")
      .def(nb::init<Engine&, Objects, Objects, Objects>(), nb::keep_alive<1, 2>())
      .def("run", &NumpyCaller::run, nb::arg("feed").none());
}

}  // namespace castiron::python
