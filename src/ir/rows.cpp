#include "ir/rows.hpp"

#include <algorithm>

#include "ir/indexing.hpp"
#include "support/text.hpp"

namespace castiron {
namespace {

// For each axis of an operand, the position that an element of the result reads. Nothing if it may read any.
using Read = std::vector<std::optional<Dim>>;

// Of an op that is no view and no gather, for the element of the result at `at`.
Read read_of(const Node& node, int position, const Index& at) {
  const Value operand = node.inputs[position];
  const int rank = operand.rank();
  Read read(rank);
  const auto keep = [&](int count) {
    for (int axis = 0; axis < count; ++axis) {
      if (operand.size(axis) == node.type.shape[axis]) read[axis] = at[axis];
    }
  };
  const auto keep_all_but = [&](const Axes& axes) {
    keep(rank);
    for (const int axis : axes) read[axis].reset();
  };
  switch (node.op) {
    case Op::Reduce:
    case Op::Softmax: keep_all_but(node.get<ReduceAttributes>().axes); break;
    case Op::LayerNorm:
    case Op::RmsNorm: keep_all_but(node.get<NormAttributes>().axes); break;
    case Op::Scan: keep_all_but({1}); break;
    case Op::Concat: keep_all_but({node.get<Position>().value}); break;
    case Op::Pad:
      keep(rank);
      for (int axis = 0; axis < rank; ++axis) {
        if (node.get<Shape>()[axis] != 0) read[axis].reset();
      }
      break;
    case Op::Sort:
    case Op::TopK:
    case Op::Conv:
    case Op::IntegerConv:
    case Op::ScaledConv:
    case Op::Pool: keep(position == 0 ? 1 : 0); break;
    case Op::MatMul: keep(position == 0 ? rank - 1 : rank - 2); break;
    case Op::IntegerMatMul: keep(position % 2 == 0 ? rank - 1 : 0); break;
    case Op::QuantizedMatMul:
    case Op::ScaledMatMul: keep(position == 0 ? rank - 1 : 0); break;
    case Op::Attention: keep(2); break;
    case Op::Fourier: keep(rank - 2); break;
    case Op::Recurrent:
      if (position != 1 && position != 3) read[position == 0 ? 1 : 0] = at[1];
      break;
    default:
      if (is_pointwise(node.op) || node.op == Op::Bitcast) keep(rank);
  }
  return read;
}

class RowAnalysis {
 public:
  explicit RowAnalysis(const Graph& graph) : graph_(graph), facts_(graph.nodes().size()) {
    for (const NamedValue& input : graph.inputs()) {
      if (input.value.rank() > 0)
        input.value.size(0).for_each_leaf([&](const AtomPtr& leaf) { batch_.emplace_back(leaf); });
    }
  }

  std::optional<std::string> run() {
    for (const Node& node : graph_.nodes()) facts_[node.id] = derive(node);
    for (const auto& [name, value] : graph_.outputs()) {
      const Fact& fact = facts_[value->id];
      if (fact.culprit != nullptr) return text("its rows may affect each other at {}", fact.culprit->origin);
      const Shape& shape = value.shape();
      if (shape.empty() || std::ranges::count(batch_, shape[0]) == 0 ||
          (fact.row && *fact.row != index_variables(shape)[0])) {
        return text("the first axis of '{}' is not the batch", name);
      }
    }
    for (const auto& [condition, complaint] : graph_.assumptions().list()) {
      if (!complaint.empty()) continue;
      // That a size is not some number is what a branch on it assumes, and the other branch is not in this
      // graph.
      const bool hides_a_branch = condition.test == Condition::Test::NonZero;
      if (has_batch(condition.value) && !holds_from(hides_a_branch ? 1 : 2, condition))
        return "its graph depends on the number of rows";
      if (hides_a_branch && !holds_from(1, condition)) return "it has other graphs for some sizes";
    }
    return std::nullopt;
  }

 private:
  // With neither member, a value is the same for all rows.
  struct Fact {
    std::optional<Dim> row;         // that each element comes from, in terms of index_variables
    const Node* culprit = nullptr;  // where it first came to depend on more than one row's data
  };

  bool has_batch(const Dim& dim) const {
    return std::ranges::any_of(batch_, [&](const Dim& symbol) { return dim.mentions(symbol); });
  }
  bool has_batch(const Shape& dims) const {
    return std::ranges::any_of(dims, [&](const Dim& dim) { return has_batch(dim); });
  }

  // For so many rows or more, none of them empty.
  bool holds_from(int64_t rows, Condition guard) const {
    guard.value = guard.value.substitute([&](const Atom& leaf) {
      const auto is_leaf = [&](const Dim& symbol) { return symbol.as_atom()->id == leaf.id; };
      return std::ranges::any_of(batch_, is_leaf) ? Dim::symbol(-1, "rows", {.low = rows})
                                                  : Dim::symbol(leaf.id, leaf.name, {.low = 1});
    });
    return Assumptions().known(guard).value_or(false);
  }

  // Whether the node's own attributes bring in a row's place or the number of rows.
  bool counts_rows(const Node& node) const {
    const Shape& shape = node.type.shape;
    if (node.op == Op::Iota) return has_batch(shape[node.get<Position>().value]);
    if (node.op == Op::Sizes) return has_batch(node.get<Shape>());
    if (node.op == Op::Concat) return has_batch(shape[node.get<Position>().value]);
    if (node.op == Op::SegmentReduce) return has_batch(shape[0]);
    if (node.op != Op::Slice && node.op != Op::Pad) return false;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (has_batch(shape[axis]) && shape[axis] != node.inputs[0].size(axis)) return true;
    }
    return has_batch(node.op == Op::Pad ? node.get<Shape>() : node.get<SliceAttributes>().starts);
  }

  // Where a reshape puts the batch axis of a value that was repeated along it. Nothing if it has no such
  // axis.
  std::optional<Dim> repeated_row(const Node& node, const Index& at) const {
    if (node.op != Op::Reshape) return std::nullopt;
    const Value operand = node.inputs[0];
    const auto axis = std::ranges::find_if(operand.shape(), [&](const Dim& size) { return has_batch(size); });
    if (facts_[operand->id].row || uniform_value(operand) || axis == operand.shape().end())
      return std::nullopt;
    // An axis that holds more than the batch does not say whose each element is.
    return std::ranges::count(batch_, *axis) > 0
               ? recombine(operand_index(node, at)[axis - operand.shape().begin()])
               : Dim(-1);
  }

  // Adds what reading an operand brings to `fact`. False if that is more than one row.
  bool take(Fact& fact, Value operand, const Read& read) const {
    const std::optional<Dim>& source = facts_[operand->id].row;
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (!read[axis] && has_batch(operand.size(axis))) return false;
    }
    if (!source) return true;
    bool is_known = true;
    const Dim row = recombine(source->substitute([&](const Atom& leaf) -> std::optional<Dim> {
      if (leaf.kind != Atom::Kind::Variable) return std::nullopt;
      is_known = is_known && read[leaf.id].has_value();
      return read[leaf.id];
    }));
    if (!is_known || (fact.row && *fact.row != row)) return false;
    fact.row = row;
    return true;
  }

  Fact derive(const Node& node) const {
    const Index at = index_variables(node.type.shape);
    if (std::ranges::count_if(node.type.shape, [&](const Dim& size) { return has_batch(size); }) > 1)
      return {.culprit = &node};
    if (node.op == Op::Input) return at.empty() ? Fact{.culprit = &node} : Fact{.row = at[0]};
    if (counts_rows(node)) return {.culprit = &node};
    Fact fact{.row = repeated_row(node, at)};
    Read gathered(node.op == Op::Gather ? node.inputs[0].rank() : 0);
    for (int position = static_cast<int>(node.inputs.size()) - 1; position >= 0; --position) {
      const Value operand = node.inputs[position];
      const bool is_index = node.op == Op::Gather && position > 0;
      // As in x[arange(batch), i], where each row finds itself by its place.
      if (is_index && facts_[node.inputs[0]->id].row && has_batch(node.inputs[0].size(position - 1))) {
        const std::optional<Dim> place = element_as_dim(operand, at);
        const Atom* atom = place ? place->as_atom() : nullptr;
        if (atom != nullptr && atom->kind == Atom::Kind::Variable &&
            atom->a == node.inputs[0].size(position - 1)) {
          gathered[position - 1] = place;
          continue;
        }
      }
      if (facts_[operand->id].culprit != nullptr) return facts_[operand->id];
      const Index index = is_view(node.op) ? operand_index(node, at) : at;
      const Read read = is_view(node.op) || is_index ? Read(index.begin(), index.end())
                        : node.op == Op::Gather      ? gathered
                                                     : read_of(node, position, at);
      if (!take(fact, operand, read)) return {.culprit = &node};
    }
    return fact;
  }

  const Graph& graph_;
  std::vector<Fact> facts_;
  Shape batch_;  // the symbols in the inputs' first axes
};

}  // namespace

std::optional<std::string> doubt_about_rows(const Graph& graph) { return RowAnalysis(graph).run(); }

}  // namespace castiron
