// A step is a chain of three loads, so 256 walks advance together, a level at a time and with no branches.
// Those that have come to rest are dropped every few levels, so a deep tree costs about its mean depth.
#include "backend/cpu/loops/descent.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace castiron::cpu {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t record_size = 3;

// A load from `rest + stride * i`, where i is a number that an instruction holds.
struct Lookup {
  int position;
  int buffer;
  Dim rest;
};

std::optional<Lookup> match_lookup(const Loop& loop, int slot, int64_t stride, DType dtype, DType word) {
  const Instruction& load = loop.code[slot];
  if (load.kind != Kind::Load || load.dtype != dtype || load.guard != Instruction::none) return std::nullopt;
  const std::vector<int> binds = dependencies(loop, load);
  if (binds.size() != 1) return std::nullopt;
  const Instruction& bind = loop.code[binds[0]];
  const Instruction& whole = loop.code[bind.operands[0]];
  const int position = whole.kind == Kind::Cast && loop.code[whole.operands[0]].dtype == word
                           ? whole.operands[0]
                           : bind.operands[0];
  Dim rest = load.index - bind.index * stride;
  if (rest.mentions(bind.index)) return std::nullopt;
  return Lookup{position, load.buffer, std::move(rest)};
}

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T, class Real>
class Walkers {
 public:
  explicit Walkers(const Walk& walk) : walk_(walk) {}

  void add(T start, int64_t row_start, T* result) {
    walkers_[count_++] = {start, walk_.features + row_start * width, result};
    if (count_ == capacity) finish();
  }

  void finish() {
    int left = walk_.levels;
    for (int levels = first_round; left > 0 && count_ > 0; levels = later_round) {
      if (left <= levels + 1) levels = left;
      left -= levels;
      for (int level = 1; level < levels; ++level) step_all();
      last_step(left > 0);
    }
    count_ = 0;
  }

 private:
  struct Walker {
    int64_t record;
    const std::byte* row;
    T* result;
  };

  static constexpr int64_t width = sizeof(T);
  static constexpr int capacity = 256;
  static constexpr int first_round = 6;
  static constexpr int later_round = 3;

  static T next_of(const Walker& walker, const Walk& walk) {
    const std::byte* record = walk.records + walker.record * (record_size * width);
    const auto feature = load<Real>(walker.row + load<T>(record) * width);
    const bool is_low = feature <= load<Real>(walk.thresholds + walker.record * width);
    return load<T>(record + (2 - static_cast<int64_t>(is_low)) * width);
  }

  void step_all() {
    const Walk walk = walk_;
#pragma GCC unroll 4
    for (int i = 0, count = count_; i < count; ++i) walkers_[i].record = next_of(walkers_[i], walk);
  }

  // A walk that a step has not moved will never move. Dropping is a pass of its own, so that no store's
  // address waits for a step.
  void last_step(bool drops) {
    const Walk walk = walk_;
    const int count = count_;
    std::array<bool, capacity> has_moved;
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      Walker& walker = walkers_[i];
      const int64_t next = *walker.result = next_of(walker, walk);
      has_moved[i] = next != walker.record;
      walker.record = next;
    }
    int kept = 0;
    for (int i = 0; drops && i < count; ++i) {
      walkers_[kept] = walkers_[i];
      kept += static_cast<int>(has_moved[i]);
    }
    count_ = kept;
  }

  const Walk& walk_;
  std::array<Walker, capacity> walkers_;
  int count_ = 0;
};

template <class T, class Real>
void descend_as(const Walk& walk, const Tile& result, const Tile& starts, const Tile& row_starts,
                int64_t rows, int64_t columns) {
  Walkers<T, Real> walkers(walk);
  for (int64_t row = 0; row < rows; ++row) {
    const T* firsts = starts.row<T>(row);
    const int64_t* places = row_starts.row<int64_t>(row);
    T* results = result.row<T>(row);
    for (int64_t i = 0; i < columns; ++i)
      walkers.add(firsts[i * starts.column_stride], places[i * row_starts.column_stride], results + i);
  }
  walkers.finish();
}

}  // namespace

std::optional<Descent> match_descent(const Loop& loop, const Instruction& last) {
  const DType word = last.dtype;
  if (last.kind != Kind::Select || (word != DType::Int32 && word != DType::Int64)) return std::nullopt;
  const Instruction& test = loop.code[last.operands[0]];
  if (test.kind != Kind::Binary || test.function != Function::LessEqual) return std::nullopt;
  const DType real = word == DType::Int32 ? DType::Float32 : DType::Float64;
  auto feature = match_lookup(loop, test.operands[0], 1, real, word);
  const auto column = feature ? match_lookup(loop, feature->position, record_size, word, word) : std::nullopt;
  if (!feature || !column || column->rest != 0) return std::nullopt;
  const auto field = [&](int slot, int64_t stride, int64_t place, DType dtype) {
    const auto found = match_lookup(loop, slot, stride, dtype, word);
    return found && found->position == column->position && found->rest == place ? found->buffer
                                                                                : Instruction::none;
  };
  const int thresholds = field(test.operands[1], 1, 0, real);
  if (thresholds == Instruction::none || field(last.operands[1], record_size, 1, word) != column->buffer ||
      field(last.operands[2], record_size, 2, word) != column->buffer)
    return std::nullopt;
  return Descent{column->position, column->buffer, thresholds, feature->buffer, std::move(feature->rest)};
}

void descend(const Walk& walk, const Tile& result, const Tile& starts, const Tile& row_starts, int64_t rows,
             int64_t columns) {
  const auto run = walk.dtype == DType::Int32 ? descend_as<int32_t, float> : descend_as<int64_t, double>;
  run(walk, result, starts, row_starts, rows, columns);
}

}  // namespace castiron::cpu
