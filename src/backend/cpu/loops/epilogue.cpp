#include "backend/cpu/loops/epilogue.hpp"

#include "backend/cpu/kernels/matmul/gemm_kernels.hpp"

namespace castiron::cpu {

PlannedEpilogue::PlannedEpilogue(const EpilogueProgram& program, const Binding& binding)
    : linear_(program.linear),
      rest_(program.rest, binding),
      is_direct_(linear_.is_complete() && linear_.stores_densely(DType::Float32)) {
  if (linear_.bias) bias_.emplace(*linear_.bias, binding);
  if (linear_.residual) residual_.emplace(*linear_.residual, binding);
}

Output PlannedEpilogue::output(const Region& region, const Frame& frame, float* sums, int64_t stride) const {
  Output output{.data = sums, .stride = stride, .relu = linear_.relu, .ceiling = linear_.ceiling};
  if (is_direct_) {
    output.stride = columns();
    output.data =
        reinterpret_cast<float*>(frame.buffers[linear_.rest.buffer]) + region.row * columns() + region.column;
  }
  if (bias_) output.bias = bias_->in(frame) + region.column;
  if (residual_) {
    output.residual_stride = residual_->strides[0];
    output.residual = residual_->in(frame) + region.row * output.residual_stride + region.column;
  }
  return output;
}

void PlannedEpilogue::complete(const Region& region, const Output& output, const Frame& frame,
                               int member) const {
  if (is_direct_) return;
  rest_.run(region, frame, frame.scratch_of(member),
            {reinterpret_cast<std::byte*>(output.data), output.stride, 1});
}

void PlannedEpilogue::apply(const Region& region, float* sums, int64_t stride, const Frame& frame,
                            int member) const {
  const Output to = output(region, frame, sums, stride);
  if (to.data != sums || bias_ || residual_ || to.relu)
    gemm_kernels().finish(sums, stride, region.rows, region.columns, to);
  complete(region, to, frame, member);
}

}  // namespace castiron::cpu
