#include <algorithm>

#include "builder/gather.hpp"
#include "builder/pointwise.hpp"
#include "ir/narrow.hpp"
#include "passes/float8_patterns.hpp"
#include "passes/matching.hpp"
#include "passes/passes.hpp"
#include "passes/rewrite.hpp"

namespace castiron {
namespace {

Value integer(Value like, int64_t number) { return size_scalar(like.graph(), number); }

// The bits above an element's own may hold anything.
Value low_bits(Value codes, DType dtype) {
  if (bit_width(dtype) == 8) return codes;
  return binary(Function::And, codes, scalar_like(codes, (1 << bit_width(dtype)) - 1));
}

Value decode(Value codes, DType from) {
  if (narrow_integers.contains(from)) {
    const Value bits = cast(low_bits(codes, from), DType::Int8);
    if (from == DType::UInt4 || from == DType::UInt2) return bits;
    const Value sign = scalar_like(bits, 1 << (bit_width(from) - 1));
    return binary(Function::Xor, bits, sign) - sign;
  }
  return take(constant(codes.graph(), decoding_table(from)), low_bits(codes, from), 0, {.checked = false});
}

// NarrowFloat::encode, on the bits of a float64.
Value encode_float(Value x, const NarrowFloat& format) {
  x = cast(x, DType::Float64);
  const Value bits = bitcast(x, DType::Int64);
  const auto number = [&](int64_t value) { return integer(x, value); };
  const Value field = binary(Function::And, binary(Function::ShiftRight, bits, number(52)), number(0x7ff));
  const Value exponent = clamp(field - 1023, format.lowest_exponent(), 200);
  const Value scale =
      bitcast(binary(Function::ShiftLeft, number(1023 + format.mantissa_bits) - exponent, number(52)),
              DType::Float64);
  const Value size = minimum(unary(Function::Abs, x), scalar_like(x, 0x1p200));
  const Value mantissa = cast(unary(Function::Round, size * scale), DType::Int64);
  Value code = relu((exponent + (format.bias - 1)) * (1 << format.mantissa_bits) + mantissa);
  code = select(less(number(format.largest), code), number(format.overflow()), code);
  Value is_negative = less(bits, number(0));
  if (format.nan == format.sign_bit) is_negative = binary(Function::And, is_negative, less(number(0), code));
  code = select(is_negative, binary(Function::Or, code, number(format.sign_bit)), code);
  const Value is_number = format.sign_bit == 0 ? less(scalar_like(x, 0), x) : equal(x, x);
  return cast(select(is_number, code, number(format.nan.value_or(0))), DType::UInt8);
}

Value encode(Value x, DType to) {
  if (narrow_floats.contains(to)) return encode_float(x, narrow_float(to));
  const Value codes = low_bits(cast(x, DType::UInt8), to);
  if (!is_float(x.dtype())) return codes;
  // A float that does not fit gives 0, as it does in ml_dtypes.
  return select(equal(cast(decode(codes, to), x.dtype()), unary(Function::Trunc, x)), codes,
                scalar_like(codes, 0));
}

Value lower(Rewriter& rewriter, Value old) {
  if (old.is(Op::Cast)) {
    Value x = rewriter[old.input(0)];
    if (is_narrow(old.input(0).dtype())) x = decode(x, old.input(0).dtype());
    return is_narrow(old.dtype()) ? encode(x, old.dtype()) : cast(x, old.dtype());
  }
  if (old.is(Op::Bitcast)) return bitcast(rewriter[old.input(0)], as_stored(old.dtype()));
  if (!is_narrow(old.dtype())) return {};
  if (old.is(Op::Constant)) return constant(rewriter.graph(), old->get<Tensor>().retyped(DType::UInt8));
  if (old.is(Op::Weight))
    return weight(rewriter.graph(),
                  make_recipe(Op::Bitcast, {old->get<RecipePtr>()}, {}, {DType::UInt8, old.shape()}));
  return old.is(Op::Empty) ? rewriter.graph().add(Op::Empty, {}, {}, {DType::UInt8, old.shape()}) : Value();
}

}  // namespace

Value before_decoding_float8(Value levels) {
  if (!levels.is(Op::Gather) || levels->inputs.size() != 2 || !levels.input(0).is(Op::Constant)) return {};
  const auto& table = levels.input(0)->get<Tensor>();
  if (table.dtype() != DType::Float32 ||
      !std::ranges::equal(table.bytes(), decoding_table(DType::Float8E4M3FN).bytes()))
    return {};
  return levels.input(1).dtype() == DType::UInt8 ? levels.input(1) : Value();
}

// A graph has each expression once, so encoding the candidate again shows whether it is the one.
Value before_encoding_float8(Value codes) {
  Value x = codes;
  while (!x->inputs.empty() && is_pointwise(x->op) && x.dtype() != DType::Float32) x = x.input(0);
  const NarrowFloat& format = narrow_float(DType::Float8E4M3FN);
  const double largest = format.decode(format.largest);
  const auto high = with_number(x, Function::Minimum);
  const auto low = high ? with_number(high->value, Function::Maximum) : std::nullopt;
  const bool is_clamped = high && low && high->number == largest && low->number == -largest;
  return is_clamped && x.dtype() == DType::Float32 && encode_float(x, format) == codes ? x : Value();
}

GraphPtr lower_narrow_types(const Graph& graph) {
  Rewriter rewriter(graph, as_stored);
  return rewriter.run([&](Value old) { return lower(rewriter, old); });
}

}  // namespace castiron
