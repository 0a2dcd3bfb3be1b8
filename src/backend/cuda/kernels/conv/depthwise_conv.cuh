// Direct depthwise convolution, from registers. A thread takes one vector of channels for a run of pixels
// along a row, so that each input and weight is loaded and converted once for all of them. A block takes a
// slab of the channels for several rows, which then find their weights and each other's inputs in L1.
//
// The includer defines T, pixels, the window's size, stride and dilation as (height, width), and an epilogue.
#include "backend/cuda/kernels/conv/depthwise_params.hpp"

// Where taps are far apart, the pixels have no inputs in common.
constexpr int span = (pixels - 1) * stride_x + (size_x - 1) * dilation_x + 1;
constexpr bool shares_inputs = span <= pixels * size_x;

extern "C" __global__ void __launch_bounds__(128)
    kernel(const DepthwiseParams<Stored<T>> params, const Arguments args) {
  start_next_kernel();
  const Index thread = block_number<Index>(args.position) * blockDim.x + threadIdx.x;
  constexpr int line_elements = 128 / sizeof(Stored<T>);
  if (thread < size_y * size_x * params.channels / line_elements)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(params.taps + thread * line_elements));
  wait_for_earlier_kernels();
  if (thread >= params.threads) return;
  const int slabs = params.channels / lanes / params.slab, runs = (params.output[1] + pixels - 1) / pixels;
  const Index run = index_quotient(thread, params.slab), slab_line = index_quotient(run, runs);
  const Index plane = index_quotient(slab_line, params.output[0]), image = index_quotient(plane, slabs);
  const int group = (plane - image * slabs) * params.slab + (thread - run * params.slab);
  const int first = (run - slab_line * runs) * pixels, own_y = slab_line - plane * params.output[0];
  const Index line = image * params.output[0] + own_y;
  const int top = own_y * stride_y - params.padding[0];
  const int left = first * stride_x - params.padding[1];

  Fetched fetched[pixels];
#pragma unroll
  for (int p = 0; p < pixels; ++p)
    fetch(args, line * params.output[1] + min(first + p, params.output[1] - 1), group, fetched[p]);
  float sums[pixels][lanes] = {};
  // With few threads the loads of all rows should fly at once; with many, registers are better spent on more
  // threads.
  constexpr int rows_at_once = (pixels == 1 ? size_y * size_x <= 256 : size_y <= 3) ? size_y : 1;
#pragma unroll rows_at_once
  for (int tap_y = 0; tap_y < size_y; ++tap_y) {
    const int y = top + tap_y * dilation_y;
    const bool has_row = is_inside(y, params.input[0]);
    const Stored<T>* row =
        params.x +
        (((image * params.input[0] + y) * params.input[1] + left) * params.channels + group * lanes);
    Pack<T, lanes> inputs[shares_inputs ? span : pixels * size_x];
#pragma unroll
    for (int i = 0; i < sizeof inputs / sizeof inputs[0]; ++i) {
      const int x = shares_inputs ? i : i % pixels * stride_x + i / pixels * dilation_x;
      inputs[i] = load<T, lanes>(row + x * params.channels, has_row && is_inside(left + x, params.input[1]));
    }
#pragma unroll
    for (int tap_x = 0; tap_x < size_x; ++tap_x) {
      const auto weights =
          load<T, lanes>(params.taps + ((tap_y * size_x + tap_x) * params.channels + group * lanes), true);
#pragma unroll
      for (int i = 0; i < pixels * lanes; ++i) {
        const int p = i / lanes, lane = i % lanes;
        const int slot = shares_inputs ? p * stride_x + tap_x * dilation_x : tap_x * pixels + p;
        sums[p][lane] = fmaf(inputs[slot].at(lane), weights.at(lane), sums[p][lane]);
      }
    }
  }
#pragma unroll
  for (int p = 0; p < pixels; ++p) {
    if (first + p < params.output[1])
      finish(args, line * params.output[1] + first + p, group, fetched[p], sums[p]);
  }
}
