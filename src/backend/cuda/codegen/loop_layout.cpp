#include "backend/cuda/codegen/loop_layout.hpp"

#include <algorithm>

#include "ir/indexing.hpp"

namespace castiron::cuda {
namespace {

using Kind = Instruction::Kind;

// As many lanes as make the narrowest floats, or else the results, a 16-byte access.
int lane_width(const Loop& loop, const Dim& lane) {
  int64_t narrowest = byte_width(loop.dtype);
  for (const Instruction& instruction : loop.code) {
    if (instruction.kind == Kind::Load && is_half(instruction.dtype)) narrowest = 2;
  }
  int width = static_cast<int>(std::min<int64_t>(16 / narrowest, 8));
  while (extent_of(lane).divisor() % width != 0) width /= 2;
  return width;
}

// Of the loads that a reduction's steps repeat.
std::vector<Dim> stepped_indices(const Loop& loop) {
  const std::vector<bool> is_stepped = varies_with(loop, loop.inner);
  std::vector<Dim> indices;
  for (size_t i = 0; i < loop.code.size(); ++i) {
    if (loop.code[i].kind == Kind::Load && is_stepped[i]) indices.push_back(loop.code[i].index);
  }
  return indices;
}

// Where sizes allow no vectors, a thread still takes several positions. Their loads overlap, and they share
// what does not differ between them. A reduction's steps overlap anyway, so it needs something to share, as a
// window's weights.
bool gains_from_scalar_lanes(const Loop& loop) {
  constexpr size_t longest = 128;
  if (is_below(extent_of(loop.outer.back()), 64) || loop.code.size() > longest) return false;
  return !loop.reduces() || std::ranges::any_of(stepped_indices(loop), [&](const Dim& index) {
    return !index.mentions(loop.outer.back());
  });
}

// For a reduction with one result in each row: the outer variable along which its main load is contiguous, as
// an image is under a sliding window.
std::optional<size_t> sliding_variable(const Loop& loop) {
  const std::vector<Dim> indices = stepped_indices(loop);
  if (indices.empty() ||
      std::ranges::any_of(loop.inner, [&](const Dim& variable) { return loop.offset.mentions(variable); }))
    return std::nullopt;
  const auto spread_of = [&](const Dim& index) {
    return std::ranges::count_if(loop.outer, [&](const Dim& variable) { return index.mentions(variable); });
  };
  const Shape strides = split_linear(std::ranges::max(indices, {}, spread_of), loop.outer).strides;
  for (size_t i = strides.size(); i-- > 0;) {
    if (strides[i] == 1 && !is_below(extent_of(loop.outer[i]), 8)) return i;
  }
  return std::nullopt;
}

// For a map: the variable along which a load is contiguous, where it strides along the last. The two parts of
// a complex number count as one element.
std::optional<size_t> transposed_variable(const Loop& loop, const Dim& lane, int width) {
  const Dim& last = loop.outer.back();
  if (is_below(extent_of(last), int64_t{8} * width)) return std::nullopt;
  for (const Instruction& instruction : loop.code) {
    if (instruction.kind != Kind::Load) continue;
    const Dim& index = instruction.index;
    const Shape strides = split_linear(index, loop.outer).strides;
    const Dim across_eight = index.substitute(last, 8) - index.substitute(last, 0);
    if (is_below(strides.back(), 8) && (across_eight.has_variables() || is_below(across_eight, 64))) continue;
    for (size_t i = 0; i + 1 < strides.size(); ++i) {
      if ((strides[i] == 1 || strides[i] == 2) && loop.outer[i] != lane &&
          !is_below(extent_of(loop.outer[i]), 8))
        return i;
    }
  }
  return std::nullopt;
}

// For a map that spends most of its work on where to gather from: a variable that those places do not depend
// on, as an image's channels are in grid_sample.
std::optional<Dim> sharing_variable(const Loop& loop) {
  if (!gathers(loop)) return std::nullopt;
  const auto work_along = [&](const Dim& variable) {
    return std::ranges::count(varies_with(loop, {variable}), true);
  };
  const auto usual = work_along(loop.outer.back());
  if (usual < 24) return std::nullopt;
  for (size_t i = loop.outer.size() - 1; i-- > 0;) {
    if (!is_below(extent_of(loop.outer[i]), 2) && 2 * work_along(loop.outer[i]) <= usual)
      return loop.outer[i];
  }
  return std::nullopt;
}

}  // namespace

bool gathers(const Loop& loop) { return std::ranges::count(loop.code, Kind::Bind, &Instruction::kind) > 0; }

LoopLayout lay_out(Loop given) {
  LoopLayout layout{std::move(given)};
  Loop& loop = layout.loop;
  if (loop.reduces()) {
    layout.by_columns = reduces_columns(loop);
    if (const auto sliding = layout.by_columns ? std::nullopt : sliding_variable(loop)) {
      const auto at = loop.outer.begin() + static_cast<int64_t>(*sliding);
      std::rotate(at, at + 1, loop.outer.end());
      layout.by_columns = true;
    }
  }
  const std::vector<Dim>& variables = layout.lanes_are_inner() ? loop.inner : loop.outer;
  if (variables.empty()) return layout;
  layout.lane = variables.back();
  layout.width = lane_width(loop, layout.lane);
  if (layout.width == 1 && !layout.lanes_are_inner() && gains_from_scalar_lanes(loop)) layout.width = 4;
  if (loop.reduces()) return layout;
  if (const auto sharing = sharing_variable(loop)) {
    layout.lane = *sharing;
    layout.width = is_below(extent_of(*sharing), 4) ? static_cast<int>(extent_of(*sharing).constant()) : 4;
    return layout;
  }
  // Where a thread takes a whole row, as of a complex number, neighbours differ in the variable before.
  if (extent_of(layout.lane) == layout.width)
    std::rotate(loop.outer.begin(), loop.outer.end() - 1, loop.outer.end());
  layout.transposed = transposed_variable(loop, layout.lane, layout.width);
  return layout;
}

}  // namespace castiron::cuda
