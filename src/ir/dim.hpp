// Symbolic integers, shared by shapes and kernel indices.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace castiron {

// Inclusive bounds. INT64_MIN and INT64_MAX stand for "unbounded".
struct Range {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;
};

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

// A coefficient times a sorted product of atoms.
struct Term {
  int64_t coefficient = 0;
  std::vector<AtomPtr> factors;
};

// A polynomial over atoms, in a normal form: == is structural, and equal polynomials compare equal.
// It is immutable, and a constant allocates nothing.
class Dim {
 public:
  Dim(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  explicit Dim(AtomPtr atom);
  // The sum of terms in any order.
  explicit Dim(std::vector<Term> terms);

  // A size or value that is bound at each call.
  static Dim symbol(int id, std::string name, Range range);
  // A position inside a kernel: 0 <= variable < extent.
  static Dim variable(int id, const Dim& extent);

  bool is_constant() const { return !terms_; }
  // The constant term, which is the value if is_constant().
  int64_t constant() const { return constant_; }
  // The other terms, leading term first.
  std::span<const Term> terms() const { return terms_ ? std::span(*terms_) : std::span<const Term>(); }
  // The atom, if this is exactly one.
  const Atom* as_atom() const;

  Range range() const;
  // A number known to divide it; 0 if it is 0.
  int64_t divisor() const;
  uint64_t hash() const;
  // How many terms and factors it has, counted as if none were shared.
  int64_t complexity() const;
  bool has_variables() const;
  bool mentions(const Dim& symbol_or_variable) const;

  int64_t evaluate(std::span<const int64_t> symbols) const;
  // Replaces the symbols and variables for which `replace` has an answer, and simplifies.
  Dim substitute(const std::function<std::optional<Dim>(const Atom&)>& replace) const;
  Dim substitute(const Dim& symbol_or_variable, const Dim& replacement) const;
  // Visits each symbol and variable, possibly more than once.
  void for_each_leaf(const std::function<void(const AtomPtr&)>& visit) const;

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);

 private:
  int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  enum class Kind : uint8_t { Variable, FloorDiv, Mod, Min, Max, Symbol };

  Kind kind = Kind::Symbol;
  int id = 0;
  std::string name;
  Dim a;  // a variable's extent, or the first operand
  Dim b;
  Range range;
  bool has_variables = false;
  int64_t complexity = 1;

  bool is_leaf() const { return kind == Kind::Symbol || kind == Kind::Variable; }
};

// Total orders: negative, zero or positive.
int compare(const Atom& a, const Atom& b);
int compare(const Dim& a, const Dim& b);

inline bool operator==(const Dim& a, const Dim& b) { return compare(a, b) == 0; }
Dim operator+(const Dim& a, const Dim& b);
Dim operator*(const Dim& a, const Dim& b);
inline Dim operator-(const Dim& a) { return a * -1; }
inline Dim operator-(const Dim& a, const Dim& b) { return a + -b; }

// Floor division and its remainder; both are 0 for a zero divisor. An expression with variables only ever
// divides by an extent, so there the divisor is taken to be positive.
Dim floor_div(const Dim& a, const Dim& b);
Dim mod(const Dim& a, const Dim& b);
inline Dim ceil_div(const Dim& a, const Dim& positive) { return floor_div(a + positive - 1, positive); }
// floor_div for a divisor that the caller knows to be positive, so that it may cancel.
Dim divide_by_extent(const Dim& a, const Dim& extent);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);

// Rejoins the halves of divisions, as in (x / n) * n + x % n, wherever that gives a shorter expression.
Dim recombine(const Dim& index);

// Yes, no or unknown. These never guess.
std::optional<bool> is_nonnegative(const Dim& a);
std::optional<bool> is_zero(const Dim& a);
// Whether 0 <= index < extent is certain.
bool provably_inside(const Dim& index, const Dim& extent);

std::string to_string(const Dim& dim);

using Shape = std::vector<Dim>;

Dim product(std::span<const Dim> dims);
Shape to_shape(std::span<const int64_t> extents);
std::vector<int64_t> evaluate(std::span<const Dim> dims, std::span<const int64_t> symbols);
// The sizes, if all are constant.
std::optional<std::vector<int64_t>> static_extents(std::span<const Dim> dims);

}  // namespace castiron
