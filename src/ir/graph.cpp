#include "ir/graph.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "ir/limits.hpp"
#include "ir/verifier.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

uint64_t hash_of(const Node& node) {
  uint64_t hash = mix_hash(static_cast<uint64_t>(node.op), static_cast<uint64_t>(node.type.dtype) << 8);
  for (const Value input : node.inputs) hash = mix_hash(hash, input->id);
  for (const Dim& size : node.type.shape) hash = mix_hash(hash, size.hash());
  if (node.op == Op::Input) hash = mix_hash(hash, node.get<Position>().value);
  if (node.op == Op::Slice) {
    for (const Dim& start : node.get<Slicing>().starts) hash = mix_hash(hash, start.hash());
  }
  if (node.op == Op::Constant) {
    // Weights are told apart by address, so that adding one does not read it.
    const auto& tensor = node.get<Tensor>();
    if (tensor.byte_size() > 512) return mix_hash(hash, reinterpret_cast<uintptr_t>(tensor.data()));
    for (const std::byte byte : tensor.bytes()) hash = mix_hash(hash, static_cast<uint64_t>(byte));
  }
  return hash;
}

}  // namespace

std::string to_string(Op op) {
  static constexpr std::array names = {
      "input",  "constant", "sizes",      "empty",     "iota",     "unary",   "binary", "select",
      "cast",   "reshape",  "transpose",  "broadcast", "slice",    "pad",     "concat", "gather",
      "reduce", "bitcast",  "sequence",   "scan",      "sort",     "scatter", "matmul", "conv",
      "pool",   "softmax",  "layer_norm", "rms_norm",  "attention"};
  static_assert(names.size() == static_cast<size_t>(Op::Attention) + 1);
  return names[static_cast<int>(op)];
}

std::string to_string(const Type& type) { return text("{}{}", type.dtype, type.shape); }

Value Graph::add(Op op, std::vector<Value> inputs, Attributes attributes, Type type) {
  Node node{
      this,   static_cast<int>(nodes_.size()), op, std::move(inputs), std::move(attributes), std::move(type),
      origin_};
  const uint64_t hash = hash_of(node);
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    const Node& other = *entry->second;
    if (other.op == op && other.inputs == node.inputs && other.type == node.type &&
        other.attributes == node.attributes) {
      return Value(&other);
    }
  }
  if (nodes_.size() >= node_limit_)
    fail(Fault::Unsupported, "it would take more than {} simple ops. Check its attributes.",
         limits::nodes_per_op);
  verify(node);
  const Node& added = nodes_.emplace_back(std::move(node));
  by_hash_.emplace(hash, &added);
  return Value(&added);
}

Value Graph::add_input(std::string name, Type type) {
  set_origin(name);
  const Value value = add(Op::Input, {}, Position{static_cast<int>(inputs_.size())}, std::move(type));
  inputs_.push_back({std::move(name), value});
  return value;
}

Uses::Uses(const Graph& graph) : users_(graph.nodes().size()), outputs_(graph.nodes().size()) {
  for (const NamedValue& output : graph.outputs()) outputs_[output.value->id] = true;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const Value user(&*node);
    std::ranges::reverse(users_[node->id]);
    if (!is_live(user)) continue;
    for (const Value input : node->inputs) {
      std::vector<Value>& users = users_[input->id];
      if (users.empty() || users.back() != user) users.push_back(user);
    }
  }
}

const Dim& Value::size(int axis) const {
  if (axis < -rank() || axis >= rank())
    fail(Fault::Model, "expected {} to have an axis {}", node_->type, axis);
  return shape()[axis < 0 ? axis + rank() : axis];
}

Value view_base(Value value) {
  // Real chains of views are short, and to follow a long one from each of its nodes would take quadratic
  // time.
  for (int steps = 0; steps < 32 && is_view(value->op); ++steps) value = value.input(0);
  return value;
}

std::optional<Scalar> uniform_value(Value value) {
  const Value base = view_base(value);
  if (!base.is(Op::Constant) || base->get<Tensor>().count() != 1) return std::nullopt;
  return base->get<Tensor>().at(0);
}

}  // namespace castiron
