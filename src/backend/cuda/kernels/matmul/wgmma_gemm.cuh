// Persistent, warp-specialised GEMM, grouped GEMM and implicit-GEMM convolution for 16-bit floats, TF32 or
// bytes, with wgmma and TMA.
//
// Tiles: 64 to 192 rows by 32 to 256 columns, 128 bytes deep in each step.
// Pipeline: one producer thread fills a ring of up to 12 stages by TMA (im2col mode for a convolution). A
// team of warpgroups multiplies a tile, then runs the generated epilogue from its registers. With two teams
// they ping-pong, so that one's epilogue hides behind the other's main loop. The blocks of a cluster either
// split K of one tile, or multicast the weights of two large ones.
//
// A convolution's `taps` along a line may share a step. The rows are then the pixels of padded lines, each
// tap reads them from a later start, and those that lie beyond a line's results are not stored. In a grouped
// convolution, a tile reads only its own group's channels.
//
// The includer defines tile_rows, tile_columns, teams, taps, reach, slices (of 32 bytes, along a step), Sum,
// promotes, slabs (of 64 rows, for each warpgroup), can_split, joins_in_ring, can_pair, borrows_registers,
// spare_registers, most_threads, window_axes, group_count, group_columns, shifts_last_tile, is_tf32,
// multiply(), and the epilogue: lanes (8, 4 or 1), Fetched and its two parts, their fetches, and finish().

constexpr int team_warps = tile_rows / slabs / 16;

#include "backend/cuda/kernels/matmul/wgmma_epilogue.cuh"

// A team may not look at the ring before the other has seen its last stage, or it would mistake the lap.
__forceinline__ void await_turn(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(64 * team_warps) : "memory");
}
__forceinline__ void pass_turn(int team) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - team), "n"(64 * team_warps) : "memory");
}

// Tells the producers that write a stage that this warp has read it.
__forceinline__ void release(u32 barrier, const WgmmaParams& params) {
  const u32 lane = threadIdx.x % 32;
  if (is_paired(params)) {
    if (lane < 2)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, lane)) : "memory");
  } else if (lane == 0) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }
}

// Returns the barrier of the last stage, whose MMAs are still in flight. It overwrites the sums unless it
// `adds`.
__forceinline__ u32 run_main_loop(Sums& sums, Ring& ring, const WgmmaParams& params, int group, int steps,
                                  bool adds) {
  u32 in_flight = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const u64 a = describe(ring.tile() + group * slabs * 64 * 128), b = describe(ring.tile() + a_bytes);
    wait_for(ring.full(), ring.phase);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < taps * slices * slabs; ++i) {
      const int tap = i / (slices * slabs), k = i / slabs % slices, slab = i % slabs;
      // The swizzle follows from addresses, so an operand may start at any row.
      const int row = 64 * slab + tap * reach / (taps > 1 ? taps - 1 : 1);
      multiply(sums[slab], a + 2 * k + row * (128 / 16), b + 2 * k + tap * (b_bytes / 16),
               adds || step > 0 || i >= slabs);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) release(in_flight, params);
    in_flight = ring.empty();
  }
  return in_flight;
}

// Tensor cores keep about 14 bits of a sum of float8, so the sums of every 512 terms are added to the others
// in float32. The warpgroups do that at different steps, and so one of them always has MMAs in flight.
__forceinline__ void run_promoting_loop(Sums& sums, Ring& ring, const WgmmaParams& params, int group,
                                        int steps) {
  constexpr int period = 4;
  Sums part = {};
#pragma unroll 1
  for (int count = period / (1 + group % 2); steps > 0; steps -= count, count = period) {
    pin(part[0]);
    const u32 last = run_main_loop(part, ring, params, group, min(count, steps), false);
    wgmma_wait<0>();
    pin(part[0]);
    release(last, params);
#pragma unroll
    for (int i = 0; i < tile_columns / 2; ++i) sums[0][i] += part[0][i];
  }
}

constexpr int consumer_threads = 32 * teams * team_warps;

extern "C" __global__ void __launch_bounds__(most_threads, 1)
    kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
           const __grid_constant__ WgmmaParams params, const __grid_constant__ Arguments args,
           const __grid_constant__ TensorMap last_b) {
  if (params.is_short) start_next_kernel();
  __shared__ u64 barriers[2 * most_stages + 2];
  Ring ring{aligned_shared_memory(), shared_address(barriers), params.stages};
  const u32 joined = ring.barriers + 16 * most_stages, vacated = joined + 8;
  const bool splits = is_split(params);
  const int first = splits ? params.steps * blockIdx.y / gridDim.y : 0;
  const int steps = splits ? params.steps * (blockIdx.y + 1) / gridDim.y - first : params.steps;
  if (threadIdx.x <= 2 * most_stages) {
    make_barrier(ring.barriers + 8 * threadIdx.x,
                 threadIdx.x / most_stages == 1 ? team_warps * params.pair : 1);
    if (splits && threadIdx.x == 2 * most_stages) expect_bytes(joined, bytes_to_receive());
  }
  if (joins_in_ring && splits && threadIdx.x == 32) make_barrier(vacated, team_warps * gridDim.y);
  if (is_grouped && threadIdx.x / 32 == 1) {
    wait_for_earlier_kernels();
    find_groups(params);
  }
  __syncthreads();
  if (gridDim.y > 1) synchronize_cluster();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= teams * team_warps) {
    if constexpr (borrows_registers)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(consumer_threads == 256 ? 40 : 32));
    if (threadIdx.x == consumer_threads) produce(a, {b, last_b}, params, ring, first, steps);
    if (warp > teams * team_warps) wait_for_earlier_kernels();  // idle warps hold their registers until then
  } else {
    if constexpr (borrows_registers)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(consumer_threads == 256 ? 232 : 160));
    const int team = warp / team_warps, group = warp % team_warps / 4;
    int index = blockIdx.x + team * gridDim.x;
    if (team == 1) ring.skip(steps);
    Tile tile(params, index);
    wait_for_earlier_kernels();
    while (index < tile_count(params)) {
      Finisher finisher{args, params, tile.row + group * slabs * 64 + warp % 4 * 16, tile.column,
                        tile.end_row};
      finisher.start();
      // Clearing the sums here, not in the first MMA, lets the epilogue reuse their registers.
      Sums sums = {};
#pragma unroll
      for (auto& slab : sums) pin(slab);
      if constexpr (promotes) {
        run_promoting_loop(sums, ring, params, group, steps);
      } else {
        if (teams == 2 && index >= gridDim.x) await_turn(team);
        const u32 last = run_main_loop(sums, ring, params, group, steps, true);
        if (teams == 2 && index + gridDim.x < tile_count(params)) pass_turn(team);
        wgmma_wait<0>();
#pragma unroll
        for (auto& slab : sums) pin(slab);
        release(last, params);
      }
      if (joins_in_ring && splits) wait_for_vacant_rings(vacated);
      if (splits) join_depths(sums, ring.tiles + (joins_in_ring ? 0 : params.stages * stage_bytes), joined);
      finisher.finish_all(sums);
      if ((index += teams * gridDim.x) >= tile_count(params)) break;
      if (teams == 2) ring.skip(steps);
      tile = Tile(params, index);
    }
  }
}
