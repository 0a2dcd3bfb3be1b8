// Updates rows. The updates are sorted by row first, so that one thread applies all those of an element, in
// order: no atomics, and the same bits as on the CPU. The including source defines T and combine(a, b).
#pragma once

struct Problem {
  const T* data;  // if not null, this launch only copies it to the result
  const i64* rows;
  const i64* order;
  const T* updates;
  T* result;
  i64 row_count;
  i64 update_count;
  i64 width;
};

extern "C" __global__ void __launch_bounds__(256) kernel(const Problem problem) {
  wait_for_earlier_kernels();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (problem.data != nullptr) {
    if (thread < problem.row_count * problem.width) problem.result[thread] = problem.data[thread];
    return;
  }
  i64 update = thread / problem.width;
  const i64 column = thread % problem.width;
  if (update >= problem.update_count) return;
  const i64 row = problem.rows[problem.order[update]];
  // While kernels are being tuned, the rows are leftovers.
  if (!is_inside(row, problem.row_count)) return;
  if (update > 0 && problem.rows[problem.order[update - 1]] == row) return;
  T element = problem.result[row * problem.width + column];
  for (; update < problem.update_count && problem.rows[problem.order[update]] == row; ++update)
    element = combine(element, problem.updates[problem.order[update] * problem.width + column]);
  problem.result[row * problem.width + column] = element;
}
