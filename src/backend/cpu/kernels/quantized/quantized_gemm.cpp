// Weight-only quantized GEMM, over the microkernels of quantized_kernels.cpp. The weights stay packed.
//
// Tiles: a block of the result for each task, a panel at a time.
// Pipeline: rows that may be rounded are, once, and meet the codes as integers. Else few rows meet weights
// that are expanded in registers; and for many, a slice of the panel is expanded into cache for the float
// GEMM.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "backend/cpu/kernels/blocking.hpp"
#include "backend/cpu/kernels/matmul/gemm_kernels.hpp"
#include "backend/cpu/kernels/provider.hpp"
#include "backend/cpu/kernels/quantized/quantized_kernels.hpp"
#include "backend/cpu/loops/epilogue.hpp"
#include "backend/cpu/runtime/packed_weights.hpp"
#include "support/arithmetic.hpp"
#include "support/error.hpp"

namespace castiron::cpu {
namespace {

// Beyond this, expanding the weights once for all the rows costs less than once for each tile.
constexpr int64_t few_rows = 8;
constexpr int64_t slice_depth = 256;

// From 8 codes in order to the order of a QuantizedPanel.
uint32_t interleave_nibbles(uint32_t word) {
  const auto spread = [](uint32_t four) {
    four = (four | four << 8) & 0x00ff00ffU;
    return (four | four << 4) & 0x0f0f0f0fU;
  };
  return spread(word & 0xffffU) | spread(word >> 16) << 4;
}

// From [column][word] to zero-padded [panel][word][width]. A float is a word too.
std::shared_ptr<std::byte> pack_words(const View& view, bool is_nibbles, int64_t width,
                                      const Setting& setting) {
  const Buffer& buffer = setting.program.buffers[view.buffer];
  const int64_t columns = view.shape[0].constant();
  const int64_t words = view.shape[1].constant() * byte_width(buffer.dtype) / float_bytes;
  const auto pack = [=, threads = setting.threads](const Tensor& values, std::byte* packed) {
    Team(threads).for_each(ceil_quotient(columns, width), [&](int64_t panel, int /*member*/) {
      uint32_t* to = reinterpret_cast<uint32_t*>(packed) + panel * words * width;
      for (int64_t word = 0; word < words; ++word) {
        for (int64_t column = panel * width; column < (panel + 1) * width; ++column) {
          uint32_t bits = 0;
          if (column < columns)
            std::memcpy(&bits, values.data() + (column * words + word) * float_bytes, sizeof bits);
          *to++ = is_nibbles ? interleave_nibbles(bits) : bits;
        }
      }
    });
  };
  return pack_constant(setting.weights, buffer.constant, text("word panels {} {}", view.shape, is_nibbles),
                       round_up(columns, width) * words * float_bytes, pack);
}

struct QuantizedProblem {
  QuantizedProblem(const Kernel& own, const Setting& setting)
      : kernel(own),
        format(std::get<BlockAttributes>(own.attributes)),
        kernels(quantized_kernels(format.codes)),
        epilogue(own),
        blocks(own.operands[2].shape[1].constant()) {
    ensure(kernels.panel_width == gemm_kernels().panel_width, "the GEMM cannot read expanded panels");
    for (size_t i = 1; i < own.operands.size(); ++i)
      parts.push_back(
          pack_words(own.operands[i], i == 1 && format.codes == DType::UInt4, kernels.panel_width, setting));
  }

  int64_t depth() const { return blocks * format.size; }

  QuantizedPanel panel_at(int64_t column) const {
    const auto floats = [&](size_t part) {
      return reinterpret_cast<const float*>(parts[part].get()) + column * blocks;
    };
    const int64_t words = depth() * bit_width(format.codes) / 32;
    return {.codes = reinterpret_cast<const int32_t*>(parts[0].get()) + column * words,
            .scales = floats(1),
            .zero_points = parts.size() > 2 ? floats(2) : nullptr,
            .blocks = blocks,
            .block_size = format.size};
  }

  const Kernel& kernel;
  const BlockAttributes& format;
  const QuantizedKernels& kernels;
  EpilogueProgram epilogue;
  int64_t blocks;
  std::vector<std::shared_ptr<std::byte>> parts;  // the codes, the scales, and maybe the zero points
};

class QuantizedGemm : public PlannedStep {
 public:
  QuantizedGemm(const QuantizedProblem& problem, const Binding& binding, int threads)
      : problem_(problem),
        kernels_(problem.kernels),
        epilogue_(problem.epilogue, binding),
        given_depth_(problem.kernel.operands[0].shape.back().evaluate(binding)),
        depth_(problem.depth()),
        run_(std::gcd(problem.format.size, 32)),
        rounds_(problem.format.may_round && kernels_.round_row != nullptr),
        expands_(!rounds_ && epilogue_.rows() > few_rows) {
    const int64_t rows = epilogue_.rows();
    blocking_ = Blocking({.rows = rows,
                          .columns = epilogue_.columns(),
                          .column_multiple = kernels_.panel_width,
                          .most_rows = rounds_ ? 128 : 288,
                          .most_columns = 1024,
                          .most_elements = 32 << 10,
                          .extra_rows = expands_ ? 12.0 : 3.0,
                          .extra_columns = 4,
                          .cycles_per_element = static_cast<double>(depth_) / (rounds_ ? 48 : 24)},
                         threads);
    sums_bytes_ = blocking_.most_rows() * blocking_.block_columns * float_bytes;
    member_bytes = epilogue_.scratch_bytes() + sums_bytes_ + slice_depth * kernels_.panel_width * float_bytes;
    padded_bytes_ = depth_ != given_depth_ ? rows * depth_ * float_bytes : 0;
    shared_bytes = padded_bytes_ + (rounds_ ? rows * (depth_ + 2 * (depth_ / run_) * float_bytes) : 0);
  }

  void run(const Frame& frame) const override {
    const float* given = frame.floats(problem_.kernel.operands[0].buffer);
    auto* const padded = reinterpret_cast<float*>(frame.shared);
    const float* a = padded_bytes_ > 0 ? padded : given;
    RoundedRows rounded;
    if (rounds_) {
      std::byte* const codes = frame.shared + padded_bytes_;
      rounded = {reinterpret_cast<int8_t*>(codes), reinterpret_cast<float*>(codes + blocking_.rows * depth_),
                 depth_, run_};
    }
    const int64_t band = ceil_quotient(16 << 10, depth_);
    const auto prepare = [&](int64_t task, int /*member*/) {
      for (int64_t row = task * band; row < std::min((task + 1) * band, blocking_.rows); ++row) {
        if (padded_bytes_ > 0)
          std::fill_n(std::copy_n(given + row * given_depth_, given_depth_, padded + row * depth_),
                      depth_ - given_depth_, 0.0F);
        if (rounds_) kernels_.round_row(a + row * depth_, rounded.from(row));
      }
    };
    if (shared_bytes > 0) frame.team.for_each(ceil_quotient(blocking_.rows, band), prepare);
    frame.team.for_each(blocking_.tasks(), [&](int64_t task, int member) {
      run_block(blocking_.block(task), a, rounded, frame, member);
    });
  }

 private:
  void run_block(const Region& part, const float* a, const RoundedRows& rounded, const Frame& frame,
                 int member) const {
    std::byte* const scratch = frame.scratch_of(member) + epilogue_.scratch_bytes();
    auto* const sums = reinterpret_cast<float*>(scratch);
    const int64_t stride = blocking_.block_columns;
    for (int64_t column = 0; column < part.columns; column += kernels_.panel_width) {
      const QuantizedPanel panel = problem_.panel_at(part.column + column);
      if (rounds_) {
        kernels_.multiply_rounded(panel, rounded.from(part.row), part.rows, sums + column, stride);
      } else if (expands_) {
        multiply_expanded(panel, a + part.row * depth_, part.rows,
                          reinterpret_cast<float*>(scratch + sums_bytes_), {sums + column, stride});
      } else {
        kernels_.multiply(panel, a + part.row * depth_, part.rows, sums + column, stride);
      }
    }
    epilogue_.apply(part, sums, stride, frame, member);
  }

  void multiply_expanded(const QuantizedPanel& panel, const float* a, int64_t rows, float* slice,
                         const Output& output) const {
    for (int64_t k = 0; k < depth_; k += slice_depth) {
      const int64_t count = std::min(slice_depth, depth_ - k);
      kernels_.expand(panel, k, k + count, slice);
      gemm_.multiply({.rows = rows,
                      .columns = kernels_.panel_width,
                      .depth = count,
                      .a = a + k,
                      .a_stride = depth_,
                      .panels = slice,
                      .output = output,
                      .accumulates = k > 0});
    }
  }

  const GemmKernels& gemm_ = gemm_kernels();
  const QuantizedProblem& problem_;
  const QuantizedKernels& kernels_;
  PlannedEpilogue epilogue_;
  int64_t given_depth_;
  int64_t depth_;  // in whole blocks
  int64_t run_;
  bool rounds_;
  bool expands_;
  Blocking blocking_;
  int64_t sums_bytes_;
  int64_t padded_bytes_;
};

class QuantizedGemmStep : public Step {
 public:
  QuantizedGemmStep(const Kernel& kernel, const Setting& setting) : problem_(kernel, setting) {}

  bool has_packed(int operand) const override { return operand > 0 && operand <= std::ssize(problem_.parts); }
  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    return std::make_unique<QuantizedGemm>(problem_, binding, threads);
  }

 private:
  QuantizedProblem problem_;
};

bool accepts(const Node& node) {
  return node.op == Op::QuantizedMatMul && node.type.dtype == DType::Float32 &&
         !node.get<BlockAttributes>().has_ends &&
         std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_constant);
}

}  // namespace

const KernelProvider quantized_gemm{
    .contract = {KernelContract::Operands::Dense, KernelContract::Epilogue::Full},
    .accepts = accepts,
    .make = [](const Kernel& kernel, const Setting& setting) -> std::unique_ptr<Step> {
      return std::make_unique<QuantizedGemmStep>(kernel, setting);
    }};

}  // namespace castiron::cpu
