// Ops that read elements at computed positions.
#include "ir/indexing.hpp"

#include "builder/gather.hpp"
#include "builder/resize.hpp"
#include "builder/sources.hpp"
#include "import/onnx/converters.hpp"

namespace castiron::onnx {
namespace {

Resizing resizing_of(const Call& call, bool is_legacy) {
  using Method = Resizing::Method;
  using Coordinates = Resizing::Coordinates;
  using Rounding = Resizing::Rounding;
  const auto method = call.choice<Method>(
      "mode", {{"nearest", Method::Nearest}, {"linear", Method::Linear}, {"cubic", Method::Cubic}});
  if (is_legacy) return {method, Coordinates::Asymmetric, Rounding::Floor};
  if (call.flag("antialias") && method != Method::Nearest)
    fail(Fault::Unsupported, "antialias is not supported");
  if (call.flag("exclude_outside") && method == Method::Cubic)
    fail(Fault::Unsupported, "exclude_outside is not supported");
  call.choice<bool>("keep_aspect_ratio_policy", {{"stretch", true}});
  return {method,
          call.choice<Coordinates>("coordinate_transformation_mode",
                                   {{"half_pixel", Coordinates::HalfPixel},
                                    {"half_pixel_symmetric", Coordinates::HalfPixelSymmetric},
                                    {"pytorch_half_pixel", Coordinates::PytorchHalfPixel},
                                    {"align_corners", Coordinates::AlignCorners},
                                    {"asymmetric", Coordinates::Asymmetric}}),
          call.choice<Rounding>("nearest_mode", {{"round_prefer_floor", Rounding::HalfDown},
                                                 {"round_prefer_ceil", Rounding::HalfUp},
                                                 {"floor", Rounding::Floor},
                                                 {"ceil", Rounding::Ceil}}),
          call.real("cubic_coeff_a", -0.75)};
}

// Also Upsample, which is Resize as it was before opset 11.
Value resize(const Call& call) {
  Value x = call.input(0);
  const bool is_legacy = call.version() < 11;
  Resizing resizing = resizing_of(call, is_legacy);
  const Axes all = axis_range(0, x.rank());
  const Extents axes = call.optional_attribute<Extents>("axes").value_or(Extents(all.begin(), all.end()));
  const Value scale_input = call.optional_input(is_legacy ? 1 : 2);
  const std::vector<double> scales =
      scale_input ? real_contents(scale_input)
                  : call.optional_attribute<std::vector<double>>("scales").value_or(std::vector<double>());
  const Shape lengths = scales.empty() ? symbolic_contents(call.input(3)) : Shape();
  if (scales.size() + lengths.size() != axes.size()) {
    fail(Fault::Model, "it needs a scale or a size for each of {} axes", axes.size());
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = normalise_axis(axes[i], x.rank());
    if (scales.empty()) {
      x = resize_axis(x, axis, lengths[i], std::nullopt, resizing);
      continue;
    }
    if (is_legacy) resizing.rounding = scales[i] < 1 ? Resizing::Rounding::Ceil : Resizing::Rounding::Floor;
    x = resize_axis(x, axis, scaled_size(call.graph(), x.size(axis), scales[i]), scales[i], resizing);
  }
  return x;
}

int axis_of(const Call& call) { return normalise_axis(call.integer("axis", 0), call.input(0).rank()); }

}  // namespace

void add_indexing(Ops& ops) {
  ops.add("Gather", all_dtypes, {"axis"},
          [](const Call& call) { return take(call.input(0), call.input(1), axis_of(call)); });
  ops.add("GatherElements", all_dtypes, {"axis"},
          [](const Call& call) { return take_along_axis(call.input(0), call.input(1), axis_of(call)); });
  ops.add("GatherND", all_dtypes, {"batch_dims"}, [](const Call& call) {
    return gather_nd(call.input(0), call.input(1), static_cast<int>(call.integer("batch_dims", 0)));
  });
  // extrapolation_value bears only on tf_crop_and_resize, which is refused.
  ops.add("Resize", all_dtypes,
          {"mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "exclude_outside",
           "extrapolation_value", "antialias", "axes", "keep_aspect_ratio_policy"},
          resize);
  ops.add("Upsample", all_dtypes, {"mode", "scales"}, resize);
}

}  // namespace castiron::onnx
