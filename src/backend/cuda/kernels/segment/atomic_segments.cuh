// Segmented sums, minima and maxima of integers by atomics, as histograms need them: these do not depend on
// the order, so nothing is sorted. One launch writes the start, and the next has a thread for each element of
// each term. If there are few results, each block first gathers its own in shared memory.
// The including source defines T, neutral, and combine_at(address, term).
#pragma once

#include "backend/cuda/kernels/segment/segment_params.hpp"

extern "C" __global__ void __launch_bounds__(segment_threads)
    kernel(const SegmentOperands<T, T, T> in, int is_starting, int own_results) {
  wait_for_earlier_kernels();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (is_starting) {
    if (thread < in.segment_count * in.width) in.result[thread] = in.start[in.is_start_uniform ? 0 : thread];
    return;
  }
  extern __shared__ __align__(8) T own[];
  for (int i = threadIdx.x; i < own_results; i += segment_threads) own[i] = neutral;
  __syncthreads();
  for (i64 at = thread; at < in.term_count * in.width; at += i64(gridDim.x) * segment_threads) {
    const i64 term = in.width == 1 ? at : at / in.width, column = at - term * in.width;
    const i64 row = in.picks != nullptr ? in.picks[term] : term;
    const i64 segment = in.segments[term];
    // While kernels are being timed, the segments are leftovers.
    if (!is_inside(row, in.table_rows) || !is_inside(segment, in.segment_count)) continue;
    const T value = in.table[row * in.width + column];
    const i64 place = segment * in.width + column;
    own_results > 0 ? combine_at(own + place, value) : combine_at(in.result + place, value);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < own_results; i += segment_threads) {
    if (own[i] != neutral) combine_at(in.result + i, own[i]);
  }
}
