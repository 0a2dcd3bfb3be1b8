#include <algorithm>

#include "backend/cpu/step.hpp"
#include "backend/cpu/tile_runner.hpp"
#include "support/arithmetic.hpp"

namespace castiron::cpu {
namespace {

class PlannedLoop : public PlannedStep {
 public:
  PlannedLoop(const TileProgram& program, const Binding& binding, int threads) : runner_(program, binding) {
    const Extents& extents = runner_.extents();
    row_tiles_ = ceil_quotient(extents[0], runner_.tile_rows());
    column_tiles_ = ceil_quotient(extents[1], runner_.tile_columns());
    tiles_ = row_tiles_ * column_tiles_ * checked_product(std::span(extents).subspan(2));
    // Handing out a task costs about as much as a pass over a few thousand elements.
    const int64_t worthwhile = checked_product(extents) * std::ssize(program.operations) / 32768;
    tasks_ = std::clamp<int64_t>(worthwhile, 1, std::min<int64_t>(tiles_, 4L * threads));
    member_bytes = runner_.scratch_bytes();
  }

  void run(const Frame& frame) const override {
    frame.team.for_each(tasks_, [&](int64_t task, int member) {
      for (int64_t tile = tiles_ * task / tasks_; tile < tiles_ * (task + 1) / tasks_; ++tile) {
        const int64_t row = tile / column_tiles_ % row_tiles_ * runner_.tile_rows();
        const int64_t column = tile % column_tiles_ * runner_.tile_columns();
        runner_.run({row, std::min(runner_.tile_rows(), runner_.extents()[0] - row), column,
                     std::min(runner_.tile_columns(), runner_.extents()[1] - column),
                     tile / column_tiles_ / row_tiles_},
                    frame, frame.scratch_of(member));
      }
    });
  }

 private:
  TileRunner runner_;
  int64_t row_tiles_;
  int64_t column_tiles_;
  int64_t tiles_;
  int64_t tasks_;
};

class LoopStep : public Step {
 public:
  explicit LoopStep(const Kernel& kernel) : program_(make_tile_program(kernel.loop, false)) {}

  std::unique_ptr<PlannedStep> plan(const Binding& binding, int threads) const override {
    return std::make_unique<PlannedLoop>(program_, binding, threads);
  }

 private:
  TileProgram program_;
};

}  // namespace

std::unique_ptr<Step> make_loop_step(const Kernel& kernel) { return std::make_unique<LoopStep>(kernel); }

}  // namespace castiron::cpu
