#include "import/onnx/attention.hpp"

#include <cmath>

#include "builder/attention.hpp"
#include "builder/gather.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/reduction.hpp"
#include "import/onnx/microsoft/converters.hpp"
#include "import/onnx/microsoft/windowed_cache.hpp"
#include "import/onnx/quantized.hpp"

namespace castiron::onnx::microsoft {
namespace {

// Which keys a mask allows. A list holds each row's length, and maybe then each row's start.
Value allowed_keys(Value mask, const Dim& batch, const Dim& keys) {
  Graph& graph = mask.graph();
  if (mask.rank() > 3) fail(Fault::Unsupported, "a mask of rank {} is not supported", mask.rank());
  if (mask.rank() > 1) return unsqueeze(less(scalar_like(mask, 0), mask), axis_range(1, 5 - mask.rank()));
  const Value key = iota(graph, {keys}, 0);
  const auto part = [&](int position) {
    return per_row(slice(reshape(mask, {mask.count()}), 0, batch * position, batch * (position + 1)));
  };
  const Value is_before_end = less(key, part(0));
  if (!graph.assumptions().decide(same(mask.count(), batch * 2), false)) return is_before_end;
  return binary(Function::And, is_before_end, less_equal(part(1), key));
}

// The keys and values include `past` earlier ones.
AttentionSteps attend_masked(const Call& call, Value q, Value k, Value v, const Dim& past, Value mask,
                             Value bias) {
  if (bias) bias = cast(bias, DType::Float32);
  if (mask) {
    const auto number = [&](double value) { return scalar(call.graph(), DType::Float32, value); };
    const Value padding = select(allowed_keys(mask, q.size(0), k.size(2)), number(0),
                                 number(call.real("mask_filter_value", -10000)));
    bias = bias ? bias + padding : padding;
  }
  const double scale = scale_of(call, q);
  // The last query sees every key, even if there are more new keys than queries.
  if (!call.flag("unidirectional") || q.size(2) == 1) return attend(q, k, v, bias, {scale});
  Graph& graph = call.graph();
  if (graph.assumptions().decide(at_most(k.size(2) - past, q.size(2)), true))
    return attend(q, k, v, bias, {scale, true, past, -INFINITY});
  const Value query = iota(graph, {q.size(2), 1}, 0);
  const Value is_past = less_equal(iota(graph, {k.size(2)}, 0), query + size_scalar(graph, past));
  const Value is_last = equal(query, size_scalar(graph, q.size(2) - 1));
  return attend(q, k, v, hide_keys(bias, binary(Function::Or, is_past, is_last)), {scale});
}

// `projected` holds the queries, keys and values side by side, and the past holds the last two stacked.
std::vector<Value> self_attention(const Call& call, Value projected, Value mask, Value past, Value bias) {
  for (const char* attribute : {"do_rotary", "past_present_share_buffer"}) {
    if (call.flag(attribute)) fail(Fault::Unsupported, "its attribute '{}' must be 0", attribute);
  }
  const auto given = call.optional_attribute<Extents>("qkv_hidden_sizes");
  const Shape sizes = given ? to_shape(*given) : Shape(3, floor_div(projected.size(-1), 3));
  if (sizes.size() != 3) fail(Fault::Model, "'qkv_hidden_sizes' is {}, but must have 3 elements", sizes);
  std::vector<Value> parts = split(projected, projected.rank() - 1, sizes);
  for (Value& part : parts) part = split_heads(part, call.attribute<int64_t>("num_heads"));
  const Dim length = parts[1].size(2);
  for (int i = 0; i < 2 && past; ++i) {
    parts[i + 1] =
        after_past(squeeze(slice_exactly(with_size(past, 0, 2, "the past"), 0, i, 1), {0}), parts[i + 1]);
  }
  const Value y = merge_heads(
      attend_masked(call, parts[0], parts[1], parts[2], parts[1].size(2) - length, mask, bias).result);
  if (call.output_count() < 2 || call.node().outputs[1].empty()) return {y};
  return {y, concat({unsqueeze(parts[1], {0}), unsqueeze(parts[2], {0})}, 0)};
}

std::vector<Value> attention_op(const Call& call) {
  return self_attention(call, plus_input(matmul(call.input(0), call.input(1)), call, 2),
                        call.optional_input(3), call.optional_input(4), call.optional_input(5));
}

std::vector<Value> quantized_attention(const Call& call) {
  const Quantized x{call.input(0), call.input(3), call.optional_input(6)};
  const Quantized weights{call.input(1), call.input(4), call.optional_input(7)};
  const Value projected = cast(centred_matmul(x, weights), DType::Float32) * product_scale(x, weights);
  return self_attention(call, plus_input(cast(projected, call.input(2).dtype()), call, 2),
                        call.optional_input(5), call.optional_input(8), {});
}

// The query, key and value as heads. They may be packed as [batch, length, heads, 2 or 3, size]; those that
// come as heads already were projected, with their bias, at an earlier call.
std::vector<Value> projections_of(const Call& call) {
  const auto heads = call.attribute<int64_t>("num_heads");
  const Value bias = call.optional_input(3);
  std::vector<Value> parts;
  Dim offset = 0;
  const auto append = [&](Value part) {
    const Dim width = part.size(1) * part.size(3);
    parts.push_back(bias ? part + reshape(slice(reshape(bias, {bias.count()}), 0, offset, offset + width),
                                          {heads, 1, part.size(3)})
                         : part);
    offset = offset + width;
  };
  for (size_t input = 0; parts.size() < 3; ++input) {
    const Value x = call.input(input);
    if (x.rank() == 5) {
      for (const Value part : split(x, 3, Shape(3 - parts.size(), 1)))
        append(move_axis(squeeze(part, {3}), 2, 1));
    } else if (x.rank() == 4) {
      parts.push_back(x);
    } else {
      append(split_heads(x, heads));
    }
  }
  return parts;
}

std::vector<Value> multi_head_attention(const Call& call) {
  refuse_inputs(call, 8, SIZE_MAX, "a cache that is shared between calls");
  const std::vector<Value> parts = projections_of(call);
  const Value k = after_past(call.optional_input(6), parts[1]);
  const Value v = after_past(call.optional_input(7), parts[2]);
  const AttentionSteps steps = attend_masked(call, parts[0], k, v, k.size(2) - parts[1].size(2),
                                             call.optional_input(4), call.optional_input(5));
  return {merge_heads(steps.result), k, v, cast(steps.biased, k.dtype())};
}

// Each row keeps its first `kept` past entries, then has the new ones, then zeros.
Value updated_cache(Value past, Value current, Value kept, const Dim& capacity) {
  Graph& graph = current.graph();
  const auto filled = [&](Value x) {
    return pad(x, Shape(4, 0), {0, 0, capacity - x.size(2), 0}, scalar_like(x, 0));
  };
  const Value place = iota(graph, {capacity, 1}, 0) - kept;
  const Value source = minimum(relu(place), size_scalar(graph, current.size(2)));
  const Value longer = pad(current, Shape(4, 0), {0, 0, 1, 0}, scalar_like(current, 0));
  const Value fresh = take_along_axis(longer, broadcast_to(source, filled(current).shape()), 2);
  if (!past) return fresh;
  if (past.rank() != 4) fail(Fault::Model, "expected a past of rank 4, but found {}", past->type);
  return select(less(place, size_scalar(graph, 0)), filled(past), fresh);
}

std::vector<Value> grouped_projections(const Call& call) {
  const auto shared = call.attribute<int64_t>("kv_num_heads");
  const Shape heads = {call.attribute<int64_t>("num_heads"), shared, shared};
  if (!call.optional_input(1)) return split(split_heads(call.input(0), heads[0] + heads[1] * 2), 1, heads);
  return {split_heads(call.input(0), heads[0]), split_heads(call.input(1), shared),
          split_heads(call.input(2), shared)};
}

// A sink is a score with no value: it only takes weight from the keys.
Value attend_with_sink(const AttentionSteps& steps, Value sink, Value v) {
  const Dim keys = steps.biased.size(3);
  Shape column = steps.biased.shape();
  column.back() = 1;
  const Value weights =
      softmax(concat({steps.biased, broadcast_to(cast(sink, steps.biased.dtype()), column)}, 3), {3});
  return cast(matmul(slice_exactly(weights, 3, 0, keys), widen(share_heads(v, column[1]))), v.dtype());
}

// In a first prompt, every row counts up from the very first position that is given.
Value given_positions(Value given, Value is_prompt, const Dim& length) {
  given = cast(given, DType::Int64);
  const Value first = slice_exactly(reshape(given, {given.count()}), 0, 0, 1);
  return select(is_prompt, first + iota(given.graph(), {1, length}, 1), given);
}

// Qwen3 and Gemma 3 normalise each head of the queries and the keys.
void normalise_heads(const Call& call, std::vector<Value>& parts) {
  for (size_t i = 0; i < 2 && call.optional_input(14); ++i) {
    const double epsilon =
        call.real(i == 0 ? "q_norm_epsilon" : "k_norm_epsilon", call.real("qk_norm_epsilon", 1e-6F));
    parts[i] = normalise(Op::RmsNorm, parts[i], {3}, epsilon) * call.input(14 + i);
  }
}

// `key` and `query` are positions, and `ends` counts each row's tokens.
Value attend_grouped(const Call& call, Value q, Value k, Value v, Value key, Value query, Value ends) {
  Value is_seen = less(key, ends);
  if (call.flag("causal", true)) is_seen = binary(Function::And, is_seen, less_equal(key, query));
  if (const int64_t window = call.integer("local_window_size", -1); window >= 0)
    is_seen = binary(Function::And, is_seen, less(query - key, size_scalar(call.graph(), window)));
  const AttentionSteps steps =
      attend(q, k, v, hide_keys(call.optional_input(10), is_seen),
             {.scale = scale_of(call, q), .zero_masked_rows = true, .cap = call.real("softcap", 0)}, is_seen);
  Value sink = call.integer("smooth_softmax", 0) == 1 ? scalar_like(v, 0) : Value();
  if (call.optional_input(11)) sink = reshape(call.input(11), {q.size(1), 1, 1});
  return merge_heads(sink ? attend_with_sink(steps, sink, v) : steps.result);
}

std::vector<Value> attend_in_window(const Call& call, const std::vector<Value>& parts, Value kept,
                                    Value query, Value ends) {
  refuse_inputs(call, 10, 11, "a bias over a sliding window's cache");
  const Value k = after_past(call.input(3), with_size(parts[1], 2, parts[0].size(2), "the key"));
  const Value v = after_past(call.input(4), parts[2]);
  const WindowedCache cache(call.input(3).size(2), call.integer("local_window_size", -1), parts[0].size(2),
                            kept, ends);
  return {attend_grouped(call, parts[0], k, v, cache.positions(), query, ends), cache.next(k), cache.next(v)};
}

std::vector<Value> group_query_attention(const Call& call) {
  refuse_inputs(call, 12, 14, "a quantized cache");
  refuse_inputs(call, 16, SIZE_MAX, "padded chunks");
  Graph& graph = call.graph();
  std::vector<Value> parts = grouped_projections(call);
  const Dim length = parts[0].size(2);
  const Dim total = only(symbolic_contents(call.input(6)), "total_sequence_length");
  const Value ends = per_row(call.input(5)) + 1.0;
  // The rows of a first prompt all start at 0, however much padding follows them.
  const Value is_prompt = equal(size_scalar(graph, length), size_scalar(graph, total));
  const Value kept = select(is_prompt, size_scalar(graph, 0), ends - size_scalar(graph, length));
  const Value query = kept + iota(graph, {length, 1}, 0);
  // A layer that borrows another's cache has no keys of its own: the past holds those of its queries already.
  const bool borrows = graph.assumptions().decide(same(parts[1].size(2), 0), false);
  parts[2] = with_size(parts[2], 2, parts[1].size(2), "the value");
  normalise_heads(call, parts);
  if (call.flag("do_rotary")) {
    const Value positions =
        call.optional_input(9) ? given_positions(call.input(9), is_prompt, length) : squeeze(query, {1, 3});
    for (int i = 0; i < (borrows ? 1 : 2); ++i) {
      parts[i] = rotate_pairs(parts[i], take(call.input(7), positions, 0), take(call.input(8), positions, 0),
                              call.flag("rotary_interleaved"));
    }
  }
  if (call.flag("sliding_window_cache")) return attend_in_window(call, parts, kept, query, ends);
  const Value past = call.optional_input(3);
  if (past && !borrows) {
    graph.assumptions().require(same(parts[1].size(2), length), [&] {
      return text("after a past, {} queries need as many new keys or none, but have {}", length,
                  parts[1].size(2));
    });
  }
  if (past) {
    graph.assumptions().require(at_most(total, past.size(2) + parts[1].size(2)), [&] {
      return text("total_sequence_length is {}, but there are {} past keys and {} new ones", total,
                  past.size(2), parts[1].size(2));
    });
  }
  const Dim capacity =
      past && !graph.assumptions().decide(at_most(past.size(2), total), true) ? past.size(2) : total;
  const Value k = updated_cache(past, parts[1], borrows ? ends : kept, capacity);
  const Value v = updated_cache(call.optional_input(4), parts[2], borrows ? ends : kept, capacity);
  return {attend_grouped(call, parts[0], slice_exactly(k, 2, 0, total), slice_exactly(v, 2, 0, total),
                         iota(graph, {total}, 0), query, ends),
          k, v};
}

Value rotary_embedding(const Call& call) {
  if (call.flag("is_packed_batching") || call.real("scale", 1) != 1) {
    fail(Fault::Unsupported, "packed batches and a scale are not supported");
  }
  const Value x = call.input(0);
  const Value table = call.input(2);
  if (x.rank() < 3 || table.rank() != 2) fail(Fault::Model, "cannot rotate {} by {}", x->type, table->type);
  // A single position is that of the first token.
  Value positions = call.input(1);
  if (positions.rank() < 2) positions = reshape(positions, {}) + iota(call.graph(), {1, x.size(-2)}, 1);
  const int64_t rotated = call.integer("rotary_embedding_dim", 0);
  const Dim pairs = rotated > 0 ? rotated / 2 : table.size(1);
  const Dim heads = rotated > 0 ? call.integer("num_heads", 0) : floor_div(x.size(2), pairs * 2);
  const auto angles = [&](size_t input) { return slice(take(call.input(input), positions, 0), 2, 0, pairs); };
  return rotate_input(call, heads, angles(2), angles(3));
}

}  // namespace

void add_attention(Ops& ops) {
  const auto with = [](std::vector<std::string_view> others) {
    others.insert(others.begin(), {"mask_filter_value", "num_heads", "scale", "unidirectional"});
    return others;
  };
  ops.add("Attention", floats,
          with({"do_rotary", "past_present_share_buffer", "qkv_hidden_sizes", "rotary_embedding_dim"}),
          attention_op);
  ops.add("QAttention", bytes, with({"do_rotary", "past_present_share_buffer", "qkv_hidden_sizes"}),
          quantized_attention);
  ops.add("MultiHeadAttention", floats, with({}), multi_head_attention);
  ops.add("GroupQueryAttention", floats,
          {"causal", "do_rotary", "k_norm_epsilon", "kv_num_heads", "local_window_size", "num_heads",
           "q_norm_epsilon", "qk_norm_epsilon", "rotary_interleaved", "scale", "sliding_window_cache",
           "smooth_softmax", "softcap"},
          group_query_attention);
  ops.add("RotaryEmbedding", floats,
          {"interleaved", "is_packed_batching", "num_heads", "rotary_embedding_dim", "scale"},
          rotary_embedding);
}

}  // namespace castiron::onnx::microsoft
