#include "backend/cuda/kernels/quantized/rounded_gemm.hpp"

#include <algorithm>

#include "backend/cuda/codegen/code_writer.hpp"
#include "backend/cuda/kernels/matmul/wgmma_gemm.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/quantized/prologue.hpp"
#include "backend/cuda/kernels/quantized/quantized_params.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

using Kind = Instruction::Kind;

// A row stays in a block's registers.
constexpr int64_t longest_row = 1 << 15;

bool has_float8(const Kernel& kernel) {
  return std::get<BlockAttributes>(kernel.attributes).codes == DType::Float8E4M3FN;
}

Loop with_scales(const Kernel& kernel, int workspace) {
  const Dim row = flatten(kernel.loop.outer, extents_of(kernel.loop.outer)) * (sizeof(RoundedRow) / 4);
  Prologue steps(kernel.loop);
  int sum = steps.add({Kind::Accumulator, has_float8(kernel) ? DType::Float32 : DType::Int32});
  if (!has_float8(kernel)) {
    sum = steps.add(
        {Kind::Binary, DType::Int32, {sum, steps.load(DType::Int32, workspace, row + 1)}, Function::Add});
    sum = steps.add({Kind::Cast, DType::Float32, {sum}});
  }
  sum = steps.apply(Function::Multiply, sum, kernel.operands[2].buffer, kernel.loop.inner[0]);
  sum = steps.apply(Function::Multiply, sum, workspace, row);
  return std::move(steps).before_epilogue(sum);
}

// The codes follow the RoundedRows.
Kernel as_product_of_codes(const Kernel& quantized, int workspace) {
  Kernel kernel = quantized;
  kernel.anchor = Op::IntegerMatMul;
  kernel.operand_dtype = DType::Int8;
  kernel.operands[0].buffer = workspace;
  kernel.operands[0].offset = ceil_div(iteration_count(kernel.loop.outer) * sizeof(RoundedRow), 256) * 256;
  kernel.loop = with_scales(quantized, workspace);
  return kernel;
}

class RoundedGemm : public Step {
 public:
  RoundedGemm(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        depth_(kernel.operands[0].shape.back().constant()),
        threads_(std::min<int64_t>(round_up(ceil_quotient(depth_, 32), 32), 512)),
        of_codes_(as_product_of_codes(kernel, setting.workspace_buffer())),
        product_(make_wgmma_gemm(of_codes_, setting, setting.position_of(kernel),
                                 has_float8(kernel) ? OperandTypes{DType::Float8E4M3FN, DType::Float8E4M3FN}
                                                    : OperandTypes{DType::Int8, DType::UInt8})) {}

  std::vector<std::string> sources() const override {
    std::vector<std::string> all = product_->sources();
    all.push_back(source());
    return all;
  }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    std::vector<Candidate> all;
    for (const Candidate& inner : product_->candidates(planner))
      all.push_back(
          {"round, then " + inner.name, [this, &planner, inner] { return plan(planner, inner.build()); }});
    return all;
  }

 private:
  std::string source() const {
    return text(
        "#include \"backend/cuda/codegen/scalar.cuh\"\nusing T = {};\nconstexpr bool is_float8 = {};\n"
        "constexpr int depth = {}, threads = {};\n#include "
        "\"backend/cuda/kernels/quantized/round_rows.cuh\"\n",
        type_name(kernel_.dtype), has_float8(kernel_), depth_, threads_);
  }

  Launch plan(const Planner& planner, const Launch& multiply) const {
    const int64_t rows = iteration_count(kernel_.loop.outer).evaluate(planner.binding);
    const int64_t offset = of_codes_.operands[0].offset.evaluate(planner.binding);
    const Grid grid{planner.kernels.function(source()), rows, threads_};
    return {.enqueue =
                [=, this](const Frame& frame) {
                  const RoundingParams params{frame.buffers[kernel_.operands[0].buffer],
                                              frame.workspace() + offset, frame.workspace()};
                  grid.launch(frame, {&params});
                  multiply.enqueue(frame);
                },
            .workspace_bytes = offset + rows * depth_,
            .kernels = 2};
  }

  const Kernel& kernel_;
  int64_t depth_;
  int64_t threads_;
  Kernel of_codes_;
  std::unique_ptr<Step> product_;
};

}  // namespace

std::unique_ptr<Step> make_rounded_gemm(const Kernel& kernel, const Setting& setting) {
  const auto& blocks = std::get<BlockAttributes>(kernel.attributes);
  const bool suits = setting.gpu.has_wgmma && blocks.may_round && bit_width(blocks.codes) == 8 &&
                     kernel.operands.size() == 3 && kernel.operands[0].shape.back() == blocks.size &&
                     blocks.size <= longest_row &&
                     kernel.result.shape.back().constant() % weight_column_group == 0;
  return suits ? std::make_unique<RoundedGemm>(kernel, setting) : nullptr;
}

}  // namespace castiron::cuda
