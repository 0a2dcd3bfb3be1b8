// GEMM by cuBLASLt. That is column-major, so it is asked for the transpose: result' = b' a'.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/matmul/library_step.hpp"

namespace castiron::cuda {
namespace {

constexpr size_t scratch_limit = size_t{16} << 20;

template <class T>
void set(const Entry<Handle, int, const void*, size_t>& setter, const Owned& object, int attribute, T value) {
  setter(object.get(), attribute, &value, sizeof value);
}

Owned owned(Handle handle, const Entry<Handle>& destroy) {
  return {handle, [&destroy](Handle held) { destroy.status(held); }};
}

struct Matrix {
  int buffer = 0;
  int64_t offset = 0;  // in bytes
  Owned layout;

  Address in(const Frame& frame) const { return frame.buffers[buffer] + offset; }
  // A caller's buffers are known to be aligned to 16 bytes, and no more.
  uint32_t alignment() const { return 1U << std::countr_zero(static_cast<uint64_t>(offset) | 16); }
};

// A batch of matrices whose `columns` are contiguous runs of `rows`.
Owned make_layout(DType dtype, int64_t rows, int64_t columns, int64_t stride, int64_t batch,
                  int64_t batch_stride) {
  Handle handle = nullptr;
  blas().create_layout(&handle,
                       dtype == DType::Float32   ? CUDA_R_32F
                       : dtype == DType::Float64 ? CUDA_R_64F
                       : dtype == DType::Float16 ? CUDA_R_16F
                                                 : CUDA_R_16BF,
                       rows, columns, stride);
  Owned layout = owned(handle, blas().destroy_layout);
  set(blas().set_layout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  set(blas().set_layout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch > 1 ? batch_stride : 0);
  return layout;
}

Owned make_preference(DType dtype, const Matrix& a, const Matrix& b, const Matrix& addend) {
  Handle handle = nullptr;
  blas().create_preference(&handle);
  Owned preference = owned(handle, blas().destroy_preference);
  set(blas().set_preference, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch_limit);
  // Partial sums of a split depth stay in float32.
  if (is_half(dtype)) {
    set(blas().set_preference, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  set(blas().set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b.alignment());
  set(blas().set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a.alignment());
  set(blas().set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, addend.alignment());
  set(blas().set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t{16});
  return preference;
}

class CublasLtGemm : public LibraryStep {
 public:
  CublasLtGemm(const Kernel& anchor, const Setting& given, int position)
      : LibraryStep(anchor, given, anchor.dtype != DType::Float64, position) {}

 private:
  Launch plan(const Planner& planner, const std::optional<View>& bias, const std::optional<View>& residual,
              Destination destination) const override;
};

Launch CublasLtGemm::plan(const Planner& planner, const std::optional<View>& bias,
                          const std::optional<View>& residual, Destination destination) const {
  if (!planner.blas_handle) {
    planner.blas_handle = make_library_handle(planner.device, blas().create, blas().destroy);
  }
  const Binding& binding = planner.binding;
  const DType dtype = kernel.dtype;
  const Extents shape = evaluate(kernel.operands[0].shape, binding);
  const int64_t batch = shape[0];
  const int64_t m = shape[1];
  const int64_t k = shape[2];
  const int64_t n = kernel.operands[1].shape[2].evaluate(binding);
  if (std::max({batch, m, k, n}) > INT32_MAX) return {};
  const auto matrix = [&](const View& view, int64_t rows, int64_t columns, int64_t stride,
                          int64_t batch_stride) {
    return Matrix{view.buffer, byte_offset(view, dtype, binding),
                  make_layout(dtype, rows, columns, stride, batch, batch_stride)};
  };
  const Extents a_strides = evaluate(kernel.operands[0].strides, binding);
  const Extents b_strides = evaluate(kernel.operands[1].strides, binding);
  const bool depth_is_last = b_strides[1] == 1 && b_strides[2] >= k;
  const bool is_transposed = kernel.operands[0].strides[2] != 1 || a_strides[1] < k;
  const Matrix a = is_transposed ? matrix(kernel.operands[0], m, k, a_strides[2], a_strides[0])
                                 : matrix(kernel.operands[0], k, m, a_strides[1], a_strides[0]);
  const Matrix b = depth_is_last ? matrix(kernel.operands[1], k, n, b_strides[2], b_strides[0])
                                 : matrix(kernel.operands[1], n, k, b_strides[1], b_strides[0]);
  const Matrix result = matrix({destination.buffer}, n, m, n, m * n);
  const int64_t residual_stride = residual ? residual->strides[0].evaluate(binding) : n;
  const Matrix offsets = bias ? Matrix{bias->buffer, byte_offset(*bias, dtype, binding)} : Matrix();
  if (residual_stride < n || offsets.alignment() < 16) return {};
  const Matrix addend = residual ? matrix(*residual, n, m, residual_stride, m * residual_stride) : result;

  Handle handle = nullptr;
  const bool is_double = dtype == DType::Float64;
  blas().create_operation(&handle,
                          is_double ? CUBLAS_COMPUTE_64F
                          : dtype == DType::Float32 && setting.options.allow_tf32
                              ? CUBLAS_COMPUTE_32F_FAST_TF32
                              : CUBLAS_COMPUTE_32F,
                          is_double ? CUDA_R_64F : CUDA_R_32F);
  const Owned operation = owned(handle, blas().destroy_operation);
  if (depth_is_last) set(blas().set_operation, operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T});
  if (is_transposed) set(blas().set_operation, operation, CUBLASLT_MATMUL_DESC_TRANSB, int32_t{CUBLAS_OP_T});
  if (bias)
    set(blas().set_operation, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
  MatmulChoice choice{};
  int found = 0;
  const int status = blas().choose.status(planner.blas_handle.get(), handle, b.layout.get(), a.layout.get(),
                                          addend.layout.get(), result.layout.get(),
                                          make_preference(dtype, a, b, addend).get(), 1, &choice, &found);
  if (status != 0 || found == 0) return {};
  return {[=, library = planner.blas_handle, has_bias = bias.has_value(),
           has_residual = residual.has_value()](const Frame& frame) {
            const auto factor = [&](bool is_one) -> const void* {
              static constexpr float floats[] = {0, 1};
              static constexpr double doubles[] = {0, 1};
              return is_double ? static_cast<const void*>(&doubles[is_one ? 1 : 0]) : &floats[is_one ? 1 : 0];
            };
            if (has_bias)
              set(blas().set_operation, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, offsets.in(frame));
            blas().matmul(library.get(), operation.get(), factor(true), b.in(frame), b.layout.get(),
                          a.in(frame), a.layout.get(), factor(has_residual), addend.in(frame),
                          addend.layout.get(), result.in(frame), result.layout.get(), choice.algorithm,
                          frame.workspace() + destination.scratch_offset, choice.workspace_bytes,
                          frame.stream);
          },
          destination.scratch_offset + static_cast<int64_t>(choice.workspace_bytes)};
}

bool is_at_most(const Dim& size, int64_t limit) { return size.is_constant() && size.constant() <= limit; }

// Whether it is one row for each image, made from pooling it whole.
bool is_pooled(Value value, int depth = 12) {
  if (value.is(Op::Reduce))
    return value.input(0).rank() == 4 && value->get<ReduceAttributes>().axes.size() == 2;
  if (depth > 0 && value.is(Op::MatMul))
    return value.input(1).rank() == 2 && is_pooled(value.input(0), depth - 1);
  if (depth == 0 || !(is_pointwise(value->op) || value.is(Op::Reshape) || value.is(Op::Transpose)))
    return false;
  return std::ranges::any_of(value->inputs, [&](Value input) { return is_pooled(input, depth - 1); });
}

// Generated reductions do better where the depth is shallow and unaligned, unless the result is large, and
// for the small matmuls of squeeze-and-excite, where starting a kernel is all of the cost.
bool accepts(const Node& node, const DeviceModel& /*gpu*/) {
  if (node.op != Op::MatMul ||
      (widened(node.type.dtype) != DType::Float32 && node.type.dtype != DType::Float64))
    return false;
  const Dim& depth = node.inputs[0].size(-1);
  if (is_at_most(node.inputs[1].count(), 1 << 16) && is_pooled(node.inputs[0])) return false;
  const Value b = node.inputs[1];
  const bool has_wide_weights = b.rank() == 2 && !is_at_most(depth, 4) && !is_at_most(b.size(1), 63);
  const bool has_large_result =
      !is_at_most(depth, 8) && !is_at_most(node.inputs[0].size(-2), 15) && !is_at_most(b.size(-1), 15);
  return !is_at_most(depth, 32) || depth.constant() % 8 == 0 || has_wide_weights || has_large_result;
}

// As in a Gram matrix, or the keys and values of linear attention. A plain matrix of a fixed depth may be
// weights, for which our own GEMMs are worth a copy.
bool accepts_transposed(const Node& node, const DeviceModel& gpu) {
  if (!accepts(node, gpu)) return false;
  Value a = node.inputs[0];
  while (a.is(Op::Reshape)) a = a.input(0);
  const Value b = node.inputs[1];
  return a.is(Op::Transpose) && a->get<Axes>().back() != a.rank() - 1 && !is_constant(view_base(a)) &&
         !is_constant(view_base(b)) && (b.rank() > 2 || !b.size(0).is_constant());
}

std::unique_ptr<Step> make(const Kernel& kernel, const Setting& setting) {
  return make_cublaslt_gemm(kernel, setting, setting.position_of(kernel));
}

}  // namespace

std::unique_ptr<Step> make_cublaslt_gemm(const Kernel& kernel, const Setting& setting, int position) {
  return std::make_unique<CublasLtGemm>(kernel, setting, position);
}

const KernelProvider cublaslt_gemm{
    .contract = {KernelContract::Operands::Matrices, KernelContract::Epilogue::Full},
    .weights = {.order = WeightLayout::Order::DepthLast, .is_preference = true},
    .accepts = accepts,
    .make = make};

const KernelProvider cublaslt_transposed_gemm{
    .contract = {KernelContract::Operands::EitherOrder, KernelContract::Epilogue::Full},
    .accepts = accepts_transposed,
    .make = make};

}  // namespace castiron::cuda
