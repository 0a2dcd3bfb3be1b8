#include "backend/cuda/attention.hpp"

#include <algorithm>

#include "backend/cuda/code_writer.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

using Role = AttentionArguments::Role;

const View* view_of(const Kernel& kernel, size_t role) {
  return role == Role::Result            ? &kernel.result
         : role < kernel.operands.size() ? &kernel.operands[role]
                                         : nullptr;
}

// In a decoding step, the heads that share their keys and values can be the queries of one head, which then
// reads them once.
void fold_heads_into_queries(AttentionArguments& in, bool causal) {
  const uint32_t group = in.operands[Role::Keys].group;
  if (in.queries != 1 || group != in.operands[Role::Values].group ||
      in.operands[Role::Bias].head_stride != 0 || (causal && in.causal_offset < in.keys - 1)) {
    return;
  }
  in.queries = static_cast<int>(group);
  in.heads /= in.queries;
  in.operands[Role::Keys].group = in.operands[Role::Values].group = 1;
  for (const Role role : {Role::Queries, Role::Bias, Role::Result}) {
    in.operands[role].row_stride = in.operands[role].head_stride;
    in.operands[role].head_stride *= group;
  }
}

}  // namespace

BoundAttention::BoundAttention(const Kernel& attention, const Binding& binding)
    : kernel(attention), batch(kernel.result.shape[0].evaluate(binding)) {
  const auto& attending = std::get<Attending>(kernel.attributes);
  const int64_t heads = kernel.result.shape[1].evaluate(binding);
  const int64_t queries = kernel.result.shape[2].evaluate(binding);
  const int64_t keys = kernel.operands[1].shape[2].evaluate(binding);
  arguments = {.heads = static_cast<int>(heads),
               .queries = static_cast<int>(queries),
               .keys = static_cast<int>(keys),
               .causal_offset =
                   static_cast<int>(std::clamp(attending.causal_offset.evaluate(binding), -queries, keys)),
               .scale = static_cast<float>(attending.scale),
               .future_bias = static_cast<float>(attending.future_bias)};
  for (size_t role = 0; role < arguments.operands.size(); ++role) {
    const View* view = view_of(kernel, role);
    arguments.operands[role].group = 1;
    if (view == nullptr) continue;
    const Extents strides = evaluate(view->strides, binding);
    arguments.operands[role] = {
        static_cast<Address>(byte_offset(*view, role == Role::Bias ? DType::Float32 : kernel.dtype, binding)),
        strides[0], strides[1], strides[2], static_cast<uint32_t>(heads / view->shape[1].evaluate(binding))};
    if (role == Role::Bias) arguments.bias_key_stride = strides[3];
  }
  fold_heads_into_queries(arguments, attending.causal);
}

AttentionArguments BoundAttention::in(const Frame& frame) const {
  AttentionArguments placed = arguments;
  for (size_t role = 0; role < placed.operands.size(); ++role) {
    if (const View* view = view_of(kernel, role)) placed.operands[role].data += frame.buffers[view->buffer];
  }
  return placed;
}

int64_t BoundAttention::blocks(int64_t block_queries) const {
  return batch * arguments.heads * ceil_quotient(arguments.queries, block_queries);
}

std::string attention_preamble(const Kernel& kernel) {
  const auto& attending = std::get<Attending>(kernel.attributes);
  const View* bias = view_of(kernel, Role::Bias);
  return text(
      "#include \"scalar.cuh\"\nusing T = {};\nconstexpr int head_size = {}, value_size = {};\n"
      "constexpr bool has_bias = {}, bias_by_query = {}, causal = {}, zero_masked_rows = {};\n",
      type_name(kernel.dtype), kernel.operands[0].shape[3], kernel.operands[2].shape[3], bias != nullptr,
      bias != nullptr && bias->strides[2] != 0, attending.causal, attending.zero_masked_rows);
}

}  // namespace castiron::cuda
