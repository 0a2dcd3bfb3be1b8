// The int8 GEMM microkernel for vectors: VNNI, x86's products of pairs of bytes, or NEON's dot products.
//
// Tiles: 6 rows by 2 vectors on AVX2, or by 4 elsewhere, in registers, over the whole depth.
// Pipeline: a panel of b stays in cache while the strips of a pass, and the next is prefetched.
#include "backend/cpu/kernels/quantized/integer_kernels.hpp"

#include <algorithm>

#include "backend/cpu/kernels/matmul/amx.hpp"
#include "backend/cpu/kernels/quantized/dot_products.hpp"
#include "support/arithmetic.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/quantized/integer_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/quantized/dot_products-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

constexpr int tile_rows = 6;

// A way to multiply has an Element, as many of which as fit make a word of a; and reads a vector of b.
#if CASTIRON_HAS_AVX2 || CASTIRON_HAS_NEON
struct ByBytes {
  using Element = std::conditional_t<CASTIRON_HAS_NEON, int8_t, uint8_t>;
  static HWY_INLINE Words read(const int8_t* b) {
    return hn::BitCast(Integers(), hn::LoadU(hn::Repartition<int8_t, Floats>(), b));
  }
  static HWY_INLINE void add(Words& sums, Words a, Words b) { add_byte_products(sums, a, b); }
};
#endif

#if CASTIRON_HAS_AVX2
struct ByPairs : ByBytes {
  static HWY_INLINE void add(Words& sums, Words a, Words b) { add_clipped_products(sums, a, b); }
};

// Its words are laid out as those of bytes are.
struct ByShorts : ByBytes {
  static HWY_INLINE void add(Words& sums, Words a, Words b) { add_short_products(sums, a, b); }
};
#else
struct ByWords {
  using Element = int32_t;
  static HWY_INLINE Words read(const int8_t* b) {
    return hn::PromoteTo(Integers(), hn::LoadU(hn::Rebind<int8_t, Floats>(), b));
  }
  static HWY_INLINE void add(Words& sums, Words a, Words b) { sums += a * b; }
};
#endif

template <class Way>
constexpr int64_t group_of = 4 / sizeof(typename Way::Element);

// With the widest vectors that a run fills. The last of a run overlaps the one before.
template <class Element, int64_t Step = hn::MaxLanes(hn::ScalableTag<Element>())>
void spread(const ByteRuns& given) {
  if constexpr (Step > 1) {
    if (given.count < Step) return spread<Element, Step / 2>(given);
  }
  using Wide = std::conditional_t<sizeof(Element) == 1, uint8_t, Element>;
  const hn::CappedTag<Wide, Step> elements;
  const hn::Rebind<uint8_t, decltype(elements)> bytes;
  const ByteRuns runs = given;  // which no byte that is written can alias
  const auto flip = hn::Set(bytes, runs.flip);
  for (int64_t run = 0; run < runs.runs; ++run) {
    const uint8_t* const from = runs.from + run * runs.from_step;
    auto* const to = reinterpret_cast<Wide*>(runs.to + run * runs.to_step);
    const auto spread_at = [&](int64_t i) CASTIRON_INLINED {
      const auto flipped = hn::Xor(hn::LoadU(bytes, from + i), flip);
      if constexpr (sizeof(Element) == 1) {
        hn::StoreU(flipped, elements, to + i);
      } else {
        hn::StoreU(hn::PromoteTo(elements, flipped), elements, to + i);
      }
    };
    for (int64_t i = 0; i + Step < runs.count; i += Step) spread_at(i);
    spread_at(runs.count - Step);
  }
}

template <class Element>
int32_t sum(const int32_t* row, int64_t count) {
  const auto* const from = reinterpret_cast<const Element*>(row);
  Words parts = hn::Zero(Integers());
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    if constexpr (sizeof(Element) == sizeof(int32_t)) {
      parts += load_words(from + i);
    } else {
      parts += hn::PromoteTo(Integers(), hn::LoadU(hn::Rebind<Element, Floats>(), from + i));
    }
  }
  auto total = static_cast<uint32_t>(hn::GetLane(hn::SumOfLanes(Integers(), parts)));
  for (; i < count; ++i) total += from[i];
  return static_cast<int32_t>(total);
}

void subtract_products(const WordBlock& block, const int32_t* by_row, const int32_t* by_column) {
  const int64_t columns = block.columns;
  for (int64_t row = 0; row < block.rows; ++row) {
    int32_t* const sums = block.sums + row * block.stride;
    const Words factor = splat_word(by_row[row]);
    for (int64_t i = 0; i < columns; i += lanes)
      hn::StoreU(load_words(sums + i) - factor * load_words(by_column + i), Integers(), sums + i);
  }
}

struct Strip {
  int64_t row;
  int64_t column;
  const int8_t* panel;
  const int8_t* upcoming;
  int64_t upcoming_step;
};

template <class Way, int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const WordBlock& block, const Strip& strip) {
  constexpr int64_t vector_bytes = lanes * group_of<Way>;
  const int64_t words = block.words;
  const int64_t a_stride = block.a_stride;
  Words sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(Integers());
  const int32_t* a = block.a + strip.row * a_stride;
  const int8_t* b = strip.panel;
  const int8_t* upcoming = strip.upcoming;
  const int64_t upcoming_step = strip.upcoming_step;
  for (const int32_t* end = a + words; a != end; ++a, b += panel_vectors * vector_bytes) {
    __builtin_prefetch(upcoming, 0, 2);
    upcoming += upcoming_step;
    Words right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = Way::read(b + v * vector_bytes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      int32_t word = 0;
      std::memcpy(&word, a + row * a_stride, sizeof word);
      const Words left = splat_word(word);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) Way::add(sums[row][v], left, right[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    if (block.zero == 0) break;
    const Words excess = splat_word(block.zero) * load_words(block.column_sums + strip.column + v * lanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) subtract_from(sums[row][v], excess);
  }
  const int64_t stride = block.stride;
  int32_t* const to = block.sums + strip.row * stride + strip.column;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i)
    hn::StoreU(sums[i / Vectors][i % Vectors], Integers(), to + i / Vectors * stride + i % Vectors * lanes);
}

template <class Way, int Rows = tile_rows, int Vectors = panel_vectors>
void multiply_strip(int64_t rows, const WordBlock& block, const Strip& strip) {
  if constexpr (Rows > 1 && Vectors == panel_vectors) {
    if (rows < Rows) return multiply_strip<Way, Rows - 1>(rows, block, strip);
  }
  if constexpr (Vectors > 1) {
    if (block.columns - strip.column <= Vectors / 2 * lanes)
      return multiply_strip<Way, Rows, Vectors / 2>(rows, block, strip);
  }
  multiply_tile<Way, Rows, Vectors>(block, strip);
}

// Strips differ by one row at most, since a very short one would leave the multipliers waiting.
template <class Way>
void multiply(const WordBlock& block) {
  constexpr int64_t word_bytes = panel_columns * group_of<Way>;
  const int64_t panel_bytes = block.words * word_bytes;
  const int64_t strips = ceil_quotient(block.rows, tile_rows);
  const int64_t step = std::min<int64_t>(64, word_bytes / strips);
  const int8_t* panel = block.panels;
  for (int64_t column = 0; column < block.columns; column += panel_columns, panel += panel_bytes) {
    for (int64_t strip = 0, row = 0; strip < strips; ++strip) {
      const int64_t rows = (block.rows + strip) / strips;
      multiply_strip<Way>(rows, block,
                          {row, column, panel, panel + panel_bytes + strip * block.words * step, step});
      row += rows;
    }
  }
}

template <class Way>
IntegerKernels kernels_for(double steps_per_cycle) {
  using Element = typename Way::Element;
  return {.group = group_of<Way>,
          .panel_width = panel_columns,
          .is_signed = std::is_same_v<Element, int8_t>,
          .products_per_cycle = steps_per_cycle * lanes * group_of<Way>,
          .spread = spread<Element>,
          .sum = sum<Element>,
          .multiply = multiply<Way>,
          .subtract_products = subtract_products};
}

// An instruction makes 1,024 products in each cycle, but its operands come from L2 at about half that rate.
IntegerKernels kernels_for_amx(MultiplyBlock multiply_block) {
  return {.group = 4,
          .panel_width = amx_panel_width,
          .word_multiple = amx_tile_size,
          .row_multiple = amx_tile_size,
          .is_signed = false,
          .products_per_cycle = 512,
          .spread = spread<uint8_t>,
          .sum = sum<uint8_t>,
          .multiply = multiply_block,
          .subtract_products = subtract_products};
}

}  // namespace

IntegerKernels own_integer_kernels() {
  if (const AmxKernels* amx = amx_kernels()) return kernels_for_amx(amx->of_bytes);
#if CASTIRON_HAS_AVX2
  if (has_dot_products(32 * lanes)) return kernels_for<ByBytes>(2);
  IntegerKernels kernels = kernels_for<ByPairs>(1);
  kernels.clips_pairs = true;
  kernels.multiply_shorts = multiply<ByShorts>;
  return kernels;
#elif CASTIRON_HAS_NEON
  return has_dot_products(32 * lanes) ? kernels_for<ByBytes>(2) : kernels_for<ByWords>(1);
#else
  return kernels_for<ByWords>(1);
#endif
}

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(own_integer_kernels);

IntegerKernels integer_kernels() { return HWY_DYNAMIC_DISPATCH(own_integer_kernels)(); }

}  // namespace castiron::cpu
#endif
