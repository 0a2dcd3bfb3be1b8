// Writes a Loop's instructions as CUDA C++, for several values of one variable at a time.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/cuda/runtime/step.hpp"

namespace castiron::cuda {

std::string type_name(DType dtype);
std::string literal(const Scalar& number);
// Defines T, and combine(a, b) as the kernel's Function; with none, that gives b.
std::string combining_preamble(const Kernel& kernel);

// What the generated `struct Arguments` holds: 8-byte words, in this order after the fault and the position.
struct ArgumentLayout {
  std::vector<int> buffers;
  Shape sizes;     // or the bits of floats
  Shape divisors;  // each as the multiplier and the shift that divide by it

  size_t words() const { return 2 + buffers.size() + sizes.size() + divisors.size(); }
  // The words, with the addresses left to fill in.
  std::vector<int64_t> bind(int position, const Binding& binding) const;
  void fill_addresses(std::vector<int64_t>& words, const Frame& frame) const;
};

// The generated code names its Arguments `args`, and loop variable number n `at<n>`, followed by the current
// suffix if it is an inner one.
class CodeWriter {
 public:
  using Lanes = std::vector<std::string>;

  // `lane` is replaced by a variable that counts groups of `width`. If that divides its extent, a group's
  // lanes are neighbours. Else they lie evenly apart, so that those of neighbouring threads are, and any past
  // the end store nothing. With `general_strides`, constant strides become arguments, so that layers of
  // different sizes share a kernel.
  CodeWriter(const Loop& loop, const Dim& lane, int width, bool general_strides);

  const Loop& loop() const { return loop_; }
  int width() const { return width_; }
  bool are_lanes_apart() const { return are_lanes_apart_; }
  std::string size(const Dim& size);
  // Defines the variables from their row-major position.
  void define_variables(const std::vector<Dim>& variables, const std::string& position);

  void line(const std::string& code) { body_ += std::string(2 * scopes_.size(), ' ') + code + "\n"; }
  void open(const std::string& header);
  void close();
  void set_suffix(std::string suffix) { suffix_ = std::move(suffix); }
  std::string take_body() { return std::exchange(body_, ""); }

  // An instruction's value in each lane, computed here unless it is already in scope.
  Lanes values(int instruction);
  // Supplies an Accumulator or a Reduce, for every scope and suffix.
  void supply(int instruction, Lanes lanes) { supplied_[instruction] = std::move(lanes); }
  // Whether a Load needs no other instruction, so that it can be issued early.
  bool is_independent_load(int instruction) const;
  // Loads into fields of the struct `holder`, and gives their declarations. Later code reads those fields.
  std::string fetch(const std::vector<int>& loads, const std::string& holder);
  void store(const std::string& condition);

  const ArgumentLayout& layout() const { return layout_; }
  // The include, the index type and the Arguments.
  std::string preamble(bool wide_indices) const;

 private:
  struct Scope {
    std::map<std::string, std::string> names;  // by expression
    std::map<std::pair<int, std::string>, Lanes> values;
  };
  struct Fetching {
    std::string holder;
    std::string fields;
  };
  struct Access {
    Lanes offsets;
    bool is_vector;
  };

  std::string named(const std::string& type, const std::string& expression);
  std::string buffer(int id, DType dtype);
  std::string index(const Dim& expression, int lane, bool is_outermost = true);
  std::string number(const Instruction& constant);
  std::string divisor(const Dim& size);
  std::string atom(const Atom& factor, int lane);
  Dim position_of(int lane) const;
  Dim in_lane(const Dim& expression, int lane) const;
  Access access(const Dim& offset);
  void store(const std::string& condition, int instruction, int to, DType dtype, const Dim& offset);
  Lanes load(const Instruction& instruction);
  std::string compute(const Instruction& instruction, const std::vector<Lanes>& operands, int lane);

  Loop loop_;
  Dim lane_;
  Dim group_;
  int width_;
  bool are_lanes_apart_;
  bool general_strides_;
  bool is_coarse_;  // whether all that it stores is rounded to 16 bits, or to codes
  ArgumentLayout layout_;
  std::vector<DType> buffer_types_;
  std::vector<Scope> scopes_{1};
  std::map<int, Lanes> supplied_;
  std::map<int64_t, size_t> number_words_;  // by instruction, among the layout's sizes
  std::string suffix_;
  std::string body_;
  std::optional<Fetching> fetching_;
  int next_name_ = 0;
};

}  // namespace castiron::cuda
