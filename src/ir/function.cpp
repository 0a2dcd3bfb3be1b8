#include "ir/function.hpp"

#include <array>

namespace castiron {
namespace {

constexpr DTypeSet bits = integers | bools;

constexpr std::array<FunctionInfo, function_count> table = {{
    {Function::Negate, "negate", 1, numbers, FunctionClass::Cheap},
    {Function::Abs, "abs", 1, numbers, FunctionClass::Cheap},
    {Function::Sign, "sign", 1, numbers, FunctionClass::Stepped},
    {Function::Not, "not", 1, bits, FunctionClass::Cheap},
    {Function::Floor, "floor", 1, floats, FunctionClass::Stepped},
    {Function::Ceil, "ceil", 1, floats, FunctionClass::Stepped},
    {Function::Round, "round", 1, floats, FunctionClass::Stepped},
    {Function::IsNan, "is_nan", 1, floats, FunctionClass::Predicate},
    {Function::Sqrt, "sqrt", 1, floats, FunctionClass::Costly},
    {Function::Exp, "exp", 1, floats, FunctionClass::Costly},
    {Function::Expm1, "expm1", 1, floats, FunctionClass::Costly},
    {Function::Log, "log", 1, floats, FunctionClass::Costly},
    {Function::Log1p, "log1p", 1, floats, FunctionClass::Costly},
    {Function::Sin, "sin", 1, floats, FunctionClass::Costly},
    {Function::Cos, "cos", 1, floats, FunctionClass::Costly},
    {Function::Tan, "tan", 1, floats, FunctionClass::Costly},
    {Function::Asin, "asin", 1, floats, FunctionClass::Costly},
    {Function::Acos, "acos", 1, floats, FunctionClass::Costly},
    {Function::Atan, "atan", 1, floats, FunctionClass::Costly},
    {Function::Sinh, "sinh", 1, floats, FunctionClass::Costly},
    {Function::Cosh, "cosh", 1, floats, FunctionClass::Costly},
    {Function::Tanh, "tanh", 1, floats, FunctionClass::Costly},
    {Function::Asinh, "asinh", 1, floats, FunctionClass::Costly},
    {Function::Acosh, "acosh", 1, floats, FunctionClass::Costly},
    {Function::Atanh, "atanh", 1, floats, FunctionClass::Costly},
    {Function::Erf, "erf", 1, floats, FunctionClass::Costly},
    {Function::Sigmoid, "sigmoid", 1, floats, FunctionClass::Costly},
    {Function::Silu, "silu", 1, floats, FunctionClass::Costly},
    {Function::Gelu, "gelu", 1, floats, FunctionClass::Costly},
    {Function::GeluTanh, "gelu_tanh", 1, floats, FunctionClass::Costly},
    {Function::Erfc, "erfc", 1, floats, FunctionClass::Costly},
    {Function::Lgamma, "lgamma", 1, floats, FunctionClass::Costly},
    {Function::Log2, "log2", 1, floats, FunctionClass::Costly},
    {Function::Log10, "log10", 1, floats, FunctionClass::Costly},
    {Function::Trunc, "trunc", 1, floats, FunctionClass::Stepped},
    {Function::Add, "add", 2, numbers, FunctionClass::Cheap},
    {Function::Subtract, "subtract", 2, numbers, FunctionClass::Cheap},
    {Function::Multiply, "multiply", 2, numbers, FunctionClass::Cheap},
    {Function::Divide, "divide", 2, numbers, FunctionClass::Costly},
    {Function::FloorDivide, "floor_divide", 2, integers, FunctionClass::Costly},
    {Function::Remainder, "remainder", 2, numbers, FunctionClass::Stepped},
    {Function::Modulo, "modulo", 2, numbers, FunctionClass::Stepped},
    {Function::Power, "power", 2, numbers, FunctionClass::Costly},
    {Function::Atan2, "atan2", 2, floats, FunctionClass::Costly},
    {Function::Minimum, "minimum", 2, all_dtypes, FunctionClass::Cheap},
    {Function::Maximum, "maximum", 2, all_dtypes, FunctionClass::Cheap},
    {Function::And, "and", 2, bits, FunctionClass::Cheap},
    {Function::Or, "or", 2, bits, FunctionClass::Cheap},
    {Function::Xor, "xor", 2, bits, FunctionClass::Cheap},
    {Function::ShiftLeft, "shift_left", 2, integers, FunctionClass::Cheap},
    {Function::ShiftRight, "shift_right", 2, integers, FunctionClass::Cheap},
    {Function::Equal, "equal", 2, all_dtypes, FunctionClass::Predicate},
    {Function::Less, "less", 2, all_dtypes, FunctionClass::Predicate},
    {Function::LessEqual, "less_equal", 2, all_dtypes, FunctionClass::Predicate},
}};

constexpr bool rows_follow_the_enum() {
  for (int row = 0; row < function_count; ++row) {
    if (table[row].function != static_cast<Function>(row)) return false;
  }
  return true;
}
static_assert(rows_follow_the_enum());

}  // namespace

const FunctionInfo& info(Function function) { return table[static_cast<int>(function)]; }

std::string to_string(Function function) { return std::string(info(function).name); }

}  // namespace castiron
