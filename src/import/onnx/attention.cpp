#include "import/onnx/attention.hpp"

#include <cmath>

#include "builder/attention.hpp"
#include "builder/gather.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/reduction.hpp"
#include "import/onnx/converters.hpp"
#include "import/onnx/element_type.hpp"

namespace castiron::onnx {
namespace {

Value heads_of(const Call& call, size_t input, std::string_view count) {
  const Value x = call.input(input);
  if (x.rank() == 4) return x;
  return split_heads(x, call.attribute<int64_t>(count));
}

// A mask that is shorter than the keys hides the rest.
Value bias_of(Value mask, const Dim& keys) {
  if (!mask) return {};
  Value bias = mask.dtype() == DType::Bool ? hide_keys({}, mask) : mask;
  if (bias.dtype() != DType::Float64) bias = cast(bias, DType::Float32);
  if (bias.rank() == 0 || bias.graph().assumptions().decide(same(bias.size(-1), keys), true)) return bias;
  Shape after(bias.rank(), 0);
  after.back() = keys - bias.size(-1);
  bias.graph().assumptions().require(at_most(0, after.back()), [&] {
    return text("the mask {} is longer than the {} keys", mask.shape(), keys);
  });
  return pad(bias, Shape(bias.rank(), 0), after, scalar_like(bias, -INFINITY));
}

// softmax_precision can only ask for what the softmax has anyway, or for more than the result can show.
std::vector<Value> attention_op(const Call& call) {
  Graph& graph = call.graph();
  const Value q = heads_of(call, 0, "q_num_heads");
  const Value past = call.optional_input(4);
  const Value k = after_past(past, heads_of(call, 1, "kv_num_heads"));
  const Value v = after_past(call.optional_input(5), heads_of(call, 2, "kv_num_heads"));
  const Value lengths = call.optional_input(6);
  const Dim past_length = past ? past.size(2) : 0;
  const Value key = iota(graph, {k.size(2)}, 0);
  const Value query =
      iota(graph, {q.size(2), 1}, 0) +
      (lengths ? per_row(lengths) - size_scalar(graph, q.size(2)) : size_scalar(graph, past_length));
  const bool causal = call.flag("is_causal");
  Value bias = bias_of(call.optional_input(3), k.size(2));
  if (lengths) bias = hide_keys(bias, causal ? less_equal(key, query) : less(key, per_row(lengths)));
  for (const auto& [name, distance] :
       {std::pair("left_window_size", query - key), {"right_window_size", key - query}}) {
    const int64_t reach = call.integer(name, -1);
    if (reach < -1) fail(Fault::Model, "'{}' must be -1 or more, but is {}", name, reach);
    if (reach >= 0) bias = hide_keys(bias, less_equal(distance, size_scalar(graph, reach)));
  }
  AttentionAttributes attributes{.scale = scale_of(call, q), .zero_masked_rows = static_cast<bool>(bias)};
  if (causal && !lengths)
    attributes = {attributes.scale, true, past_length, -INFINITY, attributes.zero_masked_rows};
  attributes.cap = call.real("softcap", 0);
  const AttentionSteps steps = attend(q, k, v, bias, attributes);
  const int64_t mode = call.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) fail(Fault::Model, "'qk_matmul_output_mode' must be 0 to 3, but is {}", mode);
  const Value shown = std::array{steps.scores, steps.capped, steps.biased, steps.weights}[mode];
  return {call.input(0).rank() == 3 ? merge_heads(steps.result) : steps.result, k, v, cast(shown, q.dtype())};
}

Value flex_attention(const Call& call) {
  const Value q = call.input(0);
  if (q.rank() != 4) fail(Fault::Model, "expected [batch, heads, length, size], but found {}", q->type);
  const AttentionSteps steps = attend(q, call.input(1), call.input(2), {}, {.scale = scale_of(call, q)});
  const auto has = [&](std::string_view name) { return call.node().attributes.contains(name); };
  if (!has("score_mod") && !has("prob_mod")) return steps.result;
  const auto modified = [&](std::string_view name, Value x) {
    if (!has(name)) return x;
    auto [routine, arguments] = call.closure(name);
    arguments.insert(arguments.begin(), x);
    return broadcast_to(cast(only(call.invoke(routine, arguments), name), x.dtype()), x.shape());
  };
  const auto precision = call.optional_attribute<int64_t>("softmax_precision");
  const Value scores = precision ? cast(steps.scores, element_type(*precision)) : steps.scores;
  const Value weights = modified("prob_mod", softmax(modified("score_mod", scores), {3}));
  return cast(matmul(weights, cast(share_heads(call.input(2), q.size(1)), weights.dtype())), q.dtype());
}

Value rotary_embedding(const Call& call) {
  const Value x = call.input(0);
  const Dim heads = x.rank() == 4 ? x.size(1) : call.attribute<int64_t>("num_heads");
  const int64_t rotated = call.integer("rotary_embedding_dim", 0);
  const auto angles = [&](size_t input) {
    const Value positions = call.optional_input(3);
    const Value table = positions ? take(call.input(input), positions, 0) : call.input(input);
    const Dim pairs = rotated > 0 ? rotated / 2 : floor_div(x.size(-1), x.rank() == 4 ? 2 : heads * 2);
    return with_size(table, -1, pairs, "a table of angles");
  };
  return rotate_input(call, heads, angles(1), angles(2));
}

}  // namespace

double scale_of(const Call& call, Value q) {
  const double scale = call.real("scale", 0);
  return scale != 0 ? scale : 1 / std::sqrt(call.graph().assumptions().specialise(q.size(-1)));
}

Value after_past(Value past, Value current) {
  if (past && past.rank() != 4) fail(Fault::Model, "expected a past of rank 4, but found {}", past->type);
  return past ? concat({past, current}, 2) : current;
}

Value per_row(Value numbers) { return reshape(cast(numbers, DType::Int64), {numbers.count(), 1, 1, 1}); }

Value rotate_input(const Call& call, const Dim& heads, Value cosines, Value sines) {
  const Value x = call.input(0);
  const Value y =
      rotate_pairs(x.rank() == 4 ? x : split_heads(x, heads), cosines, sines, call.flag("interleaved"));
  return x.rank() == 4 ? y : merge_heads(y);
}

void add_attention(Ops& ops) {
  ops.add("Attention", floats,
          {"is_causal", "kv_num_heads", "left_window_size", "q_num_heads", "qk_matmul_output_mode",
           "right_window_size", "scale", "softcap", "softmax_precision"},
          attention_op);
  ops.add("RotaryEmbedding", floats, {"interleaved", "num_heads", "rotary_embedding_dim"}, rotary_embedding);
  ops.of_domain("ai.onnx.preview")
      .add("FlexAttention", floats, {"prob_mod", "scale", "score_mod", "softmax_precision"}, flex_attention);
}

}  // namespace castiron::onnx
