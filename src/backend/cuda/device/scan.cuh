// Running results along the middle axis of [outer, length, inner]. The including source defines T and
// combine(a, b).
#pragma once

struct Problem {
  const T* x;
  T* result;
  i64 lines;  // outer * inner
  i64 length;
  i64 inner;
  i64 by_block;  // whether a line takes a block of 1024 threads, rather than one thread
};

using Total = typename Choose<is_real<T>, double, T>::Type;

extern "C" __global__ void __launch_bounds__(1024) kernel(const Problem problem) {
  wait_for_earlier_kernels();
  const i64 line = problem.by_block ? blockIdx.x : i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (line >= problem.lines) return;
  const i64 start = line / problem.inner * problem.length * problem.inner + line % problem.inner;
  const T* x = problem.x + start;
  T* result = problem.result + start;

  // Each thread takes a run of the line, and starts it from the total of the runs before.
  const i64 run = problem.by_block ? (problem.length + 1023) / 1024 : problem.length;
  const i64 first = problem.by_block ? threadIdx.x * run : 0;
  const i64 end = first + run < problem.length ? first + run : problem.length;
  Total total = 0;
  if (problem.by_block) {
    __shared__ Total totals[1024];
    for (i64 i = first; i < end; ++i)
      total = i == first ? Total(x[i * problem.inner]) : combine(total, Total(x[i * problem.inner]));
    totals[threadIdx.x] = total;
    __syncthreads();
    for (int gap = 1; gap < 1024; gap *= 2) {
      if (threadIdx.x >= gap) total = combine(totals[threadIdx.x - gap], total);
      __syncthreads();
      totals[threadIdx.x] = total;
      __syncthreads();
    }
    if (threadIdx.x > 0) total = totals[threadIdx.x - 1];
  }
  for (i64 i = first; i < end; ++i) {
    total = i == 0 ? Total(x[0]) : combine(total, Total(x[i * problem.inner]));
    result[i * problem.inner] = T(total);
  }
}
