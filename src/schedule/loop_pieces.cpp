#include "schedule/loop_pieces.hpp"

#include <algorithm>
#include <optional>
#include <set>

namespace castiron {
namespace {

using Kind = Instruction::Kind;
constexpr int none = Instruction::none;

// The least constant that divides `variable` somewhere in the index, and its extent evenly; or 0.
int64_t least_divisor(const Dim& index, const Dim& variable, int64_t least) {
  const Dim& extent = extent_of(variable);
  for (const Term& term : index.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->is_leaf() || !atom->has_variables) continue;
      least = least_divisor(atom->a, variable, least);
      const bool divides = atom->kind == Atom::Kind::FloorDiv || atom->kind == Atom::Kind::Mod;
      if (!divides || atom->a != variable || !atom->b.is_constant()) continue;
      const int64_t divisor = atom->b.constant();
      if (divisor > 1 && extent != divisor && extent.divisor() % divisor == 0 &&
          (least == 0 || divisor < least))
        least = divisor;
    }
  }
  return least;
}

// The variable at `position`, plus `offset`.
struct Shifted {
  size_t position;
  Dim offset;
};

std::optional<Shifted> as_shifted(const Loop& loop, const Dim& index) {
  for (size_t position = 0; position < loop.outer.size(); ++position) {
    if (!index.mentions(loop.outer[position])) continue;
    Dim offset = index - loop.outer[position];
    if (!offset.has_variables()) return Shifted{position, std::move(offset)};
  }
  return std::nullopt;
}

// What an Inside gives, if that is the same throughout the loop.
std::optional<bool> outcome_of(const Loop& loop, const Instruction& test) {
  Dim first = test.index;
  Dim last = test.index;
  if (const auto shifted = as_shifted(loop, test.index)) {
    first = shifted->offset;
    last = first + extent_of(loop.outer[shifted->position]) - 1;
  }
  if (is_nonnegative(-last - 1) == true || is_nonnegative(first - test.extent) == true) return false;
  if (is_nonnegative(first) == true && is_nonnegative(test.extent - 1 - last) == true) return true;
  return std::nullopt;
}

// Replaces the tests whose outcome is known, and drops what they leave without a use.
void settle_tests(Loop& loop) {
  const auto truth = [&](int slot) {
    const Instruction& known = loop.code[slot];
    return known.kind == Kind::Constant ? std::optional(known.constant.integer() != 0) : std::nullopt;
  };
  std::vector<int> same_as;
  for (Instruction& instruction : loop.code) {
    const auto become = [&](int64_t number) {
      const DType dtype = instruction.register_type();
      instruction = {.kind = Kind::Constant, .dtype = dtype, .constant = Scalar::from_integer(dtype, number)};
    };
    int& own = same_as.emplace_back(static_cast<int>(same_as.size()));
    std::vector<int>& operands = instruction.operands;
    for (int& operand : operands) operand = same_as[operand];
    const auto is_in_range = [&](const Dim& extent) {
      const Instruction& index = loop.code[operands[0]];
      return index.kind == Kind::Index && provably_inside(index.index, extent);
    };
    if (instruction.kind == Kind::Bind && is_in_range(extent_of(instruction.index))) {
      const Dim position = loop.code[operands[0]].index;
      loop.for_each_index([&](Dim& index) { index = index.substitute(instruction.index, position); });
    } else if (instruction.kind == Kind::Check && is_in_range(instruction.extent)) {
      if (instruction.guard == none) {
        become(1);
      } else {
        own = same_as[instruction.guard];
      }
    } else if (instruction.guard != none) {
      instruction.guard = same_as[instruction.guard];
      if (const auto holds = truth(instruction.guard)) {
        instruction.guard = none;
        if (!*holds) become(0);
      }
    } else if (instruction.kind == Kind::Inside) {
      if (const auto outcome = outcome_of(loop, instruction)) become(*outcome ? 1 : 0);
    } else if (instruction.kind == Kind::Select) {
      if (const auto holds = truth(operands[0])) own = operands[*holds ? 1 : 2];
    } else if (instruction.kind == Kind::Binary && instruction.function == Function::And &&
               instruction.dtype == DType::Bool) {
      for (const int side : {0, 1}) {
        if (const auto holds = truth(operands[side])) own = operands[*holds ? 1 - side : side];
      }
    }
  }
  loop.keep_only(same_as.back());
}

// Where a test changes its outcome. The middle one halves the tests of a long concatenation.
std::optional<Shifted> middle_seam(const Loop& loop) {
  std::vector<Shifted> seams;
  for (const Instruction& test : loop.code) {
    const auto shifted = test.kind == Kind::Inside ? as_shifted(loop, test.index) : std::nullopt;
    if (!shifted) continue;
    const Dim& extent = extent_of(loop.outer[shifted->position]);
    for (const Dim& at : {-shifted->offset, test.extent - shifted->offset}) {
      if (at != 0 && at != extent && is_nonnegative(at) == true && is_nonnegative(extent - at) == true)
        seams.push_back({shifted->position, at});
    }
  }
  return seams.empty() ? std::nullopt : std::optional(seams[seams.size() / 2]);
}

class Cutter {
 public:
  // Seams along several axes multiply, hence a limit on the cuts.
  explicit Cutter(int64_t tests) : cuts_left_(4 * tests) {}

  void cut(Loop loop) {
    const auto seam = cuts_left_ > 0 ? middle_seam(loop) : std::nullopt;
    if (!seam) {
      merge_variables(pieces.emplace_back(std::move(loop)));
      return;
    }
    --cuts_left_;
    const Dim rest = extent_of(loop.outer[seam->position]) - seam->offset;
    cut(narrowed(loop, seam->position, 0, seam->offset));
    cut(narrowed(std::move(loop), seam->position, seam->offset, rest));
  }

  std::vector<Loop> pieces;

 private:
  static Loop narrowed(Loop loop, size_t position, const Dim& first, const Dim& extent) {
    const Dim whole = loop.outer[position];
    const Dim part = extent == 1 ? Dim(0) : Dim::variable(whole.as_atom()->id, extent);
    loop.for_each_index([&](Dim& index) { index = index.substitute(whole, first + part); });
    loop.outer[position] = part;
    if (extent == 1) loop.outer.erase(loop.outer.begin() + static_cast<int64_t>(position));
    settle_tests(loop);
    return loop;
  }

  int64_t cuts_left_;
};

}  // namespace

bool split_divided_variable(Loop& loop, size_t position) {
  std::vector<Dim>& variables = loop.outer;
  const Dim whole = variables[position];
  int64_t divisor = 0;
  loop.for_each_index([&](const Dim& index) { divisor = least_divisor(index, whole, divisor); });
  if (divisor == 0 || !loop.inner.empty()) return false;
  const int id = unused_variable_id(loop);
  const Dim high = Dim::variable(id, floor_div(extent_of(whole), divisor));
  const Dim low = Dim::variable(id + 1, divisor);
  loop.for_each_index([&](Dim& index) { index = index.substitute(whole, high * divisor + low); });
  variables[position] = low;
  variables.insert(variables.begin() + static_cast<int64_t>(position), high);
  return true;
}

std::vector<Loop> cut_at_seams(const Loop& loop) {
  const Dim count = iteration_count(loop.outer);
  const int64_t tests = std::ranges::count(loop.code, Kind::Inside, &Instruction::kind);
  // Starting a piece costs about as much as testing a few dozen elements.
  if (tests == 0 || !loop.inner.empty() || (count.is_constant() && count.constant() < 64)) return {loop};
  // A test of i / 4 has a seam once that is a variable of its own.
  Loop split = loop;
  for (size_t position = loop.outer.size(); position-- > 0;) {
    const auto has_hidden_seam = [&](const Instruction& test) {
      return test.kind == Kind::Inside && test.index.mentions(loop.outer[position]) &&
             !as_shifted(loop, test.index);
    };
    if (std::ranges::any_of(loop.code, has_hidden_seam)) split_divided_variable(split, position);
  }
  Cutter cutter(tests);
  cutter.cut(std::move(split));
  return std::move(cutter.pieces);
}

Loop with_sizes(Loop loop, const Binding& binding) {
  const auto bound_variable = [&](const Atom& atom) {
    return Dim::variable(atom.id, atom.a.evaluate(binding));
  };
  std::set<int> single;  // the variables that have one value
  for (Dim& variable : loop.outer) {
    variable = bound_variable(*variable.as_atom());
    if (extent_of(variable) == 1) single.insert(variable.as_atom()->id);
  }
  std::erase_if(loop.outer, [](const Dim& variable) { return extent_of(variable) == 1; });
  loop.for_each_index([&](Dim& index) {
    index = recombine(index.substitute([&](const Atom& atom) -> std::optional<Dim> {
      if (atom.kind == Atom::Kind::Symbol) return binding[atom.id];
      return single.contains(atom.id) ? Dim(0) : bound_variable(atom);
    }));
  });
  for (Instruction& instruction : loop.code) {
    instruction.extent = instruction.extent.evaluate(binding);
    if (instruction.kind == Kind::Bind) instruction.index = bound_variable(*instruction.index.as_atom());
  }
  settle_tests(loop);
  merge_variables(loop);
  return loop;
}

}  // namespace castiron
