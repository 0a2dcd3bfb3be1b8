// Mixtures of experts.
#include <cmath>

#include "builder/gather.hpp"
#include "builder/movement.hpp"
#include "builder/reduction.hpp"
#include "builder/sort.hpp"
#include "import/onnx/microsoft/converters.hpp"
#include "import/onnx/packing.hpp"
#include "import/onnx/routing.hpp"

namespace castiron::onnx::microsoft {
namespace {

enum class Activation : uint8_t { Relu, Gelu, Silu, Identity, SquaredRelu, Swiglu, Geglu };

// The weights are [experts, outputs, features].
struct Layer {
  Value weights;
  Value bias;
};

// Gives layer 1, 2 or 3 for so many features, or one with no weights if there is none.
using Layers = std::function<Layer(int number, const Dim& features)>;

// The gate is clamped from above, before or after it is activated, and the linear half from both sides.
Value swiglu(const Call& call, Value gate, Value linear, std::optional<double> limit) {
  const auto capped = [&](Value x) { return limit ? minimum(x, scalar_like(x, *limit)) : x; };
  const auto swish = [&](Value x) {
    return x * unary(Function::Sigmoid, x * call.real("activation_alpha", 1));
  };
  const Value opened = call.flag("swiglu_limit_after_activation") ? capped(swish(gate)) : swish(capped(gate));
  return opened * ((limit ? clamp(linear, -*limit, *limit) : linear) + call.real("activation_beta", 0));
}

// `linear` is the third layer's result, or no value.
Value activated(const Call& call, Value x, Value linear) {
  using enum Activation;
  const auto kind = call.choice<Activation>("activation_type", {{"relu", Relu},
                                                                {"gelu", Gelu},
                                                                {"silu", Silu},
                                                                {"identity", Identity},
                                                                {"relu2", SquaredRelu},
                                                                {"swiglu", Swiglu},
                                                                {"geglu", Geglu}});
  if (kind >= Swiglu && !linear) {
    const Dim half = floor_div(x.size(1), 2);
    const bool interleaves = call.integer("swiglu_fusion", 0) != 2;
    x = with_size(x, 1, half * 2, "the gated projection");
    linear = slice_exactly(x, 1, interleaves ? 1 : half, half, interleaves ? 2 : 1);
    x = slice_exactly(x, 1, 0, half, interleaves ? 2 : 1);
  }
  if (kind == Swiglu) return swiglu(call, x, linear, call.optional_attribute<double>("swiglu_limit"));
  if (kind == Relu || kind == SquaredRelu) x = kind == Relu ? relu(x) : relu(x) * relu(x);
  if (kind == Gelu || kind == Geglu || kind == Silu)
    x = unary(kind == Silu ? Function::Silu : Function::GeluTanh, x);
  return linear ? x * linear : x;
}

// Phi-3.5-MoE's routing. Each of the two choices has its share of a softmax over the experts that are left
// and whose logits are near its own. The shares are never normalised.
Value sparse_mixer_shares(const Call& call, Value choices) {
  constexpr double nearness = 0.02;  // twice the jitter, which ONNX Runtime fixes
  if (choices.size(1) != 2)
    fail(Fault::Model, "'use_sparse_mixer' needs 'k' to be 2, but it is {}", choices.size(1));
  refuse_inputs(call, 14, 15, "shares besides the sparse mixer's");
  Graph& graph = call.graph();
  const Value logits = widen(call.input(1));
  const Value all = unsqueeze(logits, {1});
  const Value own = unsqueeze(take_along_axis(logits, choices, 1), {2});
  const Value is_far = less(maximum(unary(Function::Abs, all), own) * nearness, own - all);
  const Value first = unsqueeze(slice_exactly(choices, 1, 0, 1), {2});
  const Value is_taken = binary(Function::And, equal(iota(graph, {logits.size(1)}, 0), first),
                                equal(iota(graph, {2, 1}, 0), size_scalar(graph, 1)));
  const Value odds =
      select(binary(Function::Or, is_far, is_taken), scalar_like(all, 0), unary(Function::Exp, all - own));
  return scalar_like(all, 1) / squeeze(sum(odds, {2}), {2});
}

// `shares` gives the weight of each of the chosen experts, from their positions.
Value mixture(const Call& call, const Layers& layers, const std::function<Value(Value)>& shares) {
  const Value x = call.input(0);
  const Value logits = call.input(1);
  if (x.rank() < 2 || logits.rank() != 2) fail(Fault::Model, "cannot route {} by {}", x->type, logits->type);
  const Value tokens = reshape(x, {logits.size(0), x.size(-1)});
  const Value choices = arg_sort(logits, 1, true, call.integer("k", 1));
  const Routing routing(choices, logits.size(1));
  const auto through = [&](Value rows, int number) {
    const auto [weights, bias] = layers(number, rows.size(1));
    return weights ? widen(routing.project(cast(rows, x.dtype()), transpose(weights, {0, 2, 1}), bias))
                   : Value();
  };
  const Value rows = routing.dispatch(tokens);
  const Value inner = activated(call, through(rows, 1), through(rows, 3));
  const Value results = routing.collect(through(inner, 2));
  const Value mix = call.flag("use_sparse_mixer") ? sparse_mixer_shares(call, choices) : shares(choices);
  return cast(reshape(sum(results * unsqueeze(mix, {2}), {1}), x.shape()), x.dtype());
}

Value normalised(Value shares) { return shares / sum(shares, {1}); }

// Old models state the weights' last two axes the other way round, for the same bytes.
Value as_rows(Value weights, const Dim& length) {
  return reshape_inferring(weights, {weights.size(0), -1, length});
}

Value moe(const Call& call) {
  const auto layers = [&](int number, const Dim& features) {
    const size_t input = 2 * static_cast<size_t>(number);
    if (number == 3 && !call.optional_input(input)) return Layer();
    return Layer{as_rows(call.input(input), features), call.optional_input(input + 1)};
  };
  return mixture(call, layers, [&](Value choices) {
    const Value shares = take_along_axis(softmax(widen(call.input(1)), {1}), choices, 1);
    return call.flag("normalize_routing_weights") ? normalised(shares) : shares;
  });
}

// By default, weights are in the layout of whichever provider runs the file. CUDA's, which is only for
// halves, is stated as [experts, features, packed outputs]. Nothing else gives it away, so with square
// matrices nothing does.
void refuse_cuda_layout(const Call& call, Value bytes, Value scales, const Dim& features) {
  const int64_t packing = call.integer("weights_prepacked", -1);
  if (packing > 0)
    fail(Fault::Unsupported, "'weights_prepacked' is {}. Export the model for the CPU.", packing);
  if (!call.graph().assumptions().decide(same(bytes.size(1), scales.size(1)), true)) {
    fail(Fault::Unsupported,
         "the weights {} have no row for each of the scales {}, so they may be packed for CUDA. Export the "
         "model for the CPU.",
         bytes.shape(), scales.shape());
  }
  const auto has_square_weights = [&](size_t input) {
    return call.input(input).rank() == 3 && call.input(input).size(1) == features;
  };
  if (packing != 0 && is_half(call.input(0).dtype()) && has_square_weights(2) && has_square_weights(5)) {
    fail(Fault::Unsupported,
         "the experts' matrices are all square, so they may be packed for CUDA. If they are not, set the "
         "node's 'weights_prepacked' to 0.");
  }
}

// A scale and a zero point serve a row, or a block of one.
Layer quantized_layer(const Call& call, int number, const Dim& features) {
  const size_t input = 3 * static_cast<size_t>(number) - 1;
  if (number == 3 && !call.optional_input(input)) return {};
  const int64_t bits =
      call.integer(text("fc{}_expert_weight_bits", number), call.integer("expert_weight_bits", 4));
  if (bits < 2 || bits > 8) fail(Fault::Unsupported, "weights of {} bits are not supported", bits);
  const Value bytes = call.input(input);
  if (bytes.rank() != 3) fail(Fault::Model, "expected a matrix for each expert, but found {}", bytes->type);
  const Value scales = cast(call.input(input + 1), DType::Float32);
  Assumptions& assumptions = call.graph().assumptions();
  refuse_cuda_layout(call, bytes, scales, features);
  const Value codes = unpack_fields(bytes, bits, features);
  const Dim blocks = scales.rank() == 3 ? scales.size(2) : 1;
  if (const int64_t block = call.integer("block_size", 0); block > 0 && blocks != 1) {
    assumptions.require(same(blocks * block, features),
                        [&] { return text("{} features are not {} blocks of {}", features, blocks, block); });
  }
  const Shape shape = {codes.size(0), codes.size(1), blocks, 1};
  Value zeros = scalar_like(scales, 1 << (bits - 1));
  if (const Value packed = call.optional_input(10 + number))
    zeros = reshape(unpack_fields(packed, bits, packed.rank() == 3 ? blocks : codes.size(1)), shape);
  const Value runs = reshape(codes, {shape[0], shape[1], blocks, floor_div(features, blocks)});
  const Value weights = (cast(runs, DType::Float32) - cast(zeros, DType::Float32)) * reshape(scales, shape);
  return {cast(reshape(weights, codes.shape()), call.input(0).dtype()), call.optional_input(input + 2)};
}

// On the CPU, ONNX Runtime always normalises the shares that it works out itself.
Value quantized_moe(const Call& call) {
  refuse_inputs(call, 15, SIZE_MAX, "weights of float types");
  return mixture(
      call, [&](int number, const Dim& features) { return quantized_layer(call, number, features); },
      [&](Value choices) {
        const Value given = call.optional_input(14);
        const Value shares = take_along_axis(widen(given ? given : call.input(1)), choices, 1);
        return !given                                   ? softmax(shares, {1})
               : call.flag("normalize_routing_weights") ? normalised(shares)
                                                        : shares;
      });
}

Value swiglu_op(const Call& call) {
  const Value x = widen(call.input(0));
  const Value up = call.optional_input(1);
  const std::vector<Value> halves =
      up ? std::vector{x, widen(up)}
         : split(x, normalise_axis(-1, x.rank()), Shape(2, floor_div(x.size(-1), 2)));
  const double limit = call.real("limit", 0);
  return cast(swiglu(call, halves[0], halves[1], limit > 0 ? std::optional(limit) : std::nullopt),
              call.input(0).dtype());
}

}  // namespace

// accuracy_level only permits less accuracy.
void add_experts(Ops& ops) {
  std::vector<std::string_view> attributes = {
      "activation_alpha",          "activation_beta", "activation_type", "k",
      "normalize_routing_weights", "swiglu_fusion",   "swiglu_limit",    "swiglu_limit_after_activation",
      "use_sparse_mixer"};
  ops.add("MoE", floats, attributes, moe);
  attributes.insert(attributes.end(),
                    {"accuracy_level", "block_size", "expert_weight_bits", "fc1_expert_weight_bits",
                     "fc2_expert_weight_bits", "fc3_expert_weight_bits", "weights_prepacked"});
  ops.add("QMoE", floats, attributes, quantized_moe);
  ops.add("SwiGLU", floats, {"activation_alpha", "activation_beta", "limit", "round_activation"}, swiglu_op);
}

}  // namespace castiron::onnx::microsoft
