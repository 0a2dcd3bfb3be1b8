// A classifier reads one token of its last layer, and a language model the last. One sweep backwards finds
// the part of each value that is needed, and one forwards computes just that, from the matmuls on.
#include <algorithm>
#include <optional>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

struct Span {
  Dim start;
  Dim length;
  bool operator==(const Span&) const = default;
};
using Box = std::vector<Span>;

Box whole(Value value) {
  Box box;
  for (const Dim& size : value.shape()) box.push_back({0, size});
  return box;
}

Shape shape_of(const Box& box) {
  Shape shape;
  for (const Span& span : box) shape.push_back(span.length);
  return shape;
}

bool contains(const Span& outer, const Span& inner) {
  return is_nonnegative(inner.start - outer.start) == true &&
         is_nonnegative(outer.start + outer.length - inner.start - inner.length) == true;
}

// A few of any number count too. Dropping less than half would not pay for operands that are no longer dense.
bool is_much_less(const Dim& length, const Dim& size) {
  return (length.is_constant() && !size.is_constant()) || is_nonnegative(size - length * 2) == true;
}

// Within each run of axes that a reshape regroups, only the first can be cut. Nothing unless that is enough.
std::optional<Box> before_reshape(Value value, const Box& box) {
  const Value x = value.input(0);
  Box before = whole(x);
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (box[axis] == Span{0, value.size(axis)}) continue;
    const Dim outer = product(std::span(value.shape()).first(axis));
    const Dim inner = product(std::span(value.shape()).subspan(axis + 1));
    int own = 0;
    while (own < x.rank() && (x.size(own) == 1 || product(std::span(x.shape()).first(own)) != outer)) ++own;
    if (own == x.rank()) return std::nullopt;
    const Dim own_inner = product(std::span(x.shape()).subspan(own + 1));
    const Span scaled{floor_div(box[axis].start * inner, own_inner),
                      floor_div(box[axis].length * inner, own_inner)};
    before[own] = x.size(own) == value.size(axis) ? box[axis] : scaled;
    const bool is_exact = scaled.start * own_inner == box[axis].start * inner &&
                          scaled.length * own_inner == box[axis].length * inner;
    if (x.size(own) != value.size(axis) && !is_exact) return std::nullopt;
  }
  return before;
}

// The axes along which each element of the result reads the whole operand. Nothing for any other kind of op.
std::optional<Axes> joint_axes(Value value) {
  if (value.is(Op::Reduce) || value.is(Op::Softmax)) return value->get<ReduceAttributes>().axes;
  if (value.is(Op::LayerNorm) || value.is(Op::RmsNorm)) return value->get<NormAttributes>().axes;
  if (value.is(Op::Fourier)) return Axes{value.rank() - 2, value.rank() - 1};
  // A division by zero is an error wherever it is.
  const bool may_fail = value.is(Op::Binary) && needs_divisor(value->get<Function>(), value.dtype());
  return is_pointwise(value->op) && !may_fail ? std::optional(Axes()) : std::nullopt;
}

// The least part around `box` that the op can compute alone.
Box computable(Value value, Box box) {
  Box all = whole(value);
  if (value.is(Op::MatMul) || is_packed_matmul(value->op)) {
    // Weights stay whole, so that they are packed once.
    if (is_packed_matmul(value->op) || view_base(value.input(1))->inputs.empty()) box.back() = all.back();
    return box;
  }
  if (value.is(Op::Reshape)) {
    for (int axis = 0; axis < value.rank(); ++axis) {
      Box alone = all;
      alone[axis] = box[axis];
      if (!before_reshape(value, alone)) box[axis] = all[axis];
    }
    return box;
  }
  if (value.is(Op::Slice))
    return std::ranges::count(value->get<SliceAttributes>().steps, 1) == value.rank() ? box : all;
  if (is_view(value->op)) return box;
  const std::optional<Axes> joint = joint_axes(value);
  if (!joint) return all;
  for (const int axis : *joint) box[axis] = all[axis];
  return box;
}

// What that part reads of an operand.
Box operand_box(Value value, const Box& box, int position) {
  const Value x = value.input(position);
  Box read = whole(x);
  if (value.is(Op::Slice)) {
    const auto& [starts, steps] = value->get<SliceAttributes>();
    for (int axis = 0; axis < x.rank() && std::ranges::count(steps, 1) == x.rank(); ++axis)
      read[axis] = {starts[axis] + box[axis].start, box[axis].length};
    return read;
  }
  if (box == whole(value) || (is_packed_matmul(value->op) && position > 0)) return read;
  if (value.is(Op::Reshape)) return before_reshape(value, box).value_or(read);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (value.is(Op::Transpose)) {
      read[value->get<Axes>()[axis]] = box[axis];
    } else if (value.is(Op::MatMul) || is_packed_matmul(value->op)) {
      if (axis != x.rank() - 1 - position) read[axis] = box[axis + value.rank() - x.rank()];
    } else if (x.size(axis) == value.size(axis)) {
      read[axis] = box[axis];
    }
  }
  return read;
}

class SliceHoister {
 public:
  explicit SliceHoister(const Graph& graph) : rewriter_(graph), boxes_(graph.nodes().size()) {
    for (const NamedValue& output : graph.outputs()) boxes_[output.value->id] = whole(output.value);
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
      if (std::optional<Box>& box = boxes_[node->id]) settle(Value(&*node), *box);
    }
  }

  GraphPtr run() {
    return rewriter_.run([&](Value old) { return rebuild(old); });
  }

 private:
  // All of its users have said what they need.
  void settle(Value value, Box& box) {
    const Box all = whole(value);
    for (int axis = 0; axis < value.rank(); ++axis) {
      if (!is_much_less(box[axis].length, value.size(axis))) box[axis] = all[axis];
    }
    if (box != all) box = computable(value, std::move(box));
    for (int position = 0; position < std::ssize(value->inputs); ++position)
      need(value.input(position), operand_box(value, box, position));
  }

  void need(Value value, Box wanted) {
    std::optional<Box>& box = boxes_[value->id];
    for (int axis = 0; box && axis < value.rank(); ++axis) {
      const Span& known = (*box)[axis];
      if (wanted[axis] != known && !contains(wanted[axis], known))
        wanted[axis] = contains(known, wanted[axis]) ? known : Span{0, value.size(axis)};
    }
    box = std::move(wanted);
  }

  bool is_cut(Value old) const {
    return !old->inputs.empty() && boxes_[old->id] && *boxes_[old->id] != whole(old);
  }

  static Value cut(Value x, const Box& box) {
    if (x.is(Op::Broadcast) && box != whole(x))
      return broadcast_to(cut(x.input(0), operand_box(x, box, 0)), shape_of(box));
    for (int axis = 0; axis < x.rank(); ++axis) x = slice_exactly(x, axis, box[axis].start, box[axis].length);
    return x;
  }

  // From here on, a value's box is what its replacement holds.
  Value rebuild(Value old) {
    if (!std::ranges::any_of(old->inputs, [&](Value x) { return is_cut(x); }) &&
        !((old.is(Op::MatMul) || is_packed_matmul(old->op) || old.is(Op::Fourier)) && is_cut(old))) {
      boxes_[old->id].reset();
      return {};
    }
    const Box& box = boxes_[old->id].value();
    std::vector<Value> inputs;
    for (const Value x : old->inputs) {
      Box read = operand_box(old, box, static_cast<int>(inputs.size()));
      for (int axis = 0; is_cut(x) && axis < x.rank(); ++axis)
        read[axis].start = read[axis].start - boxes_[x->id].value()[axis].start;
      inputs.push_back(cut(rewriter_[x], read));
    }
    if (old.is(Op::Slice)) return inputs[0];
    if (old.is(Op::Reshape)) return reshape(inputs[0], shape_of(box));
    if (old.is(Op::Transpose)) return transpose(inputs[0], old->get<Axes>());
    if (old.is(Op::Broadcast)) return broadcast_to(inputs[0], shape_of(box));
    return rewriter_.graph().add(old->op, std::move(inputs), old->attributes, {old.dtype(), shape_of(box)});
  }

  Rewriter rewriter_;
  std::vector<std::optional<Box>> boxes_;  // of the old values
};

}  // namespace

GraphPtr hoist_slices(const Graph& graph) { return SliceHoister(graph).run(); }

}  // namespace castiron
