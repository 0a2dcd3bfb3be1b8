#include "schedule/program.hpp"

#include <algorithm>
#include <array>

#include "support/text.hpp"

namespace castiron {

bool is_dense(const View& view) {
  Dim stride = 1;
  for (size_t axis = view.shape.size(); axis-- > 0; stride = stride * view.shape[axis]) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return false;
  }
  return view.offset == 0;
}

bool has_aligned_rows(const View& view, int64_t alignment) {
  const auto is_aligned = [&](const Dim& step) { return step.divisor() % alignment == 0; };
  return (view.strides.back() == 1 || view.shape.back() == 1) && is_aligned(view.offset) &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, is_aligned);
}

std::vector<int> Kernel::buffers_read() const {
  std::vector<int> buffers;
  for (const View& operand : operands) buffers.push_back(operand.buffer);
  for (const Instruction& instruction : loop.code) {
    if (instruction.kind == Instruction::Kind::Load) buffers.push_back(instruction.buffer);
  }
  return buffers;
}

std::vector<int> Kernel::buffers_written() const {
  std::vector<int> buffers = {loop.buffer};
  for (const auto& [position, view] : further_results) buffers.push_back(view.buffer);
  for (const Instruction& instruction : loop.code) {
    if (instruction.kind == Instruction::Kind::Store) buffers.push_back(instruction.buffer);
  }
  if (undo_log != Instruction::none) buffers.push_back(undo_log);
  return buffers;
}

std::string Kernel::kind() const {
  return anchor ? to_string(*anchor) : loop.reduces() ? "reduction" : "map";
}

std::string to_string(const Program& program) {
  static constexpr std::array kinds = {"input", "output", "constant", "temporary"};
  const auto buffer_text = [&](int id) {
    const Buffer& buffer = program.buffers[id];
    return text("b{} ({} {})", id, kinds[static_cast<int>(buffer.kind)], buffer.dtype);
  };
  std::string printed;
  for (size_t position = 0; position < program.kernels.size(); ++position) {
    const Kernel& kernel = program.kernels[position];
    std::vector<std::string> origins;
    for (const std::string& origin : kernel.origins) origins.push_back(quote(origin));
    printed += text("kernel {}: {} -> {}  # {}\n", position, kernel.kind(), buffer_text(kernel.loop.buffer),
                    join(origins));
    if (kernel.is_beside_previous) printed += "  runs beside the kernel before\n";
    for (const View& view : kernel.operands) {
      printed += text("  reads {} as {} from {} by {}\n", buffer_text(view.buffer), view.shape, view.offset,
                      view.strides);
    }
    for (const auto& [result, view] : kernel.further_results)
      printed += text("  writes result {} to {}\n", result, buffer_text(view.buffer));
    if (kernel.undo_log != Instruction::none)
      printed += text("  works in place, with its undo log in {}\n", buffer_text(kernel.undo_log));
    printed += to_string(kernel.loop);
  }
  return printed;
}

}  // namespace castiron
