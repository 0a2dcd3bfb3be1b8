#include "backend/cpu/loops/tile_program.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "backend/cpu/loops/block_routines.hpp"
#include "backend/cpu/loops/descent.hpp"
#include "backend/cpu/loops/loop_patterns.hpp"
#include "backend/cpu/loops/quantization_routines.hpp"

namespace castiron::cpu {
namespace {

using Kind = TileOperation::Kind;
using Reduces = TileProgram::Reduces;
constexpr int none = TileOperation::none;

constexpr float vector_cycles = 0.2F;

float cycles_of(Function function, DType dtype) {
  const bool is_costly = info(function).kind == FunctionClass::Costly;
  if (dtype == DType::Float32 && vector_function_routine(function) != nullptr)
    return is_costly ? 5 * vector_cycles : vector_cycles;
  if (dtype == DType::Float32 && transcendental_routine(function) != nullptr) return 15 * vector_cycles;
  if (block_function_routine(function, dtype) != nullptr)
    return (is_division(function) ? 15 : 3) * vector_cycles;
  return is_costly || is_division(function) ? 15 : 1.5F;
}

class Translator {
 public:
  explicit Translator(TileProgram& program) : program_(program) {}

  void translate(const Loop& loop) {
    std::vector<int> results;
    for (const Instruction& instruction : loop.code) {
      if (const auto ramp = match_ramp(loop, instruction)) {
        results.push_back(translate(*ramp, results[ramp->x]));
        continue;
      }
      if (const auto tap = match_tap(loop, instruction)) {
        results.push_back(translate(*tap, results));
        continue;
      }
      if (const auto descent = match_descent(loop, instruction)) {
        results.push_back(translate(*descent, cast(results[descent->start], instruction.dtype)));
        continue;
      }
      if (const int fused = translate_rescaling(loop, instruction, results); fused != none) {
        results.push_back(fused);
        continue;
      }
      std::vector<int> operands;
      for (const int operand : instruction.operands) operands.push_back(results[operand]);
      results.push_back(translate(instruction, std::move(operands),
                                  instruction.guard == none ? none : results[instruction.guard]));
    }
    program_.store = addressed(Kind::Load, loop.offset);
    program_.store.dtype = loop.dtype;
    program_.store.buffer = loop.buffer;
    inherit_variation(program_.store);
    program_.result = cast(results.back(), loop.dtype);
  }

 private:
  void inherit_variation(TileOperation& operation) const {
    std::vector<int> sources = operation.operands;
    if (operation.guard != none) sources.push_back(operation.guard);
    for (const int source : sources) {
      operation.by_row |= program_.operations[source].by_row;
      operation.by_column |= program_.operations[source].by_column;
    }
  }

  int add(TileOperation operation) {
    inherit_variation(operation);
    if (operation.kind == Kind::Reduce)
      (program_.reduces == Reduces::AlongRows ? operation.by_column : operation.by_row) = false;
    program_.operations.push_back(std::move(operation));
    return static_cast<int>(program_.operations.size()) - 1;
  }

  int parameter(const Dim& size) {
    program_.parameters.push_back(size);
    return static_cast<int>(program_.parameters.size()) - 1;
  }

  DType dtype_of(int operation) const { return program_.operations[operation].dtype; }

  int cast(int operand, DType dtype) {
    return dtype_of(operand) == dtype
               ? operand
               : add({Kind::Routine, dtype, {operand}, cast_routine(dtype_of(operand), dtype)});
  }

  int call(Function function, std::vector<int> operands) {
    const DType dtype = dtype_of(operands[0]);
    return add({.dtype = result_dtype(function, dtype),
                .operands = std::move(operands),
                .routine = function_routine(function, dtype),
                .cycles = cycles_of(function, dtype)});
  }

  int atom(const AtomPtr& factor) {
    switch (factor->kind) {
      case Atom::Kind::Variable:
        return bound_.contains(factor->id) ? bound_[factor->id] : position(Dim(factor));
      case Atom::Kind::FloorDiv:
        return call(Function::FloorDivide, {position(factor->a), position(factor->b)});
      case Atom::Kind::Mod: return call(Function::Modulo, {position(factor->a), position(factor->b)});
      default:
        return call(factor->kind == Atom::Kind::Min ? Function::Minimum : Function::Maximum,
                    {position(factor->a), position(factor->b)});
    }
  }

  // The linear part of an index becomes parameters, and any other terms become arithmetic on tiles.
  TileOperation addressed(Kind kind, const Dim& index) {
    const Linear linear = split_linear(index, program_.variables);
    Dim base = linear.rest.constant();
    int sums[] = {none, none};  // of the terms that vary along a row, and of the rest
    for (const Term& term : linear.rest.terms()) {
      Dim scale = term.coefficient;
      int value = none;
      for (const AtomPtr& factor : term.factors) {
        if (!factor->has_variables) {
          scale = scale * Dim(factor);
        } else {
          value = value == none ? atom(factor) : call(Function::Multiply, {value, atom(factor)});
        }
      }
      if (value == none) {
        base = base + scale;
        continue;
      }
      if (scale != 1) value = call(Function::Multiply, {value, position(scale)});
      int& sum = sums[program_.operations[value].by_column ? 0 : 1];
      sum = sum == none ? value : call(Function::Add, {sum, value});
    }
    TileOperation operation{.kind = kind,
                            .parameters = parameter(base),
                            .by_row = linear.strides[0] != 0,
                            .by_column = linear.strides[1] != 0};
    for (const Dim& stride : linear.strides) parameter(stride);
    std::ranges::remove_copy(sums, std::back_inserter(operation.operands), none);
    return operation;
  }

  int position(const Dim& index) {
    TileOperation linear = addressed(Kind::Position, index);
    std::vector<int> terms = std::exchange(linear.operands, {});
    const auto numbers = std::span(program_.parameters).subspan(linear.parameters);
    linear.cycles = 2 * vector_cycles;
    if (terms.empty() || std::ranges::count(numbers, 0) != std::ssize(numbers))
      terms.push_back(add(std::move(linear)));
    while (terms.size() > 1) {
      const int last = terms.back();
      terms.pop_back();
      terms.back() = call(Function::Add, {terms.back(), last});
    }
    return terms[0];
  }

  TileOperation against_extent(IndexTest test, int index, const Dim& extent) {
    return {.dtype = test == IndexTest::Bind ? DType::Int64 : DType::Bool,
            .operands = {index, position(extent)},
            .routine = index_routine(test),
            .cycles = 4 * vector_cycles};
  }

  int float_constant(float number) {
    TileOperation constant{Kind::Constant, DType::Float32};
    std::memcpy(constant.constant, &number, sizeof number);
    return add(std::move(constant));
  }

  // None unless the instruction ends such a pattern.
  int translate_rescaling(const Loop& loop, const Instruction& last, const std::vector<int>& results) {
    const auto quantized = match_quantize(loop, last);
    const auto found = quantized ? quantized : match_dequantize(loop, last);
    if (!found) return none;
    const int x = results[found->x];
    const Routine routine =
        quantized ? quantize_routine(last.dtype, found->divides) : dequantize_routine(dtype_of(x));
    if (routine == nullptr) return none;
    const auto given_or = [&](int slot, float usual) {
      return slot != none ? results[slot] : float_constant(usual);
    };
    return add({.dtype = last.dtype,
                .operands = {x, given_or(found->factor, 1), given_or(found->zero_point, 0)},
                .routine = routine,
                .cycles = 2 * vector_cycles});
  }

  int translate(const Ramp& ramp, int x) {
    std::vector<int> operands = {x};
    for (const float number : ramp.constants) operands.push_back(float_constant(number));
    return add({.dtype = DType::Float32,
                .operands = std::move(operands),
                .routine = ramp_routine(ramp.gates),
                .cycles = vector_cycles});
  }

  int translate(const WeightedTap& tap, const std::vector<int>& results) {
    const int total = tap.total != none ? results[tap.total] : float_constant(-0.0F);
    const int is_inside =
        tap.is_inside != none
            ? results[tap.is_inside]
            : add({.kind = Kind::Constant, .dtype = DType::Bool, .constant = {std::byte{1}}});
    return add({.dtype = DType::Float32,
                .operands = {total, is_inside, results[tap.pixel], results[tap.weight]},
                .routine = tap_routine(),
                .cycles = 2 * vector_cycles});
  }

  // A step that goes on from a like one lengthens that one's walk.
  int translate(const Descent& descent, int start) {
    constexpr float step_cycles = 4;
    const auto known = std::ranges::find(row_starts_, descent.row, &std::pair<Dim, int>::first);
    const int row = known != row_starts_.end()
                        ? known->second
                        : row_starts_.emplace_back(descent.row, position(descent.row)).second;
    TileOperation walk = program_.operations[start];
    if (walk.kind != Kind::Descend || walk.buffer != descent.features || walk.records != descent.records ||
        walk.thresholds != descent.thresholds || walk.operands[1] != row) {
      walk = {.kind = Kind::Descend,
              .dtype = dtype_of(start),
              .operands = {start, row},
              .buffer = descent.features,
              .records = descent.records,
              .thresholds = descent.thresholds};
    }
    walk.cycles = step_cycles * static_cast<float>(++walk.levels);
    return add(std::move(walk));
  }

  int translate(const Instruction& instruction, std::vector<int> operands, int guard) {
    using Source = Instruction::Kind;
    const DType dtype = instruction.dtype;
    switch (instruction.kind) {
      case Source::Load: {
        TileOperation load = addressed(Kind::Load, instruction.index);
        load.dtype = dtype;
        load.buffer = instruction.buffer;
        load.guard = guard;
        return cast(add(std::move(load)), widened(dtype));
      }
      case Source::Accumulator:
        return add({.kind = Kind::Accumulator, .dtype = dtype, .by_row = true, .by_column = true});
      case Source::Constant: {
        TileOperation constant{Kind::Constant, dtype};
        instruction.constant.store(constant.constant);
        return add(std::move(constant));
      }
      case Source::Index: return position(instruction.index);
      case Source::Inside:
        return add(against_extent(IndexTest::Inside, position(instruction.index), instruction.extent));
      case Source::Check: {
        TileOperation check = against_extent(IndexTest::Check, operands[0], instruction.extent);
        check.kind = Kind::Check;
        check.guard = guard;
        return add(std::move(check));
      }
      case Source::Bind:
        return bound_[instruction.index.as_atom()->id] =
                   add(against_extent(IndexTest::Bind, operands[0], extent_of(instruction.index)));
      case Source::Select:
        return add({.dtype = dtype,
                    .operands = std::move(operands),
                    .routine = select_routine(dtype),
                    .cycles = dtype == DType::Float32 ? vector_cycles : 1.5F});
      case Source::Cast: return cast(cast(operands[0], dtype), widened(dtype));
      case Source::Reduce:
        return add({Kind::Reduce, dtype, std::move(operands),
                    reduce_routine(instruction.function, dtype, program_.reduces == Reduces::DownColumns)});
      default: return call(instruction.function, std::move(operands));
    }
  }

  TileProgram& program_;
  std::map<int, int> bound_;                     // the operation that holds each bound variable
  std::vector<std::pair<Dim, int>> row_starts_;  // of descents, with their operations
};

// A pattern leaves behind the steps that it stands for.
void drop_unused(TileProgram& program) {
  std::vector<TileOperation>& operations = program.operations;
  const auto for_each_source = [](TileOperation& operation, const auto& visit) {
    std::ranges::for_each(operation.operands, visit);
    if (operation.guard != none) visit(operation.guard);
  };
  std::vector<bool> is_used(operations.size());
  const auto use = [&](int source) { is_used[source] = true; };
  use(program.result);
  for_each_source(program.store, use);
  for (size_t i = operations.size(); i-- > 0;) {
    if (operations[i].kind == Kind::Check) is_used[i] = true;
    if (is_used[i]) for_each_source(operations[i], use);
  }
  std::vector<TileOperation> kept;
  std::vector<int> places(operations.size());
  const auto renumber = [&](int& source) { source = places[source]; };
  for (size_t i = 0; i < operations.size(); ++i) {
    places[i] = static_cast<int>(kept.size());
    if (is_used[i]) for_each_source(kept.emplace_back(std::move(operations[i])), renumber);
  }
  renumber(program.result);
  for_each_source(program.store, renumber);
  operations = std::move(kept);
}

// Reusing slots keeps a long program's tiles in L1. What is the same in every row keeps a slot to itself, so
// that it need not be computed again for the tile below.
void assign_slots(TileProgram& program) {
  std::vector<TileOperation>& operations = program.operations;
  std::vector<size_t> last_use(operations.size());
  std::vector<bool> lasts(operations.size());
  const auto use = [&](int source, size_t user) {
    last_use[source] = user;
    if (!operations[source].by_row && operations[source].kind != Kind::Constant &&
        program.reduces != Reduces::DownColumns && (user == operations.size() || operations[user].by_row))
      lasts[source] = true;
  };
  for (size_t i = 0; i <= operations.size(); ++i) {
    const TileOperation& operation = i < operations.size() ? operations[i] : program.store;
    for (const int operand : operation.operands) use(operand, i);
    if (operation.guard != none) use(operation.guard, i);
  }
  use(program.result, operations.size());
  std::vector<size_t> busy_until;
  for (size_t i = 0; i < operations.size(); ++i) {
    const auto free = std::ranges::find_if(busy_until, [&](size_t until) { return until < i && !lasts[i]; });
    operations[i].slot = static_cast<int>(free - busy_until.begin());
    (free == busy_until.end() ? busy_until.emplace_back() : *free) =
        lasts[i] ? operations.size() : last_use[i];
  }
  program.slots = static_cast<int>(busy_until.size());
}

void plan_passes(TileProgram& program) {
  std::vector<TileOperation>& operations = program.operations;
  const auto sources_of = [](const TileOperation& operation) {
    std::vector<int> sources = operation.operands;
    if (operation.guard != none) sources.push_back(operation.guard);
    return sources;
  };
  const auto varies = [&](const TileOperation& operation) {
    return program.reduces == Reduces::AlongRows ? operation.by_column : operation.by_row;
  };
  std::vector<size_t> ready(operations.size());  // the first pass that can read each
  for (int i = 0, reductions = 0; i < std::ssize(operations); ++i) {
    for (const int source : sources_of(operations[i])) ready[i] = std::max(ready[i], ready[source]);
    if (operations[i].kind != Kind::Reduce) continue;
    operations[i].reduction = reductions++;
    program.passes.resize(std::max(program.passes.size(), ready[i] + 1));
    program.passes[ready[i]++].reductions.push_back(i);
  }
  program.passes.push_back({.is_chunked = varies(program.store)});
  std::vector<bool> has_run(operations.size());
  for (TileProgram::Pass& pass : program.passes) {
    const bool is_last = pass.reductions.empty();
    std::vector<bool> is_needed(operations.size());
    for (const int root : is_last ? sources_of(program.store) : pass.reductions) is_needed[root] = true;
    if (is_last) is_needed[program.result] = true;
    for (int i = static_cast<int>(operations.size()) - 1; i >= 0; --i) {
      if (!is_needed[i] && !(is_last && operations[i].kind == Kind::Check && !has_run[i])) continue;
      pass.operations.push_back(i);
      pass.is_chunked |= varies(operations[i]);
      has_run[i] = true;
      if (operations[i].kind == Kind::Reduce && std::ranges::count(pass.reductions, i) == 0) continue;
      for (const int source : sources_of(operations[i])) is_needed[source] = true;
    }
    std::ranges::reverse(pass.operations);
  }
}

}  // namespace

bool TileProgram::has_column_work() const {
  return reduces == Reduces::Nothing && std::ranges::any_of(operations, [](const TileOperation& operation) {
           return !operation.by_row && operation.by_column && operation.kind != Kind::Load;
         });
}

TileProgram make_tile_program(const Loop& loop, Reduces reduces) {
  TileProgram program{.reduces = reduces};
  std::vector<Dim> variables = loop.variables();
  for (int id = -1; variables.size() < 2; --id) variables.insert(variables.begin(), Dim::variable(id, 1));
  std::rotate(variables.begin(), variables.end() - 2, variables.end());
  if (program.reduces == Reduces::DownColumns) std::swap(variables[0], variables[1]);
  program.variables = std::move(variables);
  Translator(program).translate(loop);
  drop_unused(program);
  assign_slots(program);
  if (reduces != Reduces::Nothing) plan_passes(program);
  return program;
}

}  // namespace castiron::cpu
