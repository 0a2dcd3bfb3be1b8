// Stockham's mixed-radix FFT. Tiles: a block has `block_rows` whole rows, and a thread a few butterflies of
// each pass in registers. Pipeline: none. The first pass reads the signal and the last writes the spectrum;
// between passes the rows lie in shared memory.
//
// The includer defines length, sign, signal_parts, spectrum_parts, block_rows, threads and the macro RADICES.
#pragma once

#include "backend/cuda/kernels/fourier/fft_params.hpp"

__forceinline__ float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// exp(2 pi i sign k / N), by its power series.
template <int N>
struct Roots {
  float real[N] = {}, imaginary[N] = {};

  constexpr Roots() {
    for (int k = 0; k < N; ++k) {
      const double angle = sign * 6.283185307179586 * (2 * k > N ? k - N : k) / N;
      double parts[2] = {}, term = 1;
      for (int power = 0; power < 32; term *= angle / ++power)
        parts[power % 2] += power % 4 < 2 ? term : -term;
      real[k] = float(parts[0]), imaginary[k] = float(parts[1]);
    }
  }
};

template <int N>
__forceinline__ float2 turned(float2 x, int k) {
  constexpr Roots<N> roots;
  if (k == 0) return x;
  if (4 * k == N) return sign > 0 ? float2{-x.y, x.x} : float2{x.y, -x.x};
  return times(x, {roots.real[k], roots.imaginary[k]});
}

// The transform of N numbers, in place.
template <int N>
__forceinline__ void butterfly(float2 (&x)[N]) {
  if constexpr (N % 2 == 0) {
    float2 even[N / 2], odd[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) even[i] = x[2 * i], odd[i] = x[2 * i + 1];
    butterfly(even), butterfly(odd);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 term = turned<N>(odd[i], i);
      x[i] = {even[i].x + term.x, even[i].y + term.y};
      x[i + N / 2] = {even[i].x - term.x, even[i].y - term.y};
    }
  } else {
    float2 sums[N];
#pragma unroll
    for (int bin = 0; bin < N; ++bin) {
      sums[bin] = x[0];
#pragma unroll
      for (int i = 1; i < N; ++i) {
        const float2 term = turned<N>(x[i], i * bin % N);
        sums[bin].x += term.x, sums[bin].y += term.y;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = sums[i];
  }
}

__forceinline__ float2 read_signal(const FftParams& params, i64 row, int position) {
  if (row >= params.rows || position >= params.elements) return {0, 0};
  const float* from = params.signal + (row * params.elements + position) * signal_parts;
  return signal_parts == 1 ? float2{*from, 0} : *reinterpret_cast<const float2*>(from);
}

__forceinline__ void write_spectrum(const FftParams& params, i64 row, int bin, float2 value) {
  if (row >= params.rows || bin >= params.bins) return;
  // These bins of a real signal are real, and a rounding error there would flip their phase.
  if (signal_parts == 1 && (bin == 0 || 2 * bin == length)) value.y = 0;
  float* to = params.spectrum + (row * params.bins + bin) * spectrum_parts;
  if constexpr (spectrum_parts == 1) {
    *to = value.x;
  } else {
    *reinterpret_cast<float2*>(to) = value;
  }
}

// Joins transforms of length `Done`, `Radix` at a time, and goes on to the later passes.
template <int Done, int Radix, int... Later>
__forceinline__ void pass(const FftParams& params, float2* rows) {
  constexpr int in_row = length / Radix, in_block = block_rows * in_row,
                own = (in_block + threads - 1) / threads;
  const i64 first_row = i64(blockIdx.x) * block_rows;
  const auto shared = [&](int row, int position) -> float2& {
    const unsigned place = row * length + position;
    return rows[place + place / FftParams::run];
  };
  float2 x[own][Radix];
#pragma unroll
  for (int i = 0; i < own; ++i) {
    const unsigned which = min(threadIdx.x + i * threads, in_block - 1), row = which / in_row,
                   first = which % in_row;
#pragma unroll
    for (int r = 0; r < Radix; ++r)
      x[i][r] = Done == 1 ? read_signal(params, first_row + row, first + r * in_row)
                          : shared(row, first + r * in_row);
  }
  if constexpr (Done > 1 && sizeof...(Later) > 0) __syncthreads();
#pragma unroll
  for (int i = 0; i < own; ++i) {
    const unsigned which = threadIdx.x + i * threads, row = which / in_row, bin = which % Done;
    if (which >= in_block) break;
    if constexpr (Done > 1) {
      float2 twiddles[Radix];
      sincospif(float(2 * sign * int(bin)) / (Done * Radix), &twiddles[1].y, &twiddles[1].x);
#pragma unroll
      for (int r = 1; r < Radix; ++r) {
        if (r > 1) twiddles[r] = times(twiddles[r / 2], twiddles[r - r / 2]);
        x[i][r] = times(x[i][r], twiddles[r]);
      }
    }
    butterfly(x[i]);
    const int first = (which % in_row - bin) * Radix + bin;
#pragma unroll
    for (int r = 0; r < Radix; ++r) {
      if constexpr (sizeof...(Later) == 0) {
        write_spectrum(params, first_row + row, first + r * Done, x[i][r]);
      } else {
        shared(row, first + r * Done) = x[i][r];
      }
    }
  }
  if constexpr (sizeof...(Later) > 0) {
    __syncthreads();
    pass<Done * Radix, Later...>(params, rows);
  }
}

extern "C" __global__ void __launch_bounds__(threads) kernel(const FftParams params) {
  extern __shared__ float2 rows[];
  wait_for_earlier_kernels();
  pass<1, RADICES>(params, rows);
}
