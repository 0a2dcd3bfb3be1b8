// MatMul, and Conv as the GEMM of its windows with its filters: the step, and the ways to run it.
#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/loops/epilogue.hpp"
#include "backend/cpu/runtime/step.hpp"

namespace castiron::cpu {

struct GemmProblem {
  const Kernel& kernel;
  EpilogueProgram epilogue;
  // If b is a weight: [matrix][panel][depth][panel_width]. A convolution has a matrix for each group.
  // The narrow GEMM has [column][depth] instead.
  std::shared_ptr<std::byte> panels;
  // Null unless Winograd's method applies: how much each input channel weighs in the filters. They follow the
  // panels.
  const float* gains = nullptr;
};

struct CostedStep {
  std::unique_ptr<PlannedStep> step;
  double cycles = 0;
};

// For a MatMul by weights, if the setting allows it and the host has AMX. Null for any other.
std::unique_ptr<Step> make_bf16_gemm(const Kernel& kernel, const Setting& setting);
// For a MatMul by deep weights of up to four columns. Null for any other.
std::unique_ptr<Step> make_narrow_gemm(const Kernel& kernel, const Setting& setting);

// Serves every GEMM.
CostedStep plan_blocked_gemm(const GemmProblem& problem, const Binding& binding, int threads);
// For a MatMul of up to four rows whose b is not packed, which it reads in place. Null for any other.
std::unique_ptr<PlannedStep> plan_gemv(const GemmProblem& problem, const Binding& binding, int threads);
// These are for a Conv whose filters, of this shape, are packed.
bool suits_winograd(const Window& window, const Extents& filters);
void write_winograd_gains(const float* panels, const Extents& filters, int64_t groups, float* gains);
// For a Conv. Gives `direct` back unless Winograd's method applies and is quicker.
std::unique_ptr<PlannedStep> plan_winograd(const GemmProblem& problem, const Binding& binding, int threads,
                                           CostedStep direct);

}  // namespace castiron::cpu
