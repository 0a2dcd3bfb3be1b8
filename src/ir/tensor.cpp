#include "ir/tensor.hpp"

#include <algorithm>
#include <cstring>

#include "ir/narrow.hpp"
#include "support/arithmetic.hpp"
#include "support/memory.hpp"

namespace castiron {
namespace {

// Works in square blocks, so that a transposition touches few cache lines at a time.
template <int64_t Width>
void copy_matrix(const std::byte* from, int64_t rows, int64_t columns, int64_t row_stride,
                 int64_t column_stride, std::byte* to) {
  if (column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(to + row * columns * Width, from + row * row_stride * Width, columns * Width);
    }
    return;
  }
  constexpr int64_t block = 32;
  for (int64_t top = 0; top < rows; top += block) {
    for (int64_t left = 0; left < columns; left += block) {
      for (int64_t row = top; row < std::min(top + block, rows); ++row) {
        for (int64_t column = left; column < std::min(left + block, columns); ++column) {
          std::memcpy(to + (row * columns + column) * Width,
                      from + (row * row_stride + column * column_stride) * Width, Width);
        }
      }
    }
  }
}

}  // namespace

Tensor::Tensor(DType dtype, Extents shape) : Tensor(dtype, std::move(shape), nullptr) {
  bytes_ = allocate_bytes(checked_multiply(count_, byte_width(dtype)));
}

Tensor::Tensor(DType dtype, Extents shape, const std::shared_ptr<const std::byte>& bytes)
    : dtype_(dtype),
      shape_(std::move(shape)),
      count_(checked_product(shape_)),
      bytes_(std::const_pointer_cast<std::byte>(bytes)) {}

Tensor Tensor::filled(const Scalar& value, Extents shape) {
  Tensor tensor(value.dtype(), std::move(shape));
  for (int64_t position = 0; position < tensor.count(); ++position) tensor.set(position, value);
  return tensor;
}

Tensor Tensor::of_integers(std::span<const int64_t> values) {
  Tensor tensor(DType::Int64, {std::ssize(values)});
  std::ranges::copy(std::as_bytes(values), tensor.mutable_data());
  return tensor;
}

Tensor Tensor::copy() const {
  Tensor copied(dtype_, shape_);
  std::ranges::copy(bytes(), copied.mutable_data());
  return copied;
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         (data() == other.data() || std::ranges::equal(bytes(), other.bytes()));
}

Extents dense_strides(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

bool advance(Extents& position, const Extents& shape) {
  for (size_t axis = position.size(); axis-- > 0;) {
    if (++position[axis] < shape[axis]) return true;
    position[axis] = 0;
  }
  return false;
}

void copy_strided(const std::byte* from, const Extents& shape, const Extents& strides, int64_t width,
                  std::byte* to) {
  if (checked_product(shape) == 0) return;
  Extents sizes = {1, 1};
  Extents steps = {0, 0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (steps.back() == strides[axis] * shape[axis]) {
      sizes.back() *= shape[axis];
      steps.back() = strides[axis];
    } else {
      sizes.push_back(shape[axis]);
      steps.push_back(strides[axis]);
    }
  }
  const size_t outer = sizes.size() - 2;
  const auto copy = width == 1   ? copy_matrix<1>
                    : width == 2 ? copy_matrix<2>
                    : width == 4 ? copy_matrix<4>
                                 : copy_matrix<8>;
  Extents position(outer, 0);
  do {
    int64_t offset = 0;
    for (size_t axis = 0; axis < outer; ++axis) offset += position[axis] * steps[axis];
    copy(from + offset * width, sizes[outer], sizes[outer + 1], steps[outer], steps[outer + 1], to);
    to += sizes[outer] * sizes[outer + 1] * width;
  } while (advance(position, sizes));
}

Tensor decoding_table(DType dtype) {
  Tensor table(DType::Float32, {int64_t{1} << bit_width(dtype)});
  for (int code = 0; code < table.count(); ++code)
    table.set(code, Scalar::from_real(DType::Float32, narrow_float(dtype).decode(code)));
  return table;
}

}  // namespace castiron
