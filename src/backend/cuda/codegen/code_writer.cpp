// Every instruction is written once for each lane, and equal expressions share a name. So whatever does not
// vary across the lanes is computed once, with no analysis to say so.
#include "backend/cuda/codegen/code_writer.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "support/error.hpp"

namespace castiron::cuda {
namespace {

using Kind = Instruction::Kind;

bool all_equal(const CodeWriter::Lanes& lanes) {
  return std::ranges::count(lanes, lanes[0]) == std::ssize(lanes);
}

// Quotients and roots are exact where they can be, unless they are part of a norm or a mean, which is not
// exact anyway, and nothing is decided by them.
bool has_rough_form(Function function, const Loop& loop) {
  if (function != Function::Divide && function != Function::Sqrt)
    return function == Function::Sigmoid || function == Function::Silu || function == Function::Gelu ||
           function == Function::GeluTanh;
  return loop.reduces() && std::ranges::none_of(loop.code, [](const Instruction& instruction) {
           return is_stepped(instruction.function) ||
                  (instruction.kind == Kind::Cast && !is_float(instruction.dtype));
         });
}

// Whether it is a float32 that is clamped to within an int32, as a quantized value is. That converts more
// quickly.
bool is_clamped(const Loop& loop, int position) {
  for (const Function bound : {Function::Minimum, Function::Maximum}) {
    const Instruction& own = loop.code[position];
    if (own.kind != Kind::Binary || own.function != bound || own.dtype != DType::Float32) return false;
    const Instruction& limit = loop.code[own.operands[1]];
    if (limit.kind != Kind::Constant || !(std::abs(limit.constant.real()) < 1e9)) return false;
    position = own.operands[0];
  }
  return true;
}

bool is_code(DType dtype) { return bit_width(dtype) == 8 && dtype != DType::Bool; }

// The float32 of which an instruction is the nearest code of 8 bits, if that is all that it is.
std::optional<int> before_saturating(const Loop& loop, int position) {
  const DType dtype = loop.code[position].dtype;
  if (loop.code[position].kind != Kind::Cast || !is_code(dtype)) return std::nullopt;
  position = loop.code[position].operands[0];
  // Steps past an operation with that constant.
  const auto skip = [&](Function function, double number) {
    const Instruction& own = loop.code[position];
    const bool is_it = own.kind == Kind::Binary && own.function == function && own.dtype == DType::Float32 &&
                       loop.code[own.operands[1]].kind == Kind::Constant &&
                       loop.code[own.operands[1]].constant.real() == number;
    if (is_it) position = own.operands[0];
    return is_it;
  };
  const double low = is_narrow(dtype) ? -448 : dtype == DType::Int8 ? -128 : 0;
  if (!skip(Function::Minimum, is_narrow(dtype) ? -low : low + 255) || !skip(Function::Maximum, low))
    return std::nullopt;
  if (is_narrow(dtype)) return position;
  skip(Function::Add, 0);
  const Instruction& whole = loop.code[position];
  return whole.kind == Kind::Unary && whole.function == Function::Round ? std::optional(whole.operands[0])
                                                                        : std::nullopt;
}

bool stores_coarsely(const Loop& loop) {
  const auto is_coarse = [&](DType dtype, int value) {
    return is_half(dtype) || before_saturating(loop, value);
  };
  return is_coarse(loop.dtype, loop.own_result()) &&
         std::ranges::all_of(loop.code, [&](const Instruction& other) {
           return other.kind != Kind::Store || is_coarse(other.dtype, other.operands[0]);
         });
}

// Granlund and Montgomery's division by multiplication, for all of 32 bits. The shift is in the upper half.
int64_t reciprocal_of(int64_t divisor) {
  if (divisor < 1 || divisor > INT32_MAX) return 0;
  const auto shift = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(divisor - 1)));
  return shift << 32 | ((((int64_t{1} << shift) - divisor) << 32) / divisor + 1);
}

template <class T>
int position_in(std::vector<T>& items, const T& item) {
  const auto found = std::ranges::find(items, item) - items.begin();
  if (found == std::ssize(items)) items.push_back(item);
  return static_cast<int>(found);
}

}  // namespace

std::string type_name(DType dtype) {
  static constexpr std::array names = {"bool", "i8",  "i16", "i32",  "i64",   "u8",    "u16",
                                       "u32",  "u64", "f16", "bf16", "float", "double"};
  return names[static_cast<int>(as_stored(dtype))];
}

std::string literal(const Scalar& number) {
  if (number.dtype() == DType::Float32)
    return text("__uint_as_float({:#x}u)", std::bit_cast<uint32_t>(static_cast<float>(number.real())));
  if (number.dtype() == DType::Float64)
    return text("__longlong_as_double({:#x}ull)", std::bit_cast<uint64_t>(number.real()));
  return text("{}({:#x}ull)", type_name(number.dtype()), static_cast<uint64_t>(number.integer()));
}

std::string combining_preamble(const Kernel& kernel) {
  const auto* function = std::get_if<Function>(&kernel.attributes);
  return text(
      "#include \"backend/cuda/codegen/scalar.cuh\"\nusing T = Stored<{}>;\n"
      "template <class Total>\nTotal combine(Total a, Total b) {{ return {}; }}\n",
      type_name(kernel.dtype), function != nullptr ? text("op::{}(a, b)", *function) : "b");
}

std::vector<int64_t> ArgumentLayout::bind(int position, const Binding& binding) const {
  std::vector<int64_t> words(2 + buffers.size());
  words[1] = position + 1;
  for (const Dim& size : sizes) words.push_back(size.evaluate(binding));
  for (const Dim& size : divisors) words.push_back(reciprocal_of(size.evaluate(binding)));
  return words;
}

void ArgumentLayout::fill_addresses(std::vector<int64_t>& words, const Frame& frame) const {
  words[0] = static_cast<int64_t>(frame.fault);
  for (size_t i = 0; i < buffers.size(); ++i) words[2 + i] = static_cast<int64_t>(frame.buffers[buffers[i]]);
}

CodeWriter::CodeWriter(const Loop& loop, const Dim& lane, int width, bool general_strides)
    : loop_(loop),
      lane_(lane),
      group_(lane),
      width_(width),
      are_lanes_apart_(width > 1 && extent_of(lane).divisor() % width != 0),
      general_strides_(general_strides),
      is_coarse_(stores_coarsely(loop)) {
  if (width == 1) return;
  group_ = Dim::variable(lane.as_atom()->id, ceil_div(extent_of(lane), width));
  for (std::vector<Dim>* variables : {&loop_.outer, &loop_.inner})
    std::ranges::replace(*variables, lane_, group_);
}

std::string CodeWriter::preamble(bool wide_indices) const {
  std::string code = text(
      "#include \"backend/cuda/codegen/scalar.cuh\"\nusing Index = {};\nstruct Arguments {{\n  IndexFault* "
      "fault;\n  i64 position;\n",
      wide_indices ? "i64" : "i32");
  for (size_t i = 0; i < buffer_types_.size(); ++i)
    code += text("  Stored<{}>* b{};\n", type_name(buffer_types_[i]), i);
  for (size_t i = 0; i < layout_.sizes.size(); ++i) code += text("  i64 s{};\n", i);
  for (size_t i = 0; i < layout_.divisors.size(); ++i) code += text("  Reciprocal r{};\n", i);
  return code + "};\n";
}

void CodeWriter::open(const std::string& header) {
  line(header + " {");
  scopes_.emplace_back();
}

void CodeWriter::close() {
  scopes_.pop_back();
  line("}");
}

std::string CodeWriter::named(const std::string& type, const std::string& expression) {
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.names.find(expression); found != scope.names.end()) return found->second;
  }
  std::string name = text("v{}", next_name_++);
  if (fetching_) {
    fetching_->fields += text("  {} {};\n", type, name);
    name = text("{}.{}", fetching_->holder, name);
  }
  line(text("{}{} = {};", fetching_ ? "" : text("const {} ", type), name, expression));
  return scopes_.back().names[expression] = name;
}

std::string CodeWriter::buffer(int id, DType dtype) {
  // After a Bitcast, one buffer may be read as two types.
  int position = 0;
  while (position < std::ssize(buffer_types_) &&
         (layout_.buffers[position] != id || buffer_types_[position] != dtype))
    ++position;
  if (position == std::ssize(buffer_types_)) {
    layout_.buffers.push_back(id);
    buffer_types_.push_back(dtype);
  }
  return text("args.b{}", position);
}

std::string CodeWriter::size(const Dim& size) {
  return size.is_constant() ? text("Index({}ll)", size)
                            : text("Index(args.s{})", position_in(layout_.sizes, size));
}

// The scales of codes differ from layer to layer, which as literals would give each a kernel of its own.
std::string CodeWriter::number(const Instruction& constant) {
  constexpr size_t longest = 64;  // so that the arguments stay few
  if (constant.dtype != DType::Float32 || loop_.code.size() > longest ||
      std::ranges::none_of(loop_.code, is_code, &Instruction::dtype))
    return literal(constant.constant);
  const auto [entry, is_new] = number_words_.try_emplace(&constant - loop_.code.data(), layout_.sizes.size());
  if (is_new)
    layout_.sizes.emplace_back(std::bit_cast<uint32_t>(static_cast<float>(constant.constant.real())));
  return text("__uint_as_float(u32(args.s{}))", entry->second);
}

std::string CodeWriter::divisor(const Dim& size) {
  if (size.is_constant()) return this->size(size);
  return text("divisor({}, args.r{})", this->size(size), position_in(layout_.divisors, size));
}

void CodeWriter::define_variables(const std::vector<Dim>& variables, const std::string& position) {
  std::string rest = position;
  for (size_t i = variables.size(); i-- > 0;) {
    const std::string name = atom(*variables[i].as_atom(), 0);
    const std::string extent = i == 0 ? "" : divisor(extent_of(variables[i]));
    line(text("const Index {} = {};", name, i == 0 ? rest : text("index_remainder({}, {})", rest, extent)));
    if (i > 0) rest = named("Index", text("index_quotient({}, {})", rest, extent));
  }
}

std::string CodeWriter::atom(const Atom& factor, int lane) {
  if (factor.kind == Atom::Kind::Variable) {
    const auto is_this = [&](const Dim& variable) { return variable.as_atom()->id == factor.id; };
    for (int i = 0; i < std::ssize(loop_.code); ++i) {
      if (loop_.code[i].kind == Kind::Bind && is_this(loop_.code[i].index)) return values(i)[lane];
    }
    return text("at{}{}", factor.id, std::ranges::any_of(loop_.inner, is_this) ? suffix_ : "");
  }
  const bool is_plain = factor.a.range().low >= 0;
  const char* function = factor.kind == Atom::Kind::FloorDiv
                             ? (is_plain ? "index_quotient" : "op::floor_divide")
                         : factor.kind == Atom::Kind::Mod ? (is_plain ? "index_remainder" : "op::modulo")
                         : factor.kind == Atom::Kind::Min ? "op::minimum"
                                                          : "op::maximum";
  const std::string a = index(factor.a, lane, false);
  const bool divides = factor.kind == Atom::Kind::FloorDiv || factor.kind == Atom::Kind::Mod;
  return text(
      "{}({}, {})", function, a,
      divides && is_plain && !factor.b.has_variables() ? divisor(factor.b) : index(factor.b, lane, false));
}

std::string CodeWriter::index(const Dim& expression, int lane, bool is_outermost) {
  Dim base = expression.constant();
  std::vector<std::string> terms;
  for (const Term& term : expression.terms()) {
    Dim scale = term.coefficient;
    std::vector<std::string> factors;
    for (const AtomPtr& factor : term.factors) {
      if (factor->has_variables) {
        factors.push_back(atom(*factor, lane));
      } else {
        scale = scale * Dim(factor);
      }
    }
    if (factors.empty()) {
      base = base + scale;
      continue;
    }
    if (general_strides_ && is_outermost && scale != 1 && scale != width_) {
      factors.push_back(text("Index(args.s{})", position_in(layout_.sizes, scale)));
    } else if (scale != 1) {
      factors.push_back(size(scale));
    }
    terms.push_back(join(factors, " * "));
  }
  if (base != 0 || terms.empty()) terms.push_back(size(base));
  return terms.size() == 1 ? terms[0] : text("({})", join(terms, " + "));
}

Dim CodeWriter::position_of(int lane) const {
  return are_lanes_apart_ ? group_ + extent_of(group_) * lane : group_ * width_ + lane;
}

Dim CodeWriter::in_lane(const Dim& expression, int lane) const {
  if (width_ == 1) return expression;
  const bool may_pass_end = are_lanes_apart_ && lane > 0;
  return expression.substitute(
      lane_, may_pass_end ? min(position_of(lane), max(extent_of(lane_) - 1, 0)) : position_of(lane));
}

// One vector access serves if the lanes are neighbours, and the first is aligned to them all.
CodeWriter::Access CodeWriter::access(const Dim& offset) {
  const Dim first = in_lane(offset, 0);
  Access result{{}, width_ > 1 && std::has_single_bit<unsigned>(width_) && first.divisor() % width_ == 0};
  for (int lane = 0; lane < width_; ++lane) {
    const Dim own = in_lane(offset, lane);
    result.offsets.push_back(index(own, lane));
    result.is_vector = result.is_vector && own == first + lane && index(first, lane) == result.offsets[0];
  }
  return result;
}

CodeWriter::Lanes CodeWriter::load(const Instruction& instruction) {
  const std::string pointer = buffer(instruction.buffer, instruction.dtype);
  const std::string type = type_name(instruction.dtype);
  const Lanes guards =
      instruction.guard == Instruction::none ? Lanes(width_, "true") : values(instruction.guard);
  const Access where = access(instruction.index);
  const bool is_vector = where.is_vector && all_equal(guards);
  Lanes lanes;
  for (int lane = 0; lane < width_; ++lane) {
    const int count = is_vector ? width_ : 1;
    const std::string pack =
        named(text("Pack<{}, {}>", type, count), text("load<{}, {}>({} + {}, {})", type, count, pointer,
                                                      where.offsets[is_vector ? 0 : lane], guards[lane]));
    lanes.push_back(text("{}.at({})", pack, is_vector ? lane : 0));
  }
  return lanes;
}

std::string CodeWriter::compute(const Instruction& instruction, const std::vector<Lanes>& operands,
                                int lane) {
  std::vector<std::string> in;
  for (const Lanes& operand : operands) in.push_back(operand[lane]);
  switch (instruction.kind) {
    case Kind::Constant: return number(instruction);
    case Kind::Index: {
      // As data, a position may be far larger than any offset.
      std::string code = index(in_lane(instruction.index, lane), lane, false);
      for (size_t at = 0; (at = code.find("Index(", at)) != std::string::npos;) code.replace(at, 5, "i64");
      return text("i64({})", code);
    }
    case Kind::Inside: {
      // An aligned run of lanes is inside or outside as one, so the loads that it guards can stay vectors.
      const Dim first = in_lane(instruction.index, 0);
      const bool is_as_first = first.divisor() % width_ == 0 && instruction.extent.divisor() % width_ == 0 &&
                               in_lane(instruction.index, lane) == first + lane;
      const std::string position = index(is_as_first ? first : in_lane(instruction.index, lane), lane, false);
      return text("is_inside({}, {})", position, size(instruction.extent));
    }
    case Kind::Check:
      return text("{} && check_index({}, {}, args.fault, args.position)",
                  instruction.guard == Instruction::none ? "true" : values(instruction.guard)[lane], in[0],
                  size(instruction.extent));
    case Kind::Bind: return text("wrap_index({}, {})", in[0], size(extent_of(instruction.index)));
    case Kind::Select: return text("{} ? {} : {}", in[0], in[1], in[2]);
    case Kind::Cast: {
      if (is_narrow(instruction.dtype)) return text("u8(pack_saturated<e4m3>({}, 0, 0))", in[0]);
      const bool is_small = is_integer(instruction.dtype) && is_clamped(loop_, instruction.operands[0]);
      return text("convert<{}>({}({}))", type_name(instruction.dtype), is_small ? "__float2int_rz" : "",
                  in[0]);
    }
    case Kind::Unary:
    case Kind::Binary: {
      // A result that is about to be rounded to 16 bits can use the hardware's approximations.
      const bool is_rough =
          instruction.dtype == DType::Float32 && is_coarse_ && has_rough_form(instruction.function, loop_);
      const bool is_keyword = instruction.function == Function::Not ||
                              instruction.function == Function::And || instruction.function == Function::Or ||
                              instruction.function == Function::Xor;
      return text("{}::{}{}({})", is_rough ? "rough" : "op", is_keyword ? "bit_" : "", instruction.function,
                  join(in));
    }
    default: internal_error("an accumulator or a reduction was not supplied");
  }
}

CodeWriter::Lanes CodeWriter::values(int instruction) {
  if (supplied_.contains(instruction)) return supplied_[instruction];
  const std::pair key(instruction, suffix_);
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.values.find(key); found != scope.values.end()) return found->second;
  }
  const Instruction& own = loop_.code[instruction];
  Lanes lanes;
  if (own.kind == Kind::Load) {
    lanes = load(own);
  } else {
    std::vector<Lanes> operands;
    for (const int operand : own.operands) operands.push_back(values(operand));
    for (int lane = 0; lane < width_; ++lane) lanes.push_back(named("auto", compute(own, operands, lane)));
  }
  return scopes_.back().values[key] = lanes;
}

bool CodeWriter::is_independent_load(int instruction) const {
  return loop_.code[instruction].kind == Kind::Load && dependencies(loop_, loop_.code[instruction]).empty();
}

std::string CodeWriter::fetch(const std::vector<int>& loads, const std::string& holder) {
  // Only the loads stay in scope: whatever else the fetching function has named is local to it.
  scopes_.back().names.clear();
  fetching_ = {holder, ""};
  for (const int load : loads) values(load);
  return std::exchange(fetching_, std::nullopt).value_or(Fetching()).fields;
}

void CodeWriter::store(const std::string& condition) {
  store(condition, loop_.own_result(), loop_.buffer, loop_.dtype, loop_.offset);
  for (const Instruction& other : loop_.code) {
    if (other.kind == Kind::Store)
      store(condition, other.operands[0], other.buffer, other.dtype, other.index);
  }
}

void CodeWriter::store(const std::string& condition, int instruction, int to, DType dtype,
                       const Dim& offset) {
  const std::optional<int> real = before_saturating(loop_, instruction);
  const Lanes results = values(real.value_or(instruction));
  const Access where = access(offset);
  const std::string call = text("store{}<{}>({}", real ? "_saturated" : "",
                                real && is_narrow(dtype) ? "e4m3" : type_name(dtype), buffer(to, dtype));
  if (where.is_vector || all_equal(where.offsets))
    return line(text("if ({}) {} + {}, {});", condition, call, where.offsets[0],
                     where.is_vector ? join(results) : results[0]));
  for (int lane = 0; lane < width_; ++lane) {
    const std::string is_own =
        are_lanes_apart_ && lane > 0
            ? text(" && {} < {}", index(position_of(lane), lane, false), size(extent_of(lane_)))
            : "";
    line(text("if ({}{}) {} + {}, {});", condition, is_own, call, where.offsets[lane], results[lane]));
  }
}

}  // namespace castiron::cuda
