#include "schedule/loop.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace castiron {
namespace {

using Kind = Instruction::Kind;

void merge_within(Loop& loop, std::vector<Dim>& variables) {
  for (size_t position = variables.size(); position-- > 1;) {
    const Dim major = variables[position - 1];
    const Dim minor = variables[position];
    const Dim merged = Dim::variable(unused_variable_id(loop), extent_of(major) * extent_of(minor));
    const auto rewritten = [&](const Dim& index) {
      return index.substitute(minor, merged).substitute(major, 0);
    };
    bool as_one = true;
    loop.for_each_index([&](Dim& index) {
      as_one = as_one && rewritten(index).substitute(merged, major * extent_of(minor) + minor) == index;
    });
    if (!as_one) continue;
    loop.for_each_index([&](Dim& index) { index = rewritten(index); });
    variables[position - 1] = merged;
    variables.erase(variables.begin() + static_cast<int64_t>(position));
  }
}

std::string instruction_text(const Instruction& instruction) {
  switch (instruction.kind) {
    case Kind::Load: return text("b{}[{}]", instruction.buffer, instruction.index);
    case Kind::Store: return text("store to b{}[{}]", instruction.buffer, instruction.index);
    case Kind::Accumulator: return "accumulator";
    case Kind::Constant: return to_string(instruction.constant);
    case Kind::Index: return to_string(instruction.index);
    case Kind::Inside: return text("0 <= {} < {}", instruction.index, instruction.extent);
    case Kind::Check: return text("check against {}", instruction.extent);
    case Kind::Bind: return text("bind {} to", instruction.index);
    case Kind::Select: return "select";
    case Kind::Cast: return "cast";
    case Kind::Reduce: return text("reduce {}", instruction.function);
    default: return to_string(instruction.function);
  }
}

}  // namespace

int Loop::own_result() const {
  int own = result();
  while (code[own].kind == Kind::Store) own = code[own].operands[1];
  return own;
}

bool Loop::reduces() const { return std::ranges::count(code, Kind::Reduce, &Instruction::kind) > 0; }

std::vector<Dim> Loop::variables() const {
  std::vector<Dim> all = outer;
  all.insert(all.end(), inner.begin(), inner.end());
  return all;
}

void Loop::for_each_index(const std::function<void(Dim&)>& visit) {
  for (Instruction& instruction : code) {
    if (instruction.kind != Kind::Bind) visit(instruction.index);
  }
  visit(offset);
}

void Loop::keep_only(int result) {
  std::vector<int> position(code.size(), Instruction::none);
  std::vector<Instruction> kept;
  const bool binds = std::ranges::find(code, Kind::Bind, &Instruction::kind) != code.end();
  const std::function<void(int)> place = [&](int old) {
    if (position[old] != Instruction::none) return;
    Instruction instruction = code[old];
    // Looking for an index's Binds is a pass over all the code, which a long concatenation cannot afford.
    for (const int needed : binds ? dependencies(*this, instruction) : instruction.operands) place(needed);
    if (instruction.guard != Instruction::none) place(instruction.guard);
    for (int& operand : instruction.operands) operand = position[operand];
    if (instruction.guard != Instruction::none) instruction.guard = position[instruction.guard];
    position[old] = static_cast<int>(kept.size());
    kept.push_back(std::move(instruction));
  };
  place(result);
  code = std::move(kept);
}

Shape extents_of(const std::vector<Dim>& variables) {
  Shape extents;
  for (const Dim& variable : variables) extents.push_back(extent_of(variable));
  return extents;
}

Dim iteration_count(const std::vector<Dim>& variables) {
  Dim count = 1;
  for (const Dim& variable : variables) count = count * extent_of(variable);
  return count;
}

std::vector<int> dependencies(const Loop& loop, const Instruction& instruction) {
  std::vector<int> needed = instruction.operands;
  if (instruction.guard != Instruction::none) needed.push_back(instruction.guard);
  if (instruction.kind == Kind::Bind || !instruction.index.has_variables()) return needed;
  for (int other = 0; other < std::ssize(loop.code); ++other) {
    if (loop.code[other].kind == Kind::Bind && instruction.index.mentions(loop.code[other].index))
      needed.push_back(other);
  }
  return needed;
}

std::vector<bool> varies_with(const Loop& loop, const std::vector<Dim>& variables) {
  const bool all_inner = std::ranges::all_of(
      variables, [&](const Dim& variable) { return std::ranges::count(loop.inner, variable) > 0; });
  std::vector<bool> varies;
  for (const Instruction& instruction : loop.code) {
    const bool own =
        instruction.kind == Kind::Accumulator || std::ranges::any_of(variables, [&](const Dim& variable) {
          return instruction.index.mentions(variable);
        });
    const bool inherited =
        std::ranges::any_of(dependencies(loop, instruction), [&](int other) { return varies[other]; });
    varies.push_back((own || inherited) && !(instruction.kind == Kind::Reduce && all_inner));
  }
  return varies;
}

int unused_variable_id(const Loop& loop) {
  int id = 0;
  const auto avoid = [&](const Dim& variable) { id = std::max(id, variable.as_atom()->id + 1); };
  for (const Dim& variable : loop.variables()) avoid(variable);
  for (const Instruction& instruction : loop.code) {
    if (instruction.kind == Kind::Bind) avoid(instruction.index);
  }
  return id;
}

void merge_variables(Loop& loop) {
  merge_within(loop, loop.outer);
  merge_within(loop, loop.inner);
}

void flatten_variables(Loop& loop, std::vector<Dim>& variables) {
  if (variables.size() == 1) return;
  const Dim flat = Dim::variable(unused_variable_id(loop), iteration_count(variables));
  const Index parts = unflatten(flat, extents_of(variables));
  loop.for_each_index([&](Dim& index) {
    for (size_t i = 0; i < parts.size(); ++i) index = index.substitute(variables[i], parts[i]);
    index = recombine(index);
  });
  variables = {flat};
}

bool reduces_columns(const Loop& loop) {
  if (loop.outer.empty() || loop.inner.empty()) return false;
  const std::vector<bool> in_reduction = varies_with(loop, loop.inner);
  int votes = 0;
  for (size_t i = 0; i < loop.code.size(); ++i) {
    if (loop.code[i].kind != Kind::Load || !in_reduction[i]) continue;
    const Shape strides =
        split_linear(loop.code[i].index, std::vector{loop.outer.back(), loop.inner.back()}).strides;
    votes += (strides[0] == 1 ? 1 : 0) - (strides[1] == 1 ? 1 : 0);
  }
  return votes > 0;
}

std::string to_string(const Loop& loop) {
  const auto bounds = [](const std::vector<Dim>& variables) {
    std::vector<std::string> texts;
    for (const Dim& variable : variables) texts.push_back(text("{} < {}", variable, extent_of(variable)));
    return texts;
  };
  std::string printed = text("  for {}, {}\n", bounds(loop.outer), bounds(loop.inner));
  for (size_t i = 0; i < loop.code.size(); ++i) {
    const Instruction& instruction = loop.code[i];
    printed += text("    r{}: {} = {}", i, instruction.dtype, instruction_text(instruction));
    for (const int operand : instruction.operands) printed += text(" r{}", operand);
    printed += instruction.guard == Instruction::none ? "\n" : text(" if r{}\n", instruction.guard);
  }
  return printed + text("    b{}[{}] = r{}\n", loop.buffer, loop.offset, loop.result());
}

}  // namespace castiron
