// Nodes are visited from the last to the first, so that when one is reached, every position at which this
// kernel needs it is known, as is whether any other kernel needs it too.
#include "schedule/fusion.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "support/error.hpp"

namespace castiron {
namespace {

using Kind = Instruction::Kind;
constexpr int none = Instruction::none;

// One element of a value that the kernel needs. `slot` is the instruction that will hold it.
struct Demand {
  Index index;
  int guard = none;
  bool gathered = false;  // reached through a Gather, so possibly many times over
  int slot = none;
};

bool mentions(const Index& index, const Dim& variable) {
  return std::ranges::any_of(index, [&](const Dim& position) { return position.mentions(variable); });
}

// Whether it is the result of a reduction of so many elements, or arithmetic on one. A kernel of that many
// computes it once for each row.
bool follows_reduction(Value value, const Dim& count, int depth = 8) {
  if (value.is(Op::Reduce)) return value.input(0).count() == count;
  if (depth == 0 || !(is_pointwise(value->op) || value.is(Op::Reshape))) return false;
  return std::ranges::any_of(value->inputs,
                             [&](Value input) { return follows_reduction(input, count, depth - 1); });
}

void find_row_reductions(Value value, const Dim& count, int depth, std::vector<Value>& found) {
  if (value.is(Op::Reduce) && value.input(0).count() == count &&
      value->get<ReduceAttributes>().axes == Axes{value.rank() - 1} && std::ranges::count(found, value) == 0)
    found.push_back(value);
  if (depth == 0 || !(is_pointwise(value->op) || value.is(Op::Broadcast))) return;
  for (const Value input : value->inputs) find_row_reductions(input, count, depth - 1, found);
}

bool moves_last_axis(Value value) {
  return value.is(Op::Transpose) && value->get<Axes>().back() != value.rank() - 1;
}

bool reads_a_transpose(Value reduction) {
  Value x = reduction.input(0);
  while (x.is(Op::Cast)) x = x.input(0);
  return moves_last_axis(x);
}

// Whether it ends an op that reduces contiguous rows twice, as a layer norm or a softmax does.
bool follows_two_passes(Value value) {
  std::vector<Value> found;
  find_row_reductions(value, value.count(), 10, found);
  return std::ranges::none_of(found, reads_a_transpose) && std::ranges::any_of(found, [&](Value one) {
           return std::ranges::count(found, one->origin, [](Value other) { return other->origin; }) > 1;
         });
}

bool is_long(const Dim& size) { return size.range().high >= 32; }

// Whether it ends a chain of at least that many pointwise ops.
bool ends_chain(Value value, int length) {
  value = view_base(value);
  return length == 0 || (is_pointwise(value->op) && std::ranges::any_of(value->inputs, [&](Value input) {
                           return ends_chain(input, length - 1);
                         }));
}

bool is_never_zero(Value integers, const Index& index) {
  if (const auto number = uniform_value(integers)) return number->integer() != 0;
  const auto element = element_as_dim(integers, index);
  return element && is_nonnegative(*element - 1) == true;
}

class Fuser {
 public:
  Fuser(Value root, const Epilogue* epilogue, const Uses& uses, Storage& storage)
      : root_(root), epilogue_(epilogue), uses_(uses), storage_(storage) {}

  Kernel build(int buffer) {
    const Index index =
        epilogue_ != nullptr ? epilogue_->indices.at(root_->id) : index_variables(root_.shape());
    for (const Dim& position : epilogue_ != nullptr ? epilogue_->variables : index) {
      if (position.has_variables()) loop_.outer.push_back(position);
    }
    if (!loop_.outer.empty()) last_position_ = loop_.outer.back();
    next_variable_ = epilogue_ != nullptr ? epilogue_->anchor.rank() : root_.rank();
    is_copy_ = storage_.buffer_of(root_) != buffer || root_.is(Op::Input) || is_constant(root_);
    int result = demand(root_, {index});
    while (!pending_.empty()) {
      const auto [value, demands] = std::move(pending_.rbegin()->second);
      pending_.erase(value->id);
      lower(value, demands);
    }
    resolve_aliases(result);
    // The store rounds anyway.
    const Instruction& last = loop_.code[result];
    if (last.kind == Kind::Cast && is_half(last.dtype) && last.dtype == root_.dtype() &&
        loop_.code[last.operands[0]].register_type() == DType::Float32) {
      result = last.operands[0];
    }
    loop_.keep_only(result);
    loop_.buffer = buffer;
    loop_.dtype = root_.dtype();
    loop_.offset = flatten(index, root_.shape());
    std::ranges::reverse(origins_);
    if (nodes_.empty() && !is_copy_) nodes_.push_back(root_->id);
    return {.loop = std::move(loop_), .origins = std::move(origins_), .nodes = std::move(nodes_)};
  }

 private:
  int add(Instruction instruction) {
    loop_.code.push_back(std::move(instruction));
    return loop_.result();
  }

  int demand(Value value, Demand wanted) {
    if (in_epilogue(value)) wanted.index = epilogue_->indices.at(value->id);
    auto& [same_value, demands] = pending_[value->id];
    same_value = value;
    for (const Demand& known : demands) {
      if (known.index == wanted.index && known.guard == wanted.guard) return known.slot;
    }
    wanted.slot = add({});
    return demands.emplace_back(std::move(wanted)).slot;
  }

  void resolve_aliases(int& result) {
    const auto resolve = [&](int& slot) {
      while (aliases_.contains(slot)) slot = aliases_[slot];
    };
    for (Instruction& instruction : loop_.code) {
      for (int& operand : instruction.operands) resolve(operand);
      resolve(instruction.guard);
    }
    resolve(result);
  }

  bool in_epilogue(Value value) const {
    return epilogue_ != nullptr && epilogue_->indices.contains(value->id);
  }

  void lower(Value value, const std::vector<Demand>& demands) {
    const bool is_own = (value == root_ && !is_copy_) || in_epilogue(value);
    const bool is_exclusive =
        is_own || (!uses_.is_output(value) && std::ranges::all_of(uses_.of(value), [&](Value user) {
          return exclusive_.contains(user->id);
        }));
    std::vector<Demand> open;
    for (const Demand& wanted : demands) {
      const int slot = in_epilogue(value) ? none : lower_as_number(value, wanted.index);
      if (slot == none) {
        open.push_back(wanted);
      } else {
        aliases_[wanted.slot] = slot;
      }
    }
    if (open.empty()) return;
    const bool computes =
        (is_own || (!storage_.is_stored(value) && is_worth_fusing(value, open, is_exclusive))) &&
        (!value.is(Op::Reduce) || claim_reduction(value, open));
    if (computes) nodes_.push_back(value->id);
    if (computes && is_exclusive) exclusive_.insert(value->id);
    if (computes && !is_view(value->op) && std::ranges::count(origins_, value->origin) == 0)
      origins_.push_back(value->origin);
    for (const Demand& wanted : open)
      aliases_[wanted.slot] = computes ? compute(value, wanted) : load(value, wanted);
  }

  int lower_as_number(Value value, const Index& index) {
    if (const auto number = uniform_value(value)) return constant(*number);
    const auto element = element_as_dim(value, index);
    if (!element) return none;
    if (element->is_constant()) return constant(Scalar::from_integer(value.dtype(), element->constant()));
    return convert(position(*element), DType::Int64, value.dtype());
  }

  bool runs_along_rows(const Demand& wanted) const {
    return !last_position_.has_variables() || wanted.index.back().mentions(last_position_);
  }

  bool is_worth_fusing(Value value, const std::vector<Demand>& demands, bool is_exclusive) const {
    constexpr size_t instruction_limit = 800;
    if (value.is(Op::Input) || is_constant(value)) return false;
    const bool is_repeated = std::ranges::any_of(loop_.variables(), [&](const Dim& variable) {
      return extent_of(variable) != 1 && !mentions(demands[0].index, variable);
    });
    // A table that several kernels read many times over, as rotary embeddings are, is stored the way they
    // read.
    if (moves_last_axis(value) && is_repeated && !is_exclusive) {
      const Value table = view_base(value);
      const bool is_stored_anyway = storage_.is_stored(table) || !uses_.is_private(table);
      return !is_pointwise(table->op) ||
             (is_stored_anyway && (value.input(0).size(-1) == 1 || value.size(-1) == 1));
    }
    // A kernel that makes several passes over rows reads a copy in which they are contiguous.
    if (moves_last_axis(value) && is_long(value.size(-1)) && is_long(value.input(0).size(-1)) &&
        !is_repeated && !loop_.inner.empty() && runs_along_rows(demands[0]) &&
        loop_.inner.back() == last_position_ && !is_constant(view_base(value)))
      return false;
    if (value.is(Op::Bitcast) || value->inputs.empty()) return true;
    if (is_view(value->op)) return std::ranges::none_of(demands, is_intricate, &Demand::index);
    if (loop_.code.size() > instruction_limit) return false;
    // Each part's offset sums all the free sizes before it, and proofs about those take cubic time.
    if (value.is(Op::Concat) && value.size(value->get<Position>().value).terms().size() > 16) return false;
    const bool is_widening =
        value.is(Op::Cast) && bit_width(value.dtype()) >= bit_width(value.input(0).dtype());
    if ((is_widening && !value.input(0).is(Op::Cast)) || (value.is(Op::Cast) && value.input(0).is(Op::Sizes)))
      return true;
    if (!is_exclusive || demands.size() > 2) return false;
    // Such a kernel could not take the reductions in, and they would store more than the finished rows are.
    if (is_pointwise(value->op) && value.rank() > 0 && is_long(value.size(-1)) && !is_repeated &&
        (demands[0].guard != none || !runs_along_rows(demands[0])) && follows_two_passes(value))
      return false;
    if (std::ranges::any_of(demands, &Demand::gathered))
      return value.is(Op::Pad) || value.is(Op::Cast) || value.is(Op::Gather);
    // As in a table of relative positions, which every image of a batch reads.
    if (value.is(Op::Gather) && is_repeated &&
        std::any_of(value->inputs.begin() + 1, value->inputs.end(),
                    [](Value index) { return ends_chain(index, 8); }))
      return false;
    const bool is_costly = (value.is(Op::Unary) || value.is(Op::Binary)) &&
                           info(value->get<Function>()).kind == FunctionClass::Costly;
    return !is_costly || !is_repeated ||
           (epilogue_ == nullptr && follows_reduction(value, iteration_count(loop_.variables())));
  }

  // A kernel's reductions all run over the same inner variables, and each gives one value for each outer
  // position.
  bool claim_reduction(Value value, const std::vector<Demand>& demands) {
    const Demand& wanted = demands[0];
    if (epilogue_ != nullptr || demands.size() > 1 || wanted.guard != none || wanted.gathered) return false;
    std::vector<Dim> outer;
    std::vector<Dim> inner;
    for (const Dim& variable : loop_.variables())
      (mentions(wanted.index, variable) ? outer : inner).push_back(variable);
    const Shape extents = permuted(value.input(0).shape(), value->get<ReduceAttributes>().axes);
    if (inner.empty()) {
      for (const Dim& extent : extents) inner.push_back(Dim::variable(next_variable_++, extent));
    }
    if (iteration_count(outer) != value.count() || !std::ranges::equal(inner, extents, {}, extent_of))
      return false;
    if (!loop_.inner.empty() && inner != loop_.inner) return false;
    loop_.outer = std::move(outer);
    loop_.inner = std::move(inner);
    return true;
  }

  int load(Value value, const Demand& wanted) {
    return add({.kind = Kind::Load,
                .dtype = value.dtype(),
                .guard = wanted.guard,
                .buffer = storage_.buffer_of(value),
                .index = flatten(wanted.index, value.shape())});
  }

  int constant(const Scalar& number) {
    const DType dtype = widened(number.dtype());
    return add({.kind = Kind::Constant, .dtype = dtype, .constant = number.cast(dtype)});
  }

  int position(const Dim& index) { return add({.kind = Kind::Index, .dtype = DType::Int64, .index = index}); }

  int rounded(int slot, DType dtype) { return is_half(dtype) ? add({Kind::Cast, dtype, {slot}}) : slot; }

  int convert(int slot, DType from, DType to) {
    if (widened(from) == to) return slot;
    return add({Kind::Cast, to, {is_float(to) ? slot : rounded(slot, from)}});
  }

  int both(int a, int b) {
    return a == none ? b : b == none ? a : add({Kind::Binary, DType::Bool, {a, b}, Function::And});
  }

  int inside(const Dim& index, const Dim& extent) {
    return provably_inside(index, extent) ? none
                                          : add({.kind = Kind::Inside, .index = index, .extent = extent});
  }

  int choose(int condition, int if_true, int if_false, DType dtype) {
    return condition == none ? if_true : add({Kind::Select, widened(dtype), {condition, if_true, if_false}});
  }

  int compute(Value value, const Demand& wanted) {
    const auto operand = [&](int input) { return demand(value.input(input), wanted); };
    if (is_anchor(value->op)) return add({Kind::Accumulator, widened(value.dtype())});
    if (is_view(value->op))
      return demand(value.input(0), {operand_index(*value, wanted.index), wanted.guard, wanted.gathered});
    switch (value->op) {
      case Op::Iota: return position(wanted.index[value->get<Position>().value]);
      case Op::Sizes: return compute_sizes(value, wanted);
      case Op::Cast: return convert(operand(0), value.input(0).dtype(), value.dtype());
      case Op::Select:
        return add({Kind::Select, widened(value.dtype()), {operand(0), operand(1), operand(2)}});
      case Op::Unary:
      case Op::Binary: return compute_function(value, wanted);
      case Op::Bitcast:
        return add({.kind = Kind::Load,
                    .dtype = value.dtype(),
                    .guard = wanted.guard,
                    .buffer = storage_.buffer_of(value.input(0)),
                    .index = flatten(wanted.index, value.shape())});
      case Op::Pad: return compute_pad(value, wanted);
      case Op::Concat: return compute_concat(value, wanted);
      case Op::Gather: return compute_gather(value, wanted);
      case Op::Reduce: {
        Index index = wanted.index;
        const auto& reduction = value->get<ReduceAttributes>();
        for (size_t i = 0; i < reduction.axes.size(); ++i) index[reduction.axes[i]] = loop_.inner[i];
        return add(
            {Kind::Reduce, widened(value.dtype()), {demand(value.input(0), {index})}, reduction.function});
      }
      default: internal_error(text("cannot fuse {}", value->op));
    }
  }

  int compute_function(Value value, const Demand& wanted) {
    const auto function = value->get<Function>();
    std::vector<int> operands;
    for (const Value input : value->inputs) {
      const int slot = demand(input, wanted);
      operands.push_back(is_stepped(function) ? rounded(slot, input.dtype()) : slot);
    }
    const int result =
        add({value.is(Op::Unary) ? Kind::Unary : Kind::Binary, widened(value.dtype()), operands, function});
    if (!needs_divisor(function, value.dtype()) || is_never_zero(value.input(1), wanted.index)) return result;
    // Selecting keeps the check alive.
    const int zero = constant(Scalar::from_integer(value.dtype(), 0));
    const int is_zero = add({Kind::Binary, value.dtype(), {operands[1], zero}, Function::Equal});
    const int check = add({.kind = Kind::Check,
                           .operands = {constant(Scalar::from_integer(DType::Int64, 0))},
                           .guard = both(wanted.guard, is_zero),
                           .extent = Instruction::zero_divisor});
    return choose(check, zero, result, value.dtype());
  }

  int compute_sizes(Value value, const Demand& wanted) {
    const auto& elements = value->get<Shape>();
    const Dim offset = flatten(wanted.index, value.shape());
    int result = position(elements[0]);
    for (int64_t i = 1; i < std::ssize(elements); ++i) {
      result = choose(inside(offset - i, 1), position(elements[i]), result, DType::Int64);
    }
    return convert(result, DType::Int64, value.dtype());
  }

  int compute_pad(Value value, const Demand& wanted) {
    const Value x = value.input(0);
    Index index = wanted.index;
    int is_data = none;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const Dim& before = value->get<Shape>()[axis];
      index[axis] = index[axis] - before;
      if (before != 0 || value.size(axis) != x.size(axis))
        is_data = both(is_data, inside(index[axis], x.size(axis)));
    }
    const int data = demand(x, {index, both(wanted.guard, is_data), wanted.gathered});
    return choose(is_data, data, demand(value.input(1), {{}, none, true}), value.dtype());
  }

  int compute_concat(Value value, const Demand& wanted) {
    const int axis = value->get<Position>().value;
    Index index = wanted.index;
    int result = none;
    for (const Value part : value->inputs) {
      const int is_here = inside(index[axis], part.size(axis));
      const int element = demand(part, {index, both(wanted.guard, is_here), wanted.gathered});
      if (is_here == none) return element;
      result = result == none ? element : choose(is_here, element, result, value.dtype());
      index[axis] = index[axis] - part.size(axis);
    }
    return result;
  }

  int compute_gather(Value value, const Demand& wanted) {
    const Value data = value.input(0);
    const bool checked = value->get<GatherAttributes>().checked;
    Demand source{{}, wanted.guard, true};
    for (int axis = 0; axis < data.rank(); ++axis) {
      const Value indices = value.input(axis + 1);
      const auto plain = element_as_dim(indices, wanted.index);
      if (plain && (!checked || provably_inside(*plain, data.size(axis)))) {
        source.index.push_back(*plain);
        continue;
      }
      const int raw = convert(demand(indices, wanted), indices.dtype(), DType::Int64);
      if (checked)
        source.guard =
            add({.kind = Kind::Check, .operands = {raw}, .guard = source.guard, .extent = data.size(axis)});
      source.index.push_back(Dim::variable(next_variable_++, data.size(axis)));
      add({.kind = Kind::Bind, .dtype = DType::Int64, .operands = {raw}, .index = source.index.back()});
    }
    // Selecting keeps the check alive even if the data turns out to need no load.
    const int element = demand(data, source);
    const bool is_loaded =
        data.is(Op::Input) || data.is(Op::Weight) || (data.is(Op::Constant) && data.count() != 1);
    if (source.guard == wanted.guard || is_loaded) return element;
    return choose(source.guard, element, constant(Scalar::from_integer(value.dtype(), 0)), value.dtype());
  }

  Value root_;
  const Epilogue* epilogue_;
  const Uses& uses_;
  Storage& storage_;
  bool is_copy_ = false;
  int next_variable_ = 0;
  Loop loop_;
  Dim last_position_ = 0;  // the variable along which it stores, if there is one
  std::vector<std::string> origins_;
  std::vector<int> nodes_;
  std::map<int, std::pair<Value, std::vector<Demand>>> pending_;
  std::map<int, int> aliases_;
  std::set<int> exclusive_;  // nodes that this kernel computes, and that no other needs
};

}  // namespace

Kernel fuse(Value root, int buffer, const Epilogue* epilogue, const Uses& uses, Storage& storage) {
  return Fuser(root, epilogue, uses, storage).build(buffer);
}

}  // namespace castiron
