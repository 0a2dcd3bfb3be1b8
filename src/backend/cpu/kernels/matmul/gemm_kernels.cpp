// The GEMM microkernel, in float32.
//
// Tiles: 6 rows by 2 vectors on AVX2, or by 4 elsewhere, in registers.
// Pipeline: a strip of a stays in L1 while packed panels of b stream from L2, and the next block's panels are
// prefetched.
#include "backend/cpu/kernels/matmul/gemm_kernels.hpp"

#include <algorithm>
#include <utility>

#include "support/arithmetic.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/matmul/gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/loops/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

// Two FMA units with a latency of 4 or 5 cycles need 10 independent sums. 6 x 2 sums, 2 vectors of b and one
// of a fill AVX2's 16 registers; with 32 registers there is room for 6 x 4.
constexpr int tile_rows = 6;
constexpr int tile_vectors = lanes == 8 ? 2 : 4;
constexpr int64_t panel_width = tile_vectors * lanes;
constexpr int unrolled = 4;
constexpr int64_t line_floats = 16;
constexpr int lines_per_step = ceil_quotient(panel_width, line_floats);

// Tiles of one shape, and the output of the first.
struct Sweep {
  int64_t row;
  int64_t strips;
  int64_t column;
  int64_t tiles;  // in each strip
  Output output;
  const float* upcoming;
  int64_t upcoming_step;  // floats from one prefetch to the next
};

// Calls visit(row, address) down a tile. Hiding the address stops GCC from working out all of them ahead of
// the tile's loop, and spilling them.
template <int Rows, class T, class Visit>
HWY_INLINE void down_rows(T* address, int64_t stride, const Visit& visit) {
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row, address += stride) {
    asm volatile("" : "+r"(address));
    visit(row, address);
  }
}

// A tile with more vectors than a panel takes them from the following panels. The last vector of a ragged one
// has only `rest` columns.
template <int Rows, int Vectors, bool IsRagged>
struct Sums {
  Vector sums[Rows][Vectors];

  // Calls visit(sum, its place in a matrix, whether it is cut short).
  template <class T, class Visit>
  HWY_INLINE void for_each(T* matrix, int64_t stride, const Visit& visit) {
    down_rows<Rows>(matrix, stride, [&](int row, T* address) CASTIRON_INLINED {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        visit(sums[row][v], address + v * lanes, IsRagged && v + 1 == Vectors);
    });
  }

  HWY_INLINE Sums() {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = splat(0);
  }

  HWY_INLINE void step(const float* const (&a)[Rows], int64_t k, const float* b, int64_t panel_stride) {
    Vector right[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const float* from = b + v / tile_vectors * panel_stride + v % tile_vectors * lanes;
      // At a line for each vector, the hardware does not bring b from L2 in time.
      if (lanes == line_floats) __builtin_prefetch(from + 4 * panel_width);
      right[v] = load(from);
    }
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector left = splat(a[row][k]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) accumulate(sums[row][v], left, right[v]);
    }
  }

  HWY_INLINE void send(const Output& output, bool accumulates, int64_t rest) {
    const auto add = [rest](Vector& sum, const float* term, bool is_short)
                         CASTIRON_INLINED { sum += is_short ? load_partial(term, rest) : load(term); };
    const auto put = [rest](Vector sum, float* to, bool is_short)
                         CASTIRON_INLINED { is_short ? store_partial(sum, to, rest) : store(sum, to); };
    if (accumulates) for_each(output.data, output.stride, add);
    if (output.bias != nullptr) for_each(output.bias, 0, add);
    if (output.residual != nullptr) for_each(output.residual, output.residual_stride, add);
    if (output.relu) {
      for_each(output.data, output.stride,
               [put, ceiling = output.ceiling](Vector sum, float* to, bool is_short)
                   CASTIRON_INLINED { put(relu(sum, ceiling), to, is_short); });
    } else {
      for_each(output.data, output.stride, put);
    }
  }
};

template <int Rows, int Vectors>
HWY_INLINE void fetch_tile(const float* first, int64_t stride) {
  down_rows<Rows>(first, stride, [](int /*row*/, const float* address) CASTIRON_INLINED {
#pragma GCC unroll 8
    for (int64_t i = 0; i < Vectors * lanes; i += line_floats) __builtin_prefetch(address + i);
  });
}

// A strip of a stays in L1 while the panels stream past it from L2, so a is read where it lies and the output
// is written in order.
template <int Rows, int Vectors, bool IsRagged = false>
HWY_NOINLINE void sweep_tiles(const Block& block, const Sweep& sweep) {
  constexpr int64_t width = Vectors * lanes;
  const int64_t depth = block.depth;
  const int64_t panel_stride = block.panel_stride;
  const int64_t tile_stride = ceil_quotient(Vectors, tile_vectors) * panel_stride;
  const int64_t first_panel = sweep.column / panel_width * panel_stride;
  const int64_t upcoming_step = sweep.upcoming_step;
  const int64_t fetched = depth / unrolled * block.piece_count * lines_per_step * upcoming_step;
  for (int64_t strip = 0; strip < sweep.strips; ++strip) {
    const int64_t row = sweep.row + strip * Rows;
    const float* whole_rows[Rows];
    if (block.pieces == nullptr)
      down_rows<Rows>(block.a + row * block.a_stride, block.a_stride,
                      [&](int i, const float* a) { whole_rows[i] = a; });
    const float* const* const pieces = block.pieces != nullptr ? block.pieces + row : whole_rows;
    Output output = sweep.output.from(strip * Rows, 0);
    // A shallow tile is done before its own part of the output could arrive.
    const int64_t ahead = depth <= 128 && strip + 1 < sweep.strips ? Rows : 0;
    for (int64_t tile = 0, panel = first_panel; tile < sweep.tiles; ++tile, panel += tile_stride) {
      const float* b = block.panels + panel;
      const float* upcoming = sweep.upcoming + panel + strip * fetched;
      fetch_tile<Rows, Vectors>(output.data + ahead * output.stride, output.stride);
      if (output.residual != nullptr)
        fetch_tile<Rows, Vectors>(output.residual + ahead * output.residual_stride, output.residual_stride);
      Sums<Rows, Vectors, IsRagged> sums;

      const float* const* piece = pieces;
      for (int64_t left = block.piece_count; left > 0; --left, piece += block.rows) {
        const float* a[Rows];
#pragma GCC unroll 6
        for (int i = 0; i < Rows; ++i) a[i] = piece[i];
        int64_t k = 0;
        for (; k + unrolled <= depth; k += unrolled) {
#pragma GCC unroll 4
          for (int i = 0; i < unrolled; ++i, b += panel_width) {
            if (i < lines_per_step) {
              __builtin_prefetch(upcoming, 0, 2);
              upcoming += upcoming_step;
            }
            sums.step(a, k + i, b, panel_stride);
          }
        }
        for (; k < depth; ++k, b += panel_width) sums.step(a, k, b, panel_stride);
      }
      sums.send(output, block.accumulates, block.columns % lanes);
      output = output.from(0, width);
    }
  }
}

void finish(const float* sums, int64_t stride, int64_t rows, int64_t columns, const Output& output) {
  // Short rows that lie end to end make one long one.
  if (output.bias == nullptr && stride == columns && output.stride == columns &&
      (output.residual == nullptr || output.residual_stride == columns))
    columns *= std::exchange(rows, 1);
  for (int64_t row = 0; row < rows; ++row, sums += stride) {
    const Output to = output.from(row, 0);
    int64_t i = 0;
    for (; i + lanes <= columns; i += lanes) {
      Vector sum = load(sums + i);
      if (to.bias != nullptr) sum += load(to.bias + i);
      if (to.residual != nullptr) sum += load(to.residual + i);
      store(to.relu ? relu(sum, to.ceiling) : sum, to.data + i);
    }
    if (const int64_t rest = columns - i; rest > 0) {
      Vector sum = load_partial(sums + i, rest);
      if (to.bias != nullptr) sum += load_partial(to.bias + i, rest);
      if (to.residual != nullptr) sum += load_partial(to.residual + i, rest);
      store_partial(to.relu ? relu(sum, to.ceiling) : sum, to.data + i, rest);
    }
  }
}

// One tile for each strip, of less than a panel.
template <int Rows, int Vectors = tile_vectors>
void sweep_last_columns(const Block& block, Sweep sweep) {
  const int64_t columns = block.columns - sweep.column;
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * lanes) return sweep_last_columns<Rows, Vectors - 1>(block, sweep);
  }
  sweep.tiles = 1;
  if (columns == Vectors * lanes) return sweep_tiles<Rows, Vectors>(block, sweep);
  sweep_tiles<Rows, Vectors, true>(block, sweep);
}

template <int Rows = tile_rows>
void sweep_strips(int64_t rows, const Block& block, Sweep sweep) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return sweep_strips<Rows - 1>(rows, block, sweep);
  }
  const auto take = [&]<int Vectors>() HWY_ATTR {
    sweep.tiles = (block.columns - sweep.column) / (Vectors * lanes);
    if (sweep.tiles > 0) sweep_tiles<Rows, Vectors>(block, sweep);
    sweep.column += sweep.tiles * Vectors * lanes;
    sweep.output = block.output.from(sweep.row, sweep.column);
  };
  // So few rows have enough sums only across several panels, which also reads memory in several streams.
  if constexpr (Rows * tile_vectors <= 4) take.template operator()<8 / Rows>();
  take.template operator()<tile_vectors>();
  if (sweep.column < block.columns) sweep_last_columns<Rows>(block, sweep);
}

// Strips differ by one row at most, since a very short one would leave the FMA units waiting.
void multiply(const Block& block) {
  const int64_t strips = ceil_quotient(block.rows, tile_rows);
  const int64_t rows = block.rows / strips;
  const int64_t taller = block.rows % strips;
  const int64_t fetches = std::max<int64_t>(block.depth / unrolled * block.piece_count * lines_per_step, 1);
  const int64_t step = std::min(line_floats, ceil_quotient(block.upcoming_count, strips * fetches));
  const float* upcoming = step > 0 ? block.upcoming : block.panels;
  const int64_t row = taller * (rows + 1);
  if (taller > 0) sweep_strips(rows + 1, block, {0, taller, 0, 0, block.output, upcoming, step});
  sweep_strips(
      rows, block,
      {row, strips - taller, 0, 0, block.output.from(row, 0), upcoming + taller * fetches * step, step});
}

}  // namespace

const GemmKernels* own_gemm_kernels() {
  static const GemmKernels kernels{tile_rows, lanes,  panel_width,
                                   multiply,  finish, hwy::TargetName(HWY_TARGET)};
  return &kernels;
}

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(own_gemm_kernels);

const GemmKernels& gemm_kernels() { return *HWY_DYNAMIC_DISPATCH(own_gemm_kernels)(); }

}  // namespace castiron::cpu
#endif
