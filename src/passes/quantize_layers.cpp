// Rounding weights is arithmetic in their recipes, so a refit quantizes the new ones.
#include <fnmatch.h>

#include <algorithm>

#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "builder/quantizers.hpp"
#include "ir/indexing.hpp"
#include "passes/packing.hpp"
#include "passes/quantization.hpp"
#include "passes/rewrite.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

using Mode = Quantization::Mode;
using Outcome = QuantizedLayers::Outcome;

// A weight of the source, as the transpose of a layer's operand.
struct Transposed {
  const Weight* weight;
  Axes order;
};

std::optional<Transposed> as_whole_weight(Value operand) {
  const Shape& shape = operand.shape();
  const Index variables = index_variables(shape);
  Index index = variables;
  Value base = operand;
  for (; is_view(base->op) && !is_intricate(index); base = base.input(0)) index = operand_index(*base, index);
  const Weight* weight = base.is(Op::Weight) ? same_bytes(*base->get<RecipePtr>()).weight.get() : nullptr;
  if (weight == nullptr || weight->dtype() != operand.dtype() || base.count() != operand.count())
    return std::nullopt;
  const Dim offset = flatten(index, base.shape());
  const Extents strides = evaluate(split_linear(offset, variables).strides, {});
  Axes order = axis_range(0, operand.rank());
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return strides[axis]; });
  if (flatten(permuted(variables, order), permuted(shape, order)) != offset) return std::nullopt;
  return Transposed{weight, order};
}

struct Layer {
  Value old;
  Value x;
  Value weights;  // with the outputs first
  RecipePtr recipe;
  std::optional<Transposed> source;

  bool is_conv() const { return old.is(Op::Conv); }
  int64_t depth() const { return weights.count().constant() / weights.size(0).constant(); }
  // Beside tensor cores, a smaller layer gains less than a pass that rounds its input costs.
  bool is_large() const { return depth() >= 2048 && weights.size(0).constant() >= 512; }
  // A weight keeps its name from one export of a model to the next, which a node may not.
  std::string key() const {
    const bool is_named = source && !source->weight->names().empty();
    return text("{}/{}{}", is_named ? source->weight->names().front() : old->origin, x.size(-1),
                is_conv() ? image_suffix : "");
  }
};

using InputKey = std::tuple<int, double, double, Extents, DType>;

InputKey key_of(Value x, const ActivationRange& range, DType dtype) {
  return {x->id, range.low, range.high, range.smoothing, dtype};
}

// Whether the kernel that computes a value can round it as well. Attention's cannot, however it is spelled.
bool can_be_rounded_in_passing(Value x) {
  while (is_view(x->op) || x.is(Op::Cast)) x = x.input(0);
  return !x->inputs.empty() && !x.is(Op::Attention) && !is_ordered(x->op) &&
         !(x.is(Op::MatMul) && x.input(1).rank() > 2);
}

// Whether tensor cores are quicker with its codes than with halves. A shallow layer only waits for memory.
bool gains_from_codes(const Layer& layer) {
  return layer.is_large() || (layer.depth() >= 256 && layer.weights.size(-1).constant() >= 32 &&
                              can_be_rounded_in_passing(layer.x));
}

class Quantizer {
 public:
  Quantizer(const Quantization& options, const Target* target, const RunRecipe& run_recipe,
            QuantizedLayers& layers)
      : options_(options), packer_(target), run_recipe_(run_recipe), layers_(layers) {}

  Value replace(Rewriter& rewriter, Value old) {
    if ((!old.is(Op::MatMul) && !old.is(Op::Conv)) || !is_float(old.dtype())) return {};
    const Value given = rewriter[old.input(1)];
    Layer layer{old, rewriter[old.input(0)], old.is(Op::Conv) ? given : move_axis(given, -1, 0)};
    layer.recipe = packer_.recipe_for(layer.weights);
    if (layer.recipe) layer.source = as_whole_weight(layer.weights);
    const std::string reason = reason_to_stay(layer);
    if (options_.calibrator) {
      if (reason.empty()) observed_.push_back({layer.key(), widen(layer.x)});
      return {};
    }
    if (reason.empty()) return quantized(rewriter, layer);
    layers_.note(old->origin, Outcome::Float, reason);
    return {};
  }

  void finish(Graph& graph) {
    for (const auto& [key, input] : observed_) graph.add_output(key, input);
    if (options_.calibrator) return;
    const Uses uses(graph);
    for (const Node& node : graph.nodes()) {
      if (node.op == Op::Weight && uses.is_live(Value(&node)) && !packer_.has_folded(*node.get<RecipePtr>()))
        ask_whole(*node.get<RecipePtr>());
    }
  }

 private:
  bool is_kept(const Layer& layer) const {
    std::vector<std::string> names = {layer.old->origin};
    for (const Weight* source : layer.recipe->sources)
      names.insert(names.end(), source->names().begin(), source->names().end());
    return std::ranges::any_of(options_.keep_float, [&](const std::string& glob) {
      return std::ranges::any_of(names, [&](const std::string& name) {
        return name == glob || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
      });
    });
  }

  bool rounds_activations() const { return options_.mode == Mode::Int8 || options_.mode == Mode::Fp8; }

  const ActivationRange* range_of(const Layer& layer) const {
    const auto found = options_.ranges.find(layer.key());
    if (!rounds_activations() || found == options_.ranges.end()) return nullptr;
    const Extents& smoothing = found->second.smoothing;
    const bool fits = smoothing.empty() || (!layer.is_conv() && std::ssize(smoothing) == layer.depth());
    return fits ? &found->second : nullptr;
  }

  // Empty if there is none.
  std::string reason_to_stay(const Layer& layer) const {
    if (!layer.recipe) return "its second operand is not a weight";
    if (!layer.is_conv() && layer.weights.rank() > 2) return "its weights are a batch of matrices";
    if (!std::ranges::all_of(layer.recipe->sources, is_float, &Weight::dtype)) return "it came quantized";
    if (is_kept(layer)) return "keep_float names it";
    if (layer.old.dtype() == DType::Float64) return "it is float64";
    if (layer.depth() < 8) return "its sums have fewer than 8 terms";
    if (!layer.is_conv()) return "";
    if (layer.old->get<Window>().groups > 1) return "it is a grouped or depthwise convolution";
    if (options_.mode == Mode::Int4Weights) return "convolutions have no 4-bit form";
    if (!rounds_activations() || options_.calibrator || range_of(layer) != nullptr) return "";
    return options_.ranges.empty() ? "a convolution needs calibration" : "calibration never reached it";
  }

  BlockAttributes blocks_for(const Layer& layer) const {
    const int64_t whole = round_up(layer.depth(), 8);
    if (options_.mode == Mode::Int4Weights) return {DType::UInt4, std::min(options_.group_size, whole), true};
    const bool is_float8 = options_.mode == Mode::Fp8 || options_.mode == Mode::Fp8Weights;
    return {is_float8 ? DType::Float8E4M3FN : DType::UInt8, whole};
  }

  Value quantized(Rewriter& rewriter, const Layer& layer) {
    const ActivationRange* range = range_of(layer);
    const Value matrix = reshape(widen(layer.weights), {layer.weights.size(0), layer.depth()});
    if (rounds_activations() && layer.depth() <= deepest_integer_sum) {
      const Value product = packer_.has_tensor_cores()    ? scaled_product(layer, matrix, range)
                            : options_.mode == Mode::Int8 ? integer_product(layer, matrix, range)
                                                          : Value();
      if (product) return product;
    }
    RoundedWeights rounded = quantize_weights(matrix, blocks_for(layer));
    ask_packed(layer, rounded, {});
    const bool rounds_rows = rounds_activations() && !layer.is_conv() && layer.is_large() &&
                             packer_.rounds_rows(layer.x, matrix.shape());
    BlockAttributes& blocks = rounded.weights.blocks;
    blocks.may_round |= rounds_rows;
    const std::string format = blocks.codes == DType::UInt4
                                   ? text("int4 weights in groups of {}", blocks.size)
                               : blocks.codes == DType::UInt8 ? "int8 weights"
                                                              : "fp8 weights";
    const Value product = layer.is_conv() ? Value() : matmul_by(layer.x, rounded);
    const bool gains = product && (!rounds_activations() || rounds_rows || packer_.is_never_slower(product));
    const Value packed = gains ? packer_.with_kernel(product) : Value();
    layers_.note(layer.old->origin,
                 !packed       ? Outcome::Expanded
                 : rounds_rows ? Outcome::Rounded
                               : Outcome::Packed,
                 packed && rounds_rows ? format + ", and activations may be rounded" : format);
    if (product) return packed ? packed : packer_.expanded(product);
    const Value filters = reshape(expand(rounded.weights, layer.depth()), layer.weights.shape());
    return rewriter.copy(layer.old, {layer.x, packer_.folded(cast(filters, layer.x.dtype()))});
  }

  // Beside tensor cores a few rows wait only for memory, so the fewest bytes are quickest.
  Value matmul_by(Value x, const RoundedWeights& rounded) const {
    const BlockWeights& weights = rounded.weights;
    return rounded.low && packer_.has_tensor_cores()
               ? quantized_matmul(x, weights.blocks, weights.codes, rounded.low, rounded.high)
               : quantized_matmul(x, weights);
  }

  RoundedWeights smoothed_weights(const Layer& layer, Value matrix, const Extents& smoothing) const {
    return quantize_weights(smoothing.empty() ? matrix : matrix * powers_of_two(matrix.graph(), smoothing, 1),
                            blocks_for(layer));
  }

  static Value codes_in_shape(const Layer& layer, const RoundedWeights& rounded) {
    return reshape(slice_exactly(rounded.weights.codes, 1, 0, layer.depth()), layer.weights.shape());
  }

  // No value unless that is quicker than the float layer.
  Value scaled_product(const Layer& layer, Value matrix, const ActivationRange* range) {
    if (range == nullptr || !gains_from_codes(layer)) return {};
    const bool is_float8 = options_.mode == Mode::Fp8;
    const Extents smoothing = is_float8 ? Extents() : range->smoothing;
    const RoundedWeights rounded = smoothed_weights(layer, matrix, smoothing);
    // Padding is zeros, so a convolution's codes have no zero point.
    const DType dtype = is_float8                           ? DType::Float8E4M3FN
                        : layer.is_conv() && range->low < 0 ? DType::Int8
                                                            : DType::UInt8;
    const ScaledActivations& x = scaled_input(layer.x, *range, dtype);
    const Value zero_point = x.zero_point != 0 ? scalar_like(x.codes, x.zero_point) : Value();
    const Value codes = codes_in_shape(layer, rounded);
    const Value product =
        packer_.scaled(layer.old, {x.codes, zero_point}, is_float8 ? codes : as_signed(codes),
                       reshape(rounded.weights.scales, {codes.size(0)}) * x.scale);
    if (!product) return {};
    ask_packed(layer, rounded, smoothing);
    layers_.note(layer.old->origin, Outcome::Rounded, describe_calibrated(smoothing));
    return product;
  }

  std::string describe_calibrated(const Extents& smoothing) const {
    return text("{}, calibrated{}", to_string(options_.mode), smoothing.empty() ? "" : " and smoothed");
  }

  // No value if the target has no kernel for it.
  Value integer_product(const Layer& layer, Value matrix, const ActivationRange* range) {
    const Extents smoothing = range != nullptr ? range->smoothing : Extents();
    const RoundedWeights rounded = smoothed_weights(layer, matrix, smoothing);
    const Codes weights{codes_in_shape(layer, rounded), scalar(matrix.graph(), DType::UInt8, 128)};
    const RoundedActivations x = rounded_input(layer.x, range);
    const Value sums = packer_.with_kernel(
        layer.is_conv() ? integer_conv(x.codes, weights, layer.old->get<Window>(), layer.old.shape())
                        : integer_matmul(x.codes, weights));
    if (!sums) return {};
    ask_packed(layer, rounded, smoothing);
    layers_.note(layer.old->origin, Outcome::Rounded,
                 range == nullptr ? "int8, with a range for each row" : describe_calibrated(smoothing));
    const Value scales = reshape(rounded.weights.scales, {layer.weights.size(0)});
    const Value real = cast(sums, DType::Float32);
    return cast(
        range != nullptr ? real * packer_.folded(scales * x.scale) : real * packer_.folded(scales) * x.scale,
        layer.old.dtype());
  }

  // Layers that read one value share its codes.
  RoundedActivations rounded_input(Value x, const ActivationRange* range) {
    if (range == nullptr) return quantize_rows(widen(x));
    const auto [entry, is_new] = rounded_inputs_.try_emplace(key_of(x, *range, DType::UInt8));
    if (is_new) entry->second = quantize_in_range(widen(x), *range);
    return entry->second;
  }

  const ScaledActivations& scaled_input(Value x, const ActivationRange& range, DType dtype) {
    const auto [entry, is_new] = scaled_inputs_.try_emplace(key_of(x, range, dtype));
    if (is_new) entry->second = scale_to_range(widen(x), range, dtype);
    return entry->second;
  }

  void ask_whole(const Recipe& recipe) {
    for (const Weight* source : recipe.sources) layers_.ask_whole(source);
  }

  void ask_packed(const Layer& layer, const RoundedWeights& rounded, const Extents& smoothing) {
    if (!layer.source) return ask_whole(*layer.recipe);
    const auto computed = [&](Value value) -> WeightPtr {
      if (!value) return nullptr;
      const RecipePtr recipe = packer_.recipe_for(value);
      return std::make_shared<Weight>(
          Weight::Memory{.array = {nullptr, value.dtype(), recipe->extents()},
                         .compute = [recipe, run = run_recipe_] { return run(*recipe); }});
    };
    layers_.ask_packed(layer.source->weight, {.blocks = rounded.weights.blocks,
                                              .shape = evaluate(layer.weights.shape(), {}),
                                              .order = layer.source->order,
                                              .smoothing = smoothing,
                                              .codes = computed(rounded.weights.codes),
                                              .low = computed(rounded.low),
                                              .high = computed(rounded.high)});
  }

  const Quantization& options_;
  Packer packer_;
  const RunRecipe& run_recipe_;
  QuantizedLayers& layers_;
  std::vector<NamedValue> observed_;
  std::map<InputKey, RoundedActivations> rounded_inputs_;
  std::map<InputKey, ScaledActivations> scaled_inputs_;
};

}  // namespace

GraphPtr quantize_layers(const Graph& graph, const Quantization& quantization, const Target* target,
                         const RunRecipe& run_recipe, QuantizedLayers& layers) {
  Quantizer quantizer(quantization, target, run_recipe, layers);
  GraphPtr result =
      rewrite(graph, [&](Rewriter& rewriter, Value old) { return quantizer.replace(rewriter, old); });
  quantizer.finish(*result);
  return result;
}

}  // namespace castiron
