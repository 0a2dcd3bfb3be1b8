#include "backend/cpu/loops/tiling_choice.hpp"

#include <algorithm>
#include <cmath>

#include "schedule/loop_pieces.hpp"

namespace castiron::cpu {
namespace {

using Kind = TileOperation::Kind;
using Reduces = TileProgram::Reduces;

// Bounds the time that a loop with many variables takes to compile.
constexpr size_t most_programs = 24;

// A rough model of a program's cycles for each element of its loop.
class Estimate {
 public:
  explicit Estimate(const TileRunner& runner)
      : runner_(runner),
        program_(runner.program()),
        rows_(runner.tile_rows()),
        columns_(runner.tile_columns()) {}

  double cycles() const {
    const auto band = static_cast<double>(std::min(runner_.band_rows(), runner_.extents()[0]));
    double total = 1.5 * cycles_of(program_.store);
    for (const TileOperation& operation : program_.operations)
      total += cycles_of(operation) * (operation.by_row ? 1 : static_cast<double>(rows_) / band);
    const auto elements = static_cast<double>(rows_ * columns_);
    return total / elements * (elements > 32768 ? 2 : 1);
  }

 private:
  double cycles_of(const TileOperation& operation) const {
    constexpr double start = 30;
    const auto rows = static_cast<double>(operation.by_row ? rows_ : 1);
    const auto columns = static_cast<double>(operation.by_column ? columns_ : 1);
    const int64_t tail = columns_ % 8;
    switch (operation.kind) {
      case Kind::Constant: return 0;
      case Kind::Load: return 2 * start + rows * access_cycles(operation, columns);
      case Kind::Reduce:
        return start +
               (program_.reduces == Reduces::AlongRows
                    ? rows * (60 + 0.2 * static_cast<double>(columns_) + 5 * static_cast<double>(tail))
                    : static_cast<double>(rows_ + 4) * (0.2 * columns + 5 * static_cast<double>(tail)));
      default: {
        const bool is_ragged = operation.cycles < 1 && operation.by_column && tail != 0;
        return start + rows * (columns * operation.cycles + (is_ragged ? 25 : operation.by_column ? 4 : 0));
      }
    }
  }

  // For one row.
  double access_cycles(const TileOperation& access, double columns) const {
    const auto varies = [&](int source) {
      return source != TileOperation::none && program_.operations[source].by_column;
    };
    const std::span<const int64_t> strides = runner_.parameters().subspan(access.parameters + 1, 2);
    if (varies(access.guard)) return 6 + 3 * columns;
    // Where rows are neighbours, each gathered element is in a cache line of its own.
    if (std::ranges::any_of(access.operands, varies)) return 6 + (strides[0] == 1 ? 4 : 1.5) * columns;
    if (!access.by_column) return 2;
    if (strides[1] == 1)
      return access.operands.empty() && access.guard == TileOperation::none ? 0 : 12 + 0.2 * columns;
    if (strides[0] == 1 && std::min(rows_, columns_) >= 4 && access.operands.empty())
      return 6 + 0.8 * columns;
    // Each element is in a cache line of its own, which the next row may share.
    const bool is_far = strides[1] > 16 || strides[1] < -16;
    return 6 + columns * (!is_far ? 1 : strides[0] == 1 && rows_ > 1 ? 2 : 4);
  }

  const TileRunner& runner_;
  const TileProgram& program_;
  int64_t rows_;
  int64_t columns_;
};

bool is_long(const Dim& variable) {
  return !extent_of(variable).is_constant() || extent_of(variable).constant() >= 64;
}

// Whether no other order could be much better: rows are long, and are read and written in place.
bool is_plain(const TileProgram& program) {
  const auto is_dense = [&](const TileOperation& access) {
    return access.kind != Kind::Load ||
           (access.operands.empty() && (!access.by_column || program.parameters[access.parameters + 2] == 1));
  };
  const bool has_long_tiles =
      is_long(program.variables[1]) &&
      (program.variables.size() == 2 || extent_of(program.variables[1]).is_constant());
  return has_long_tiles && is_dense(program.store) && std::ranges::all_of(program.operations, is_dense);
}

Loop with_last(Loop loop, size_t position, size_t from_end = 0) {
  const auto at = loop.outer.begin() + static_cast<int64_t>(position);
  std::rotate(at, at + 1, loop.outer.end() - static_cast<int64_t>(from_end));
  return loop;
}

// Its last two outer variables as one. Whatever then needs a division is the same in every row.
Loop with_longer_rows(Loop loop) {
  std::vector<Dim> last(loop.outer.end() - 2, loop.outer.end());
  flatten_variables(loop, last);
  loop.outer.pop_back();
  loop.outer.back() = last[0];
  return loop;
}

}  // namespace

TilingChoice::TilingChoice(Loop loop) {
  const bool reduces = loop.reduces();
  if (reduces) {
    const Reduces usual = reduces_columns(loop) ? Reduces::DownColumns : Reduces::AlongRows;
    flatten_variables(loop, loop.inner);
    programs_.push_back(make_tile_program(loop, usual));
  } else {
    programs_.push_back(make_tile_program(loop));
  }
  if (is_plain(programs_[0]) || loop.outer.empty()) return;
  const auto add = [&](const Loop& form) { reduces ? add_reductions(form) : add_maps(form); };
  add(loop);
  if (Loop straight = loop; split_divided_variable(straight, loop.outer.size() - 1)) add(straight);
  if (loop.outer.size() > 1 && !is_long(loop.outer.back())) add(with_longer_rows(loop));
  for (size_t column = loop.outer.size() - 1; column-- > 0;) add(with_last(loop, column));
}

void TilingChoice::add_maps(const Loop& loop) {
  if (loop.outer.size() == 1) return programs_.push_back(make_tile_program(loop));
  for (size_t row = loop.outer.size() - 1; row-- > 0 && programs_.size() < most_programs;)
    programs_.push_back(make_tile_program(with_last(loop, row, 1)));
}

void TilingChoice::add_reductions(const Loop& loop) {
  for (const Reduces way : {Reduces::AlongRows, Reduces::DownColumns}) {
    if (programs_.size() < most_programs) programs_.push_back(make_tile_program(loop, way));
  }
}

const TileProgram* TilingChoice::best_for(const Binding& binding) const {
  const auto extent = [&](const Dim& variable) { return extent_of(variable).evaluate(binding); };
  if (std::ranges::count(programs_[0].variables, 0, extent) > 0) return nullptr;
  const TileProgram* best = programs_.data();
  double least = INFINITY;
  for (size_t i = 0; programs_.size() > 1 && i < programs_.size(); ++i) {
    // The model knows little of caches, so a later order must be clearly better.
    const double cycles = Estimate(TileRunner(programs_[i], binding)).cycles();
    if (cycles > 0.85 * least) continue;
    best = &programs_[i];
    least = cycles;
  }
  return best;
}

}  // namespace castiron::cpu
