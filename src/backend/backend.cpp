#include "backend/backend.hpp"

#include <algorithm>

#include "support/arithmetic.hpp"

namespace castiron {

int64_t Array::byte_size() const { return checked_multiply(checked_product(shape), byte_width(dtype)); }

Tensor Backend::download(const Array& array, uintptr_t /*stream*/) {
  Tensor tensor(array.dtype, array.shape);
  std::copy_n(array.data, tensor.byte_size(), tensor.mutable_data());
  return tensor;
}

std::vector<KernelSummary> summarise(const Program& program) {
  std::vector<KernelSummary> summaries;
  for (const Kernel& kernel : program.kernels) summaries.push_back({kernel.kind(), kernel.origins});
  return summaries;
}

void fail_on_index(const std::vector<std::string>& origins, int64_t index, int64_t extent) {
  std::vector<std::string> nodes;
  for (const std::string& origin : origins) nodes.push_back(quote(origin));
  fail(Fault::Input,
       "index {} is out of range for an axis of size {}, in {} {}. Check the ids and indices among the "
       "inputs.",
       index, extent, nodes.size() == 1 ? "node" : "one of the nodes", join(nodes));
}

}  // namespace castiron
