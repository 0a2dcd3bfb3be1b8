// The arguments of an ATen node, by their names in its schema.
//
// An argument that is known at export is the attribute of its name, and one that is None is absent. The
// others are inputs: the attribute `operands` names the argument that each belongs to, and `numbers` lists
// those that are Python numbers, such as sizes. These are scalars of bool, int64 or float64.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "import/aten/promotion.hpp"
#include "import/converter.hpp"

namespace castiron::aten {

class Arguments {
 public:
  explicit Arguments(const Call& call);

  const Call& call() const { return call_; }
  Graph& graph() const { return call_.graph(); }
  // Whether anything reads this result.
  bool needs(size_t output) const;
  // What the exporter recorded of the results.
  DType recorded_dtype(size_t output = 0) const;
  int recorded_rank() const;

  bool has(std::string_view name) const;
  // The first tensor, whatever its name.
  Value self() const { return call_.input(0); }
  Value tensor(std::string_view name) const { return operand(name).value; }
  Value optional_tensor(std::string_view name) const { return has(name) ? tensor(name) : Value(); }
  // With no value for each None.
  std::vector<Value> tensors(std::string_view name) const;
  // A tensor or a number.
  Operand operand(std::string_view name) const;
  Value number(std::string_view name, DType dtype) const;

  Shape sizes(std::string_view name) const;
  Dim size(std::string_view name) const;
  Extents integers(std::string_view name) const;
  // One for each spatial axis; a list of one stands for them all.
  Extents integers(std::string_view name, int axes) const;
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  bool flag(std::string_view name) const { return has(name) && integer(name) != 0; }
  std::string word(std::string_view name) const;
  DType dtype(std::string_view name, DType usual) const;
  // Of `self`. A scalar has an axis 0, as in as_row.
  int axis(std::string_view name = "dim") const;

 private:
  const Call& call_;
  std::vector<std::string> operands_;
  Extents numbers_;
};

// PyTorch lets an op along an axis take a scalar as if it had one element.
Value as_row(Value x);
// Undoes as_row.
Value with_rank_of(Value original, Value result);

}  // namespace castiron::aten
