// Bounds, proofs, and the operations of Dim that need them: division, remainder, min and max.
#include <algorithm>
#include <numeric>

#include "ir/dim.hpp"
#include "ir/dim_sum.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

using Kind = Atom::Kind;

bool unbounded(int64_t bound) { return bound == INT64_MIN || bound == INT64_MAX; }

int64_t saturating_multiply(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  int64_t result = 0;
  if (unbounded(a) || unbounded(b) || __builtin_mul_overflow(a, b, &result)) {
    return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
  }
  return result;
}

Range operator*(Range a, Range b) {
  const auto corners = {saturating_multiply(a.low, b.low), saturating_multiply(a.low, b.high),
                        saturating_multiply(a.high, b.low), saturating_multiply(a.high, b.high)};
  return {std::min(corners), std::max(corners)};
}

Range operator+(Range a, Range b) {
  Range sum;
  if (a.low == INT64_MIN || b.low == INT64_MIN || __builtin_add_overflow(a.low, b.low, &sum.low)) {
    sum.low = INT64_MIN;
  }
  if (a.high == INT64_MAX || b.high == INT64_MAX || __builtin_add_overflow(a.high, b.high, &sum.high)) {
    sum.high = INT64_MAX;
  }
  return sum;
}

Range range_of(Kind kind, Range a, Range b, bool positive_divisor) {
  if (kind == Kind::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (kind == Kind::Max) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (!positive_divisor) return {};
  if (kind == Kind::Mod) return {0, unbounded(b.high) ? b.high : b.high - 1};
  const int64_t least = std::max<int64_t>(b.low, 1);
  return {a.low == INT64_MIN ? a.low : floor_quotient(a.low, a.low < 0 ? least : b.high),
          a.high == INT64_MAX ? a.high : floor_quotient(a.high, a.high < 0 ? b.high : least)};
}

Dim make_atom(Kind kind, const Dim& a, const Dim& b, bool positive_divisor = false) {
  const Range range = range_of(kind, a.range(), b.range(), positive_divisor);
  if (range.low == range.high && !unbounded(range.low)) return range.low;
  return Dim(std::make_shared<Atom>(Atom{.kind = kind,
                                         .a = a,
                                         .b = b,
                                         .range = range,
                                         .has_variables = a.has_variables() || b.has_variables(),
                                         .complexity = 1 + a.complexity() + b.complexity()}));
}

std::optional<Dim> bound(const Dim& index, bool upper);

std::optional<Dim> upper_bound(const Atom& atom) {
  if (atom.kind == Kind::Variable) return atom.a - 1;
  if (atom.kind == Kind::Mod && !atom.b.has_variables()) return atom.b - 1;
  if (atom.kind == Kind::FloorDiv && !atom.b.has_variables()) {
    if (const auto most = bound(atom.a, true)) return divide_by_extent(*most, atom.b);
  }
  return std::nullopt;
}

// A bound that is free of variables, but may still be symbolic: this is what proves i < sequence.
std::optional<Dim> bound(const Dim& index, bool upper) {
  DimSum sum(index.constant());
  for (const Term& term : index.terms()) {
    Dim value = term.coefficient;
    const bool varies = std::ranges::any_of(term.factors, &Atom::has_variables);
    for (const AtomPtr& factor : term.factors) {
      if (varies && factor->range.low < 0) return std::nullopt;
      std::optional<Dim> extreme = Dim(factor);
      if (factor->has_variables) extreme = upper == (term.coefficient > 0) ? upper_bound(*factor) : Dim(0);
      if (!extreme) return std::nullopt;
      value = value * *extreme;
    }
    sum.add(value);
  }
  return std::move(sum).total();
}

// Intervals cannot show that batch * n - n >= 0. Counting each atom from 1 up can: no coefficient is
// negative.
bool grows_from_nonnegative(const Dim& size) {
  DimSum sum(size.constant());
  for (const Term& term : size.terms()) {
    Dim value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      if (factor->range.low < 0) return false;
      value = value * (Dim(factor) + std::min<int64_t>(factor->range.low, 1));
    }
    sum.add(value);
  }
  const Dim shifted = std::move(sum).total();
  return shifted.constant() >= 0 &&
         std::ranges::all_of(shifted.terms(), [](const Term& term) { return term.coefficient > 0; });
}

bool proves_nonnegative(const Dim& a) {
  // Sums of terms near the ends of int64 would overflow, and intervals have already had their say on them.
  const auto is_huge = [](int64_t value) { return value > (1LL << 48) || value < -(1LL << 48); };
  if (is_huge(a.constant()) || std::ranges::any_of(a.terms(), is_huge, &Term::coefficient)) return false;
  const auto least = bound(a, false);
  return least && (least->range().low >= 0 || grows_from_nonnegative(*least));
}

std::optional<Term> divide_term(const Term& term, const Term& by) {
  if (by.coefficient != -1 && term.coefficient % by.coefficient != 0) return std::nullopt;
  Term quotient{floor_quotient(term.coefficient, by.coefficient), term.factors};
  for (const AtomPtr& factor : by.factors) {
    const auto found = std::ranges::find_if(quotient.factors,
                                            [&](const AtomPtr& own) { return compare(*own, *factor) == 0; });
    if (found == quotient.factors.end()) return std::nullopt;
    quotient.factors.erase(found);
  }
  return quotient;
}

Dim from_term(Term term) { return Dim(std::vector<Term>{std::move(term)}); }

struct Division {
  Dim quotient;
  Dim remainder;
};

// Polynomial division: a == quotient * b + remainder, whatever the values.
Division take_multiples(const Dim& a, const Dim& b) {
  const Term leading = b.is_constant() ? Term{b.constant(), {}} : b.terms()[0];
  Division parts{0, a};
  // A divisor of one term leaves no new terms behind, so all the multiples can be taken at once.
  const bool is_monomial = b.is_constant() || (b.terms().size() == 1 && b.constant() == 0);
  while (true) {
    std::vector<Term> multiples;
    for (const Term& term : parts.remainder.terms()) {
      if (auto found = divide_term(term, leading)) multiples.push_back(std::move(*found));
      if (!is_monomial && !multiples.empty()) break;
    }
    if (multiples.empty()) break;
    const Dim multiple(std::move(multiples));
    parts = {parts.quotient + multiple, parts.remainder - multiple * b};
  }
  if (b.is_constant()) {
    const int64_t whole = floor_quotient(parts.remainder.constant(), b.constant());
    parts = {parts.quotient + whole, parts.remainder - b * whole};
  }
  return parts;
}

// The greatest monomial that divides both a term and every term of b.
Dim common_factor(const Term& term, const Dim& b) {
  Term common{std::gcd(term.coefficient, b.divisor()), {}};
  for (const AtomPtr& factor : term.factors) {
    if (factor->range.low < 1 || b.constant() != 0) continue;
    common.factors.push_back(factor);
    if (!std::ranges::all_of(b.terms(),
                             [&](const Term& own) { return divide_term(own, common).has_value(); })) {
      common.factors.pop_back();
    }
  }
  return from_term(std::move(common));
}

Division divide_by_positive(const Dim& a, const Dim& b) {
  if (b == 0) return {0, 0};
  const auto [whole, rest] = take_multiples(a, b);
  if (provably_inside(rest, b)) return {whole, rest};
  if (provably_inside(rest + b, b)) return {whole - 1, rest + b};
  // With 0 <= low < g, (high * g + low) / (n * g) is high / n.
  for (const Term& term : rest.terms()) {
    const Dim factor = common_factor(term, b);
    if (factor == 1) continue;
    const auto [high, low] = take_multiples(rest, factor);
    if (!provably_inside(low, factor)) continue;
    const Division reduced = divide_by_positive(high, take_multiples(b, factor).quotient);
    return {whole + reduced.quotient, reduced.remainder * factor + low};
  }
  const Dim remainder = make_atom(Kind::Mod, rest, b, true);
  // (x / m + c) / n is (x + c * m) / (m * n), which keeps a chain of strided layers to one division.
  const Dim variable_part = rest - rest.constant();
  const Atom* inner = variable_part.as_atom();
  if (inner != nullptr && inner->kind == Kind::FloorDiv &&
      (inner->has_variables || inner->b.range().low > 0)) {
    return {whole + divide_by_positive(inner->a + inner->b * rest.constant(), inner->b * b).quotient,
            remainder};
  }
  return {whole + make_atom(Kind::FloorDiv, rest, b, true), remainder};
}

Division divide(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) {
    return {floor_quotient(a.constant(), b.constant()), floor_remainder(a.constant(), b.constant())};
  }
  if (a == 0 || b == 0) return {0, 0};
  if (b.range().low > 0 || a.has_variables()) return divide_by_positive(a, b);
  if (b.range().high < 0) {
    const Division flipped = divide_by_positive(-a, -b);
    return {flipped.quotient, -flipped.remainder};
  }
  return {make_atom(Kind::FloorDiv, a, b), make_atom(Kind::Mod, a, b)};
}

// Whether a <= b is certain. Disjoint ranges come first, since b - a may overflow for an open slice bound.
bool provably_at_most(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return a.constant() <= b.constant();
  const Range left = a.range();
  const Range right = b.range();
  if (a == INT64_MIN || b == INT64_MAX || (left.high <= right.low && !unbounded(left.high))) return true;
  return left.low <= right.high && b != INT64_MIN && is_nonnegative(b - a) == true;
}

Dim extreme(Kind kind, const Dim& a, const Dim& b) {
  if (provably_at_most(a, b)) return kind == Kind::Min ? a : b;
  if (provably_at_most(b, a)) return kind == Kind::Min ? b : a;
  return compare(a, b) < 0 ? make_atom(kind, a, b) : make_atom(kind, b, a);
}

int division_count(const Dim& dim) {
  int count = 0;
  for (const Term& term : dim.terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (factor->has_variables && !factor->is_leaf()) count += 1 + division_count(factor->a);
    }
  }
  return count;
}

}  // namespace

Range Dim::range() const {
  Range sum{constant_, constant_};
  for (const Term& term : terms()) {
    Range value{term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors) value = value * factor->range;
    sum = sum + value;
  }
  return sum;
}

Dim floor_div(const Dim& a, const Dim& b) { return divide(a, b).quotient; }

Dim mod(const Dim& a, const Dim& b) { return divide(a, b).remainder; }

Dim divide_by_extent(const Dim& a, const Dim& extent) { return divide_by_positive(a, extent).quotient; }

Dim min(const Dim& a, const Dim& b) { return extreme(Kind::Min, a, b); }

Dim max(const Dim& a, const Dim& b) { return extreme(Kind::Max, a, b); }

Dim recombine(const Dim& index) {
  for (const Term& term : index.terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (factor->kind != Kind::Mod || !factor->a.has_variables()) continue;
      const Dim scale = from_term(*divide_term(term, {1, {factor}}));
      const Dim spelled_out = factor->a - factor->b * floor_div(factor->a, factor->b);
      const Dim joined = index + scale * (spelled_out - Dim(factor));
      if (division_count(joined) < division_count(index)) return recombine(joined);
    }
  }
  return index;
}

std::optional<bool> is_nonnegative(const Dim& a) {
  const Range range = a.range();
  if (range.low >= 0) return true;
  if (range.high < 0) return false;
  if (proves_nonnegative(a)) return true;
  if (a.constant() != INT64_MIN && proves_nonnegative(-a - 1)) return false;
  return std::nullopt;
}

std::optional<bool> is_zero(const Dim& a) {
  if (a.is_constant()) return a.constant() == 0;
  if (a.constant() % (a - a.constant()).divisor() != 0) return false;
  if (is_nonnegative(a) == false || is_nonnegative(a - 1) == true) return false;
  return std::nullopt;
}

bool provably_inside(const Dim& index, const Dim& extent) {
  return is_nonnegative(index) == true && is_nonnegative(extent - 1 - index) == true;
}

}  // namespace castiron
