#include "backend/cuda/kernels/matmul/weighted_gemm.hpp"

#include <algorithm>

#include "backend/geometry.hpp"

namespace castiron::cuda {

bool has_aligned_operands(const Kernel& kernel, const Setting& setting) {
  const Program& program = setting.program;
  if (!setting.options.uses_tensor_cores(kernel.dtype) ||
      (kernel.anchor != Op::MatMul && kernel.anchor != Op::Conv))
    return false;
  const View& a = kernel.operands[0];
  const View& b = kernel.operands[1];
  const auto is_aligned = [&](const Dim& size) {
    return size.divisor() % (16 / byte_width(kernel.dtype)) == 0;
  };
  if (kernel.anchor == Op::Conv)
    return std::get<Window>(kernel.attributes).groups == 1 && is_aligned(a.shape.back());
  if (a.shape[0] != 1 || !is_aligned(a.shape[2]) || !is_aligned(a.strides[1]) || !is_aligned(a.offset))
    return false;
  const Axes depth_last = {0, 2, 1};
  return is_static_constant(b, program) ||
         (static_extents(b.shape) && program.buffers[b.buffer].count.is_constant() &&
          is_dense({b.buffer, b.offset, permuted(b.shape, depth_last), permuted(b.strides, depth_last)}));
}

int epilogue_lanes(const Kernel& kernel) {
  const int64_t divisor = extent_of(kernel.loop.inner[0]).divisor();
  return divisor % 8 == 0 && kernel.operand_dtype != DType::Float32 ? 8 : divisor % 4 == 0 ? 4 : 1;
}

const Kernel* next_gemm(const Setting& setting, int position, bool (*suits)(const Kernel&, const Setting&)) {
  const auto later = std::span(setting.program.kernels).subspan(position + 1);
  const auto next = std::ranges::find_if(later, [&](const Kernel& other) { return suits(other, setting); });
  return next == later.end() ? nullptr : &*next;
}

int bytes_to_prefetch(const Kernel* next, const Program& program, int64_t blocks) {
  // A block takes on no more than it can issue quickly.
  constexpr int64_t most = int64_t{64} * 1024;
  if (next == nullptr) return 0;
  const Buffer& weights = program.buffers[next->operands[1].buffer];
  if (weights.kind == Buffer::Kind::Temporary) return 0;
  return static_cast<int>(std::min(weights.byte_size().constant() / blocks, most) / 16 * 16);
}

}  // namespace castiron::cuda
