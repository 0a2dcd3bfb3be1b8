// A loop whose iterations are all the same kernels on the same shapes, as a recurrent layer's are. Nothing is
// looked up or allocated between them, and what is collected is written in its place.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "engine/variant_store.hpp"

namespace castiron {

class SteadyLoop {
 public:
  using Allocate = std::function<DatumPtr(DType, Extents)>;
  // `advance` is to be called with each iteration's number, and points the arrays at that iteration's.
  using Advance = std::function<void(int64_t)>;
  using Launch = std::function<void(std::span<const Array> inputs, std::span<const Array> outputs,
                                    const Advance& advance)>;

  // `stage` is the body's, matched for the arguments `first`. All must outlive this.
  SteadyLoop(const Match& stage, const std::vector<std::string>& parameters, const Data& first,
             const Iterations& iterations);

  bool is_steady() const;
  // Gives the last state, then the collections.
  Data run(const Allocate& allocate, const Launch& launch) const;

 private:
  bool keeps_its_shape(size_t state) const;
  bool is_collected(int output) const;

  const Match& stage_;
  const Data& first_;
  const Iterations& iterations_;
  std::span<const Export> results_;  // of the body
  std::vector<size_t> arguments_;    // for each of the stage's inputs
};

}  // namespace castiron
