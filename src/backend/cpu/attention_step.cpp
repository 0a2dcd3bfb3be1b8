// Attention for one head at a time, in bands of queries whose scores stay in cache.
#include <algorithm>

#include "backend/cpu/step.hpp"
#include "backend/cpu/vector_kernels.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cpu {
namespace {

constexpr int64_t band = 24;

class PlannedAttention : public PlannedStep {
 public:
  PlannedAttention(const Kernel& kernel, const Binding& binding, int threads)
      : attending_(std::get<Attending>(kernel.attributes)),
        causal_offset_(attending_.causal_offset.evaluate(binding)),
        q_(kernel.operands[0], binding),
        k_(kernel.operands[1], binding),
        v_(kernel.operands[2], binding),
        result_(kernel.result, binding),
        keys_(k_.shape[2]),
        padded_keys_(round_up(keys_, vectors_.panel_width)) {
    if (kernel.operands.size() > 3) bias_.emplace(kernel.operands[3], binding);
    // Each part of a head packs its keys and values again, so heads are split only to occupy the threads.
    parts_ = std::min(ceil_quotient(threads, q_.shape[0] * q_.shape[1]), ceil_quotient(q_.shape[2], band));
    const int64_t floats =
        padded_keys_ * (q_.shape[3] + band + 1) + keys_ * round_up(v_.shape[3], vectors_.panel_width);
    member_bytes = floats * static_cast<int64_t>(sizeof(float));
  }

  void run(const Frame& frame) const override {
    frame.team.for_each(q_.shape[0] * q_.shape[1] * parts_, [&](int64_t task, int member) {
      const int64_t part = task % parts_;
      run_head(task / parts_, q_.shape[2] * part / parts_, q_.shape[2] * (part + 1) / parts_, frame,
               reinterpret_cast<float*>(frame.scratch_of(member)));
    });
  }

 private:
  float* row_of(const BoundView& view, int64_t head, int64_t row, const Frame& frame) const {
    const int64_t heads = q_.shape[1];
    return view.in(frame) + head / heads * view.strides[0] +
           head % heads / (heads / view.shape[1]) * view.strides[1] + row * view.strides[2];
  }

  void fill_bias(int64_t head, int64_t query, const Frame& frame, float* bias) const {
    const int64_t visible =
        attending_.causal ? std::clamp<int64_t>(query + causal_offset_ + 1, 0, keys_) : keys_;
    if (!bias_) {
      std::fill_n(bias, visible, 0.0F);
    } else if (const float* from = row_of(*bias_, head, query, frame); bias_->strides[3] == 1) {
      std::copy_n(from, visible, bias);
    } else {
      for (int64_t key = 0; key < visible; ++key) bias[key] = from[key * bias_->strides[3]];
    }
    std::fill(bias + visible, bias + padded_keys_, static_cast<float>(attending_.future_bias));
  }

  void run_head(int64_t head, int64_t first, int64_t end, const Frame& frame, float* scratch) const {
    const int64_t size = q_.shape[3];
    float* const bias = scratch;
    float* const scores = bias + padded_keys_;
    float* const key_panels = scores + band * padded_keys_;
    float* const value_panels = key_panels + size * padded_keys_;
    pack_panels(row_of(k_, head, 0, frame), size, keys_, 1, k_.strides[2], key_panels);
    pack_panels(row_of(v_, head, 0, frame), keys_, v_.shape[3], v_.strides[2], 1, value_panels);
    for (int64_t query = first; query < end; query += band) {
      const int64_t rows = std::min(band, end - query);
      vectors_.multiply({rows, padded_keys_, size, row_of(q_, head, query, frame), q_.strides[2], key_panels,
                         size * vectors_.panel_width, scores, padded_keys_});
      for (int64_t row = 0; row < rows; ++row) {
        fill_bias(head, query + row, frame, bias);
        const bool is_number =
            vectors_.softmax(scores + row * padded_keys_, bias, keys_, static_cast<float>(attending_.scale));
        if (!is_number && attending_.zero_masked_rows) std::fill_n(scores + row * padded_keys_, keys_, 0.0F);
      }
      vectors_.multiply({rows, v_.shape[3], keys_, scores, padded_keys_, value_panels,
                         keys_ * vectors_.panel_width, row_of(result_, head, query, frame),
                         result_.strides[2]});
    }
  }

  const VectorKernels& vectors_ = vector_kernels();
  const Attending& attending_;
  int64_t causal_offset_;
  BoundView q_;
  BoundView k_;
  BoundView v_;
  BoundView result_;
  std::optional<BoundView> bias_;
  int64_t keys_;
  int64_t padded_keys_;
  int64_t parts_;
};

class AttentionStep : public Step {
 public:
  explicit AttentionStep(const Kernel& kernel) : kernel_(kernel) {}

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    return std::make_unique<PlannedAttention>(kernel_, binding, threads);
  }

 private:
  const Kernel& kernel_;
};

}  // namespace

std::unique_ptr<Step> make_attention_step(const Kernel& kernel) {
  return std::make_unique<AttentionStep>(kernel);
}

}  // namespace castiron::cpu
