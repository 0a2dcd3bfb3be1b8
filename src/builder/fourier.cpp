#include "builder/fourier.hpp"

#include <cmath>
#include <numbers>

#include "builder/gather.hpp"
#include "builder/matmul.hpp"
#include "builder/movement.hpp"
#include "builder/pointwise.hpp"
#include "ir/limits.hpp"
#include "support/error.hpp"

namespace castiron {
namespace {

// Up to this length one matmul is as fast as a split transform.
constexpr int64_t longest_matmul = 512;
// Up to this one a kernel's rows stay in cache.
constexpr int64_t longest_op = 8192;

// cos(2 pi steps / period). The integers are reduced first, so a long transform loses no accuracy.
Value cosine(Value steps, const Dim& period, DType dtype) {
  Graph& graph = steps.graph();
  const Value turns = cast(iota(graph, {period}, 0), DType::Float64) / size_as(graph, period, DType::Float64);
  // As a sine, it is exactly 0 at a quarter turn. A stray 1e-17 there would flip the phase of a real bin.
  const Value table =
      unary(Function::Sin, (unary(Function::Abs, turns - 0.5) - 0.25) * (2 * std::numbers::pi));
  return take(cast(table, dtype), binary(Function::Modulo, steps, size_scalar(graph, period)), 0,
              {.checked = false});
}

// Multiplies the complex x by exp(2 pi i steps / period). `steps` ends with an axis of size 1.
Value rotate(Value x, Value steps, const Dim& period) {
  Graph& graph = x.graph();
  const Value quarters = steps * size_scalar(graph, 4) - iota(graph, {2}, 0) * size_scalar(graph, period);
  const auto part = [&](int position) {
    return slice_exactly(x, x.rank() - 1, position, 1) *
           cosine(quarters + size_scalar(graph, period * position), period * 4, x.dtype());
  };
  return x.size(-1) == 1 ? part(0) : part(0) + part(1);
}

Value complex_product(Value x, Value y) {
  const std::vector<Value> a = split(x, x.rank() - 1, {1, 1});
  const std::vector<Value> b = split(y, y.rank() - 1, {1, 1});
  return concat({a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]}, x.rank() - 1);
}

// Multiplies element (j, k) of x [batch, rows, columns, 2] by exp(2 pi i sign j k / (rows * columns)).
Value twiddled(Value x, int sign) {
  constexpr int64_t longest_table = 1 << 20;
  Graph& graph = x.graph();
  const int64_t rows = x.size(1).constant();
  const int64_t columns = x.size(2).constant();
  if (rows * columns > longest_table) {
    const Shape grid = {rows, columns, 1};
    return rotate(x, iota(graph, grid, 0) * iota(graph, grid, 1) * size_scalar(graph, sign), rows * columns);
  }
  Tensor table(x.dtype(), {rows, columns, 2});
  for (int64_t i = 0; i < table.count(); ++i) {
    const int64_t steps = sign * (i / 2 / columns) * (i / 2 % columns);
    const double turns =
        static_cast<double>(steps) / static_cast<double>(rows * columns) - 0.25 * static_cast<double>(i % 2);
    const double reduced = std::abs(turns - std::floor(turns) - 0.5) - 0.25;
    table.set(i, Scalar::from_real(x.dtype(), std::sin(reduced * 2 * std::numbers::pi)));
  }
  return complex_product(x, constant(graph, table));
}

// [rows..., elements, parts] to [rows..., bins, parts], with exponents of this sign and no scaling.
struct Spectrum {
  Dim length;
  Dim bins;
  int sign = -1;
  int parts = 2;
};

Value spectrum_of(Value x, const Spectrum& spectrum);

Value padded_to(Value x, const Dim& length) {
  return pad(x, {0, 0, 0}, {0, length - x.size(1), 0}, scalar_like(x, 0));
}

// Where a free length is known to be this one.
Value with_length(Value x, Spectrum spectrum, int64_t length) {
  spectrum.length = length;
  return spectrum_of(x, spectrum);
}

// Its shape, with others in place of the last two sizes.
Shape rows_with(Value x, const Shape& last) {
  Shape shape(x.shape().begin(), x.shape().end() - 2);
  shape.insert(shape.end(), last.begin(), last.end());
  return shape;
}

Value directly(Value x, const Spectrum& spectrum) {
  Graph& graph = x.graph();
  const Shape shape = {x.size(-2), x.size(-1), spectrum.bins, spectrum.parts};
  const Value quarters =
      iota(graph, shape, 0) * iota(graph, shape, 2) * size_scalar(graph, Dim(spectrum.sign) * 4) +
      (iota(graph, shape, 1) - iota(graph, shape, 3)) * size_scalar(graph, spectrum.length);
  const Value matrix =
      reshape(cosine(quarters, spectrum.length * 4, x.dtype()), {shape[0] * shape[1], shape[2] * shape[3]});
  return reshape(matmul(reshape(x, rows_with(x, {matrix.size(0)})), matrix),
                 rows_with(x, {shape[2], shape[3]}));
}

// Cooley and Tukey's split of a length into two factors.
Value by_factors(Value x, int64_t outer, int64_t inner, int sign) {
  const Dim& rows = x.size(0);
  const Value columns =
      transpose(reshape(padded_to(x, outer * inner), {rows, outer, inner, x.size(2)}), {0, 2, 1, 3});
  const Value first = spectrum_of(reshape(columns, {rows * inner, outer, x.size(2)}), {outer, outer, sign});
  const Value turned = twiddled(reshape(first, {rows, inner, outer, 2}), sign);
  const Value second =
      spectrum_of(reshape(transpose(turned, {0, 2, 1, 3}), {rows * outer, inner, 2}), {inner, inner, sign});
  return reshape(transpose(reshape(second, {rows, outer, inner, 2}), {0, 2, 1, 3}), {rows, outer * inner, 2});
}

// Bluestein's convolution with a chirp, for a length that is prime or symbolic. `size` is a power of two, and
// at least twice that.
Value by_chirp(Value x, const Dim& length, int64_t size, int sign) {
  Graph& graph = x.graph();
  const auto chirp = [&](Value signal, Value positions, int direction) {
    return rotate(signal, positions * positions * size_scalar(graph, direction), length * 2);
  };
  const Value around = iota(graph, {1, size, 1}, 1);
  const Value ones = full(graph, Scalar::from_real(x.dtype(), 1 / static_cast<double>(size)), {1, size, 1});
  const Value filter =
      spectrum_of(chirp(ones, minimum(around, size_scalar(graph, size) - around), -sign), {size, size, -1});
  const Value signal = spectrum_of(chirp(x, iota(graph, {x.size(1), 1}, 0), sign), {size, size, -1});
  const Value convolved = spectrum_of(complex_product(signal, filter), {size, size, 1});
  return chirp(slice_exactly(convolved, 1, 0, length), iota(graph, {length, 1}, 0), sign);
}

// For a length above `longest`, by transforms of other lengths, which are constant.
Value by_others(Value x, const Spectrum& spectrum, int64_t longest) {
  Assumptions& assumptions = x.graph().assumptions();
  const Dim& length = spectrum.length;
  int64_t size = 2 * longest;
  while (!assumptions.decide(at_most(length * 2, size), true)) size *= 2;
  // A power of two is several times quicker without the chirp, and so gets a variant of its own.
  if (!length.is_constant() && assumptions.decide(same(length * 2, size), false))
    return with_length(x, spectrum, size / 2);
  int64_t factor = length.is_constant() ? static_cast<int64_t>(std::sqrt(length.constant())) : 1;
  while (length.constant() % factor != 0) --factor;
  const Value rows = reshape(x, {product(rows_with(x, {})), x.size(-2), x.size(-1)});
  const Value whole = factor > 1 ? by_factors(rows, length.constant() / factor, factor, spectrum.sign)
                                 : by_chirp(rows, length, size, spectrum.sign);
  return reshape(slice_exactly(slice_exactly(whole, 1, 0, spectrum.bins), 2, 0, spectrum.parts),
                 rows_with(x, {spectrum.bins, spectrum.parts}));
}

Value spectrum_of(Value x, const Spectrum& spectrum) {
  if (!x.graph().assumptions().decide(at_most(spectrum.length, longest_op), true))
    return by_others(x, spectrum, longest_op);
  const Type type{x.dtype(), rows_with(x, {spectrum.bins, spectrum.parts})};
  return is_empty(x) ? directly(x, spectrum)
                     : emit(x.graph(), Op::Fourier, {x}, Shape{spectrum.length, spectrum.sign}, type);
}

}  // namespace

Value decompose_fourier(Value value) {
  Assumptions& assumptions = value.graph().assumptions();
  const auto& attributes = value->get<Shape>();
  const Value x = widen(value.input(0));
  const Spectrum spectrum{attributes[0], value.size(-2), static_cast<int>(attributes[1].constant()),
                          static_cast<int>(value.size(-1).constant())};
  if (!assumptions.decide(at_most(spectrum.length, longest_matmul), true))
    return by_others(x, spectrum, longest_matmul);
  for (int64_t power = 64; power <= longest_matmul && !spectrum.length.is_constant(); power *= 2) {
    if (assumptions.decide(same(spectrum.length, power), false)) return with_length(x, spectrum, power);
  }
  return directly(x, spectrum);
}

Value fourier_transform(Value x, int axis, const Dim& length, Transform transform) {
  Graph& graph = x.graph();
  Assumptions& assumptions = graph.assumptions();
  if (axis >= x.rank() - 1) fail(Fault::Model, "axis {} of {} is not one of the signal", axis, x->type);
  for (const Condition& condition : {at_most(1, length), at_most(length, limits::elements)})
    assumptions.require(condition, [&] { return text("a transform cannot have length {}", length); });
  x = with_size(x, -1, assumptions.decide(same(x.size(-1), 1), false) ? 1 : 2, "a complex signal");
  const bool gives_real = transform.inverse && transform.one_sided;
  const Dim half = floor_div(length, 2) + 1;
  Value rows = move_axis(slice(widen(x), axis, 0, gives_real ? half : length), axis, -2);
  if (gives_real) {
    // Each bin also stands for its mirror image, unless it is that image itself.
    const Value doubled = iota(graph, {rows.size(-2), 1}, 0) * size_scalar(graph, 2);
    const Value is_own_image = binary(Function::Or, equal(doubled, size_scalar(graph, 0)),
                                      equal(doubled, size_scalar(graph, length)));
    rows = select(is_own_image, rows, rows * 2.0);
  }
  const Spectrum spectrum{length, transform.one_sided && !gives_real ? half : length,
                          transform.inverse ? 1 : -1, gives_real ? 1 : 2};
  Value y = spectrum_of(rows, spectrum);
  if (transform.inverse) y = y / size_as(graph, length, y.dtype());
  return cast(move_axis(y, -2, axis), x.dtype());
}

Value frames(Value x, int axis, const Dim& length, const Dim& step) {
  Graph& graph = x.graph();
  const auto complaint = [&] {
    return text("frames of {} at steps of {} do not fit axis {} of {}", length, step, axis, x.shape());
  };
  for (const Condition& condition : {at_most(1, step), at_most(1, length), at_most(length, x.size(axis))}) {
    graph.assumptions().require(condition, complaint);
  }
  const Shape shape = {floor_div(x.size(axis) - length, step) + 1, length};
  return take(x, iota(graph, shape, 0) * size_scalar(graph, step) + iota(graph, shape, 1), axis,
              {.checked = false});
}

Value cosine_window(Graph& graph, const Dim& length, bool periodic, std::span<const double> coefficients) {
  Value window = full(graph, Scalar::from_real(DType::Float64, coefficients[0]), {length});
  for (int64_t i = 1; i < std::ssize(coefficients); ++i) {
    const Value steps = iota(graph, {length}, 0) * size_scalar(graph, i);
    window = window + cosine(steps, max(periodic ? length : length - 1, 1), DType::Float64) * coefficients[i];
  }
  return window;
}

}  // namespace castiron
