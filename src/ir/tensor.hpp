#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ir/dtype.hpp"
#include "ir/scalar.hpp"

namespace castiron {

// Concrete sizes, strides or positions, one for each axis.
using Extents = std::vector<int64_t>;

// A dense, row-major array on the host. Copies share the bytes, which need not be aligned.
class Tensor {
 public:
  Tensor() = default;
  // Uninitialised.
  Tensor(DType dtype, Extents shape);
  // Over existing bytes, which `bytes` keeps alive.
  Tensor(DType dtype, Extents shape, const std::shared_ptr<const std::byte>& bytes);

  static Tensor filled(const Scalar& value, Extents shape = {});
  static Tensor of_integers(std::span<const int64_t> values);

  DType dtype() const { return dtype_; }
  const Extents& shape() const { return shape_; }
  int64_t count() const { return count_; }
  int64_t byte_size() const { return count_ * byte_width(dtype_); }
  const std::byte* data() const { return bytes_.get(); }
  std::span<const std::byte> bytes() const { return {data(), static_cast<size_t>(byte_size())}; }
  // For filling a new tensor.
  std::byte* mutable_data() { return bytes_.get(); }

  Scalar at(int64_t position) const { return Scalar::load(dtype_, data() + position * byte_width(dtype_)); }
  void set(int64_t position, const Scalar& value) {
    value.store(mutable_data() + position * byte_width(dtype_));
  }

  Tensor reshaped(Extents shape) const { return {dtype_, std::move(shape), bytes_}; }
  // The same bytes, as another dtype of the same width.
  Tensor retyped(DType dtype) const { return {dtype, shape_, bytes_}; }
  // An aligned copy that owns its bytes.
  Tensor copy() const;

  bool operator==(const Tensor& other) const;

 private:
  DType dtype_ = DType::Float32;
  Extents shape_;
  int64_t count_ = 0;
  std::shared_ptr<std::byte> bytes_;
};

Extents dense_strides(const Extents& shape);

// Steps a position through a shape in row-major order. Returns false when it wraps round to all zeros.
bool advance(Extents& position, const Extents& shape);

// Copies the elements of a strided array, of `width` bytes each, to a dense one. Strides count elements.
void copy_strided(const std::byte* from, const Extents& shape, const Extents& strides, int64_t width,
                  std::byte* to);

// The float32 list of the numbers that a narrow float's codes stand for.
Tensor decoding_table(DType dtype);

}  // namespace castiron
