// A QuantizedMatMul whose weights stay packed. Few rows take mma_gemv.cuh, or else quantized_gemv.cuh. More
// are rounded to 8 bits if they may be. Else expand_weights.cuh writes the weights to the workspace, and
// cuBLASLt multiplies them there.
#include <algorithm>

#include "backend/cuda/codegen/epilogue_code.hpp"
#include "backend/cuda/kernels/matmul/library_step.hpp"
#include "backend/cuda/kernels/matmul/mma_gemv.hpp"
#include "backend/cuda/kernels/quantized/quantized_params.hpp"
#include "backend/cuda/kernels/quantized/rounded_gemm.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// Four passes over the codes move fewer bytes than expanding them and reading the result.
constexpr int64_t few_rows = 16;
constexpr int64_t most_tile_rows = 4;

Dim rows_of(const Kernel& kernel) {
  const Shape& shape = kernel.result.shape;
  return product(std::span(shape).first(shape.size() - 1));
}

// The MatMul by the expanded weights, which it finds at the address that it is given for the codes.
Kernel as_float_matmul(const Kernel& quantized) {
  Kernel kernel = quantized;
  const Dim& depth = quantized.operands[0].shape.back();
  kernel.anchor = Op::MatMul;
  kernel.operands = {
      View{quantized.operands[0].buffer, 0, {1, rows_of(quantized), depth}, {0, depth, 1}},
      View{quantized.operands[1].buffer, 0, {1, depth, quantized.result.shape.back()}, {0, 1, depth}}};
  return kernel;
}

class QuantizedGemm : public Step {
 public:
  QuantizedGemm(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        blocks_(std::get<BlockAttributes>(kernel.attributes)),
        columns_(kernel.result.shape.back().constant()),
        depth_(kernel.operands[0].shape.back().constant()),
        warps_(std::clamp<int64_t>(depth_ * bit_width(blocks_.codes) / 128 / 32, 1, most_gemv_warps)),
        position_(setting.position_of(kernel)),
        epilogue_(kernel.loop, 1),
        float_kernel_(as_float_matmul(kernel)),
        float_step_(make_cublaslt_gemm(float_kernel_, setting, position_)),
        mma_step_(suits_mma_gemv(kernel, setting) ? make_mma_gemv(kernel, setting) : nullptr),
        rounded_step_(make_rounded_gemm(kernel, setting)) {}

  std::vector<std::string> sources() const override {
    std::vector<std::string> all = (rounded_step_ ? rounded_step_ : float_step_)->sources();
    const std::vector<std::string> gemvs =
        mma_step_ ? mma_step_->sources()
                  : std::vector{gemv_source(1, false), gemv_source(most_tile_rows, false)};
    all.insert(all.end(), gemvs.begin(), gemvs.end());
    if (!rounded_step_) all.push_back(expanding_source());
    return all;
  }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const int64_t rows = rows_of(kernel_).evaluate(planner.binding);
    if (rows <= few_rows && mma_step_) return mma_step_->candidates(planner);
    if (rows <= few_rows) return {{"gemv", [this, &planner, rows] { return plan_gemv(planner, rows); }}};
    if (rounded_step_) return rounded_step_->candidates(planner);
    std::vector<Candidate> all;
    for (const Candidate& inner : float_step_->candidates(planner))
      all.push_back({"expand, then " + inner.name,
                     [this, &planner, inner] { return plan_expanded(planner, inner.build()); }});
    return all;
  }

 private:
  std::string format_source() const {
    return text(
        "using T = {};\nconstexpr int bits = {}, columns = {}, depth = {}, block_size = {};\n"
        "constexpr bool is_float8 = {}, has_zero_points = {}, has_ends = {};\n",
        type_name(kernel_.dtype), bit_width(blocks_.codes), columns_, depth_, blocks_.size,
        blocks_.codes == DType::Float8E4M3FN, kernel_.operands.size() > 3, blocks_.has_ends);
  }

  std::string gemv_source(int64_t tile_rows, bool wide_indices) const {
    return text(
        "{}{}constexpr int tile_rows = {}, warps = {};\n#include "
        "\"backend/cuda/kernels/quantized/quantized_gemv.cuh\"\n",
        epilogue_.source(wide_indices), format_source(), tile_rows, warps_);
  }

  std::string expanding_source() const {
    return "#include \"backend/cuda/codegen/scalar.cuh\"\n" + format_source() +
           "#include \"backend/cuda/kernels/quantized/expand_weights.cuh\"\n";
  }

  QuantizedParams params_for(const Frame& frame, Address floats, int64_t rows) const {
    return {.codes = frame.buffers[kernel_.operands[1].buffer],
            .scales = frame.buffers[kernel_.operands[2].buffer],
            .zero_points = frame.buffers[kernel_.operands.back().buffer],
            .floats = floats,
            .rows = rows};
  }

  Launch plan_gemv(const Planner& planner, int64_t rows) const {
    const int64_t tile_rows = rows == 1 ? 1 : most_tile_rows;
    const Grid grid{planner.kernels.function(gemv_source(tile_rows, planner.wide_indices)),
                    ceil_quotient(rows, tile_rows) * ceil_quotient(columns_, gemv_columns), 32 * warps_};
    return {
        [=, this, words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
          const QuantizedParams params = params_for(frame, frame.buffers[kernel_.operands[0].buffer], rows);
          epilogue_.layout().fill_addresses(words, frame);
          grid.launch(frame, {&params, words.data()});
        }};
  }

  // The weights take the start of the workspace, and the library the rest.
  Launch plan_expanded(const Planner& planner, const Launch& multiply) const {
    if (!multiply.enqueue) return {};
    const int64_t bytes = round_up(columns_ * depth_ * byte_width(kernel_.dtype), 256);
    const Grid grid{planner.kernels.function(expanding_source()),
                    ceil_quotient(columns_ * depth_ * bit_width(blocks_.codes) / 32, 256), 256};
    return {[=, this](const Frame& frame) {
              const QuantizedParams params = params_for(frame, frame.workspace(), 0);
              grid.launch(frame, {&params});
              std::vector<Address> buffers(frame.buffers.begin(), frame.buffers.end());
              buffers[kernel_.operands[1].buffer] = frame.workspace();
              buffers.back() += bytes;
              Frame moved = frame;
              moved.buffers = buffers;
              multiply.enqueue(moved);
            },
            bytes + multiply.workspace_bytes};
  }

  const Kernel& kernel_;
  BlockAttributes blocks_;
  int64_t columns_;
  int64_t depth_;
  int64_t warps_;
  int position_;
  EpilogueCode epilogue_;
  Kernel float_kernel_;
  std::unique_ptr<Step> float_step_;
  std::unique_ptr<Step> mma_step_;      // null for float32, and for blocks of odd sizes
  std::unique_ptr<Step> rounded_step_;  // may be null
};

// Smaller weights stay in L2, where the float kernels are quicker.
bool accepts(const Node& node, const DeviceModel& /*gpu*/) {
  if (node.op != Op::QuantizedMatMul || !std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_constant))
    return false;
  const auto& blocks = node.get<BlockAttributes>();
  const Dim& depth = node.inputs[0].size(-1);
  if (!depth.is_constant() || depth.constant() % blocks.size != 0 ||
      blocks.size * bit_width(blocks.codes) % 128 != 0)
    return false;
  const int64_t count = depth.constant() * node.type.shape.back().constant();
  return count >= 1 << 20 && count <= INT32_MAX;
}

}  // namespace

const KernelProvider quantized_gemm{
    .contract = {KernelContract::Operands::Dense, KernelContract::Epilogue::Full},
    .accepts = accepts,
    .make = make_step<QuantizedGemm>};

}  // namespace castiron::cuda
