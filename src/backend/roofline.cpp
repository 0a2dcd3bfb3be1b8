#include "backend/roofline.hpp"

#include <algorithm>
#include <map>

namespace castiron {
namespace {

using Kind = Instruction::Kind;

double value_of(const Dim& size, const Binding& binding) {
  return static_cast<double>(size.evaluate(binding));
}

// The scores that causality leaves, for one head.
double visible_scores(const Kernel& kernel, const Binding& binding) {
  const auto& attributes = std::get<AttentionAttributes>(kernel.attributes);
  const int64_t queries = kernel.result.shape[2].evaluate(binding);
  const int64_t keys = kernel.operands[1].shape[2].evaluate(binding);
  const int64_t offset = attributes.causal ? attributes.causal_offset.evaluate(binding) : keys;
  int64_t count = 0;
  for (int64_t query = 0; query < queries; ++query) count += std::clamp<int64_t>(query + offset + 1, 0, keys);
  return static_cast<double>(count);
}

double multiply_adds(const Kernel& kernel, const Binding& binding) {
  const Shape& result = kernel.result.shape;
  if (kernel.anchor == Op::MatMul || kernel.anchor == Op::IntegerMatMul ||
      kernel.anchor == Op::GroupedMatMul || (kernel.anchor && is_packed_matmul(*kernel.anchor)))
    return value_of(product(result) * kernel.operands[0].shape.back(), binding);
  if (kernel.anchor == Op::Conv || kernel.anchor == Op::IntegerConv || kernel.anchor == Op::ScaledConv)
    return value_of(product(result) * product(std::span(kernel.operands[1].shape).subspan(1)), binding);
  if (kernel.anchor != Op::Attention) return 0;
  return value_of(result[0] * result[1] * (kernel.operands[0].shape[3] + result[3]), binding) *
         visible_scores(kernel, binding);
}

// A function counts as one operation, and only where it must be computed afresh.
double loop_operations(const Loop& loop, const Binding& binding) {
  std::vector<double> counts(loop.code.size(), 1);
  for (const Dim& variable : loop.variables()) {
    const std::vector<bool> varies = varies_with(loop, {variable});
    for (size_t i = 0; i < counts.size(); ++i) {
      if (varies[i] || loop.code[i].kind == Kind::Reduce) counts[i] *= value_of(extent_of(variable), binding);
    }
  }
  double total = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    const Kind kind = loop.code[i].kind;
    if (kind == Kind::Unary || kind == Kind::Binary || kind == Kind::Select || kind == Kind::Reduce)
      total += counts[i];
  }
  return total;
}

// Each element that is touched counts once.
double least_bytes(const Program& program, const Kernel& kernel, const Binding& binding) {
  // In place, it reads the updates and the old rows, and writes the new rows and the log.
  if (kernel.undo_log != Instruction::none)
    return 4 * value_of(program.buffers[kernel.undo_log].byte_size(), binding);
  const double iterations = value_of(iteration_count(kernel.loop.variables()), binding);
  std::map<int, double> elements = {{kernel.loop.buffer, iterations}};
  for (const View& view : kernel.operands) {
    double count = 1;
    for (size_t axis = 0; axis < view.shape.size(); ++axis) {
      if (view.strides[axis] != 0) count *= value_of(view.shape[axis], binding);
    }
    elements[view.buffer] += count;
  }
  for (const Instruction& instruction : kernel.loop.code) {
    if (instruction.kind == Kind::Load || instruction.kind == Kind::Store)
      elements[instruction.buffer] = std::max(elements[instruction.buffer], iterations);
  }
  double total = 0;
  for (const auto& [id, count] : elements) {
    const Buffer& buffer = program.buffers[id];
    total += std::min(count, value_of(buffer.count, binding)) * static_cast<double>(byte_width(buffer.dtype));
  }
  return total;
}

}  // namespace

KernelTime beside_roofline(double seconds, const Program& program, const Kernel& kernel,
                           const Binding& binding, const Ceilings& ceilings) {
  const double products = 2 * multiply_adds(kernel, binding);
  const double others = loop_operations(kernel.loop, binding);
  const double bytes = least_bytes(program, kernel, binding);
  const bool multiplies_bytes = kernel.anchor && is_scaled_product(*kernel.anchor);
  const double matmul_rate = multiplies_bytes        ? 2 * ceilings.half_matmul_operations
                             : is_half(kernel.dtype) ? ceilings.half_matmul_operations
                                                     : ceilings.matmul_operations;
  return {seconds, products + others, bytes, std::max(products / matmul_rate, others / ceilings.operations),
          bytes / (bytes <= ceilings.cache_size ? ceilings.cached_bytes : ceilings.memory_bytes)};
}

}  // namespace castiron
