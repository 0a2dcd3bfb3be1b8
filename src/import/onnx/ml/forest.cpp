// Every kind of test becomes records of one kind: (column, next if that is at most the record's threshold,
// next otherwise). A leaf is a record that leads to itself. The CPU knows this walk as a Descent, in
// backend/cpu/loops/descent.hpp, and leaves it early.
#include "import/onnx/ml/forest.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "ir/limits.hpp"
#include "support/arithmetic.hpp"
#include "support/cancel.hpp"

namespace castiron::onnx::ml {
namespace {

using Test = Forest::Test;

constexpr int deepest = 1000;
// How often a chain of equalities may be entered, on average. Each entry makes a search of its own.
constexpr int64_t sharing = 16;
constexpr int64_t record_size = 3;
// The one target that some leaves weigh, or else one of these.
constexpr int64_t no_target = -1;
constexpr int64_t many_targets = -2;

// A record, and what lies below it.
struct Subtree {
  int64_t record = -1;
  int64_t depth = 0;
  int64_t target = no_target;
};

int64_t joint_target(int64_t a, int64_t b) {
  return a == no_target ? b : b == no_target || a == b ? a : many_targets;
}

class Records {
 public:
  Records(const Forest& forest, DType precision)
      : forest_(forest), is_double_(precision == DType::Float64), lowered_(forest.nodes.size()) {
    for (const Forest::Node& node : forest.nodes) {
      allowance_ += sharing * (1 + std::ssize(node.members));
      for (const auto& [target, weight] : node.weights) {
        if (target < 0 || target >= forest.targets)
          fail(Fault::Model, "a leaf weighs target {}, but there are {}", target, forest.targets);
      }
    }
  }

  Subtree lower(int64_t position, int depth = 0) {
    if (position < 0 || position >= std::ssize(forest_.nodes))
      fail(Fault::Model, "a branch leads to a node that is not there");
    if (depth > deepest) fail(Fault::Model, "a tree has a cycle, or is more than {} deep", deepest);
    Subtree& known = lowered_[position];
    if (known.record >= 0) return known;
    const Forest::Node& node = forest_.nodes[position];
    if (node.test == Test::Leaf) return known = leaf(node);
    return known = node.test < Test::Equal ? comparison(node, depth) : membership(node, depth);
  }

  Subtree leaf(const Forest::Node& node) {
    Subtree made{count()};
    for (const auto& [target, weight] : node.weights) made.target = joint_target(made.target, target);
    leaves.emplace_back(made.record, &node);
    const auto own = static_cast<double>(made.record);
    fields.insert(fields.end(), {0, own, own});
    thresholds.push_back(0);
    return made;
  }

  int64_t count() const { return std::ssize(thresholds); }

  std::vector<double> fields;
  std::vector<double> thresholds;
  std::vector<std::pair<int64_t, const Forest::Node*>> leaves;  // each with its record
  // The feature of each column, and whether it is negated.
  std::vector<std::pair<int64_t, bool>> columns;

 private:
  double rounded(double number) const { return is_double_ ? number : static_cast<float>(number); }

  // The greatest number that is less. Nothing is at most NaN.
  double below(double number) const {
    if (number == -INFINITY) return NAN;
    return is_double_ ? std::nextafter(number, -HUGE_VAL)
                      : std::nextafter(static_cast<float>(number), -HUGE_VALF);
  }

  // NaN fails every comparison, so where it belongs with the low numbers, the feature is negated.
  Subtree split(int64_t feature, double cut, bool nan_is_low, Subtree low, Subtree high) {
    if (feature < 0 || feature > INT32_MAX) fail(Fault::Model, "a tree reads feature {}", feature);
    if (nan_is_low) {
      cut = std::isnan(cut) ? INFINITY : below(-cut);
      std::swap(low, high);
    }
    const auto [column, is_new] = places_.try_emplace({feature, nan_is_low}, std::ssize(columns));
    if (is_new) columns.push_back(column->first);
    fields.insert(fields.end(), {static_cast<double>(column->second), static_cast<double>(low.record),
                                 static_cast<double>(high.record)});
    thresholds.push_back(cut);
    return {count() - 1, std::max(low.depth, high.depth) + 1, joint_target(low.target, high.target)};
  }

  Subtree comparison(const Forest::Node& node, int depth) {
    const Subtree yes = lower(node.if_true, depth + 1);
    const Subtree no = lower(node.if_false, depth + 1);
    const double threshold = rounded(node.threshold);
    const double cut =
        node.test == Test::Less || node.test == Test::GreaterEqual ? below(threshold) : threshold;
    if (node.test <= Test::Less || std::isnan(threshold))
      return split(node.feature, cut, node.nan_is_true, yes, no);
    return split(node.feature, cut, !node.nan_is_true, no, yes);
  }

  // A binary search among the members. Exporters write a set of categories as a chain of equalities.
  Subtree membership(const Forest::Node& node, int depth) {
    const bool is_negated = node.test == Test::NotEqual;
    std::vector<double> members;
    bool has_nan = false;
    int64_t rest = node.if_false;
    int64_t links = 0;
    for (const Forest::Node* link = &node; link != nullptr;
         link = is_negated ? nullptr : next_link(node, rest)) {
      if (++links > std::ssize(forest_.nodes)) fail(Fault::Model, "a tree has a cycle");
      allowance_ -= 1 + std::ssize(link->members);
      if (allowance_ < 0)
        fail(Fault::Unsupported, "a tree has a cycle, or too many ways into a chain of equalities");
      for (const double member : link->test == Test::Member ? link->members : std::vector{link->threshold}) {
        if (!std::isnan(member)) members.push_back(rounded(member));
      }
      has_nan |= link->nan_is_true && !is_negated;
      rest = link->if_false;
    }
    std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    Subtree inside = lower(node.if_true, depth + 1);
    Subtree outside = lower(rest, depth + 1);
    if (is_negated) std::swap(inside, outside);
    // The gaps are those before each cut and after the last, and every other one is a member.
    const auto search = [&](const auto& self, int64_t first_gap, int64_t last_gap) -> Subtree {
      if (first_gap == last_gap) return first_gap % 2 == 1 ? inside : outside;
      const int64_t cut = (first_gap + last_gap) / 2;
      const Subtree low = self(self, first_gap, cut);
      const Subtree high = self(self, cut + 1, last_gap);
      return split(node.feature, cut % 2 == 1 ? members[cut / 2] : below(members[cut / 2]), false, low, high);
    };
    const Subtree of_numbers = search(search, 0, 2 * std::ssize(members));
    return has_nan ? split(node.feature, INFINITY, false, of_numbers, inside) : of_numbers;
  }

  const Forest::Node* next_link(const Forest::Node& first, int64_t position) const {
    if (position < 0 || position >= std::ssize(forest_.nodes)) return nullptr;
    const Forest::Node& next = forest_.nodes[position];
    const bool continues = (next.test == Test::Equal || next.test == Test::Member) &&
                           next.feature == first.feature && next.if_true == first.if_true;
    return continues ? &next : nullptr;
  }

  const Forest& forest_;
  bool is_double_;
  int64_t allowance_ = 0;  // of links and members still to visit
  std::vector<Subtree> lowered_;
  std::map<std::pair<int64_t, bool>, int64_t> places_;
};

void check_table(const Forest& forest, int64_t rows, int64_t width) {
  int64_t weights = 0;
  for (const Forest::Node& node : forest.nodes) weights += std::ssize(node.weights);
  if (checked_multiply(rows, width) > 64 * weights + limits::constant_growth / 8)
    fail(Fault::Unsupported, "its {} weights would need a table of {} by {}", weights, rows, width);
}

// The columns that the records read. If those are features as they are, the records are made to read `x`.
Value columns_of(Records& records, Value x) {
  Graph& graph = x.graph();
  Extents features;
  std::vector<double> signs;
  for (const auto& [feature, is_negated] : records.columns) {
    features.push_back(feature);
    signs.push_back(is_negated ? -1 : 1);
  }
  if (features.empty()) return x;
  const int64_t last = std::ranges::max(features);
  graph.assumptions().require(at_most(last + 1, x.size(1)),
                              [&] { return text("a tree reads feature {} of {}", last, x.shape()); });
  if (std::ranges::min(signs) < 0) {
    return take(x, constant(graph, Tensor::of_integers(features)), 1, {.checked = false}) *
           real_list(graph, x.dtype(), signs);
  }
  for (int64_t record = 0; record < records.count(); ++record) {
    double& column = records.fields[record * record_size];
    column = static_cast<double>(features[static_cast<int64_t>(column)]);
  }
  return x;
}

// From the records of the roots, [groups, trees], to those of the leaves, int64 [rows, groups, trees].
Value descend(Records& records, Value x, const std::vector<double>& roots, int64_t groups, int64_t depth) {
  Graph& graph = x.graph();
  x = columns_of(records, x);
  const DType word = x.dtype() == DType::Float64 ? DType::Int64 : DType::Int32;
  const Value table = reshape(real_list(graph, word, records.fields), {records.count(), record_size});
  const Value thresholds = real_list(graph, x.dtype(), records.thresholds);
  const Shape shape = {x.size(0), groups, std::ssize(roots) / groups};
  Value record = broadcast_to(reshape(real_list(graph, word, roots), {groups, shape[2]}), shape);
  for (int64_t level = 0; level < depth; ++level) {
    const auto field = [&](int64_t position) {
      return gather(table, {cast(record, DType::Int64), size_scalar(graph, position)}, shape,
                    {.checked = false});
    };
    const Value feature =
        gather(x, {iota(graph, shape, 0), cast(field(0), DType::Int64)}, shape, {.checked = false});
    const Value threshold = gather(thresholds, {cast(record, DType::Int64)}, shape, {.checked = false});
    record = select(less_equal(feature, threshold), field(1), field(2));
  }
  return cast(record, DType::Int64);
}

Value leaf_weights(Graph& graph, const Records& records, int64_t width, Function function, DType dtype) {
  Tensor table = Tensor::filled(identity(function, dtype), {records.count(), width});
  for (const auto& [record, leaf] : records.leaves) {
    for (const auto& [target, weight] : leaf->weights) {
      const int64_t place = record * width + (width == 1 ? 0 : target);
      table.set(place, compute(function, table.at(place), Scalar::from_real(dtype, weight)));
    }
  }
  return constant(graph, std::move(table));
}

}  // namespace

// Boosting grows a tree for each target, and those are grouped by it. A random forest's leaves weigh them
// all.
Value evaluate_forest(const Forest& forest, Value x, Function function, DType dtype) {
  Graph& graph = x.graph();
  if (forest.roots.empty() || forest.targets < 1)
    fail(Fault::Model, "it has {} trees and {} targets", forest.roots.size(), forest.targets);
  Records records(forest, x.dtype());
  std::vector<Subtree> trees;
  for (const int64_t root : forest.roots) {
    check_cancelled();
    trees.push_back(records.lower(root));
  }
  const Forest::Node weightless;
  const auto filler = static_cast<double>(records.leaf(weightless).record);
  const bool is_grouped = std::ranges::count(trees, many_targets, &Subtree::target) == 0;
  const int64_t groups = is_grouped ? forest.targets : 1;
  const int64_t width = is_grouped ? 1 : forest.targets;
  std::map<int64_t, std::vector<double>> members;
  int64_t longest = 0;
  for (const Subtree& tree : trees) {
    std::vector<double>& own = members[is_grouped ? std::max<int64_t>(tree.target, 0) : 0];
    own.push_back(static_cast<double>(tree.record));
    longest = std::max(longest, std::ssize(own));
  }
  check_table(forest, groups, longest);
  check_table(forest, records.count(), width);
  std::vector<double> roots(groups * longest, filler);
  for (const auto& [group, own] : members) std::ranges::copy(own, roots.begin() + group * longest);

  const Value leaves = descend(records, x, roots, groups, std::ranges::max(trees, {}, &Subtree::depth).depth);
  const Shape shape = {x.size(0), forest.targets, longest};
  const Value weights =
      gather(leaf_weights(graph, records, width, function, dtype),
             {leaves, is_grouped ? size_scalar(graph, 0) : iota(graph, shape, 1)}, shape, {.checked = false});
  return squeeze(reduce(function, weights, {2}), {2});
}

}  // namespace castiron::onnx::ml
