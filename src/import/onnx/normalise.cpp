#include "import/onnx/normalise.hpp"

#include <algorithm>
#include <array>

#include "import/names.hpp"
#include "import/onnx/ml/labels.hpp"

namespace castiron::onnx {
namespace {

struct Default {
  std::string_view op;
  std::string_view attribute;
  std::variant<int64_t, std::string_view> value;
};

// Of com.microsoft, which stays at version 1 while its ops gain attributes.
constexpr Default defaults[] = {
    {"CausalConvWithState", "input_channel_offset", 0},
    {"CausalConvWithState", "input_channels", 0},
    {"CausalConvWithState", "ndim", 1},
    {"CausalConvWithState", "state_channels_last", -1},
    {"CausalConvWithState", "state_length", 0},
    {"CausalConvWithState", "state_update_capacity", 0},
    {"CausalConvWithState", "state_window", 0},
    {"GatedDeltaNet", "state_update_capacity", 0},
    {"GroupQueryAttention", "k_quant_type", "NONE"},
    {"GroupQueryAttention", "kv_cache_bit_width", 0},
    {"GroupQueryAttention", "qk_output", 0},
    {"GroupQueryAttention", "v_quant_type", "NONE"},
    {"LinearAttention", "state_window", 0},
    {"MRotaryEmbedding", "is_packed_batching", 0},
    {"MatMulNBits", "weight_prepacked", 0},
    {"QMoE", "quant_type", "int"},
};

void drop_defaults(SourceNode& node) {
  for (const auto& [op, attribute, value] : defaults) {
    const auto found = node.op == op ? node.attributes.find(attribute) : node.attributes.end();
    if (found == node.attributes.end()) continue;
    const auto* number = std::get_if<int64_t>(&found->second);
    const auto* word = std::get_if<std::string>(&found->second);
    using Value = decltype(Default::value);
    if ((number != nullptr && value == Value(*number)) || (word != nullptr && value == Value(*word)))
      node.attributes.erase(found);
  }
}

// Cast once took a type's name.
void number_type(SourceAttribute& type) {
  static constexpr std::array<std::string_view, 14> names = {
      "UNDEFINED", "FLOAT",  "UINT8", "INT8",    "UINT16", "INT16",  "INT32",
      "INT64",     "STRING", "BOOL",  "FLOAT16", "DOUBLE", "UINT32", "UINT64"};
  const auto* name = std::get_if<std::string>(&type);
  const auto* found = name == nullptr ? names.end() : std::ranges::find(names, *name);
  if (found != names.end()) type = int64_t{found - names.begin()};
}

void upgrade(SourceNode& node) {
  auto& attributes = node.attributes;
  const auto take_real = [&](const char* name) {
    const auto taken = attributes.extract(name);
    const double* real = taken ? std::get_if<double>(&taken.mapped()) : nullptr;
    return real != nullptr ? *real : 1.0;
  };
  for (const char* hint : {"broadcast", "consumed_inputs", "is_test", "output_sequence"})
    attributes.erase(hint);
  if (node.op == "Cast" && attributes.contains("to")) number_type(attributes["to"]);
  if (node.op == "Concat" && node.version < 4) attributes.try_emplace("axis", int64_t{1});
  if (node.op == "Selu" && node.version < 6) {
    attributes.try_emplace("alpha", double{1.6732F});
    attributes.try_emplace("gamma", double{1.0507F});
  }
  if (auto paddings = attributes.extract("paddings")) attributes["pads"] = std::move(paddings.mapped());
  if (node.op == "Upsample" && !attributes.contains("scales"))
    attributes["scales"] = std::vector{1.0, 1.0, take_real("height_scale"), take_real("width_scale")};
}

}  // namespace

void normalise_attributes(SourceNode& node) {
  if (node.dialect == "com.microsoft") drop_defaults(node);
  if (node.dialect == "onnx" && node.version < 7) upgrade(node);
}

SourceNode placeholder_for(const std::string& name, const std::string& kind) {
  return {.dialect = "onnx", .op = kind, .version = 1, .name = name, .outputs = {name}};
}

void refuse_uses_of_labels(SourceGraph& graph, bool is_model) {
  const auto labelled = ml::labelled_values(graph);
  if (labelled.empty()) return;
  std::map<std::string, SourceNode> placeholders;
  for (SourceNode& node : graph.nodes) {
    std::vector<std::string> names = node.op == "Identity" ? std::vector<std::string>() : names_read(node);
    if (!is_model) names.insert(names.end(), node.outputs.begin(), node.outputs.end());
    for (const std::string& name : names) {
      const auto found = labelled.find(name);
      if (found == labelled.end()) continue;
      const std::string& own = node.inputs.emplace_back(name + " as an operand");
      placeholders[own] = placeholder_for(own, found->second.are_keys ? "map" : "string tensor");
    }
  }
  for (auto& [name, placeholder] : placeholders) graph.nodes.push_back(std::move(placeholder));
  sort_nodes(graph);
}

}  // namespace castiron::onnx
