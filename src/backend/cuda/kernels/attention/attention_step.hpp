// What the host sides of the flash attention kernels share.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "backend/cuda/kernels/attention/attention_params.hpp"
#include "backend/cuda/kernels/provider.hpp"

namespace castiron::cuda {

constexpr KernelContract attention_contract{KernelContract::Operands::Heads, KernelContract::Epilogue::Moves};

// Whether it is an Attention whose heads are no wider than that. With `for_tensor_cores`, they must be of
// 16-bit floats, in multiples of 8.
bool is_attention_within(const Node& node, int64_t widest, bool for_tensor_cores);

// The views of AttentionParams' operands, in its order. Those that are absent are null.
struct AttentionViews {
  explicit AttentionViews(const Kernel& kernel);

  std::array<const View*, 7> by_role{};
};

// An Attention kernel with its sizes bound.
struct BoundAttention {
  BoundAttention(const Kernel& attention, DType bias_dtype, const Binding& binding);

  // The parameters, with the addresses of one run.
  AttentionParams in(const Frame& frame) const;
  int64_t blocks(int64_t block_queries) const;

  const Kernel& kernel;
  AttentionViews views;
  int64_t batch;
  // Whether enough keys are hidden to be worth the pass of screen.cuh, which allows skipping them.
  bool skips_future = false;
  bool is_screened = false;  // for that, or for the tiles that a mask hides
  AttentionParams params;    // whose addresses are offsets into their buffers
};

// Puts the pass of screen.cuh before a kernel, where that is needed.
class AttentionStep : public Step {
 public:
  std::vector<std::string> sources() const final;
  std::vector<Candidate> candidates(const Planner& planner) const final;

 protected:
  AttentionStep(const Kernel& attention, const Setting& given);

  virtual std::vector<std::string> own_sources() const = 0;
  virtual std::vector<Candidate> own_candidates(const Planner& planner,
                                                const BoundAttention& bound) const = 0;

  // The source that every attention kernel starts with.
  std::string preamble() const;
  // For a kernel of 128 threads that takes nothing but the parameters.
  Launch plan_plainly(const Planner& planner, const BoundAttention& bound, const std::string& source,
                      int64_t block_queries, int64_t shared_bytes) const;

  const Kernel& kernel;
  const Setting& setting;
  const AttentionViews views;
  const int64_t head_size;
  const int64_t value_size;
  const bool has_tiles;
  DType bias_dtype = DType::Float32;
  // Null unless they differ from query to query.
  const View* bias_by_query = nullptr;
  const View* kept_by_query = nullptr;

 private:
  std::string screen_source() const;
};

}  // namespace castiron::cuda
