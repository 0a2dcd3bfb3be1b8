#include "backend/cuda/kernels/matmul/mma_gemv.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/codegen/epilogue_code.hpp"
#include "backend/cuda/kernels/matmul/gemv_params.hpp"
#include "backend/cuda/kernels/provider.hpp"
#include "backend/geometry.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

constexpr int64_t tile_rows = 8;
constexpr int64_t most_rows = 2 * tile_rows;

const BlockAttributes* blocks_of(const Kernel& kernel) {
  return std::get_if<BlockAttributes>(&kernel.attributes);
}

int64_t gemvs_before(int position, const Setting& setting) {
  return std::ranges::count_if(std::span(setting.program.kernels).first(position),
                               [&](const Kernel& other) { return suits_mma_gemv(other, setting); });
}

class MmaGemv : public Step {
 public:
  MmaGemv(const Kernel& kernel, const Setting& setting)
      : kernel_(kernel),
        setting_(setting),
        position_(setting.position_of(kernel)),
        epilogue_(kernel.loop, 1),
        blocks_(blocks_of(kernel)),
        bits_(blocks_ != nullptr ? bit_width(blocks_->codes) : 16),
        rows_(iteration_count(kernel.loop.outer)),
        columns_(kernel.result.shape.back().constant()),
        depth_(kernel.operands[0].shape.back().constant()),
        block_columns_(ceil_quotient(columns_, setting.gpu.multiprocessors)),
        room_(std::min<int64_t>(setting.gpu.shared_bytes - 2048, int64_t{108} << 10)),
        claims_memory_(gemvs_before(position_, setting) % 2 == 0) {}

  std::vector<std::string> sources() const override {
    if (rows_.is_constant()) return {source(layout_for(rows_.constant()), false)};
    return {source(layout_for(1), false), source(layout_for(tile_rows), false),
            source(layout_for(most_rows), false)};
  }

  bool serves_most_sizes() const override { return rows_.is_constant(); }

  std::vector<Candidate> candidates(const Planner& planner) const override {
    const int64_t rows = rows_.evaluate(planner.binding);
    if (rows > most_rows) return {};
    return {{"mma gemv", [this, &planner, rows] { return plan(planner, rows); }}};
  }

 private:
  struct Layout {
    int64_t row_tiles;
    bool is_one_row;  // whether it takes the step of gemv_one_row.cuh
    int64_t tiles;
    int64_t slots;
    int64_t most_threads;  // which caps its registers
    int64_t ring_bytes;
    int64_t partial_bytes;  // for each row
  };

  bool has_zero_points() const { return kernel_.operands.size() > 3; }
  int64_t block_size() const { return blocks_ != nullptr ? blocks_->size : depth_; }
  // In elements. Half a line more puts neighbouring rows in different banks.
  int64_t staged_stride() const { return round_up(depth_, 64) + 32; }

  Layout layout_for(int64_t rows) const {
    Layout layout{.row_tiles = ceil_quotient(rows, tile_rows), .is_one_row = rows == 1 && bits_ == 4};
    layout.most_threads = bits_ == 4 && layout.row_tiles > 1 ? 256 : 640;
    const int64_t block_tiles = ceil_quotient(block_columns_, GemvParams::tile_columns);
    const int64_t most_tiles = bits_ == 4 && !layout.is_one_row ? 2 : layout.row_tiles > 1 ? 3 : 4;
    layout.tiles = ceil_quotient(block_tiles, ceil_quotient(block_tiles, most_tiles));
    layout.partial_bytes = int64_t{4} * GemvParams::warps * GemvParams::tile_columns * layout.tiles;
    // As in gemv_tile.cuh.
    const bool has_groups = block_size() < depth_ || bits_ == 4 || has_zero_points();
    const int64_t step_depth = int64_t{8} * GemvParams::step_bytes / bits_;
    const int64_t groups = block_size() < std::min(depth_, step_depth) ? step_depth / block_size() : 1;
    const int64_t scale_bytes = has_groups ? (has_zero_points() ? 8 : 4) * groups : 0;
    const int64_t lap_bytes =
        int64_t{GemvParams::warps} * GemvParams::tile_columns * (GemvParams::step_bytes + scale_bytes);
    const int64_t others =
        std::max(layout.partial_bytes * (layout.is_one_row ? 1 : tile_rows * layout.row_tiles),
                 std::min<int64_t>(layout.partial_bytes + 2 * staged_stride(), 32 << 10));
    const int64_t steps = ceil_quotient(ceil_quotient(depth_, step_depth), GemvParams::warps) *
                          round_up(block_tiles, layout.tiles);
    layout.slots = std::min((room_ - others) / lap_bytes, steps);
    layout.ring_bytes = layout.slots * lap_bytes;
    return layout;
  }

  std::string source(const Layout& layout, bool wide_indices) const {
    return text(
        "{}using T = {};\n"
        "constexpr int bits = {}, block_size = {}, columns = {}, depth = {}, block_columns = {};\n"
        "constexpr int tiles = {}, row_tiles = {}, slots = {}, most_threads = {};\n"
        "constexpr bool is_float8 = {}, has_zero_points = {}, has_ends = {}, is_one_row = {};\n"
        "#include \"backend/cuda/kernels/matmul/mma_gemv.cuh\"\n",
        epilogue_.source(wide_indices), type_name(kernel_.dtype), bits_, block_size(), columns_, depth_,
        block_columns_, layout.tiles, layout.row_tiles, layout.slots, layout.most_threads,
        blocks_ != nullptr && blocks_->codes == DType::Float8E4M3FN, has_zero_points(),
        blocks_ != nullptr && blocks_->has_ends, layout.is_one_row);
  }

  // Blocks that start early go wherever there is room, even two to a multiprocessor while others have none.
  // So GEMVs take turns at claiming over half of its shared memory and over half of its registers: then a
  // block fits beside one of the GEMV before, but not beside one of its own.
  void spread(Grid& grid, const Layout& layout) const {
    if (claims_memory_) {
      grid.shared_bytes = std::max(grid.shared_bytes, setting_.gpu.bytes_to_limit(1));
    } else {
      grid.threads = std::clamp(threads_to_be_alone(grid.function), grid.threads, layout.most_threads);
    }
  }

  Launch plan(const Planner& planner, int64_t rows) const {
    const Layout layout = layout_for(rows);
    const View& a = kernel_.operands[0];
    const int64_t bytes = layout.ring_bytes + rows * layout.partial_bytes;
    const int64_t staged_bytes = 2 * rows * staged_stride();
    const bool stages_rows = bytes + staged_bytes <= room_;
    Grid grid{planner.kernels.function(source(layout, planner.wide_indices)),
              ceil_quotient(columns_, block_columns_), int64_t{32} * GemvParams::warps,
              bytes + (stages_rows ? staged_bytes : 0)};
    if (setting_.gpu.has_pdl) spread(grid, layout);
    GemvParams params{.a_stride = blocks_ != nullptr ? depth_ : a.strides[1].evaluate(planner.binding),
                      .rows = static_cast<int>(rows),
                      .staged_stride = stages_rows ? static_cast<int>(staged_stride()) : 0,
                      .has_constant_weights = setting_.is_constant(kernel_.operands[1].buffer) ? 1 : 0};
    return {[=, this, offset = byte_offset(a, kernel_.dtype, planner.binding),
             words = epilogue_.layout().bind(position_, planner.binding)](const Frame& frame) mutable {
      const auto operand = [&](size_t i) {
        return i < kernel_.operands.size() ? frame.buffers[kernel_.operands[i].buffer] : 0;
      };
      params.a = operand(0) + offset;
      params.weights = operand(1);
      params.scales = operand(2);
      params.zero_points = operand(3);
      epilogue_.layout().fill_addresses(words, frame);
      grid.launch(frame, {&params, words.data()});
    }};
  }

  const Kernel& kernel_;
  const Setting& setting_;
  int position_;
  EpilogueCode epilogue_;
  const BlockAttributes* blocks_;  // null if the weights are floats
  int64_t bits_;
  Dim rows_;
  int64_t columns_;
  int64_t depth_;
  int64_t block_columns_;
  int64_t room_;        // in shared memory
  bool claims_memory_;  // as in spread()
};

}  // namespace

bool suits_mma_gemv(const Kernel& kernel, const Setting& setting) {
  if ((kernel.anchor != Op::MatMul && kernel.anchor != Op::QuantizedMatMul) || !is_half(kernel.dtype) ||
      iteration_count(kernel.loop.outer).divisor() > most_rows)
    return false;
  const View& a = kernel.operands[0];
  const View& b = kernel.operands[1];
  if (const BlockAttributes* blocks = blocks_of(kernel))
    return blocks->size == a.shape.back() || std::has_single_bit(static_cast<uint64_t>(blocks->size));
  // Smaller weights take less time to read than a kernel takes to start, and short ones leave warps idle.
  if (!static_extents(b.shape) || b.shape[0] != 1 || product(b.shape).constant() < 1 << 19 ||
      b.shape[1].constant() < 512 || b.shape[1].constant() > 1 << 24 || b.shape[2].constant() > 1 << 30)
    return false;
  const Axes depth_last = {0, 2, 1};
  return b.shape[1].constant() % 8 == 0 && has_aligned_rows(a, 8) &&
         (is_static_constant(b, setting.program) ||
          is_dense({b.buffer, b.offset, permuted(b.shape, depth_last), permuted(b.strides, depth_last)}));
}

std::unique_ptr<Step> make_mma_gemv(const Kernel& kernel, const Setting& setting) {
  return std::make_unique<MmaGemv>(kernel, setting);
}

const KernelProvider mma_gemv{
    .contract = {KernelContract::Operands::Matrices, KernelContract::Epilogue::Full},
    .weights = {WeightLayout::Order::DepthLast},
    .accepts = [](const Node& node,
                  const DeviceModel&) { return node.op == Op::MatMul && is_half(node.type.dtype); },
    .suits = suits_mma_gemv,
    .make = make_mma_gemv};

}  // namespace castiron::cuda
