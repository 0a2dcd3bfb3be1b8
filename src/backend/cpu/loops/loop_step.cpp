#include <algorithm>

#include "backend/cpu/loops/tiling_choice.hpp"
#include "backend/cpu/runtime/step.hpp"
#include "schedule/loop_pieces.hpp"
#include "support/arithmetic.hpp"
#include "support/cancel_meter.hpp"

namespace castiron::cpu {
namespace {

using Pieces = std::shared_ptr<const std::vector<TilingChoice>>;

class PlannedPiece {
 public:
  PlannedPiece(const TileProgram& program, const Binding& binding, int threads)
      : runner(program, binding, threads) {
    const Extents& extents = runner.extents();
    row_tiles_ = ceil_quotient(extents[0], runner.band_rows());
    column_tiles_ = ceil_quotient(extents[1], runner.band_columns());
    tiles = row_tiles_ * column_tiles_ * checked_product(std::span(extents).subspan(2));
  }

  void run(int64_t share, int64_t shares, const Frame& frame, std::byte* scratch) const {
    CancelMeter meter;
    for (int64_t tile = tiles * share / shares; tile < tiles * (share + 1) / shares; ++tile) {
      const int64_t row = tile / column_tiles_ % row_tiles_ * runner.band_rows();
      const int64_t column = tile % column_tiles_ * runner.band_columns();
      runner.run(
          {row, std::min(runner.band_rows(), runner.extents()[0] - row), column,
           std::min(runner.band_columns(), runner.extents()[1] - column), tile / column_tiles_ / row_tiles_},
          frame, scratch);
      meter.add(runner.band_rows() * runner.band_columns());
    }
  }

  TileRunner runner;
  int64_t tiles;

 private:
  int64_t row_tiles_;
  int64_t column_tiles_;
};

// A task takes the same share of every piece, and so writes neighbouring memory.
class PlannedLoop : public PlannedStep {
 public:
  PlannedLoop(Pieces pieces, const Binding& binding, int threads) : choices_(std::move(pieces)) {
    int64_t work = 0;
    int64_t most_tiles = 1;
    for (const TilingChoice& unplanned : *choices_) {
      const TileProgram* program = unplanned.best_for(binding);
      if (program == nullptr) continue;
      const PlannedPiece& piece = pieces_.emplace_back(*program, binding, threads);
      work += checked_product(piece.runner.extents()) * std::ssize(program->operations);
      most_tiles = std::max(most_tiles, piece.tiles);
      scratch_bytes_ = std::max(scratch_bytes_, round_up(piece.runner.scratch_bytes(), 256));
    }
    // Handing out a task costs about as much as a pass over a few thousand elements.
    tasks_ = std::clamp<int64_t>(work / 32768, 1, std::min<int64_t>(most_tiles, 4L * threads));
    // A long reduction needs much scratch, and may have work for few threads.
    shares_scratch_ = tasks_ < threads;
    shared_bytes = shares_scratch_ ? tasks_ * scratch_bytes_ : 0;
    member_bytes = shares_scratch_ ? 0 : scratch_bytes_;
  }

  void run(const Frame& frame) const override {
    frame.team.for_each(tasks_, [&](int64_t task, int member) {
      std::byte* const scratch =
          shares_scratch_ ? frame.shared + task * scratch_bytes_ : frame.scratch_of(member);
      for (const PlannedPiece& piece : pieces_) piece.run(task, tasks_, frame, scratch);
    });
  }

 private:
  Pieces choices_;
  std::vector<PlannedPiece> pieces_;
  int64_t tasks_;
  int64_t scratch_bytes_ = 0;  // of a task
  bool shares_scratch_;
};

// Whether it tests or divides positions in ways that depend on symbols.
bool is_obscured_by_symbols(const Loop& loop) {
  const auto has_symbols = [](const Dim& size) {
    bool found = false;
    size.for_each_leaf([&](const AtomPtr& leaf) { found |= leaf->kind == Atom::Kind::Symbol; });
    return found;
  };
  return loop.inner.empty() && std::ranges::any_of(loop.code, [&](const Instruction& instruction) {
           if (instruction.kind == Instruction::Kind::Inside)
             return has_symbols(instruction.index) || has_symbols(instruction.extent);
           const Dim rest = split_linear(instruction.index, loop.outer).rest;
           return !loop.outer.empty() && rest.mentions(loop.outer.back()) && has_symbols(rest);
         });
}

class LoopStep : public Step {
 public:
  explicit LoopStep(const Kernel& kernel) : loop_(kernel.loop) {
    std::vector<Loop> pieces = cut_at_seams(loop_);
    is_obscured_ = std::ranges::any_of(pieces, is_obscured_by_symbols);
    pieces_ = choices_for(std::move(pieces));
  }

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    // Compiling it again costs about as much as running it on this many elements.
    constexpr int64_t many = 1 << 16;
    if (!is_obscured_ || iteration_count(loop_.outer).evaluate(binding) < many * threads)
      return std::make_unique<PlannedLoop>(pieces_, binding, threads);
    return std::make_unique<PlannedLoop>(choices_for(cut_at_seams(with_sizes(loop_, binding))), binding,
                                         threads);
  }

 private:
  static Pieces choices_for(std::vector<Loop> loops) {
    auto choices = std::make_shared<std::vector<TilingChoice>>();
    for (Loop& loop : loops) choices->emplace_back(std::move(loop));
    return choices;
  }

  const Loop& loop_;
  Pieces pieces_;
  bool is_obscured_;
};

}  // namespace

std::unique_ptr<Step> make_loop_step(const Kernel& kernel) { return std::make_unique<LoopStep>(kernel); }

}  // namespace castiron::cpu
