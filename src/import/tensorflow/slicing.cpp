#include <algorithm>
#include <bit>

#include "builder/scatter.hpp"
#include "import/tensorflow/converters.hpp"

namespace castiron::tensorflow {
namespace {

// As Python slices. Going backwards from before the first element gives nothing, where the builder would
// start at that element.
Value slice_range(Value x, int axis, const std::optional<Dim>& begin, const std::optional<Dim>& end,
                  int64_t step) {
  Assumptions& assumptions = x.graph().assumptions();
  const auto starts_before_first = [&](const Dim& start) {
    return start.constant() < INT32_MIN || (!assumptions.decide(at_most(0, start), true) &&
                                            !assumptions.decide(at_most(0, start + x.size(axis)), true));
  };
  if (step < 0 && begin && starts_before_first(*begin)) return slice_exactly(x, axis, 0, 0);
  return slice(x, axis, begin.value_or(step > 0 ? 0 : INT64_MAX),
               end.value_or(step > 0 ? INT64_MAX : INT64_MIN), step);
}

// An index that is out of range is an error even if the result is empty.
Value pick(Value x, int axis, const Dim& index) {
  Assumptions& assumptions = x.graph().assumptions();
  const Dim start = assumptions.decide(at_most(0, index), true) ? index : index + x.size(axis);
  const auto complaint = [&] {
    return text("index {} is out of range for axis {} of {}", index, axis, x.shape());
  };
  assumptions.require(at_most(0, start), complaint);
  assumptions.require(at_most(start + 1, x.size(axis)), complaint);
  return squeeze(slice_exactly(x, axis, start, 1), {axis});
}

// Each entry of begin, end and strides is, in order of precedence, an ellipsis, a new axis, an index or a
// range.
Value strided_slice(const Call& call, Value x) {
  const Shape begin = symbolic_contents(call.input(1));
  const int entries = static_cast<int>(begin.size());
  const Shape end = sizes_input(call, 2, entries);
  const Shape strides = sizes_input(call, 3, entries);
  if (entries > 32) fail(Fault::Model, "a slice may have at most 32 entries, but has {}", entries);
  const auto has = [&](std::string_view mask, int entry) {
    return ((call.integer(mask, 0) >> entry) & 1) != 0;
  };
  if (std::popcount(static_cast<uint64_t>(call.integer("ellipsis_mask", 0))) > 1)
    fail(Fault::Model, "a slice may have only one ellipsis");
  int unnamed = x.rank();
  for (int entry = 0; entry < entries; ++entry)
    unnamed -= has("ellipsis_mask", entry) || has("new_axis_mask", entry) ? 0 : 1;
  if (unnamed < 0) fail(Fault::Model, "the slice has {} indices too many for {}", -unnamed, x->type);

  int axis = 0;
  for (int entry = 0; entry < entries; ++entry) {
    if (has("ellipsis_mask", entry)) {
      axis += unnamed;
    } else if (has("new_axis_mask", entry)) {
      x = unsqueeze(x, {axis++});
    } else if (has("shrink_axis_mask", entry)) {
      x = pick(x, axis, begin[entry]);
    } else {
      const int64_t step = call.graph().assumptions().specialise(strides[entry]);
      if (step == 0)
        fail(view_base(call.input(3)).is(Op::Constant) ? Fault::Model : Fault::Input, "stride {} is 0",
             entry);
      x = slice_range(x, axis++, has("begin_mask", entry) ? std::nullopt : std::optional(begin[entry]),
                      has("end_mask", entry) ? std::nullopt : std::optional(end[entry]), step);
    }
  }
  return x;
}

// Slicing the elements' own positions tells where the update goes.
Value update_slice(const Call& call) {
  const Value x = call.input(0);
  const Value positions = strided_slice(call, reshape(iota(call.graph(), {x.count()}, 0), x.shape()));
  return reshape(scatter(reshape(x, {x.count()}), {positions}, call.input(4)), x.shape());
}

Value slice_op(const Call& call) {
  Value x = call.input(0);
  Assumptions& assumptions = call.graph().assumptions();
  const Shape shape = x.shape();
  const Shape begin = sizes_input(call, 1, x.rank());
  const Shape size = sizes_input(call, 2, x.rank());
  const auto complaint = [&] { return text("cannot take {} elements from {} on of {}", size, begin, shape); };
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim length =
        assumptions.decide(same(size[axis], -1), false) ? shape[axis] - begin[axis] : size[axis];
    for (const Dim& amount : {begin[axis], length, shape[axis] - begin[axis] - length})
      assumptions.require(at_most(0, amount), complaint);
    x = slice_exactly(x, axis, begin[axis], length);
  }
  return x;
}

int64_t part_count(const Call& call, std::string_view attribute) {
  const auto count = call.attribute<int64_t>(attribute);
  if (count != call.output_count())
    fail(Fault::Model, "'{}' is {}, for {} outputs", attribute, count, call.output_count());
  return count;
}

std::vector<Value> split_evenly(const Call& call) {
  const Value x = call.input(1);
  const int axis = axis_input(call, 0, x.rank());
  const int64_t count = part_count(call, "num_split");
  return split(x, axis, Shape(count, floor_div(x.size(axis), count)));
}

std::vector<Value> split_by_sizes(const Call& call) {
  const Value x = call.input(0);
  const int axis = axis_input(call, 2, x.rank());
  Shape lengths = sizes_input(call, 1, part_count(call, "num_split"));
  Dim rest = x.size(axis);
  Dim* inferred = nullptr;
  for (Dim& length : lengths) {
    if (inferred == nullptr && call.graph().assumptions().decide(same(length, -1), false)) {
      inferred = &length;
    } else {
      rest = rest - length;
    }
  }
  if (inferred != nullptr) *inferred = rest;
  return split(x, axis, lengths);
}

std::vector<Value> unpack(const Call& call) {
  const int axis = normalise_axis(call.integer("axis", 0), call.input(0).rank());
  std::vector<Value> parts = split(call.input(0), axis, Shape(part_count(call, "num"), 1));
  for (Value& part : parts) part = squeeze(part, {axis});
  return parts;
}

}  // namespace

void add_slicing(Ops& ops) {
  const std::vector<std::string_view> masks = {"begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask",
                                               "shrink_axis_mask"};
  ops.add({"StridedSlice"}, any_tensor, masks,
          [](const Call& call) { return strided_slice(call, call.input(0)); });
  ops.add({"TensorStridedSliceUpdate"}, all_dtypes, masks, update_slice);
  ops.add({"Slice"}, any_tensor, {}, slice_op);
  ops.add({"Split"}, any_tensor, {"num_split"}, split_evenly);
  ops.add({"SplitV"}, any_tensor, {"num_split"}, split_by_sizes);
  ops.add({"Unpack"}, any_tensor, {"num", "axis"}, unpack);
}

}  // namespace castiron::tensorflow
