#include "backend/cuda/kernels/matmul/library_step.hpp"

#include "backend/cuda/codegen/loop_step.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// The epilogue as a map over the sums that a library has left in the workspace.
Loop reading_workspace(Loop loop, DType dtype, int workspace) {
  loop.outer = loop.variables();
  loop.inner.clear();
  for (Instruction& instruction : loop.code) {
    if (instruction.kind != Instruction::Kind::Accumulator) continue;
    instruction = {.kind = Instruction::Kind::Load,
                   .dtype = dtype,
                   .buffer = workspace,
                   .index = flatten(loop.outer, extents_of(loop.outer))};
  }
  merge_variables(loop);
  return loop;
}

}  // namespace

// A library's ReLU is not used, since none promises to keep a NaN.
std::optional<LinearEpilogue> library_epilogue(const Kernel& kernel, bool adds) {
  LinearEpilogue linear = split_epilogue(kernel.loop, kernel.dtype);
  if (!linear.is_complete() || linear.relu || !linear.stores_densely(kernel.dtype) ||
      (!adds && (linear.bias || linear.residual)))
    return std::nullopt;
  return linear;
}

LibraryStep::LibraryStep(const Kernel& anchor, const Setting& given, bool adds, int position)
    : kernel(anchor),
      setting(given),
      whole_(library_epilogue(kernel, adds)),
      after_(make_loop_step(reading_workspace(kernel.loop, kernel.dtype, setting.workspace_buffer()),
                            position, setting)) {}

std::vector<std::string> LibraryStep::sources() const {
  return whole_ ? std::vector<std::string>() : after_->sources();
}

std::vector<Candidate> LibraryStep::candidates(const Planner& planner) const {
  std::vector<Candidate> all;
  if (whole_)
    all.push_back({"library", [&] {
                     return plan(planner, whole_->bias, whole_->residual, {kernel.loop.buffer, 0});
                   }});
  all.push_back({"library, then epilogue", [&] { return plan_in_two(planner); }});
  return all;
}

Launch LibraryStep::plan_in_two(const Planner& planner) const {
  const int64_t bytes = product(kernel.result.shape).evaluate(planner.binding) * byte_width(kernel.dtype);
  const Launch first =
      plan(planner, std::nullopt, std::nullopt, {setting.workspace_buffer(), round_up(bytes, 256)});
  if (!first.enqueue) return {};
  return {[first, second = after_->candidates(planner)[0].build()](const Frame& frame) {
            first.enqueue(frame);
            second.enqueue(frame);
          },
          first.workspace_bytes};
}

}  // namespace castiron::cuda
