// Depthwise convolution. A thread takes one vector of channels for a run of pixels along a row, so that each
// input and weight is loaded and converted once for all of them.
//
// The includer defines T, pixels, the window's size, stride and dilation as (height, width), and an epilogue.

struct Problem {
  const Stored<T>* x;
  const Stored<T>* taps;  // [height][width][channel]
  i64 threads;
  int channels;
  int input[2], output[2], padding[2];
};

extern "C" __global__ void __launch_bounds__(128) kernel(const Problem problem, const Arguments args) {
  start_next_kernel();
  const Index thread = block_number<Index>(args.position) * blockDim.x + threadIdx.x;
  constexpr int line_elements = 128 / sizeof(Stored<T>);
  if (thread < size_y * size_x * problem.channels / line_elements)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.taps + thread * line_elements));
  wait_for_earlier_kernels();
  if (thread >= problem.threads) return;
  const int groups = problem.channels / lanes, runs = (problem.output[1] + pixels - 1) / pixels;
  const Index run = index_quotient(thread, groups), line = index_quotient(run, runs);
  const Index image = index_quotient(line, problem.output[0]);
  const int group = thread - run * groups, first = (run - line * runs) * pixels;
  const int top = (line - image * problem.output[0]) * stride_y - problem.padding[0];
  const int left = first * stride_x - problem.padding[1];

  Fetched fetched[pixels];
#pragma unroll
  for (int p = 0; p < pixels; ++p)
    fetch(args, line * problem.output[1] + min(first + p, problem.output[1] - 1), group, fetched[p]);
  float sums[pixels][lanes] = {};
  // With few threads the loads of all rows should fly at once; with many, registers are better spent on more
  // threads.
  constexpr int rows_at_once = pixels == 1 || size_y <= 3 ? size_y : 1;
#pragma unroll rows_at_once
  for (int tap_y = 0; tap_y < size_y; ++tap_y) {
    const int y = top + tap_y * dilation_y;
    const bool has_row = is_inside(y, problem.input[0]);
    const Stored<T>* row =
        problem.x +
        (((image * problem.input[0] + y) * problem.input[1] + left) * problem.channels + group * lanes);
    constexpr int span = (pixels - 1) * stride_x + (size_x - 1) * dilation_x + 1;
    Pack<T, lanes> inputs[span];
#pragma unroll
    for (int x = 0; x < span; ++x)
      inputs[x] =
          load<T, lanes>(row + x * problem.channels, has_row && is_inside(left + x, problem.input[1]));
#pragma unroll
    for (int tap_x = 0; tap_x < size_x; ++tap_x) {
      const auto weights =
          load<T, lanes>(problem.taps + ((tap_y * size_x + tap_x) * problem.channels + group * lanes), true);
#pragma unroll
      for (int i = 0; i < pixels * lanes; ++i) {
        const int p = i / lanes, lane = i % lanes;
        sums[p][lane] =
            fmaf(inputs[p * stride_x + tap_x * dilation_x].at(lane), weights.at(lane), sums[p][lane]);
      }
    }
  }
#pragma unroll
  for (int p = 0; p < pixels; ++p) {
    if (first + p < problem.output[1])
      finish(args, line * problem.output[1] + first + p, group, fetched[p], sums[p]);
  }
}
