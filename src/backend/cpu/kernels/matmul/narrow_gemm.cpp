// GEMM by weights of up to four columns, as dot products. A panel of those would be nearly all padding.
//
// Tiles: eight rows by one column, with vectors along the depth.
// Pipeline: the rows stay in cache while the columns pass.
#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/kernels/blocking.hpp"
#include "backend/cpu/kernels/matmul/gemm.hpp"
#include "backend/cpu/kernels/matmul/row_kernels.hpp"
#include "backend/cpu/kernels/provider.hpp"
#include "backend/cpu/runtime/packed_weights.hpp"
#include "backend/geometry.hpp"

namespace castiron::cpu {
namespace {

constexpr int64_t most_columns = 4;
// Each dot product ends by summing a vector's lanes, which only a long one repays.
constexpr int64_t least_depth = 128;
constexpr int64_t tile_rows = 8;

class NarrowGemm : public PlannedStep {
 public:
  // The weights are [column][depth].
  NarrowGemm(const GemmProblem& problem, const Binding& binding, int threads)
      : epilogue_(problem.epilogue, binding),
        a_(problem.kernel.operands[0], binding),
        weights_(reinterpret_cast<const float*>(problem.panels.get())),
        blocking_({.rows = a_.shape[1],
                   .columns = epilogue_.columns(),
                   .column_multiple = most_columns,
                   .most_rows = 32 * tile_rows,
                   .most_columns = most_columns,
                   .extra_rows = 1,
                   .cycles_per_element = static_cast<double>(a_.shape[2]) / 8},
                  threads) {
    member_bytes = epilogue_.scratch_bytes() + blocking_.most_rows() * most_columns * float_bytes;
  }

  void run(const Frame& frame) const override {
    frame.team.for_each(blocking_.tasks(), [&](int64_t task, int member) {
      const Region part = blocking_.block(task);
      const int64_t depth = a_.shape[2];
      auto* const sums = reinterpret_cast<float*>(frame.scratch_of(member) + epilogue_.scratch_bytes());
      for (int64_t row = 0; row < part.rows; row += tile_rows) {
        const int64_t rows = std::min(tile_rows, part.rows - row);
        const float* a = a_.in(frame) + (part.row + row) * a_.strides[1];
        for (int64_t column = 0; column < part.columns; ++column) {
          std::array<float, tile_rows> dots{};
          kernels_.dot_rows(weights_ + column * depth, a, a_.strides[1], rows, depth, dots.data());
          for (int64_t i = 0; i < rows; ++i) sums[(row + i) * part.columns + column] = dots[i];
        }
      }
      epilogue_.apply(part, sums, part.columns, frame, member);
    });
  }

 private:
  const RowKernels& kernels_ = row_kernels();
  PlannedEpilogue epilogue_;
  BoundView a_;
  const float* weights_;
  Blocking blocking_;
};

class NarrowGemmStep : public Step {
 public:
  NarrowGemmStep(const Kernel& kernel, const Setting& setting) : problem_{kernel, EpilogueProgram(kernel)} {
    View columns = kernel.operands[1];
    std::swap(columns.shape[1], columns.shape[2]);
    std::swap(columns.strides[1], columns.strides[2]);
    problem_.panels =
        pack_constant(setting.weights, setting.program.buffers[columns.buffer].constant,
                      text("columns {} {} {}", columns.offset, columns.shape, columns.strides),
                      columns.shape[1].constant() * columns.shape[2].constant() * float_bytes,
                      [columns](const Tensor& values, std::byte* to) { copy_view(columns, values, to); });
  }

  bool has_packed(int operand) const override { return operand == 1; }

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    return std::make_unique<NarrowGemm>(problem_, binding, threads);
  }

 private:
  GemmProblem problem_;
};

}  // namespace

std::unique_ptr<Step> make_narrow_gemm(const Kernel& kernel, const Setting& setting) {
  const View& b = kernel.operands[1];
  if (kernel.anchor != Op::MatMul || !is_static_constant(b, setting.program) || b.shape[0] != 1 ||
      b.shape[1].constant() < least_depth || b.shape[2].constant() > most_columns)
    return nullptr;
  return std::make_unique<NarrowGemmStep>(kernel, setting);
}

}  // namespace castiron::cpu
