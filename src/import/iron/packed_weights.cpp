// This arithmetic is part of the file format: docs/engine-files.md states it.
#include "import/iron/packed_weights.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/half.hpp"
#include "ir/indexing.hpp"
#include "ir/limits.hpp"
#include "ir/narrow.hpp"
#include "support/error.hpp"
#include "support/mapped_pages.hpp"

namespace castiron::iron {
namespace {

bool is_valid(const PackedWeight& packed, DType dtype, const Extents& shape) {
  const DType codes = packed.blocks.codes;
  const int64_t size = packed.blocks.size;
  const auto is_positive = [](int64_t extent) { return extent > 0; };
  if (widened(dtype) != DType::Float32 || packed.shape.empty() || std::ssize(packed.shape) > limits::rank ||
      !std::ranges::all_of(packed.shape, is_positive) ||
      checked_product(packed.shape) != checked_product(shape) ||
      !std::ranges::is_permutation(packed.order, axis_range(0, static_cast<int>(packed.shape.size()))) ||
      !DTypeSet::of(DType::UInt4, DType::UInt8, DType::Float8E4M3FN).contains(codes) || size < 8 ||
      size > INT32_MAX || size % 8 != 0)
    return false;
  const int64_t rows = packed.shape[0];
  const int64_t depth = checked_product(packed.shape) / rows;
  const int64_t count = (depth - 1) / size + 1;
  const auto is = [&](const WeightPtr& part, DType own, int64_t width) {
    return part && part->dtype() == own && part->shape() == Extents{rows, width};
  };
  return is(packed.codes, DType::UInt8, checked_multiply(count, size / 8 * bit_width(codes))) &&
         is(packed.high, DType::BFloat16, count) &&
         (codes != DType::UInt4 || is(packed.low, DType::BFloat16, count)) &&
         (packed.smoothing.empty() || std::ssize(packed.smoothing) == depth) &&
         std::ranges::all_of(packed.smoothing, is_smoothing_exponent);
}

std::array<float, 256> levels_of(DType codes) {
  std::array<float, 256> levels{};
  for (int code = 0; code < 256; ++code) {
    levels[code] = static_cast<float>(codes == DType::Float8E4M3FN ? narrow_float(codes).decode(code)
                                      : codes == DType::UInt8      ? code - 128
                                                                   : code);
  }
  return levels;
}

// As a float32 [outputs, depth].
Tensor expand_rows(const PackedWeight& packed) {
  const BlockAttributes& blocks = packed.blocks;
  const bool is_nibbles = blocks.codes == DType::UInt4;
  const int64_t rows = packed.shape[0];
  const int64_t depth = checked_product(packed.shape) / rows;
  const Tensor codes = packed.codes->read();
  const Tensor highs = packed.high->read();
  const Tensor lows = is_nibbles ? packed.low->read() : Tensor();
  const std::array<float, 256> levels = levels_of(blocks.codes);
  Tensor matrix(DType::Float32, {rows, depth});
  for (int64_t row = 0, block = 0; row < rows; ++row) {
    const auto* from = reinterpret_cast<const uint8_t*>(codes.data()) + row * codes.shape()[1];
    float* to = reinterpret_cast<float*>(matrix.mutable_data()) + row * depth;
    for (int64_t first = 0; first < depth; first += blocks.size, ++block) {
      const auto high = static_cast<float>(highs.at(block).real());
      const float low = is_nibbles ? static_cast<float>(lows.at(block).real()) : 0;
      const float step = (high - low) / static_cast<float>(is_nibbles ? 15 : largest_level(blocks.codes));
      for (int64_t k = first, end = std::min(first + blocks.size, depth); k < end; ++k)
        to[k] = low + step * levels[is_nibbles ? from[k / 2] >> (k % 2 * 4) & 15 : from[k]];
    }
    for (size_t k = 0; k < packed.smoothing.size(); ++k)
      to[k] /= static_cast<float>(int64_t{1} << packed.smoothing[k]);
  }
  release_mapped_pages(codes.data(), codes.byte_size());
  return matrix;
}

Tensor narrowed(const Tensor& wide, DType dtype) {
  if (dtype == DType::Float32) return wide;
  Tensor narrow(dtype, wide.shape());
  const auto* from = reinterpret_cast<const float*>(wide.data());
  std::transform(from, from + wide.count(), reinterpret_cast<uint16_t*>(narrow.mutable_data()),
                 [&](float x) { return dtype == DType::Float16 ? to_float16(x) : to_bfloat16(x); });
  return narrow;
}

Tensor expand(const PackedWeight& packed, DType dtype, const Extents& shape) {
  const Tensor rows = narrowed(expand_rows(packed), dtype);
  if (std::ranges::is_sorted(packed.order)) return rows.reshaped(shape);
  Tensor values(dtype, shape);
  copy_strided(rows.data(), permuted(packed.shape, packed.order),
               permuted(dense_strides(packed.shape), packed.order), byte_width(dtype), values.mutable_data());
  return values;
}

}  // namespace

Weight::Memory packed_memory(PackedWeight packed, DType dtype, const Extents& shape,
                             const std::string& name) {
  if (!is_valid(packed, dtype, shape))
    fail(Fault::Model, "the parts of the quantized weight {} do not fit its shape {}", quote(name), shape);
  return {.array = {nullptr, dtype, shape},
          .compute = [packed = std::move(packed), dtype, shape] { return expand(packed, dtype, shape); }};
}

}  // namespace castiron::iron
