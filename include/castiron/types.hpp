#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "castiron/castiron.h"

// NOLINTBEGIN(google-explicit-constructor): numbers and names stand for axes.
namespace castiron {
inline namespace v1 {

// What every failure throws.
class Error : public std::runtime_error {
 public:
  Error(castiron_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  castiron_status status() const { return status_; }

 private:
  castiron_status status_;
};

template <class T>
constexpr castiron_dtype dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "give the dtype of other elements yourself");
  if (std::is_same_v<std::remove_cv_t<T>, bool>) return CASTIRON_BOOL;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? CASTIRON_FLOAT32 : CASTIRON_FLOAT64;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? CASTIRON_INT8 : CASTIRON_UINT8;
  if (sizeof(T) == 2) return std::is_signed_v<T> ? CASTIRON_INT16 : CASTIRON_UINT16;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? CASTIRON_INT32 : CASTIRON_UINT32;
  return std::is_signed_v<T> ? CASTIRON_INT64 : CASTIRON_UINT64;
}

// A dense, row-major array in memory that somebody else owns.
struct View {
  View(const void* data, castiron_dtype dtype, std::vector<int64_t> shape,
       castiron_memory memory = CASTIRON_HOST)
      : data(data), dtype(dtype), shape(std::move(shape)), memory(memory) {}
  template <class T>
  View(const T* data, std::vector<int64_t> shape, castiron_memory memory = CASTIRON_HOST)
      : View(data, dtype_of<T>(), std::move(shape), memory) {}
  template <class T>
  View(const std::vector<T>& elements, std::vector<int64_t> shape) : View(elements.data(), std::move(shape)) {
    if (elements.size() == count()) return;
    throw Error(CASTIRON_INPUT_ERROR, "the shape needs " + std::to_string(count()) +
                                          " elements, but the vector has " + std::to_string(elements.size()));
  }

  size_t count() const {
    size_t product = 1;
    for (const int64_t size : shape) product *= static_cast<size_t>(size);
    return product;
  }
  size_t byte_size() const { return count() * castiron_dtype_size(dtype); }

  template <class T>
  const T* elements() const {
    if (dtype == dtype_of<T>()) return static_cast<const T*>(data);
    throw Error(CASTIRON_INPUT_ERROR, std::string("the tensor is ") + castiron_dtype_name(dtype) + ", not " +
                                          castiron_dtype_name(dtype_of<T>()));
  }
  template <class T>
  std::vector<T> to_vector() const {
    if (memory == CASTIRON_HOST && (data != nullptr || count() == 0))
      return std::vector<T>(elements<T>(), elements<T>() + count());
    throw Error(CASTIRON_INPUT_ERROR, "the tensor has no data on the host");
  }

  const void* data;
  castiron_dtype dtype;
  std::vector<int64_t> shape;
  castiron_memory memory;
};

// A size, or the name of a free axis.
struct Axis {
  template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
  Axis(T size) : size(static_cast<int64_t>(size)) {}
  Axis(std::string name) : name(std::move(name)) {}
  Axis(const char* name) : name(name) {}

  int64_t size = -1;  // if it is free
  std::string name;
};

struct Port {
  std::string name;
  castiron_dtype dtype = CASTIRON_UNKNOWN;
  std::optional<std::vector<Axis>> shape;  // absent if even the rank is unknown
  bool is_sequence = false;
  bool is_optional = false;
};

namespace detail {

inline void check(castiron_status status) {
  if (status != CASTIRON_OK) throw Error(status, castiron_last_error());
}

template <class Struct>
Struct sized() {
  Struct blank{};
  blank.struct_size = sizeof blank;
  return blank;
}

inline castiron_tensor to_c(const View& view) {
  return {sizeof(castiron_tensor),
          const_cast<void*>(view.data),
          view.byte_size(),
          view.dtype,
          view.memory,
          view.shape.size(),
          view.shape.data()};
}

inline Port from_c(const castiron_port& given) {
  Port port{given.name, given.dtype, std::nullopt, given.is_sequence != 0, given.is_optional != 0};
  if (given.rank < 0) return port;
  std::vector<Axis>& axes = port.shape.emplace();
  for (int32_t i = 0; i < given.rank; ++i)
    axes.push_back(given.shape[i] < 0 ? Axis(given.axis_names[i]) : Axis(given.shape[i]));
  return port;
}

// The arrays that a castiron_port points to. The axes must outlive it.
class Axes {
 public:
  explicit Axes(const std::vector<Axis>& axes) {
    for (const Axis& axis : axes) {
      sizes_.push_back(axis.size);
      names_.push_back(axis.name.c_str());
    }
  }
  castiron_port port(const std::string& name, castiron_dtype dtype) const {
    return {sizeof(castiron_port), name.c_str(),  dtype, static_cast<int32_t>(sizes_.size()),
            sizes_.data(),         names_.data(), 0,     0};
  }

 private:
  std::vector<int64_t> sizes_;
  std::vector<const char*> names_;
};

}  // namespace detail
}  // namespace v1
}  // namespace castiron
// NOLINTEND(google-explicit-constructor)
