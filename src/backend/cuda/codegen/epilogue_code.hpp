#pragma once

#include <string>

#include "backend/cuda/codegen/code_writer.hpp"

namespace castiron::cuda {

// An epilogue as source for a hand-written kernel to follow. It defines `lanes`, and for that many
// neighbouring columns: fetch(), which loads the other operands into a Fetched, and finish(), which computes
// and stores. Both take a row, and a column counted in groups of lanes. A Fetched has a part that all rows
// share, so fetch() is also there as fetch_by_column() and fetch_by_row().
class EpilogueCode {
 public:
  EpilogueCode(const Loop& epilogue, int lanes);

  std::string source(bool wide_indices) const { return writer_.preamble(wide_indices) + functions_; }
  const ArgumentLayout& layout() const { return writer_.layout(); }
  int lanes() const { return writer_.width(); }

 private:
  CodeWriter writer_;
  std::string functions_;
};

}  // namespace castiron::cuda
