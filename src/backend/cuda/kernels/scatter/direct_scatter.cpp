// The host side of direct_scatter.cuh.
#include <array>
#include <bit>
#include <numeric>

#include "backend/cuda/kernels/provider.hpp"
#include "backend/cuda/kernels/scatter/scatter_params.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

// Each update looks at the rows of all those after it.
constexpr int64_t most_updates = 4096;

using Params = ScatterParams<void>;
using Words = std::array<int64_t, sizeof(Params) / 8>;

class DirectScatter : public Step, Part {
 public:
  DirectScatter(const Kernel& kernel, const Setting& /*setting*/)
      : kernel_(kernel),
        row_bytes_(kernel.result.shape[1] * byte_width(kernel.dtype)),
        word_bytes_(std::gcd(row_bytes_.divisor(), 16)) {}

  std::vector<std::string> sources() const override { return {source()}; }
  bool serves_most_sizes() const override {
    return is_nonnegative(most_updates - kernel_.operands[2].shape[0]) == true;
  }
  const Part* as_part() const override { return this; }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const std::optional<Bound> bound = bind(planner);
    if (!bound) return {};
    const Grid grid = grid_of(planner, bound->threads);
    return {{"direct", [=] {
               return Launch{
                   .enqueue = [=](const Frame& frame) { grid.launch(frame, {bound->prepare(frame).data()}); },
                   .undo = bound->undo};
             }}};
  }

 private:
  std::string includes() const override {
    return "#include \"backend/cuda/kernels/scatter/direct_scatter.cuh\"\n";
  }
  size_t argument_words() const override { return Words().size(); }

  std::string definitions() const override {
    return text(
        "using Arguments = ScatterParams<Word<{}>>;\n"
        "__forceinline__ void run(const Arguments& args, u32 block) {{ scatter_directly(args, block); }}\n",
        word_bytes_);
  }

  std::string source() const {
    return text(
        "#include \"backend/cuda/codegen/scalar.cuh\"\n{}{}"
        "extern \"C\" __global__ void __launch_bounds__({}) kernel(const Arguments args) {{ run(args, "
        "blockIdx.x); }}\n",
        includes(), definitions(), block_threads);
  }

  Grid grid_of(const Planner& planner, int64_t threads) const {
    return {planner.kernels.function(source()), ceil_quotient(threads, block_threads), block_threads};
  }

  Params placed(Params params, const Frame& frame, ScatterMode mode) const {
    params.data = frame.buffers[kernel_.operands[0].buffer];
    params.rows = frame.buffers[kernel_.operands[1].buffer];
    params.updates = frame.buffers[kernel_.operands[2].buffer];
    params.result = frame.buffers[kernel_.result.buffer];
    params.undo_log = kernel_.undo_log != Instruction::none ? frame.buffers[kernel_.undo_log] : 0;
    params.mode = mode;
    return params;
  }

  std::optional<Bound> bind(const Planner& planner) const override {
    const Params sizes{.row_count = kernel_.result.shape[0].evaluate(planner.binding),
                       .update_count = kernel_.operands[2].shape[0].evaluate(planner.binding),
                       .width = row_bytes_.evaluate(planner.binding) / word_bytes_};
    if (sizes.update_count > most_updates) return std::nullopt;
    const int64_t threads = 32 * sizes.update_count * ceil_quotient(sizes.width, direct_scatter_words);
    const Grid copy =
        grid_of(planner, 32 * ceil_quotient(sizes.row_count * sizes.width, direct_scatter_words));
    const auto prepare = [=, this](const Frame& frame) {
      Params params = placed(sizes, frame, ScatterMode::Copy);
      const bool is_in_place = params.data == params.result;
      if (!is_in_place) copy.launch(frame, {&params});
      params.mode = is_in_place && frame.is_trial ? ScatterMode::DryRun : ScatterMode::Update;
      const auto words = std::bit_cast<Words>(params);
      return std::vector(words.begin(), words.end());
    };
    const auto undo = [=, this, grid = grid_of(planner, threads)](const Frame& frame) {
      const Params params = placed(sizes, frame, ScatterMode::Undo);
      if (params.undo_log != 0) grid.launch(frame, {&params});
    };
    return Bound{threads, prepare, undo};
  }

  const Kernel& kernel_;
  Dim row_bytes_;
  int64_t word_bytes_;
};

}  // namespace

const KernelProvider direct_scatter{
    .accepts =
        [](const Node& node, const DeviceModel&) {
          return node.op == Op::Scatter && !std::holds_alternative<Function>(node.attributes);
        },
    .suits = [](const Kernel&,
                const Setting&) { return true; },  // but for many updates, which only a plan knows
    .make = make_step<DirectScatter>};

}  // namespace castiron::cuda
