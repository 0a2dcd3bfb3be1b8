// Winograd's input and output transforms, with vectors along the channels. Tiles: a patch. No pipeline.
#include "backend/cpu/kernels/quantized/integer_winograd_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/quantized/integer_winograd_kernels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/loops/words-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace castiron::cpu::HWY_NAMESPACE {
namespace {

using Shorts = hn::CappedTag<int16_t, IntegerWinogradKernels::channel_multiple>;

HWY_INLINE void transform_four(hn::Vec<Shorts>* x, int64_t step) {
  const auto a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
  x[0] = a - c;
  x[step] = b + c;
  x[2 * step] = c - b;
  x[3 * step] = b - d;
}

void transform_input(const IntegerWinogradKernels::Patch& patch, int16_t* to, int64_t step) {
  const hn::Rebind<uint8_t, Shorts> bytes;
  const auto flip = hn::Set(bytes, patch.flip);
  const auto zeros = hn::Set(Shorts(), static_cast<int16_t>(4 * patch.zero));
  for (int64_t channel = 0; channel < patch.channels; channel += hn::MaxLanes(Shorts())) {
    hn::Vec<Shorts> x[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i)
      x[i] = hn::PromoteTo(Shorts(), hn::Xor(hn::LoadU(bytes, patch.pixels[i] + channel), flip));
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) transform_four(x + i, 4);
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) transform_four(x + 4 * i, 1);
    x[5] = x[5] - zeros;  // they cancel at every other point
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) hn::StoreU(x[i], Shorts(), to + i * step + channel);
  }
}

void transform_output(const int32_t* from, int64_t step, int64_t width, int32_t* upper, int32_t* lower) {
  for (int64_t column = 0; column < width; column += lanes) {
    Words lines[2][4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const auto point = [&](int row)
                             CASTIRON_INLINED { return load_words(from + (4 * row + i) * step + column); };
      lines[0][i] = point(0) + point(1) + point(2);
      lines[1][i] = point(1) - point(2) - point(3);
    }
    const auto finish = [&](const Words* line, int32_t* to) CASTIRON_INLINED {
      hn::StoreU(hn::ShiftRight<2>(line[0] + line[1] + line[2]), Integers(), to + column);
      hn::StoreU(hn::ShiftRight<2>(line[1] - line[2] - line[3]), Integers(), to + width + column);
    };
    finish(lines[0], upper);
    finish(lines[1], lower);
  }
}

}  // namespace

IntegerWinogradKernels own_integer_winograd_kernels() { return {transform_input, transform_output}; }

}  // namespace castiron::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace castiron::cpu {

HWY_EXPORT(own_integer_winograd_kernels);

IntegerWinogradKernels integer_winograd_kernels() {
  return HWY_DYNAMIC_DISPATCH(own_integer_winograd_kernels)();
}

}  // namespace castiron::cpu
#endif
