// MatMul and Conv: packs constant weights, and for each set of sizes picks GEMV, blocked GEMM or Winograd.
#include <algorithm>

#include "backend/cpu/kernels/matmul/gemm.hpp"
#include "backend/cpu/kernels/matmul/gemm_kernels.hpp"
#include "backend/cpu/kernels/matmul/panels.hpp"
#include "backend/cpu/kernels/provider.hpp"
#include "backend/cpu/runtime/packed_weights.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"
#include "support/mapped_pages.hpp"

namespace castiron::cpu {
namespace {

// `b` is [matrix][tap][row][column], where the taps and the rows together are the depth.
void pack_weights(const float* b, const Extents& shape, const Extents& strides, int threads, float* panels) {
  const int64_t width = gemm_kernels().panel_width;
  const int64_t depth = shape[1] * shape[2];
  const int64_t matrix_size = depth * round_up(shape[3], width);
  // A task fills about a huge page, so that threads do not wait for each other's page faults.
  const int64_t columns = round_up(ceil_quotient(shape[3], ceil_quotient(matrix_size, 1 << 19)), width);
  const int64_t parts = ceil_quotient(shape[3], columns);
  Team(threads).for_each(shape[0] * parts, [&](int64_t task, int /*member*/) {
    const int64_t matrix = task / parts;
    const int64_t first = task % parts * columns;
    const int64_t count = std::min(columns, shape[3] - first);
    const float* from = b + matrix * strides[0] + first * strides[3];
    float* to = panels + matrix * matrix_size + first * depth;
    // The taps of a filter may be interleaved, so they are all taken while its panel is in cache.
    const int64_t step = shape[1] > 1 ? width : count;
    for (int64_t column = 0; column < count; column += step) {
      for (int64_t tap = 0; tap < shape[1]; ++tap) {
        pack_panels({from + column * strides[3] + tap * strides[1], shape[2], std::min(step, count - column),
                     strides[2], strides[3]},
                    width, to + column * depth + tap * shape[2] * width, depth * width);
      }
    }
    if (strides[3] >= depth) release_mapped_pages(from, count * strides[3] * float_bytes);
  });
}

void pack_filters(const View& view, Tensor source, int64_t groups, int threads, float* panels) {
  const Extents shape = evaluate(view.shape, {});
  Extents strides = evaluate(view.strides, {});
  int64_t offset = view.offset.constant();
  if (shape[1] > 1 && shape[2] > 1 && strides[1] != shape[2] * strides[2]) {
    Tensor dense(source.dtype(), shape);
    copy_view(view, source, dense.mutable_data());
    source = dense;
    strides = dense_strides(shape);
    offset = 0;
  }
  const int64_t filters = shape[0] / groups;
  pack_weights(reinterpret_cast<const float*>(source.data()) + offset,
               {groups, shape[1] * shape[2], shape[3], filters},
               {filters * strides[0], strides[shape[2] > 1 ? 2 : 1], strides[3], strides[0]}, threads,
               panels);
}

class GemmStep : public Step {
 public:
  GemmStep(const Kernel& kernel, const Program& program, WeightStore& weights, int threads)
      : problem_{kernel, EpilogueProgram(kernel)} {
    const View& b = kernel.operands[1];
    if (!is_static_constant(b, program) || (kernel.anchor == Op::MatMul && b.shape[0] != 1)) return;
    const auto* window = std::get_if<Window>(&kernel.attributes);
    const bool is_conv = window != nullptr;
    const Extents shape = evaluate(b.shape, {});
    const int64_t groups = is_conv ? window->groups : 1;
    const int64_t columns = is_conv ? shape[0] : shape[2];
    const int64_t count =
        checked_product(shape) / columns * groups * round_up(columns / groups, gemm_kernels().panel_width);
    const int64_t gains = is_conv && suits_winograd(*window, shape) ? groups * shape[3] : 0;
    const auto pack = [=](const Tensor& values, std::byte* to) {
      auto* panels = reinterpret_cast<float*>(to);
      if (is_conv) {
        pack_filters(b, values, groups, threads, panels);
      } else {
        const Extents strides = evaluate(b.strides, {});
        pack_weights(reinterpret_cast<const float*>(values.data()) + b.offset.constant(),
                     {1, 1, shape[1], shape[2]}, {0, 0, strides[1], strides[2]}, threads, panels);
      }
      if (gains > 0) write_winograd_gains(panels, shape, groups, panels + count);
    };
    problem_.panels =
        pack_constant(weights, program.buffers[b.buffer].constant,
                      text("panels {} {} {} {} {}", b.offset, b.shape, b.strides, groups, gains),
                      (count + gains) * float_bytes, pack);
    if (gains > 0) problem_.gains = reinterpret_cast<const float*>(problem_.panels.get()) + count;
  }

  bool has_packed(int operand) const override { return operand == 1 && problem_.panels; }

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    if (problem_.kernel.anchor == Op::Conv)
      return plan_winograd(problem_, binding, threads, plan_blocked_gemm(problem_, binding, threads));
    if (auto by_rows = plan_gemv(problem_, binding, threads)) return by_rows;
    return plan_blocked_gemm(problem_, binding, threads).step;
  }

 private:
  GemmProblem problem_;
};

std::unique_ptr<Step> make(const Kernel& kernel, const Setting& setting) {
  if (auto rounded = make_bf16_gemm(kernel, setting)) return rounded;
  if (auto narrow = make_narrow_gemm(kernel, setting)) return narrow;
  return std::make_unique<GemmStep>(kernel, setting.program, setting.weights, setting.threads);
}

}  // namespace

const KernelProvider gemm{
    .contract = {KernelContract::Operands::Matrices, KernelContract::Epilogue::Full},
    .accepts = [](const Node& node) { return node.op == Op::MatMul && node.type.dtype == DType::Float32; },
    .make = make};

const KernelProvider implicit_gemm_conv{
    .contract = {KernelContract::Operands::Image, KernelContract::Epilogue::Full},
    .accepts = [](const Node& node) { return is_image_conv(node) && node.type.dtype == DType::Float32; },
    .make = make};

}  // namespace castiron::cpu
