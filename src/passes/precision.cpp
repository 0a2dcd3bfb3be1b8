// A float32 value is "narrowed" when its new value is a half. Narrowing starts at matmuls and norms, and
// spreads only through ops whose other operands are narrowed too, or are constants that fit. So masks,
// positions and sums stay float32, as does whatever follows an explicit cast.
#include <fnmatch.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "builder/pointwise.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"
#include "passes/weights.hpp"

namespace castiron {
namespace {

bool is_matmul_like(Value value) {
  return value.is(Op::MatMul) || value.is(Op::Conv) || value.is(Op::Attention) || value.is(Op::Recurrent) ||
         value.is(Op::QuantizedMatMul) || value.is(Op::GroupedMatMul);
}

// How many of its first operands have its own dtype. Floats after those, such as an attention's bias or
// scales, are always wide.
size_t alike_operands(Value value) {
  if (value.is(Op::Attention) || value.is(Op::Recurrent)) return 3;
  return value.is(Op::RoiAlign) || value.is(Op::QuantizedMatMul) ? 1 : value->inputs.size();
}

// The op with its operands of type `from` cast to `to`.
Value copy_as(Rewriter& rewriter, Value old, DType from, DType to) {
  std::vector<Value> operands = rewriter.inputs_of(old);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (old->inputs[i].dtype() == from && (i == 0 || !old.is(Op::QuantizedMatMul)))
      operands[i] = cast(operands[i], i < alike_operands(old) ? to : DType::Float32);
  }
  return rewriter.copy(old, std::move(operands));
}

bool keeps_range(Value value) {
  if (value.is(Op::Reduce)) {
    const Function function = value->get<ReduceAttributes>().function;
    return function == Function::Minimum || function == Function::Maximum;
  }
  if (value.is(Op::Pool)) return value->get<Window>().function == Function::Maximum;
  // An anchor may sum any number of terms, unless it is known to normalise them.
  if (is_anchor(value->op))
    return value.is(Op::Softmax) || value.is(Op::LayerNorm) || value.is(Op::RmsNorm) ||
           value.is(Op::RoiAlign);
  return !value.is(Op::Cast) && !value.is(Function::Exp) && !value.is(Function::Power);
}

// A value that is rounded to whole numbers, as a matmul of quantized ones is, needs its units.
bool is_rounded(const Uses& uses, Value value) {
  return std::ranges::any_of(uses.of(value), [&](Value user) {
    return user.is(Function::Round) || (is_view(user->op) && is_rounded(uses, user));
  });
}

// Whether it only scales or shifts a value on its way to a code, of which a half would lose the last bits.
bool leads_to_codes(const Uses& uses, Value value, int steps = 4) {
  if (steps == 0 || !value.is(Op::Binary) || !uses.is_private(value) ||
      !is_constant(view_base(value.input(1))))
    return false;
  const Value user = uses.of(value)[0];
  return user.is(Function::Round) || is_narrow(user.dtype()) || leads_to_codes(uses, user, steps - 1);
}

bool may_narrow(Rewriter& rewriter, Value old, DType half, RangeOracle& ranges) {
  if (is_matmul_like(old) ? is_rounded(rewriter.uses(), old) : leads_to_codes(rewriter.uses(), old))
    return false;
  const double limit = half == DType::Float16 ? 65504 : FLT_MAX / 2;
  // No code is further than 512 from its zero point.
  if (old.is(Op::QuantizedMatMul))
    return is_constant_within(old.input(2), old->get<BlockAttributes>().has_ends ? limit : limit / 512,
                              ranges);
  bool any_narrowed = false;
  for (size_t i = 0; i < alike_operands(old); ++i) {
    const Value operand = old->inputs[i];
    if (operand.dtype() != DType::Float32) continue;
    if (rewriter[operand].dtype() == half) {
      any_narrowed = true;
    } else if (is_constant(view_base(operand)) ? !is_constant_within(operand, limit, ranges)
                                               : !is_matmul_like(old)) {
      return false;
    }
  }
  // A small constant such as an epsilon would lose most of its bits, or all. A refit could make any one
  // number so.
  const auto is_tiny = [&](Value operand) {
    if (half != DType::Float16) return false;
    if (view_base(operand).is(Op::Weight)) return view_base(operand).count() == 1;
    const auto number = uniform_value(operand);
    return number && number->real() != 0 && std::abs(number->real()) < 0x1p-14;
  };
  return (is_matmul_like(old) || (any_narrowed && keeps_range(old))) &&
         std::ranges::none_of(old->inputs, is_tiny);
}

}  // namespace

GraphPtr reduce_precision(const Graph& graph, DType half, const std::vector<std::string>& keep_fp32,
                          RangeOracle& ranges) {
  return rewrite(graph, [&](Rewriter& rewriter, Value old) -> Value {
    if (is_view(old->op)) return {};
    const bool kept = std::ranges::any_of(keep_fp32, [&](const std::string& glob) {
      return fnmatch(glob.c_str(), old->origin.c_str(), 0) == 0;
    });
    if (kept || old.dtype() != DType::Float32) return copy_as(rewriter, old, DType::Float32, DType::Float32);
    if (is_scaled_product(old->op)) {
      return rewriter.graph().add(old->op, rewriter.inputs_of(old), old->attributes,
                                  {is_rounded(rewriter.uses(), old) ? old.dtype() : half, old.shape()});
    }
    const Value result = copy_as(rewriter, old, DType::Float32,
                                 may_narrow(rewriter, old, half, ranges) ? half : DType::Float32);
    return old.is(Op::LayerNorm) || old.is(Op::RmsNorm) ? cast(result, half) : result;
  });
}

GraphPtr widen_matmuls(const Graph& graph) {
  return rewrite(graph, [](Rewriter& rewriter, Value old) {
    // A bias is added before the matmul is rounded, as it is in a kernel for halves.
    if (is_half(old.dtype()) && old.is(Function::Add) && is_matmul_like(old.input(0)) &&
        view_base(old.input(1)).count() == old.size(-1) && rewriter[old.input(0)].is(Op::Cast)) {
      return cast(rewriter[old.input(0)].input(0) + widen(rewriter[old.input(1)]), old.dtype());
    }
    const bool widens =
        is_half(old.dtype()) && (is_matmul_like(old) || old.is(Op::Pool) || old.is(Op::RoiAlign));
    return widens ? cast(copy_as(rewriter, old, old.dtype(), DType::Float32), old.dtype()) : Value();
  });
}

}  // namespace castiron
