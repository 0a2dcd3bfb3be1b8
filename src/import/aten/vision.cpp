// torchvision's ops, and ours that stand in for the loops in its detectors.
#include "builder/contents.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "builder/resize.hpp"
#include "builder/sampling.hpp"
#include "import/aten/converters.hpp"
#include "import/staged/loop.hpp"
#include "import/staged/nms.hpp"
#include "import/staged/regions.hpp"

namespace castiron::aten {
namespace {

Value suppress(const Arguments& arguments) {
  const Value boxes = widen(arguments.self());
  const Value scores = widen(arguments.tensor("scores"));
  const Value kept = hard_nms(
      arguments.call(),
      {.boxes = unsqueeze(boxes, {0}),
       .scores = unsqueeze(scores, {0, 1}),
       .limit = arguments.has("limit") ? symbolic_contents(arguments.tensor("limit")).at(0) : INT32_MAX,
       .overlap = arguments.number("iou_threshold", boxes.dtype()),
       .groups = arguments.optional_tensor("groups")});
  return squeeze(slice_exactly(kept, 1, 2, 1), {1});
}

// Each row of `rois` is an image's position in the batch, and then a box.
Regions regions_of(const Arguments& arguments) {
  const Value rows = arguments.tensor("rois");
  if (rows.rank() != 2) fail(Fault::Model, "expected a row for each box, but found {}", rows->type);
  const std::vector<Value> parts = split(rows, 1, {1, 4});
  return {parts[1], cast(squeeze(parts[0], {1}), DType::Int64), arguments.real("spatial_scale"),
          arguments.integer("pooled_height"), arguments.integer("pooled_width")};
}

Value deformed_convolution(const Arguments& arguments) {
  const Value x = arguments.self();
  const Value filters = arguments.tensor("weight");
  if (x.rank() != 4 || filters.rank() != 4)
    fail(Fault::Model, "the filters {} do not fit {}", filters->type, x->type);
  const auto both = [&](const std::string& name) {
    return Extents{arguments.integer(name + "_h"), arguments.integer(name + "_w")};
  };
  Assumptions& assumptions = x.graph().assumptions();
  const Extents size = {assumptions.specialise(filters.size(2)), assumptions.specialise(filters.size(3))};
  const Shape padding = to_shape(both("pad"));
  const WindowSpec spec{Window{size, both("stride"), both("dilation"), padding, arguments.integer("groups")},
                        padding};
  const Value y = convolve_deformed(x, filters, arguments.tensor("offset"),
                                    arguments.flag("use_mask") ? arguments.tensor("mask") : Value(), spec,
                                    arguments.integer("offset_groups"));
  return y + reshape(arguments.tensor("bias"), {filters.size(0), 1, 1});
}

// Of one box's maps [maps, height, width], at that box's size.
std::vector<Value> find_peaks(const Call& step) {
  const Value maps = step.input(1);
  const Shape size = symbolic_contents(step.input(2));
  const Value resized =
      resize(maps, {{1, size[0]}, {2, size[1]}}, {.method = Interpolation::Cubic, .multiplies = true});
  const Value flat = reshape(resized, {maps.size(0), size[0] * size[1]});
  const Value positions = arg_extreme(Function::Maximum, flat, 1, false);
  return {scalar(step.graph(), DType::Bool, 1), squeeze(positions, {1}),
          squeeze(take_along_axis(flat, positions, 1), {1})};
}

std::vector<Value> resized_peaks(const Arguments& arguments) {
  const Value maps = arguments.self();
  const Value sizes = arguments.tensor("sizes");
  if (maps.rank() != 4 || sizes.rank() != 2 || sizes.size(1) != 2)
    fail(Fault::Model, "the sizes {} do not fit the maps {}", sizes->type, maps->type);
  const Shape shape = {maps.size(0), maps.size(1)};
  if (is_empty(maps)) {
    return {broadcast_to(size_scalar(maps.graph(), 0), shape), broadcast_to(scalar_like(maps, 0), shape)};
  }
  const std::vector<Value> found =
      loop(arguments.call(),
           {.scanned = {maps, sizes}, .collected = {std::nullopt, std::nullopt}, .body = find_peaks});
  return {reshape(found[0], shape), reshape(found[1], shape)};
}

}  // namespace

void add_vision(Ops& ops) {
  ops.add({"torchvision.nms"}, floats, {"iou_threshold"}, suppress);
  ops.add({"castiron.batched_nms"}, floats, {"iou_threshold", "limit"}, suppress);
  ops.add({"torchvision.roi_align"}, floats,
          {"spatial_scale", "pooled_height", "pooled_width", "sampling_ratio", "aligned"},
          [](const Arguments& arguments) {
            return roi_align(arguments.call(), arguments.self(), regions_of(arguments),
                             {arguments.integer("sampling_ratio"), arguments.flag("aligned")});
          });
  ops.add({"torchvision.roi_pool"}, floats, {"spatial_scale", "pooled_height", "pooled_width"},
          [](const Arguments& arguments) {
            return roi_max_pool(arguments.call(), arguments.self(), regions_of(arguments));
          });
  ops.add({"torchvision.deform_conv2d"}, floats,
          {"stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w", "groups", "offset_groups",
           "use_mask"},
          deformed_convolution);
  ops.add({"castiron.resized_peaks"}, floats, {}, resized_peaks);
}

}  // namespace castiron::aten
