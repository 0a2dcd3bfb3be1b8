// The polynomial normal form. Division, bounds and proofs are in dim_simplify.cpp.
#include "ir/dim.hpp"

#include <algorithm>
#include <numeric>

#include "ir/dim_sum.hpp"
#include "ir/limits.hpp"
#include "support/arithmetic.hpp"

namespace castiron {
namespace {

template <class T>
int three_way(T a, T b) {
  return a < b ? -1 : a > b ? 1 : 0;
}

// Graded lexicographic order. Multiplication preserves it, so polynomial division ends.
int compare_monomials(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return three_way(b.factors.size(), a.factors.size());
  for (size_t i = 0; i < a.factors.size(); ++i) {
    if (const int order = compare(*a.factors[i], *b.factors[i])) return order;
  }
  return 0;
}

std::vector<Term> all_terms(const Dim& dim) {
  std::vector<Term> terms(dim.terms().begin(), dim.terms().end());
  if (dim.constant() != 0) terms.push_back({dim.constant(), {}});
  return terms;
}

// The count of a tensor whose every axis is a sum has many terms, so a flat polynomial may be the larger.
void check_complexity(int64_t complexity, int64_t limit = 16L * limits::dim_complexity) {
  if (complexity <= limit) return;
  fail(Fault::Unsupported, "a symbolic size has more than {} terms and factors. Pin some axes with shapes=.",
       limit);
}

Dim apply(Atom::Kind kind, const Dim& a, const Dim& b) {
  switch (kind) {
    case Atom::Kind::FloorDiv: return floor_div(a, b);
    case Atom::Kind::Mod: return mod(a, b);
    case Atom::Kind::Min: return min(a, b);
    default: return max(a, b);
  }
}

std::string atom_text(const Atom& atom) {
  const auto grouped = [](const Dim& dim) {
    return dim.is_constant() || dim.as_atom() != nullptr ? to_string(dim) : text("({})", dim);
  };
  switch (atom.kind) {
    case Atom::Kind::Symbol: return atom.name;
    case Atom::Kind::Variable: return text("i{}", atom.id);
    case Atom::Kind::FloorDiv: return text("({}//{})", grouped(atom.a), grouped(atom.b));
    case Atom::Kind::Mod: return text("({}%{})", grouped(atom.a), grouped(atom.b));
    default: return text("{}({}, {})", atom.kind == Atom::Kind::Min ? "min" : "max", atom.a, atom.b);
  }
}

}  // namespace

Dim::Dim(AtomPtr atom) : terms_(std::make_shared<std::vector<Term>>(1, Term{1, {std::move(atom)}})) {
  check_complexity(complexity(), limits::dim_complexity);
}

Dim::Dim(std::vector<Term> terms) {
  for (Term& term : terms) {
    std::sort(term.factors.begin(), term.factors.end(),
              [](const AtomPtr& a, const AtomPtr& b) { return compare(*a, *b) < 0; });
  }
  std::sort(terms.begin(), terms.end(),
            [](const Term& a, const Term& b) { return compare_monomials(a, b) < 0; });
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant_ = checked_add(constant_, term.coefficient);
    } else if (!merged.empty() && compare_monomials(merged.back(), term) == 0) {
      merged.back().coefficient = checked_add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<std::vector<Term>>(std::move(merged));
  check_complexity(complexity());
}

Dim Dim::symbol(int id, std::string name, Range range) {
  return Dim(std::make_shared<Atom>(Atom{.id = id, .name = std::move(name), .range = range}));
}

Dim Dim::variable(int id, const Dim& extent) {
  const int64_t most = extent.range().high;
  return Dim(std::make_shared<Atom>(Atom{.kind = Atom::Kind::Variable,
                                         .id = id,
                                         .a = extent,
                                         .range = {0, most == INT64_MAX ? most : most - 1},
                                         .has_variables = true}));
}

const Atom* Dim::as_atom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

int64_t Dim::divisor() const {
  if (constant_ == INT64_MIN) return 1;
  int64_t common = std::abs(constant_);
  for (const Term& term : terms()) common = std::gcd(common, term.coefficient);
  return common;
}

uint64_t Dim::hash() const {
  uint64_t hash = mix_hash(1, constant_);
  for (const Term& term : terms()) {
    hash = mix_hash(hash, term.coefficient);
    for (const AtomPtr& factor : term.factors)
      hash = mix_hash(hash, factor->is_leaf() ? factor->id : factor->a.hash());
  }
  return hash;
}

int64_t Dim::complexity() const {
  int64_t total = std::ssize(terms());
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) total += factor->complexity;
  }
  return total;
}

bool Dim::has_variables() const {
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (factor->has_variables) return true;
    }
  }
  return false;
}

void Dim::for_each_leaf(const std::function<void(const AtomPtr&)>& visit) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (factor->is_leaf()) {
        visit(factor);
      } else {
        factor->a.for_each_leaf(visit);
        factor->b.for_each_leaf(visit);
      }
    }
  }
}

bool Dim::mentions(const Dim& symbol_or_variable) const {
  const Atom* wanted = symbol_or_variable.as_atom();
  bool found = false;
  if (wanted != nullptr)
    for_each_leaf([&](const AtomPtr& leaf) { found = found || compare(*leaf, *wanted) == 0; });
  return found;
}

int64_t Dim::evaluate(std::span<const int64_t> symbols) const {
  int64_t sum = constant_;
  for (const Term& term : terms()) {
    int64_t value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      ensure(!factor->has_variables, "only sizes can be evaluated");
      ensure(!factor->is_leaf() || factor->id < std::ssize(symbols),
             "a size needs a symbol that is not bound");
      value = checked_multiply(
          value,
          factor->is_leaf()
              ? symbols[factor->id]
              : apply(factor->kind, factor->a.evaluate(symbols), factor->b.evaluate(symbols)).constant());
    }
    sum = checked_add(sum, value);
  }
  return sum;
}

Dim Dim::substitute(const std::function<std::optional<Dim>(const Atom&)>& replace) const {
  const auto replaced = [&](const AtomPtr& leaf) {
    const std::optional<Dim> replacement = replace(*leaf);
    return replacement ? *replacement : Dim(leaf);
  };
  DimSum sum(constant_);
  for (const Term& term : terms()) {
    Dim value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      value = value * (factor->is_leaf() ? replaced(factor)
                                         : apply(factor->kind, factor->a.substitute(replace),
                                                 factor->b.substitute(replace)));
    }
    sum.add(value);
  }
  return std::move(sum).total();
}

Dim Dim::substitute(const Dim& symbol_or_variable, const Dim& replacement) const {
  if (!mentions(symbol_or_variable)) return *this;
  return substitute([&](const Atom& leaf) {
    return compare(leaf, *symbol_or_variable.as_atom()) == 0 ? std::optional(replacement) : std::nullopt;
  });
}

int compare(const Atom& a, const Atom& b) {
  if (&a == &b) return 0;
  if (a.kind != b.kind) return three_way(a.kind, b.kind);
  if (a.id != b.id) return three_way(a.id, b.id);
  const int order = compare(a.a, b.a);
  return order != 0 ? order : compare(a.b, b.b);
}

int compare(const Dim& a, const Dim& b) {
  if (a.constant() != b.constant()) return three_way(a.constant(), b.constant());
  if (a.terms().size() != b.terms().size()) return three_way(a.terms().size(), b.terms().size());
  if (a.terms().data() == b.terms().data()) return 0;
  for (size_t i = 0; i < a.terms().size(); ++i) {
    if (const int order = three_way(a.terms()[i].coefficient, b.terms()[i].coefficient)) return order;
    if (const int order = compare_monomials(a.terms()[i], b.terms()[i])) return order;
  }
  return 0;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() || b.is_constant()) {
    Dim sum = a.is_constant() ? b : a;
    sum.constant_ = checked_add(a.constant_, b.constant_);
    return sum;
  }
  std::vector<Term> terms = all_terms(a);
  for (Term& term : all_terms(b)) terms.push_back(std::move(term));
  return Dim(std::move(terms));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_multiply(a.constant(), b.constant());
  if (a.is_constant() || b.is_constant()) {
    const Dim& scaled = a.is_constant() ? b : a;
    const int64_t factor = (a.is_constant() ? a : b).constant_;
    if (factor == 1) return scaled;
    if (factor == 0) return 0;
    auto terms = std::make_shared<std::vector<Term>>(*scaled.terms_);
    for (Term& term : *terms) term.coefficient = checked_multiply(term.coefficient, factor);
    Dim result = checked_multiply(scaled.constant_, factor);
    result.terms_ = std::move(terms);
    return result;
  }
  check_complexity(std::ssize(a.terms()) * std::ssize(b.terms()));
  std::vector<Term> terms;
  const std::vector<Term> right_terms = all_terms(b);
  for (const Term& left : all_terms(a)) {
    for (const Term& right : right_terms) {
      Term& term =
          terms.emplace_back(Term{checked_multiply(left.coefficient, right.coefficient), left.factors});
      term.factors.insert(term.factors.end(), right.factors.begin(), right.factors.end());
    }
  }
  return Dim(std::move(terms));
}

std::string to_string(const Dim& dim) {
  std::string printed;
  for (const Term& term : all_terms(dim)) {
    const bool negative = term.coefficient < 0;
    printed += printed.empty() ? (negative ? "-" : "") : (negative ? " - " : " + ");
    std::vector<std::string> factors;
    const std::string size = std::to_string(term.coefficient).substr(negative ? 1 : 0);
    if (size != "1" || term.factors.empty()) factors.push_back(size);
    for (const AtomPtr& factor : term.factors) factors.push_back(atom_text(*factor));
    printed += join(factors, "*");
  }
  return printed.empty() ? "0" : printed;
}

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim& dim : dims) result = result * dim;
  return result;
}

Shape to_shape(std::span<const int64_t> extents) { return {extents.begin(), extents.end()}; }

std::vector<int64_t> evaluate(std::span<const Dim> dims, std::span<const int64_t> symbols) {
  std::vector<int64_t> values;
  values.reserve(dims.size());
  for (const Dim& dim : dims) values.push_back(dim.evaluate(symbols));
  return values;
}

std::optional<std::vector<int64_t>> static_extents(std::span<const Dim> dims) {
  if (!std::ranges::all_of(dims, &Dim::is_constant)) return std::nullopt;
  return evaluate(dims, {});
}

}  // namespace castiron
