// Integer and scaled products of 8-bit codes, as wgmma_gemm.cuh. They have no stand-in, so whatever TMA
// cannot read must be plain from the node.
#include "backend/cuda/kernels/matmul/wgmma_gemm.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/quantized/prologue.hpp"

namespace castiron::cuda {
namespace {

using Kind = Instruction::Kind;

// Whether the padding after is small: so it is if the result's size is that of an input which is not much
// longer or shorter.
bool ends_near_input(const Node& conv, int axis) {
  const int64_t stride = conv.get<Window>().strides[axis];
  for (int64_t change = -50; change <= 20; ++change) {
    if (conv.type.shape[axis + 1] == floor_div(conv.inputs[0].size(axis + 1) + change, stride)) return true;
  }
  return false;
}

bool fits_tma(const Node& node) {
  const auto shape = static_extents(node.inputs[1].shape());
  if (!shape || shape->back() % 16 != 0) return false;
  const auto* window = std::get_if<Window>(&node.attributes);
  if (window == nullptr) return true;
  if (window->groups != 1 || shape->size() != 4) return false;
  for (int axis = 0; axis < 2; ++axis) {
    const Dim& padding = window->padding[axis];
    if (window->strides[axis] > 8 || window->size[axis] * window->dilations[axis] > 50 ||
        !padding.is_constant() || std::abs(padding.constant()) > 50 || !ends_near_input(node, axis))
      return false;
  }
  return true;
}

// Zero points are for the caller to take out.
bool accepts_integers(const Node& node, const DeviceModel& gpu) {
  if (!gpu.has_wgmma || (node.op != Op::IntegerMatMul && node.op != Op::IntegerConv)) return false;
  const auto is_zero = [](Value point) {
    return uniform_value(point) && uniform_value(point)->integer() == 0;
  };
  return fits_tma(node) && node.inputs[1].size(0).constant() % weight_column_group == 0 &&
         is_zero(node.inputs[2]) && is_zero(node.inputs[3]);
}

std::unique_ptr<Step> make_integer_gemm(const Kernel& kernel, const Setting& setting) {
  return make_wgmma_gemm(kernel, setting, setting.position_of(kernel),
                         {kernel.operand_dtype, setting.program.buffers[kernel.operands[1].buffer].dtype});
}

bool accepts_scaled(const Node& node, const DeviceModel& gpu) {
  return gpu.has_wgmma && is_scaled_product(node.op) && is_constant(node.inputs[1]) && fits_tma(node);
}

Kernel with_scales(Kernel kernel) {
  const bool is_float8 = is_narrow(kernel.operand_dtype);
  Prologue steps(kernel.loop);
  int sum = steps.add({Kind::Accumulator, is_float8 ? DType::Float32 : DType::Int32});
  if (!is_float8) sum = steps.add({Kind::Cast, DType::Float32, {sum}});
  sum = steps.apply(Function::Multiply, sum, kernel.operands[2].buffer, kernel.loop.inner[0]);
  sum = steps.apply(Function::Add, sum, kernel.operands[3].buffer, kernel.loop.inner[0]);
  kernel.loop = std::move(steps).before_epilogue(sum);
  return kernel;
}

class ScaledGemm : public Step {
 public:
  ScaledGemm(const Kernel& kernel, const Setting& setting)
      : of_codes_(with_scales(kernel)),
        product_(make_wgmma_gemm(
            of_codes_, setting, setting.position_of(kernel),
            {kernel.operand_dtype, is_narrow(kernel.operand_dtype) ? kernel.operand_dtype : DType::Int8})) {}

  std::vector<std::string> sources() const override { return product_->sources(); }
  std::vector<Candidate> candidates(const Planner& planner) const override {
    return product_->candidates(planner);
  }

 private:
  Kernel of_codes_;
  std::unique_ptr<Step> product_;
};

}  // namespace

const KernelProvider wgmma_integer_gemm{
    .contract = {KernelContract::Operands::Dense, KernelContract::Epilogue::Full},
    .accepts = accepts_integers,
    .make = make_integer_gemm};

const KernelProvider wgmma_scaled_gemm{
    .contract = {KernelContract::Operands::Dense, KernelContract::Epilogue::Full},
    .weights = {WeightLayout::Order::DepthLast},
    .accepts = accepts_scaled,
    .make = make_step<ScaledGemm>};

}  // namespace castiron::cuda
