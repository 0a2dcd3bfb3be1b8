#include <algorithm>
#include <map>
#include <set>

#include "builder/sources.hpp"
#include "ir/limits.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"
#include "support/mapped_pages.hpp"

namespace castiron {
namespace {

// For each node, how many constant elements it is computed from; 0 if it cannot be folded. Iotas cannot:
// arithmetic on them is free as an index, and a table of it is not.
std::vector<int64_t> foldable_sizes(const Graph& graph, const Target& target) {
  constexpr int64_t small = 1 << 16;
  std::vector<int64_t> sizes(graph.nodes().size());
  std::vector<int> depths(graph.nodes().size());  // of recipes; 0 for what reads no weight
  // Repeated doubling passes the test of each node, so the largest result and the sum of all are bounded too.
  int64_t all_constants = 0;
  for (const Node& node : graph.nodes())
    all_constants += is_constant(Value(&node)) ? product(node.type.shape).constant() : 0;
  int64_t budget = 16 * all_constants + limits::constant_growth / 8;
  for (const Node& node : graph.nodes()) {
    if (has_symbols(node) || info(node.op).results > 1 || is_narrow(node.type.dtype)) continue;
    if (is_ordered(node.op) && !target.has_kernel(node)) continue;
    const int64_t count = product(node.type.shape).constant();
    int64_t sources = is_constant(Value(&node)) ? count : 0;
    if (node.op == Op::Weight) depths[node.id] = node.get<RecipePtr>()->depth + 1;
    for (const Value input : node.inputs) {
      if (depths[input->id] > 0) depths[node.id] = std::max(depths[node.id], depths[input->id] + 1);
    }
    if (depths[node.id] > limits::recipe_depth && node.op != Op::Weight) continue;
    for (const Value input : node.inputs) sources += sizes[input->id];
    const bool enlarges = !is_view(node.op) && count > std::max(small, 2 * sources);
    if (enlarges || std::ranges::any_of(node.inputs, [&](Value input) { return sizes[input->id] == 0; }))
      continue;
    // A checked index may be out of range, which is for a run to report.
    if (node.op == Op::Gather && node.get<GatherAttributes>().checked) continue;
    if (count > all_constants + 16 * small) continue;
    if (!is_view(node.op) && !is_constant(Value(&node)) && (budget -= count) < 0) continue;
    sizes[node.id] = std::min(sources, count);
  }
  return sizes;
}

// The value to fold on behalf of one operand of a node that stays. Views stay views, except that kernels want
// their weights plain, and loops want theirs in the order in which they read them.
Value value_to_fold(const Node& user, size_t position) {
  Value value = user.inputs[position];
  const bool is_weight_operand = position == 1 && (user.op == Op::MatMul || user.op == Op::Conv);
  if (is_weight_operand && (user.op == Op::Conv || value.rank() == 2))
    return is_weight(value) ? Value() : value;
  while (value.is(Op::Broadcast) || value.is(Op::Reshape) || value.is(Op::Slice)) value = value.input(0);
  return is_constant(value) ? Value() : value;
}

std::map<int, Tensor> evaluate_all(const Graph& graph, const std::set<int>& wanted, Evaluator& evaluator) {
  std::vector<bool> needed(graph.nodes().size());
  for (const int id : wanted) needed[id] = true;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    for (const Value input : node->inputs) needed[input->id] = needed[input->id] || needed[node->id];
  }
  // Constants become inputs, so that the evaluator reads them where they lie.
  Graph part;
  std::vector<Tensor> inputs;
  std::vector<Value> copies(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    if (!needed[node.id]) continue;
    if (node.op == Op::Constant && node.get<Tensor>().count() > 1) {
      copies[node.id] = part.add_input(node.origin, node.type);
      inputs.push_back(node.get<Tensor>());
      continue;
    }
    std::vector<Value> operands;
    for (const Value input : node.inputs) operands.push_back(copies[input->id]);
    copies[node.id] = part.add(node.op, std::move(operands), node.attributes, node.type);
  }
  for (const int id : wanted) part.add_output("", copies[id]);
  const std::vector<Tensor> results = evaluator.evaluate(*decompose_for(part, evaluator.target()), inputs);
  std::map<int, Tensor> by_id;
  for (const int id : wanted) by_id.emplace(id, results[by_id.size()]);
  return by_id;
}

// Whatever they read that has no weight in it is among the `literals`, or a view of one.
void add_recipes(const Graph& graph, const std::set<int>& wanted, const std::map<int, Tensor>& literals,
                 std::vector<RecipePtr>& recipes) {
  std::vector<bool> needed(graph.nodes().size());
  for (const int id : wanted) needed[id] = true;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (!needed[node->id] || literals.contains(node->id)) continue;
    for (const Value input : node->inputs) needed[input->id] = true;
  }
  for (const Node& node : graph.nodes()) {
    if (!needed[node.id]) continue;
    if (is_constant(Value(&node))) {
      recipes[node.id] = recipe_of(Value(&node));
    } else if (literals.contains(node.id)) {
      recipes[node.id] = make_recipe(Op::Constant, {}, literals.at(node.id), node.type);
    } else {
      std::vector<RecipePtr> operands;
      for (const Value input : node.inputs) operands.push_back(recipes[input->id]);
      recipes[node.id] = make_recipe(node.op, std::move(operands), node.attributes, node.type);
    }
  }
}

}  // namespace

GraphPtr fold_constants(const Graph& graph, Evaluator& evaluator) {
  Rewriter rewriter(graph);
  const std::vector<int64_t> sizes = foldable_sizes(graph, evaluator.target());
  std::vector<bool> has_weight(graph.nodes().size());
  std::set<int> wanted_values;
  std::set<int> wanted_recipes;
  for (const Node& node : graph.nodes()) {
    has_weight[node.id] = node.op == Op::Weight || std::ranges::any_of(node.inputs, [&](Value input) {
                            return has_weight[input->id];
                          });
    const bool stays = sizes[node.id] == 0;
    if ((!stays && !has_weight[node.id]) || !rewriter.uses().is_live(Value(&node))) continue;
    for (size_t position = 0; position < node.inputs.size(); ++position) {
      const Value input = node.inputs[position];
      if (sizes[input->id] == 0 || (!stays && has_weight[input->id])) continue;
      if (const Value value = value_to_fold(node, position))
        (has_weight[value->id] ? wanted_recipes : wanted_values).insert(value->id);
    }
  }
  const auto literals =
      wanted_values.empty() ? std::map<int, Tensor>() : evaluate_all(graph, wanted_values, evaluator);
  std::vector<RecipePtr> recipes(graph.nodes().size());
  add_recipes(graph, wanted_recipes, literals, recipes);
  return rewriter.run([&](Value old) {
    if (wanted_recipes.contains(old->id)) return weight(rewriter.graph(), recipes[old->id]);
    return literals.contains(old->id) ? constant(rewriter.graph(), literals.at(old->id)) : Value();
  });
}

Tensor run_recipe(const Recipe& recipe, Evaluator& evaluator) {
  if (std::optional<Tensor> leaf = read_leaf(recipe)) return std::move(*leaf);
  Graph graph;
  std::vector<Tensor> inputs;
  std::map<const Recipe*, Value> values;
  const std::function<Value(const Recipe&)> add = [&](const Recipe& step) {
    if (const auto known = values.find(&step); known != values.end()) return known->second;
    if (std::optional<Tensor> leaf = read_leaf(step)) {
      if (leaf->count() == 1) return values[&step] = constant(graph, leaf->copy());
      inputs.push_back(std::move(*leaf));
      return values[&step] = graph.add_input("", step.type);
    }
    std::vector<Value> operands;
    for (const RecipePtr& operand : step.operands) operands.push_back(add(*operand));
    return values[&step] = graph.add(step.op, std::move(operands), step.attributes, step.type);
  };
  graph.add_output("", add(recipe));
  Tensor result = evaluator.evaluate(*decompose_for(graph, evaluator.target()), inputs)[0];
  for (const Tensor& input : inputs) release_mapped_pages(input.data(), input.byte_size());
  return result;
}

}  // namespace castiron
