// The `quantize` option, and the record of what it did.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/op.hpp"
#include "ir/weight.hpp"

namespace castiron {

class Calibrator;

// What calibration found of a layer's input.
struct ActivationRange {
  double low = 0;
  double high = 0;
  // Empty, or for each channel the exponent of the power of two that moves from the input to the weights. The
  // range is that of the input after this.
  Extents smoothing;
};
// A key is a layer's name, a slash and its channels; and then this, for a convolution.
using ActivationRanges = std::map<std::string, ActivationRange>;
inline constexpr std::string_view image_suffix = " image";

struct Quantization {
  enum class Mode : uint8_t { Int8, Fp8, Int8Weights, Fp8Weights, Int4Weights };

  Mode mode = Mode::Int8;
  std::vector<std::string> keep_float;  // globs of the names of nodes or weights
  int64_t group_size = 32;              // of 4-bit weights
  ActivationRanges ranges;
  // While it is set, layers stay float and show it their inputs.
  std::shared_ptr<Calibrator> calibrator;
};

// As in "int4_weights".
std::string to_string(Quantization::Mode mode);
std::optional<Quantization::Mode> quantization_mode_named(std::string_view name);

constexpr bool is_group_size(int64_t size) { return size >= 8 && size <= 4096 && size % 8 == 0; }

// The code that the largest magnitude in a block of 8-bit weights gets, less the zero point.
constexpr double largest_level(DType codes) { return codes == DType::UInt8 ? 127 : 448; }

// A weight as an engine file stores it. Quantizing its values again gives the same codes.
struct PackedWeight {
  BlockAttributes blocks;
  // The weight is the transpose, by `order`, of a tensor of this shape, whose first axis is the layer's
  // outputs and whose others are its depth.
  Extents shape;
  Axes order;
  Extents smoothing;
  WeightPtr codes;  // as in a QuantizedMatMul
  // bfloat16 [outputs, blocks]: the extremes of each block. 8-bit codes are symmetric, and have no `low`.
  WeightPtr low;
  WeightPtr high;
};

// The layers of all of an engine's variants. Thread-safe.
class QuantizedLayers {
 public:
  enum class Outcome : uint8_t {
    Float,     // it is not quantized
    Expanded,  // its weights have quantized values, but the device multiplies them as floats
    Packed,    // a kernel reads its weights as they are
    Rounded,   // likewise, and `quantize` may have it round its input too
  };
  struct Layer {
    Outcome outcome = Outcome::Float;
    std::string description;  // the format, or why there is none
  };

  // Of the products of one node, the most quantized counts.
  void note(const std::string& node, Outcome outcome, std::string description);
  std::map<std::string, Layer> layers() const;

  // A weight is stored packed if all that reads it has asked for the same packing.
  void ask_packed(const Weight* weight, PackedWeight packed);
  void ask_whole(const Weight* weight);
  std::optional<PackedWeight> packing_of(const Weight* weight) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Layer> layers_;
  std::map<const Weight*, std::optional<PackedWeight>> packings_;
};

}  // namespace castiron
