// The host side of device/product.cuh.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/epilogue_code.hpp"
#include "backend/cuda/product_tiling.hpp"

namespace castiron::cuda {

// The copy engine reads weights in groups of this many rows, so they are uploaded with that much padding.
constexpr int64_t weight_row_group = 32;

class HopperProduct : public Step {
 public:
  // Whether the kernel can serve this MatMul or Conv, whose weights are laid out with the depth last.
  static bool suits(const Kernel& kernel, const Setting& setting);

  HopperProduct(const Kernel& kernel, int position, const Setting& setting);

  std::vector<std::string> sources() const override { return sources_; }
  // Best first, by a model of their cost. None if these sizes are beyond the copy engine.
  std::vector<Candidate> candidates(const Planner& planner) const override;

 private:
  struct Sizes;

  Sizes bind(const Binding& binding) const;
  std::string source(TileShape tile, bool wide_indices) const;
  Launch plan(const Planner& planner, const Sizes& sizes, const Tiling& tiling) const;

  const Kernel& kernel_;
  int position_;
  const Setting& setting_;
  EpilogueCode epilogue_;
  Dim rows_;
  int64_t depth_;
  ProductWork work_;  // but for its rows
  std::vector<TileShape> shapes_;
  std::vector<std::string> sources_;      // for each shape, kept so that planning a new size is quick
  int next_weights_ = Instruction::none;  // the buffer of the next product's
  bool is_between_products_ = false;
};

}  // namespace castiron::cuda
