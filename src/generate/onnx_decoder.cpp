#include "generate/onnx_decoder.hpp"

#include <cmath>
#include <map>

#include "builder/attention.hpp"
#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/scatter.hpp"
#include "generate/nodes.hpp"
#include "import/names.hpp"

namespace castiron::generate {
namespace {

constexpr std::string_view past_prefix = "past_key_values.";

// The cache that stands for each past, and the present that the model makes of it.
struct Past {
  std::string cache;
  std::string present;
};
using Pasts = std::map<std::string, Past>;

// From [span, batch, heads, size] to [batch, heads, span, size].
Value as_heads(Value cache) { return transpose(cache, {1, 2, 0, 3}); }

Value write_cache(Value cache, Value heads, Value position) {
  if (heads.rank() != 4)
    fail(Fault::Model, "expected new keys or values of rank 4, but found {}", heads->type);
  return scatter(cache, {iota(cache.graph(), {heads.size(2)}, 0) + position}, transpose(heads, {2, 0, 1, 3}));
}

// Its own lengths assume padding on the right, so it gets the mask and the positions instead.
// (query, key, value, cosines, sines, key cache, value cache, mask, position ids, position)
std::vector<Value> group_query_attention(const Call& call) {
  Graph& graph = call.graph();
  const auto heads = call.attribute<int64_t>("num_heads");
  const auto shared = call.attribute<int64_t>("kv_num_heads");
  std::vector<Value> parts =
      call.optional_input(1)
          ? std::vector{split_heads(call.input(0), heads), split_heads(call.input(1), shared),
                        split_heads(call.input(2), shared)}
          : split(split_heads(call.input(0), heads + 2 * shared), 1, {heads, shared, shared});
  for (int i = 0; i < 2 && call.flag("do_rotary"); ++i) {
    parts[i] = rotate_pairs(parts[i], take(call.input(3), call.input(8), 0),
                            take(call.input(4), call.input(8), 0), call.flag("rotary_interleaved"));
  }
  const Value position = call.input(9);
  const Value keys = write_cache(call.input(5), parts[1], position);
  const Value values = write_cache(call.input(6), parts[2], position);
  const Value key = iota(graph, {keys.size(0)}, 0);
  const Value query = iota(graph, {parts[0].size(2), 1}, 0) + position;
  Value is_seen =
      binary(Function::And, unsqueeze(transpose(call.input(7), {1, 0}), {1, 2}), less_equal(key, query));
  if (const int64_t window = call.integer("local_window_size", -1); window >= 0)
    is_seen = binary(Function::And, is_seen, less(query - key, size_scalar(graph, window)));
  double scale = call.real("scale", 0);
  if (scale == 0)
    scale = 1 / std::sqrt(static_cast<double>(graph.assumptions().specialise(parts[0].size(3))));
  // A query of padding sees no key. A finite bias keeps its row from being NaN.
  const Value bias = select(is_seen, scalar(graph, DType::Float32, 0), scalar(graph, DType::Float32, -1e30));
  const Value mixed = attend(parts[0], as_heads(keys), as_heads(values), bias,
                             {.scale = scale, .cap = call.real("softcap", 0)})
                          .result;
  return {merge_heads(mixed), keys, values};
}

// Whether it has only what group_query_attention computes.
bool is_plain(const SourceNode& attention) {
  const auto is_known = [](const auto& attribute) {
    const auto& [name, value] = attribute;
    const auto* number = std::get_if<int64_t>(&value);
    if (name == "smooth_softmax") return number != nullptr && *number != 1;
    if (name == "causal") return number != nullptr && *number == 1;
    return name == "num_heads" || name == "kv_num_heads" || name == "do_rotary" ||
           name == "rotary_interleaved" || name == "scale" || name == "softcap" ||
           name == "local_window_size";
  };
  const auto further = std::span(attention.inputs).subspan(std::min<size_t>(10, attention.inputs.size()));
  return std::ranges::all_of(attention.attributes, is_known) &&
         std::ranges::all_of(further, &std::string::empty);
}

void replace_attention(SourceNode& node, Pasts& pasts) {
  node.inputs.resize(std::max<size_t>(node.inputs.size(), 9));
  const std::vector<std::string>& in = node.inputs;
  if (!is_plain(node) || node.outputs.empty() || !pasts.contains(in[3]) || !pasts.contains(in[4]) ||
      in[3] == in[4]) {
    fail(Fault::Unsupported,
         "a generator cannot run node {}: a GroupQueryAttention must have a past of its own, and no sinks, "
         "bias, norms or quantized cache. Generate from the PyTorch model instead.",
         quote(node.name));
  }
  const std::string keys = pasts.extract(in[3]).mapped().cache;
  const std::string values = pasts.extract(in[4]).mapped().cache;
  SourceNode made = node_of(
      node.name, {in[0], in[1], in[2], in[7], in[8], keys, values, "mask", "position_ids", "position"},
      {node.outputs[0], "next." + keys, "next." + values}, group_query_attention);
  made.attributes = node.attributes;
  node = std::move(made);
}

bool appends_to_past(const SourceNode& node, const Pasts& pasts) {
  return node.op == "Concat" && node.inputs.size() == 2 && pasts.contains(node.inputs[0]) &&
         node.outputs == std::vector{pasts.at(node.inputs[0]).present};
}

void replace_concat(SourceNode& node, Pasts& pasts) {
  const Past past = pasts.extract(node.inputs[0]).mapped();
  node = node_of(node.name, {past.cache, node.inputs[1], "position"}, {"next." + past.cache, past.present},
                 [](const Call& call) {
                   const Value written = write_cache(call.input(0), call.input(1), call.input(2));
                   return std::vector{written, as_heads(written)};
                 });
}

// For a present that is made in any other way. The model copies its past, and the cache takes what is new.
SourceNode keep_present(const Past& past) {
  return node_of(past.present, {past.cache, past.present, "input_ids", "position"}, {"next." + past.cache},
                 [](const Call& call) {
                   const Value present = with_size(call.input(1), 2, call.input(0).size(0), "the present");
                   const Dim length = call.input(2).size(1);
                   return write_cache(call.input(0),
                                      slice_exactly(present, 2, present.size(2) - length, length),
                                      call.input(3));
                 });
}

SourceNode view_past(const std::string& name, const std::string& cache) {
  return node_of(name, {cache, "input_ids"}, {name}, [](const Call& call) {
    return as_heads(slice_exactly(call.input(0), 0, 0, call.input(0).size(0) - call.input(1).size(1)));
  });
}

SourcePort cache_port(const SourcePort& past, std::string name, std::optional<int64_t> head_size) {
  const std::vector<AxisSpec> axes = past.shape.value_or(std::vector<AxisSpec>());
  if (axes.size() != 4 || !axes[1].size || !(axes[3].size || head_size) || !past.dtype) {
    fail(Fault::Unsupported, "input {} must be [batch, heads, length, size], with fixed heads and size",
         quote(past.name));
  }
  return port_of(
      std::move(name), *past.dtype,
      {free_axis("span"), free_axis("batch"), axes[1], axes[3].size ? axes[3] : AxisSpec{head_size}});
}

void rename(SourceGraph& graph, const std::string& from, const std::string& to) {
  for (SourceNode& node : graph.nodes) {
    std::ranges::replace(node.inputs, from, to);
    std::ranges::replace(node.outputs, from, to);
  }
}

Value last_token(const Call& call) {
  const Value x = call.input(0);
  return x.rank() == 3 ? slice_exactly(x, 1, x.size(1) - 1, 1) : x;
}

// Only the last token's are wanted, so the head is computed for no others.
void keep_last_logits(SourceGraph& graph) {
  rename(graph, "logits", "onnx.logits");
  const auto head =
      std::ranges::find(graph.nodes, std::vector<std::string>{"onnx.logits"}, &SourceNode::outputs);
  if (head != graph.nodes.end() && head->op.starts_with("MatMul") && !head->inputs.empty()) {
    std::string hidden = std::exchange(head->inputs[0], "onnx.hidden");
    graph.nodes.insert(head, node_of("last_token", {std::move(hidden)}, {"onnx.hidden"}, last_token));
  }
  graph.nodes.push_back(node_of("logits", {"onnx.logits"}, {"logits"}, [](const Call& call) {
    const Value logits = last_token(call);
    return logits.rank() == 3 ? squeeze(logits, {1}) : logits;
  }));
  graph.outputs = {SourcePort{"logits"}};
}

}  // namespace

bool is_onnx_decoder(const SourceGraph& decoder) { return !has_port(decoder.inputs, "mask"); }

SourceGraph adapt_onnx_decoder(SourceGraph decoder, std::optional<int64_t> head_size) {
  std::vector<SourcePort> inputs;
  std::vector<SourceNode> first;
  Pasts pasts;
  for (const SourcePort& port : decoder.inputs) {
    const DType dtype = port.dtype.value_or(DType::Int64);
    if (port.name.starts_with(past_prefix)) {
      const std::string cache = text("cache.{}", inputs.size());
      inputs.push_back(cache_port(port, cache, head_size));
      pasts[port.name] = {cache, "present." + port.name.substr(past_prefix.size())};
      first.push_back(view_past(port.name, cache));
    } else if (port.name == "attention_mask") {
      first.push_back(node_of(port.name, {"mask"}, {port.name}, [dtype](const Call& call) {
        return cast(transpose(call.input(0), {1, 0}), dtype);
      }));
    } else if (port.name == "input_ids" || port.name == "position_ids") {
      rename(decoder, port.name, "onnx." + port.name);
      first.push_back(node_of(port.name, {port.name}, {"onnx." + port.name},
                              [dtype](const Call& call) { return cast(call.input(0), dtype); }));
    } else {
      fail(Fault::Unsupported,
           "the ONNX model takes {}, but a generator gives only input_ids, attention_mask, position_ids and "
           "past_key_values. Export it for the task text-generation-with-past, or use the PyTorch model.",
           quote(port.name));
    }
  }
  if (pasts.empty() || !has_port(decoder.inputs, "attention_mask") || !has_port(decoder.outputs, "logits")) {
    fail(Fault::Unsupported,
         "the ONNX model must take past_key_values and attention_mask, and give logits. Export it for the "
         "task "
         "text-generation-with-past.");
  }
  bool is_fused = false;
  for (SourceNode& node : decoder.nodes) {
    if (node.op == "GroupQueryAttention") {
      replace_attention(node, pasts);
      is_fused = true;
    } else if (appends_to_past(node, pasts)) {
      replace_concat(node, pasts);
    }
  }
  for (const auto& [name, past] : pasts) decoder.nodes.push_back(keep_present(past));
  decoder.nodes.insert(decoder.nodes.begin(), first.begin(), first.end());
  keep_last_logits(decoder);
  for (const SourcePort& cache : inputs) decoder.outputs.push_back({"next." + cache.name});
  prune(decoder);
  // A graph that still asks about the mask or a past takes the new tokens to end the span.
  const LastReads reads = last_reads(decoder);
  const auto is_read = [&](const SourcePort& port) {
    return (port.name == "attention_mask" || port.name.starts_with(past_prefix)) && reads.contains(port.name);
  };
  if (is_fused && std::ranges::none_of(decoder.inputs, is_read)) inputs.push_back({"position"});
  decoder.inputs = std::move(inputs);
  return decoder;
}

}  // namespace castiron::generate
