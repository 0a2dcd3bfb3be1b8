#include "schedule/anchors.hpp"

#include <algorithm>
#include <functional>

#include "support/arithmetic.hpp"

namespace castiron {
namespace {

// Where the anchor's element lands in `user`, if that is one place and rows stay contiguous.
std::optional<Index> index_in(Value user, const Epilogue& epilogue, bool only_moves) {
  if (is_pointwise(user->op) && !only_moves) {
    std::optional<Index> index;
    for (const Value input : user->inputs) {
      const auto found = epilogue.indices.find(input->id);
      if (found == epilogue.indices.end()) continue;
      if (index && *index != found->second) return std::nullopt;
      index = found->second;
    }
    return index;
  }
  if (!user.is(Op::Reshape) && !user.is(Op::Transpose)) return std::nullopt;
  const Index& before = epilogue.indices.at(user.input(0)->id);
  Index index = user.is(Op::Reshape) ? reshape_index(before, user.input(0).shape(), user.shape())
                                     : permuted(before, user->get<Axes>());
  const Linear store = split_linear(flatten(index, user.shape()), epilogue.variables);
  const Dim& column = epilogue.variables.back();
  const bool rows_stay =
      (store.strides.back() == 1 || extent_of(column) == 1) && !store.rest.mentions(column);
  return rows_stay && !(only_moves && store.rest.has_variables()) ? std::optional(std::move(index))
                                                                  : std::nullopt;
}

// The cast beneath (float(bytes) - zero_point) * scale, if one op alone reads that; or else the value's base.
Value before_dequantizing(Value value, const Uses& uses) {
  Value levels = view_base(value);
  for (const Function step : {Function::Multiply, Function::Subtract}) {
    if (levels.is(step) && uniform_value(levels.input(1))) levels = levels.input(0);
  }
  const bool is_of_bytes =
      levels.is(Op::Cast) && bit_width(levels.input(0).dtype()) == 8 && is_integer(levels.input(0).dtype());
  return is_of_bytes && uses.of(value).size() == 1 ? levels : view_base(value);
}

// A loop widens its operands for free, so storing them wide would only double the traffic.
bool is_better_read_narrow(Value value, const Uses& uses) {
  const Value base = before_dequantizing(value, uses);
  return base.is(Op::Cast) && bit_width(base.dtype()) > bit_width(base.input(0).dtype()) &&
         !uses.is_output(value) &&
         std::ranges::none_of(uses.of(value), [](Value user) { return is_anchor(user->op); });
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

// Joins the axes [first, end) into one, if a single stride steps through them.
bool join_axes(View& view, int first, int end) {
  Dim size = 1;
  Dim stride = 0;
  for (int axis = end - 1; axis >= first; --axis) {
    if (view.shape[axis] == 1) continue;
    if (size == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * size) return false;
    size = size * view.shape[axis];
  }
  view.shape.insert(view.shape.erase(view.shape.begin() + first, view.shape.begin() + end), size);
  view.strides.insert(view.strides.erase(view.strides.begin() + first, view.strides.begin() + end), stride);
  return true;
}

// Whether axis `minor` is contiguous and steps along `major` do not overlap it. An axis of size 1 gets the
// stride that makes it so.
bool is_matrix(View& view, int major, int minor) {
  if (view.shape[minor] != 1 && view.strides[minor] != 1) return false;
  if (view.shape[major] != 1 && is_nonnegative(view.strides[major] - view.shape[minor]) != true) return false;
  view.strides[minor] = 1;
  if (view.shape[major] == 1) view.strides[major] = view.shape[minor];
  return is_nonnegative(view.strides[0]) == true;
}

// The value beneath a chain of views, and how they read it. The offset has variables unless that is by plain
// strides. A `group` above 1 views one of each run of that many along axis 1, if the others repeat it.
std::pair<Value, View> look_through(Value value, const Storage& storage, int64_t group) {
  Shape shape = value.shape();
  if (group > 1) shape[1] = floor_div(shape[1], group);
  const Index variables = index_variables(shape);
  Index index = variables;
  if (group > 1) index[1] = index[1] * group + Dim::variable(value.rank(), group);
  for (; is_view(value->op) && (!storage.is_stored(value) || is_weight(value)) && !is_intricate(index);
       value = value.input(0))
    index = operand_index(*value, index);
  Linear linear = split_linear(flatten(index, value.shape()), variables);
  return {value, {Instruction::none, std::move(linear.rest), std::move(shape), std::move(linear.strides)}};
}

// How many neighbouring heads of attention's keys or values are repeats of one.
int64_t repeated_heads(Value value, const Storage& storage) {
  const int64_t heads = value.size(1).is_constant() ? value.size(1).constant() : 1;
  for (int64_t group = std::min<int64_t>(heads, 128); group > 1; --group) {
    if (heads % group == 0 && !look_through(value, storage, group).second.offset.has_variables())
      return group;
  }
  return 1;
}

// `suits` may put a view into the kernel's form. It must accept a dense one.
View view_of(Value value, Storage& storage, const std::function<bool(View&)>& suits, int64_t group = 1) {
  auto [base, view] = look_through(value, storage, group);
  if (view.offset.has_variables() || !suits(view) || base == value) {
    base = value;
    view = {Instruction::none, 0, value.shape(), dense_strides(value.shape())};
    suits(view);
  }
  view.buffer = storage.buffer_of(base);
  return view;
}

// A copy is worth more than it costs if only the copy's rows are aligned.
bool is_transposed_matrix(View& view, int64_t alignment) {
  return (view.strides[2].divisor() % alignment == 0 || view.shape[2].divisor() % alignment != 0) &&
         is_matrix(view, 2, 1);
}

// With an `alignment`, in elements, `a` may be read transposed.
std::vector<View> matmul_views(Value a, Value b, std::optional<int64_t> alignment, Storage& storage) {
  const int batch_axes = b.rank() - 2;
  return {view_of(a, storage,
                  [&](View& view) {
                    return join_axes(view, batch_axes, a.rank() - 1) && join_axes(view, 0, batch_axes) &&
                           (is_matrix(view, 1, 2) || (alignment && is_transposed_matrix(view, *alignment)));
                  }),
          view_of(b, storage, [&](View& view) {
            return join_axes(view, 0, batch_axes) && (is_matrix(view, 1, 2) || is_matrix(view, 2, 1));
          })};
}

// A mask for each score whose keys lie apart, or whose rows could be aligned but are not, is stored again in
// order, once for all the kernels that read it, and before it is broadcast.
View mask_view(Value mask, int64_t alignment, Storage& storage) {
  const View view = look_through(mask, storage, 1).second;
  const bool could_align = mask.size(3).divisor() % alignment == 0 && !has_aligned_rows(view, alignment);
  if (view.strides[2] != 0 && (could_align || (view.strides[3] != 0 && view.strides[3] != 1))) {
    Value small = mask;
    while (small.is(Op::Broadcast) || small.is(Op::Reshape)) small = small.input(0);
    storage.buffer_of(small);
  }
  return view_of(mask, storage, [](View&) { return true; });
}

}  // namespace

Epilogue grow_epilogue(Value anchor, KernelContract::Epilogue kind, const Uses& uses,
                       std::vector<bool>& claimed) {
  constexpr size_t node_limit = 32;
  Epilogue epilogue{anchor, anchor, {}, {}};
  for (const Dim& size : anchor.shape()) {
    epilogue.variables.push_back(Dim::variable(static_cast<int>(epilogue.variables.size()), size));
  }
  Index start = epilogue.variables;
  for (Dim& position : start) position = extent_of(position) == 1 ? Dim(0) : position;
  epilogue.indices[anchor->id] = std::move(start);

  if (kind == KernelContract::Epilogue::None) return epilogue;

  std::map<int, Value> waiting;
  for (Value last = anchor; !uses.is_output(last) && epilogue.indices.size() < node_limit;) {
    for (const Value user : uses.of(last)) waiting[user->id] = user;
    last = waiting.begin()->second;
    waiting.erase(waiting.begin());
    auto index =
        claimed[last->id] ? std::nullopt : index_in(last, epilogue, kind == KernelContract::Epilogue::Moves);
    if (!index || is_intricate(*index)) break;
    epilogue.indices[last->id] = std::move(*index);
    if (waiting.empty() && !is_better_read_narrow(last, uses)) epilogue.end = last;
  }
  epilogue.indices.erase(epilogue.indices.upper_bound(epilogue.end->id), epilogue.indices.end());
  for (const auto& [id, index] : epilogue.indices) claimed[id] = true;
  return epilogue;
}

std::vector<View> operand_views(Value anchor, KernelContract::Operands layout, const Target& target,
                                Storage& storage) {
  using Operands = KernelContract::Operands;
  if (layout == Operands::Matrices)
    return matmul_views(anchor.input(0), anchor.input(1), std::nullopt, storage);
  if (layout == Operands::EitherOrder)
    return matmul_views(anchor.input(0), anchor.input(1),
                        ceil_quotient(target.row_alignment(), byte_width(anchor.dtype())), storage);
  const auto anything = [](View&) { return true; };
  std::vector<View> views;
  for (const Value operand : anchor->inputs) {
    if (layout == Operands::Heads) {
      const bool may_repeat = views.size() == 1 || views.size() == 2;
      const int64_t alignment = ceil_quotient(target.row_alignment(), byte_width(operand.dtype()));
      const auto is_aligned = [&](View& view) { return has_aligned_rows(view, alignment); };
      views.push_back(views.size() < 3 ? view_of(operand, storage, is_aligned,
                                                 may_repeat ? repeated_heads(operand, storage) : 1)
                                       : mask_view(operand, alignment, storage));
    } else {
      views.push_back(views.empty() || layout == Operands::Dense ? view_of(operand, storage, is_dense)
                                                                 : view_of(operand, storage, anything));
    }
  }
  return views;
}

}  // namespace castiron
