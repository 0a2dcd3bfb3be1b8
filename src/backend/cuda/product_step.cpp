// A MatMul or Conv: by our own kernel where it serves, else by a library with a generated kernel after it for
// whatever part of the epilogue the library does not do.
#include "backend/cuda/hopper_product.hpp"
#include "backend/cuda/library_products.hpp"
#include "backend/cuda/plain_product.hpp"
#include "schedule/linear_epilogue.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// The epilogue as a map over the sums that a library has left in the workspace.
Loop reading_workspace(Loop loop, DType dtype, int workspace) {
  loop.outer = loop.variables();
  loop.inner.clear();
  Shape extents;
  for (const Dim& variable : loop.outer) extents.push_back(extent_of(variable));
  for (Instruction& instruction : loop.code) {
    if (instruction.kind != Instruction::Kind::Accumulator) continue;
    instruction = {.kind = Instruction::Kind::Load,
                   .dtype = dtype,
                   .buffer = workspace,
                   .index = flatten(loop.outer, extents)};
  }
  merge_variables(loop);
  return loop;
}

class ProductStep : public Step {
 public:
  ProductStep(const Kernel& kernel, int position, const Setting& setting)
      : kernel_(kernel), setting_(setting) {
    if (HopperProduct::suits(kernel, setting))
      own_ = std::make_unique<HopperProduct>(kernel, position, setting);
    if (suits_plain_product(kernel, setting)) own_ = make_plain_product(kernel, position, setting);
    // A library's ReLU is not used, since none promises to keep a NaN.
    const LinearEpilogue linear = split_epilogue(kernel.loop, kernel.dtype);
    const bool has_addends = linear.bias || linear.residual;
    if (linear.is_complete() && !linear.relu && linear.stores_densely(kernel.dtype) &&
        (kernel.anchor == Op::MatMul || !has_addends)) {
      whole_ = linear;
    }
    after_ = make_loop_step(reading_workspace(kernel.loop, kernel.dtype, setting.workspace_buffer()),
                            position, setting);
  }

  std::vector<std::string> sources() const override {
    return own_ ? own_->sources() : whole_ ? std::vector<std::string>() : after_->sources();
  }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    std::vector<Candidate> all = own_ ? own_->candidates(planner) : std::vector<Candidate>();
    // cuDNN cannot read filters that are laid out for our float32 kernel.
    if (kernel_.anchor == Op::Conv && suits_plain_product(kernel_, setting_)) return all;
    if (whole_) {
      all.push_back({"library", [&] {
                       return plan_library(planner, whole_->bias, whole_->residual, {kernel_.loop.buffer, 0});
                     }});
    }
    all.push_back({"library, then epilogue", [&] { return plan_in_two(planner); }});
    return all;
  }

 private:
  Launch plan_library(const Planner& planner, const std::optional<View>& bias,
                      const std::optional<View>& residual, Destination destination) const {
    return kernel_.anchor == Op::Conv
               ? plan_dnn_convolution(kernel_, destination, setting_, planner)
               : plan_blas_product(kernel_, bias, residual, destination, setting_, planner);
  }

  Launch plan_in_two(const Planner& planner) const {
    const int64_t bytes = product(kernel_.result.shape).evaluate(planner.binding) * byte_width(kernel_.dtype);
    const Launch first = plan_library(planner, std::nullopt, std::nullopt,
                                      {setting_.workspace_buffer(), round_up(bytes, 256)});
    if (!first.enqueue) return {};
    return {[first, second = after_->candidates(planner)[0].build()](const Frame& frame) {
              first.enqueue(frame);
              second.enqueue(frame);
            },
            first.workspace_bytes};
  }

  const Kernel& kernel_;
  const Setting& setting_;
  std::unique_ptr<Step> own_;
  std::optional<LinearEpilogue> whole_;  // if a library can do all of it
  std::unique_ptr<Step> after_;
};

}  // namespace

std::unique_ptr<Step> make_product_step(const Kernel& kernel, int position, const Setting& setting) {
  return std::make_unique<ProductStep>(kernel, position, setting);
}

}  // namespace castiron::cuda
