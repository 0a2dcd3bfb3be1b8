#include "backend/cuda/kernels/attention/attention_step.hpp"

#include <algorithm>
#include <array>

#include "backend/cuda/codegen/code_writer.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// In the order of the kernel's operands, then its result.
constexpr std::array roles = {&AttentionParams::q,     &AttentionParams::k,    &AttentionParams::v,
                              &AttentionParams::bias,  &AttentionParams::kept, &AttentionParams::tiles,
                              &AttentionParams::result};
constexpr size_t bias_role = 3;
constexpr size_t kept_role = 4;
constexpr size_t tiles_role = 5;

// Their sums stay in registers.
constexpr int64_t widest_values = 256;

// With fewer keys, too few can be skipped to pay for the pass of screen.cuh.
constexpr int64_t few_keys = 256;

// Whether keys in the future of a query weigh exactly nothing, so long as they and their values are usual
// numbers.
bool hides_future(const Kernel& kernel) {
  const auto& attributes = std::get<AttentionAttributes>(kernel.attributes);
  const double needed = attributes.future_replaces ? -1e4 : MaskTile::faint_bias(kernel.dtype);
  return attributes.causal && attributes.future_bias <= needed;
}

// In a decoding step, the heads that share their keys and values can be the queries of one head, which then
// reads them once.
void fold_heads_into_queries(AttentionParams& in, bool causal) {
  const uint32_t group = in.k.group;
  if (in.queries != 1 || group != in.v.group || in.bias.head_stride != 0 || in.kept.head_stride != 0 ||
      (causal && in.causal_offset < in.keys - 1)) {
    return;
  }
  in.queries = static_cast<int>(group);
  in.heads /= in.queries;
  in.k.group = in.v.group = 1;
  for (AttentionOperand* operand : {&in.q, &in.bias, &in.kept, &in.tiles, &in.result}) {
    operand->row_stride = operand->head_stride;
    operand->head_stride *= group;
  }
}

}  // namespace

bool is_attention_within(const Node& node, int64_t widest, bool for_tensor_cores) {
  const auto fits = [&](const Dim& size) {
    return size.is_constant() && size.constant() <= widest && (!for_tensor_cores || size.constant() % 8 == 0);
  };
  return node.op == Op::Attention && fits(node.inputs[0].size(3)) && fits(node.inputs[2].size(3)) &&
         node.inputs[2].size(3).constant() <= widest_values &&
         (is_half(node.type.dtype) || (!for_tensor_cores && node.type.dtype == DType::Float32));
}

AttentionViews::AttentionViews(const Kernel& kernel) {
  const std::vector<View>& operands = kernel.operands;
  const bool has_tiles = operands.size() > 4 && operands.back().shape != operands[bias_role].shape;
  for (size_t role = 0; role < operands.size() - (has_tiles ? 1 : 0); ++role) by_role[role] = &operands[role];
  if (has_tiles) by_role[tiles_role] = &operands.back();
  by_role.back() = &kernel.result;
}

BoundAttention::BoundAttention(const Kernel& attention, DType bias_dtype, const Binding& binding)
    : kernel(attention), views(kernel), batch(kernel.result.shape[0].evaluate(binding)) {
  const auto& attributes = std::get<AttentionAttributes>(kernel.attributes);
  const int64_t heads = kernel.result.shape[1].evaluate(binding);
  const int64_t queries = kernel.result.shape[2].evaluate(binding);
  const int64_t keys = kernel.operands[1].shape[2].evaluate(binding);
  params = {.heads = static_cast<int>(heads),
            .queries = static_cast<int>(queries),
            .keys = static_cast<int>(keys),
            .causal_offset =
                static_cast<int>(std::clamp(attributes.causal_offset.evaluate(binding), -queries, keys)),
            .scale = static_cast<float>(attributes.cap > 0 ? attributes.cap : attributes.scale),
            .future_bias = static_cast<float>(attributes.future_bias),
            .faint_bias = static_cast<float>(MaskTile::faint_bias(kernel.dtype)),
            .inner_scale = static_cast<float>(attributes.cap > 0 ? attributes.scale / attributes.cap : 1)};
  for (size_t role = 0; role < roles.size(); ++role) {
    const View* view = views.by_role[role];
    (params.*roles[role]).group = 1;
    if (view == nullptr) continue;
    const Extents strides = evaluate(view->strides, binding);
    const DType dtype = role == bias_role                         ? bias_dtype
                        : role == kept_role || role == tiles_role ? DType::Bool
                                                                  : kernel.dtype;
    (params.*roles[role]) = {static_cast<Address>(byte_offset(*view, dtype, binding)),
                             strides[0],
                             strides[1],
                             strides[2],
                             strides[3],
                             static_cast<uint32_t>(heads / view->shape[1].evaluate(binding))};
  }
  skips_future = hides_future(kernel) && keys - params.causal_offset > few_keys;
  is_screened = skips_future || (views.by_role[tiles_role] != nullptr && keys > few_keys);
  fold_heads_into_queries(params, attributes.causal);
}

AttentionParams BoundAttention::in(const Frame& frame) const {
  AttentionParams placed = params;
  for (size_t role = 0; role < roles.size(); ++role) {
    if (const View* view = views.by_role[role]) (placed.*roles[role]).data += frame.buffers[view->buffer];
  }
  if (is_screened) placed.unusual = frame.workspace();
  return placed;
}

int64_t BoundAttention::blocks(int64_t block_queries) const {
  return batch * params.heads * ceil_quotient(params.queries, block_queries);
}

std::string AttentionStep::preamble() const {
  const auto& attributes = std::get<AttentionAttributes>(kernel.attributes);
  return text(
      "#include \"backend/cuda/codegen/scalar.cuh\"\nusing T = {};\nusing Bias = {};\n"
      "constexpr int head_size = {}, value_size = {}, hidden_tile = {}, faint_tile = {}, plain_tile = {};\n"
      "constexpr bool has_bias = {}, bias_by_query = {}, has_kept = {}, kept_by_query = {}, has_tiles = {}, "
      "has_cap = {};\n"
      "constexpr bool causal = {}, future_replaces = {}, zero_masked_rows = {}, zero_nan_rows = {};\n",
      type_name(kernel.dtype), type_name(bias_dtype), head_size, value_size, int{MaskTile::Hidden},
      int{MaskTile::Faint}, int{MaskTile::Plain}, views.by_role[bias_role] != nullptr,
      bias_by_query != nullptr, views.by_role[kept_role] != nullptr, kept_by_query != nullptr, has_tiles,
      attributes.cap > 0, attributes.causal, attributes.future_replaces, attributes.zero_masked_rows,
      attributes.zero_nan_rows);
}

AttentionStep::AttentionStep(const Kernel& attention, const Setting& given)
    : kernel(attention),
      setting(given),
      views(kernel),
      head_size(kernel.operands[0].shape[3].constant()),
      value_size(kernel.operands[2].shape[3].constant()),
      has_tiles(views.by_role[tiles_role] != nullptr) {
  const View* bias = views.by_role[bias_role];
  const View* kept = views.by_role[kept_role];
  if (bias != nullptr && byte_width(setting.program.buffers[bias->buffer].dtype) == 2)
    bias_dtype = kernel.dtype;
  if (bias != nullptr && (bias->strides[2] != 0 || is_half(bias_dtype))) bias_by_query = bias;
  if (kept != nullptr && kept->strides[2] != 0) kept_by_query = kept;
}

std::string AttentionStep::screen_source() const {
  return preamble() + "#include \"backend/cuda/kernels/attention/screen.cuh\"\n";
}

std::vector<std::string> AttentionStep::sources() const {
  std::vector<std::string> all = own_sources();
  if (hides_future(kernel) || has_tiles) all.push_back(screen_source());
  return all;
}

std::vector<Candidate> AttentionStep::candidates(const Planner& planner) const {
  const BoundAttention bound(kernel, bias_dtype, planner.binding);
  std::vector<Candidate> all = own_candidates(planner, bound);
  if (!bound.is_screened) return all;
  const Grid screen{planner.kernels.function(screen_source()), AttentionParams::screen_blocks, 1024};
  for (Candidate& candidate : all) {
    candidate.build = [bound, screen, build = candidate.build] {
      return Launch{[bound, screen, attention = build()](const Frame& frame) {
                      const AttentionParams in = bound.in(frame);
                      const auto batch = static_cast<int>(bound.batch);
                      screen.launch(frame, {&in, &batch});
                      attention.enqueue(frame);
                    },
                    AttentionParams::screen_blocks};
    };
  }
  return all;
}

Launch AttentionStep::plan_plainly(const Planner& planner, const BoundAttention& bound,
                                   const std::string& source, int64_t block_queries,
                                   int64_t shared_bytes) const {
  const DeviceModel& gpu = setting.gpu;
  const int64_t blocks = bound.blocks(block_queries);
  const int64_t claimed =
      gpu.has_pdl && gpu.is_calibrated ? gpu.bytes_to_limit(ceil_quotient(blocks, gpu.multiprocessors)) : 0;
  const Grid grid{planner.kernels.function(source), blocks, 128, std::max(shared_bytes, claimed)};
  return {[=](const Frame& frame) {
    const AttentionParams in = bound.in(frame);
    grid.launch(frame, {&in});
  }};
}

}  // namespace castiron::cuda
