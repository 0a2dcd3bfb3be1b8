#include <algorithm>

#include "backend/cuda/code_writer.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// As in device/attention.cuh.
struct Operand {
  Address data;
  int64_t batch_stride, head_stride, row_stride;
};

struct Attention {
  Operand operands[5];
  int64_t bias_key_stride;
  int heads, queries, keys, causal_offset;
  float scale, future_bias;
};

class AttentionStep : public Step {
 public:
  AttentionStep(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        attending_(std::get<Attending>(kernel.attributes)),
        architecture_(setting.architecture) {
    const int64_t head_size = kernel.operands[0].shape[3].constant();
    const int64_t value_size = kernel.operands[2].shape[3].constant();
    const int64_t widest = std::max(head_size, value_size);
    const bool on_tensor_cores =
        is_half(kernel.dtype) && head_size % 8 == 0 && value_size % 8 == 0 && widest <= 128;
    block_queries_ = on_tensor_cores ? 64 : 32;
    shared_bytes_ = on_tensor_cores ? (2 * round_up(widest, 16) + 16) * 64 * 5 : 0;
    const bool has_bias = kernel.operands.size() > 3;
    source_ = text(
        "#include \"scalar.cuh\"\nusing T = {};\nconstexpr int head_size = {}, value_size = {};\n"
        "constexpr bool has_bias = {}, bias_by_query = {}, causal = {}, zero_masked_rows = {};\n#include "
        "\"attention_{}.cuh\"\n",
        type_name(kernel.dtype), head_size, value_size, has_bias,
        has_bias && kernel.operands[3].strides[2] != 0, attending_.causal, attending_.zero_masked_rows,
        on_tensor_cores ? "tensor" : "plain");
  }

  std::vector<std::string> sources() const override { return {source_}; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    return {{"fused", [&] { return plan(planner); }}};
  }

 private:
  const View* view_of(size_t operand) const {
    return operand == 4                        ? &kernel_.result
           : operand < kernel_.operands.size() ? &kernel_.operands[operand]
                                               : nullptr;
  }

  Launch plan(const Planner& planner) const {
    const Binding& binding = planner.binding;
    const Extents shape = evaluate(kernel_.result.shape, binding);
    const int64_t keys = kernel_.operands[1].shape[2].evaluate(binding);
    Attention in{.heads = static_cast<int>(shape[1]),
                 .queries = static_cast<int>(shape[2]),
                 .keys = static_cast<int>(keys),
                 .causal_offset = static_cast<int>(
                     std::clamp(attending_.causal_offset.evaluate(binding), -shape[2], keys)),
                 .scale = static_cast<float>(attending_.scale),
                 .future_bias = static_cast<float>(attending_.future_bias)};
    for (size_t i = 0; i < 5; ++i) {
      const View* view = view_of(i);
      if (view == nullptr) continue;
      const Extents strides = evaluate(view->strides, binding);
      in.operands[i] = {
          static_cast<Address>(byte_offset(*view, i == 3 ? DType::Float32 : kernel_.dtype, binding)),
          strides[0], strides[1], strides[2]};
      if (i == 3) in.bias_key_stride = strides[3];
    }
    const Grid grid{planner.kernels.function(source_),
                    shape[0] * shape[1] * ceil_quotient(shape[2], block_queries_), 128, shared_bytes_};
    return {[=, this](const Frame& frame) {
      Attention placed = in;
      for (size_t i = 0; i < 5; ++i) {
        if (const View* view = view_of(i)) placed.operands[i].data += frame.buffers[view->buffer];
      }
      grid.launch(architecture_, frame.stream, {&placed});
    }};
  }

  const Kernel& kernel_;
  const Attending& attending_;
  int architecture_;
  int64_t block_queries_;
  int64_t shared_bytes_;
  std::string source_;
};

}  // namespace

std::unique_ptr<Step> make_attention_step(const Kernel& kernel, const Setting& setting) {
  return std::make_unique<AttentionStep>(kernel, setting);
}

}  // namespace castiron::cuda
