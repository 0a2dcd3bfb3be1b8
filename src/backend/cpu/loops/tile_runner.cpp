#include "backend/cpu/loops/tile_runner.hpp"

#include <algorithm>
#include <cstring>

#include "backend/cpu/loops/descent.hpp"
#include "backend/cpu/loops/short_vectors.hpp"
#include "backend/cpu/loops/transfer.hpp"
#include "support/arithmetic.hpp"
#include "support/cancel_meter.hpp"

namespace castiron::cpu {
namespace {

using Kind = TileOperation::Kind;
using Reduces = TileProgram::Reduces;
constexpr int none = TileOperation::none;

// A few float32 tiles of this many elements fit a 32 KB L1.
constexpr int64_t usual_elements = 2048;

// So many partial results of a reduction are kept before they are combined.
constexpr int64_t most_partials = 32;

// A wider load of fields that were just stored one by one would wait for every earlier store to finish.
void copy_fields(const volatile Tile& from, Tile& to) {
  to = {from.data, from.row_stride, from.column_stride};
}

// Where little passes through the scratch, longer tiles spread the cost of starting each operation.
int64_t elements_in_tile(const TileProgram& program, std::span<const int64_t> parameters,
                         bool shares_columns) {
  int64_t bytes = program.store.operands.empty() && parameters[program.store.parameters + 2] == 1 ? 1 : 5;
  for (const TileOperation& operation : program.operations) {
    const bool is_in_place = operation.kind == Kind::Load
                                 ? operation.operands.empty() && parameters[operation.parameters + 2] == 1
                                 : &operation == &program.operations[program.result];
    if (operation.by_column && !is_in_place) bytes += byte_width(operation.dtype);
  }
  const bool is_bounded = program.reduces != Reduces::Nothing || shares_columns;
  return usual_elements * (is_bounded || bytes > 4 ? 1 : 4);
}

bool is_costly(const TileOperation& operation) {
  return operation.kind == Kind::Routine && operation.dtype == DType::Float32 && operation.cycles > 0.9F;
}

// start, start + step, ...
void count_along(int64_t* to, int64_t start, int64_t step, int64_t columns) {
  using Pair = ShortVector<int64_t>::Type;
  Pair next = {start, start + step};
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + 2 <= columns; i += 2, next += 2 * step) std::memcpy(to + i, &next, sizeof next);
  if (i < columns) to[i] = next[0];
}

}  // namespace

// One tile's pass through the program.
class TileRunner::Execution {
 public:
  Execution(const TileRunner& runner, const Region& tile, const Frame& frame, std::byte* scratch)
      : runner_(runner),
        program_(runner.program_),
        tile_(tile),
        frame_(frame),
        slots_(scratch),
        values_(reinterpret_cast<Tile*>(scratch + program_.slots * runner.slot_bytes_)) {}

  // Below the first tile, what is the same in every row is still there.
  void run(const Tile& accumulator, bool is_first) {
    accumulator_ = accumulator;
    for (int i = 0; i < std::ssize(program_.operations); ++i) {
      if (is_first || program_.operations[i].by_row) step(i);
    }
    store();
  }

  // One chunk of a pass. Its reductions write their partial result of that number.
  void run(const TileProgram::Pass& pass, int64_t partial) {
    for (const int i : pass.operations) {
      const TileOperation& operation = program_.operations[i];
      if (operation.kind != Kind::Reduce) {
        step(i);
        continue;
      }
      const bool is_own = std::ranges::count(pass.reductions, i) > 0;
      values_[i] = partials_of(operation, is_own ? partial : 0);
      if (is_own) execute(operation, values_[i]);
    }
    if (pass.reductions.empty()) store();
  }

  // Into the first of them.
  void combine_partials(const TileProgram::Pass& pass, int64_t count) const {
    for (const int i : pass.reductions) {
      const TileOperation& operation = program_.operations[i];
      const Tile first = partials_of(operation, 0);
      const Tile all{first.data, columns_of(operation), 1};
      program_.reduces == Reduces::AlongRows ? operation.routine(first, &all, 1, count)
                                             : operation.routine(first, &all, count, columns_of(operation));
    }
  }

 private:
  void step(int i) {
    const TileOperation& operation = program_.operations[i];
    const TileOperation& store = program_.store;
    Tile& result = values_[i];
    result = {slots_ + operation.slot * runner_.slot_bytes_, operation.by_row ? columns_of(operation) : 0,
              operation.by_column ? 1 : 0};
    if (i == program_.result && writes_its_tile(operation) && operation.by_row == store.by_row &&
        operation.by_column == store.by_column) {
      const Address target = address_of(store);
      is_stored_ = is_plain(store, target);
      if (is_stored_) result = view_of(store, target);
    }
    if (operation.kind == Kind::Accumulator) {
      result = accumulator_;
    } else {
      execute(operation, result);
    }
  }

  void store() {
    const TileOperation& store = program_.store;
    if (!is_stored_)
      store_tile(store.dtype, access_of(store), values_[program_.result], rows_of(store), columns_of(store));
  }

  Tile partials_of(const TileOperation& reduction, int64_t partial) const {
    std::byte* const first = slots_ + runner_.partials_at_ + reduction.reduction * runner_.partial_bytes_;
    return {first + partial * columns_of(reduction) * byte_width(reduction.dtype), 0,
            reduction.by_column ? 1 : 0};
  }

  int64_t rows_of(const TileOperation& operation) const { return operation.by_row ? tile_.rows : 1; }
  int64_t columns_of(const TileOperation& operation) const { return operation.by_column ? tile_.columns : 1; }

  Access access_of(const TileOperation& operation) {
    const auto offsets = [&](size_t position) {
      return position < operation.operands.size() ? values_[operation.operands[position]]
                                                  : Tile{reinterpret_cast<std::byte*>(&zero_)};
    };
    return {frame_.buffers[operation.buffer], address_of(operation), offsets(0), offsets(1),
            guard_of(operation)};
  }
  Tile guard_of(const TileOperation& operation) {
    return operation.guard == none ? Tile{&true_} : values_[operation.guard];
  }

  Address address_of(const TileOperation& operation) const {
    const int64_t* numbers = &runner_.parameters_[operation.parameters];
    Address address{numbers[0] + tile_.row * numbers[1] + tile_.column * numbers[2], numbers[1], numbers[2]};
    int64_t rest = tile_.fixed;
    for (size_t variable = runner_.extents_.size(); variable-- > 2;) {
      address.base += rest % runner_.extents_[variable] * numbers[variable + 1];
      rest /= runner_.extents_[variable];
    }
    return address;
  }

  // Whether routines can work on the buffer in place.
  bool is_plain(const TileOperation& access, const Address& address) const {
    return access.operands.empty() && access.guard == none &&
           address.column_stride == (access.by_column ? 1 : 0) &&
           (access.by_column || !access.by_row || address.row_stride == 1) &&
           (reinterpret_cast<uintptr_t>(frame_.buffers[access.buffer]) & (byte_width(access.dtype) - 1)) == 0;
  }

  bool writes_its_tile(const TileOperation& operation) const {
    return operation.kind == Kind::Routine ||
           (operation.kind == Kind::Load && !is_plain(operation, address_of(operation)));
  }

  Tile view_of(const TileOperation& access, const Address& address) const {
    return {frame_.buffers[access.buffer] + address.base * byte_width(access.dtype), address.row_stride,
            address.column_stride};
  }

  void call(const TileOperation& operation, const Tile& result, int64_t rows, int64_t columns) const {
    Tile* const operands = values_ + program_.operations.size();
    bool is_flat = result.row_stride == columns;
    for (size_t i = 0; i < operation.operands.size(); ++i) {
      const Tile& operand = values_[operation.operands[i]];
      copy_fields(operand, operands[i]);
      is_flat = is_flat && operand.row_stride == (operation.by_column       ? operand.column_stride * columns
                                                  : operand.row_stride != 0 ? 1
                                                                            : 0);
    }
    // Short rows that lie end to end make one long one.
    if (is_flat && operation.kind != Kind::Reduce && rows > 1 &&
        (operation.by_column || varies_by_row(operation, operands))) {
      for (Tile& operand : std::span(operands, operation.operands.size()))
        operand.column_stride = operand.row_stride != 0 ? 1 : 0;
      columns *= rows;
      rows = 1;
    }
    operation.routine(result, operands, rows, columns);
  }

  static bool varies_by_row(const TileOperation& operation, const Tile* operands) {
    return std::any_of(operands, operands + operation.operands.size(),
                       [](const Tile& tile) { return tile.row_stride != 0; });
  }

  // Fills the result, or points it at what is already in memory.
  void execute(const TileOperation& operation, Tile& result) {
    const int64_t rows = rows_of(operation);
    const int64_t columns = columns_of(operation);
    if (operation.kind == Kind::Constant) {
      result = {const_cast<std::byte*>(operation.constant)};
    } else if (operation.kind == Kind::Routine) {
      call(operation, result, rows, columns);
    } else if (operation.kind == Kind::Reduce) {
      const bool along_rows = program_.reduces == Reduces::AlongRows;
      call(operation, result, along_rows ? rows : tile_.rows, along_rows ? tile_.columns : columns);
    } else if (operation.kind == Kind::Load) {
      const Address address = address_of(operation);
      if (is_plain(operation, address)) {
        result = view_of(operation, address);
        return;
      }
      load_tile(operation.dtype, access_of(operation), result, rows, columns);
    } else if (operation.kind == Kind::Descend) {
      descend({operation.dtype, frame_.buffers[operation.records], frame_.buffers[operation.thresholds],
               frame_.buffers[operation.buffer], operation.levels},
              result, values_[operation.operands[0]], values_[operation.operands[1]], rows, columns);
    } else if (operation.kind == Kind::Position) {
      const Address at = address_of(operation);
      if (columns == 1) return count_along(result.row<int64_t>(0), at.base, at.row_stride, rows);
      for (int64_t row = 0; row < rows; ++row)
        count_along(result.row<int64_t>(row), at.base + row * at.row_stride, at.column_stride, columns);
    } else {
      check(operation, result, rows, columns);
    }
  }

  // Its routine says which indices are in range.
  void check(const TileOperation& operation, const Tile& result, int64_t rows, int64_t columns) {
    call(operation, result, rows, columns);
    const Tile guard = guard_of(operation);
    if (holds_throughout({result.data, 0, 1}, 0, rows * columns) && operation.guard == none) return;
    for (int64_t row = 0; row < rows; ++row) {
      if (holds_throughout(guard, row, columns) && holds_throughout(result, row, columns)) continue;
      for (int64_t i = 0; i < columns; ++i) {
        uint8_t& is_sound = result.row<uint8_t>(row)[i];
        if (element<uint8_t>(guard, row, i) == 0) {
          is_sound = 0;
        } else if (is_sound == 0 && !frame_.fault.happened.exchange(true)) {
          frame_.fault.index = element<int64_t>(values_[operation.operands[0]], row, i);
          frame_.fault.extent = element<int64_t>(values_[operation.operands[1]], row, i);
        }
      }
    }
  }

  const TileRunner& runner_;
  const TileProgram& program_;
  Region tile_;
  const Frame& frame_;
  std::byte* slots_;
  Tile* values_;  // of each operation, and then room for a routine's operands
  Tile accumulator_;
  bool is_stored_ = false;  // whether the result was written in place
  int64_t zero_ = 0;
  std::byte true_{1};
};

TileRunner::TileRunner(const TileProgram& program, const Binding& binding, int threads)
    : program_(program), parameters_(evaluate(program.parameters, binding)) {
  for (const Dim& variable : program.variables) extents_.push_back(extent_of(variable).evaluate(binding));
  const bool shares_columns = extents_[0] > 1 && program.has_column_work();
  const int64_t tile_elements = elements_in_tile(program, parameters_, shares_columns);
  const bool transposes =
      extents_[0] >= 4 && std::ranges::any_of(program.operations, [&](const TileOperation& operation) {
        return operation.kind == Kind::Load && parameters_[operation.parameters + 1] == 1 &&
               parameters_[operation.parameters + 2] >= 4;
      });
  const int64_t widest = transposes       ? std::max<int64_t>(64, tile_elements / extents_[0] / 16 * 16)
                         : shares_columns ? 512
                                          : tile_elements;
  tile_columns_ = std::min(extents_[1], widest);
  // Passes after the first compute some things again, so they wait for a longer axis.
  const bool has_one_pass = program.passes.size() == 2 && !program.passes[1].is_chunked;
  if (program.reduces == Reduces::DownColumns) {
    has_chunks_ = extents_[0] > (has_one_pass ? 128 : 2048);
    const int64_t widest_band = std::min<int64_t>(extents_[1], 256);
    // The rows do not depend on the threads, and so neither does the order of a sum.
    tile_rows_ = has_chunks_ ? std::min(extents_[0], 2 * tile_elements / widest_band) : extents_[0];
    const int64_t bands = ceil_quotient(threads, checked_product(std::span(extents_).subspan(2)));
    const int64_t wanted = has_chunks_ ? std::min(widest_band, ceil_quotient(extents_[1], bands))
                                       : ceil_quotient(tile_elements, extents_[0]);
    tile_columns_ = std::min(extents_[1], round_up(wanted, 16));
    band_rows_ = extents_[0];
  } else {
    if (program.reduces == Reduces::AlongRows) {
      has_chunks_ = extents_[1] > (has_one_pass                                         ? 4
                                   : std::ranges::any_of(program.operations, is_costly) ? 128
                                                                                        : 16) *
                                      tile_elements;
      tile_columns_ = has_chunks_ ? tile_elements : extents_[1];
    }
    tile_rows_ = std::clamp<int64_t>(tile_elements / tile_columns_, 1, extents_[0]);
    band_rows_ = shares_columns ? round_up(128, tile_rows_) : tile_rows_;
  }
  band_columns_ = program.reduces == Reduces::AlongRows ? extents_[1] : tile_columns_;
  int64_t width = 1;
  for (const TileOperation& operation : program.operations) {
    width = std::max(width, operation.by_row && operation.by_column ? byte_width(operation.dtype) : 0);
  }
  // The extra line keeps slots from sharing cache sets.
  slot_bytes_ =
      round_up(std::max(tile_rows_ * tile_columns_ * width, std::max(tile_rows_, tile_columns_) * 8), 64) +
      64;
  partials_at_ =
      program_.slots * slot_bytes_ +
      round_up((std::ssize(program_.operations) + most_operands) * static_cast<int64_t>(sizeof(Tile)), 64);
  if (has_chunks_)
    partial_bytes_ = most_partials * 8 * (program.reduces == Reduces::AlongRows ? 1 : tile_columns_);
}

int64_t TileRunner::scratch_bytes() const {
  return partials_at_ +
         partial_bytes_ * std::ranges::count(program_.operations, Kind::Reduce, &TileOperation::kind);
}

void TileRunner::run_in_chunks(const Region& region, const Frame& frame, std::byte* scratch) const {
  const bool along_rows = program_.reduces == Reduces::AlongRows;
  const int64_t length = along_rows ? region.columns : region.rows;
  const int64_t step = along_rows ? tile_columns_ : tile_rows_;
  CancelMeter meter;
  for (const TileProgram::Pass& pass : program_.passes) {
    for (int64_t first = 0, partials = 0; first < (pass.is_chunked ? length : 1); first += step) {
      Region chunk = region;
      (along_rows ? chunk.column : chunk.row) = first;
      (along_rows ? chunk.columns : chunk.rows) = std::min(step, length - first);
      Execution execution(*this, chunk, frame, scratch);
      execution.run(pass, partials++);
      if (partials == most_partials || first + step >= length)
        execution.combine_partials(pass, std::exchange(partials, 1));
      meter.add(chunk.rows * chunk.columns);
    }
  }
}

void TileRunner::run(const Region& region, const Frame& frame, std::byte* scratch,
                     const Tile& accumulator) const {
  if (has_chunks_) return run_in_chunks(region, frame, scratch);
  const int64_t columns = std::min(region.columns, tile_columns_);
  // A narrow region has room for more rows, as far as a slot can hold a column of int64.
  const int64_t rows = std::min(tile_rows_ * (tile_columns_ / columns), std::max(tile_rows_, tile_columns_));
  for (int64_t column = 0; column < region.columns; column += columns) {
    for (int64_t row = 0; row < region.rows; row += rows) {
      const Region tile{region.row + row, std::min(rows, region.rows - row), region.column + column,
                        std::min(columns, region.columns - column), region.fixed};
      Tile sums = accumulator;
      if (sums.data != nullptr)
        sums.data = reinterpret_cast<std::byte*>(accumulator.row<float>(row) + column);
      Execution(*this, tile, frame, scratch).run(sums, row == 0);
    }
  }
}

}  // namespace castiron::cpu
