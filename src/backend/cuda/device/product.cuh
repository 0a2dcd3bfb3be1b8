// Products and convolutions of halves on Hopper. One thread feeds a ring of shared-memory stages through the
// copy engine, and each warpgroup multiplies 64 rows with wgmma, then runs the generated epilogue from its
// registers. A block walks over tiles; or, for small products, the blocks of a cluster split the depth of one
// tile.
//
// The includer defines tile_rows, tile_columns, is_conv, is_crowded, multiply(), and the epilogue: lanes (8
// or 1), Fetched, fetch() and finish().

struct alignas(128) TensorMap {
  u64 words[16];
};

struct Problem {
  int rows, columns;
  int steps;  // along the depth, of 64 each
  int stages;
  int row_tiles, column_tiles, rows_first;
  int backwards;  // as in block_number()
  // For a convolution. Pairs are (width, height), as the copy engine has them.
  int channels, window_width;
  int output[2], strides[2], padding[2], dilations[2];
};

constexpr int consumer_warps = tile_rows / 16;
constexpr int a_bytes = tile_rows * 128;
constexpr int stage_bytes = a_bytes + tile_columns * 128;
constexpr int most_stages = 12;
// The weights arrive with their rows shuffled, so that a thread's sums form packs of 8 neighbouring columns.
constexpr int packs = tile_columns / 16;
constexpr bool can_split = tile_rows == 64;

__forceinline__ void wait_for(u32 barrier, int phase) {
  asm volatile(
      "{\n\t.reg .pred done;\n\tAGAIN:\n\tmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n\t@!done "
      "bra AGAIN;\n\t}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

__forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

struct Ring {
  u32 tiles, barriers;
  int stages;
  int stage = 0, phase = 0;

  __forceinline__ u32 tile() const { return tiles + stage * stage_bytes; }
  __forceinline__ u32 full() const { return barriers + 8 * stage; }
  __forceinline__ u32 empty() const { return barriers + 8 * (most_stages + stage); }
  __forceinline__ void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

struct Tile {
  int row, column;

  __forceinline__ Tile(const Problem& problem, u32 index) {
    if (problem.backwards) index = problem.row_tiles * problem.column_tiles - 1 - index;
    const u32 minor = problem.rows_first ? problem.row_tiles : problem.column_tiles;
    row = (problem.rows_first ? index % minor : index / minor) * tile_rows;
    column = (problem.rows_first ? index / minor : index % minor) * tile_columns;
  }
};

// A place along the depth: for a convolution, 64 channels of one tap.
struct Depth {
  int channel = 0, tap = 0, tap_x = 0, tap_y = 0;

  __forceinline__ Depth(const Problem& problem, int step) {
    if (is_conv && step > 0) {
      tap = step / ((problem.channels + 63) / 64);
      step %= (problem.channels + 63) / 64;
      tap_x = tap % problem.window_width, tap_y = tap / problem.window_width;
    }
    channel = step * 64;
  }
  __forceinline__ int in_weights(const Problem& problem) const { return tap * problem.channels + channel; }
  __forceinline__ void advance(const Problem& problem) {
    channel += 64;
    if (!is_conv || channel < problem.channels) return;
    channel = 0, ++tap;
    if (++tap_x == problem.window_width) tap_x = 0, ++tap_y;
  }
};

__forceinline__ void copy_weights(const TensorMap& map, const Ring& ring, int depth, int column) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(ring.full()), "r"(stage_bytes)
               : "memory");
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %4, "
      "%4, %5}], [%2];" ::"r"(ring.tile() + a_bytes),
      "l"(&map), "r"(ring.full()), "r"(depth), "r"(0), "r"(column / 32)
      : "memory");
}

__forceinline__ void produce(const TensorMap& a, const TensorMap& b, const Problem& problem, Ring ring,
                             int first, int end) {
  // Weights do not depend on the kernel before, so the first stages fill, and the rest head for L2, while it
  // runs.
  const Tile opening(problem, blockIdx.x);
  int early = min(end - first, problem.stages);
  Ring ahead = ring;
  Depth depth(problem, first);
  for (int step = 0; step < end - first && (step < early || opening.row == 0);
       ++step, depth.advance(problem)) {
    if (step < early) {
      copy_weights(b, ahead, depth.in_weights(problem), opening.column);
      ahead.advance();
    } else if (gridDim.x == problem.row_tiles * problem.column_tiles && problem.row_tiles <= 8) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %2, %2, %3}];" ::"l"(&b),
                   "r"(depth.in_weights(problem)), "r"(0), "r"(opening.column / 32));
    }
  }
  asm volatile("prefetch.tensormap [%0];" ::"l"(&a));
  wait_for_earlier_kernels();

  for (int index = blockIdx.x; index < problem.row_tiles * problem.column_tiles; index += gridDim.x) {
    const Tile tile(problem, index);
    const u32 line = is_conv ? u32(tile.row) / problem.output[0] : 0;
    const int image = is_conv ? line / problem.output[1] : 0;
    const int x = (tile.row - line * problem.output[0]) * problem.strides[0] - problem.padding[0];
    const int y = (line - image * problem.output[1]) * problem.strides[1] - problem.padding[1];
    depth = Depth(problem, first);
    for (int step = first; step < end; ++step, --early, depth.advance(problem), ring.advance()) {
      if (early <= 0) {
        wait_for(ring.empty(), ring.phase ^ 1);
        copy_weights(b, ring, depth.in_weights(problem), tile.column);
      }
      if constexpr (is_conv) {
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, "
            "{%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(ring.tile()),
            "l"(&a), "r"(ring.full()), "r"(depth.channel), "r"(x), "r"(y), "r"(image),
            "h"(u16(depth.tap_x * problem.dilations[0])), "h"(u16(depth.tap_y * problem.dilations[1]))
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, "
            "%4}], [%2];" ::"r"(ring.tile()),
            "l"(&a), "r"(ring.full()), "r"(depth.channel), "r"(tile.row)
            : "memory");
      }
    }
  }
}

// Rows of 128 bytes, swizzled, in groups of 8 that lie 1024 bytes apart.
__forceinline__ u64 describe(u32 address) {
  return u64((address & 0x3ffff) >> 4) | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

using Sums = float[tile_columns / 2];

__forceinline__ void multiply_tile(Sums& sums, Ring& ring, int steps) {
  const auto release = [](u32 barrier) {
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  };
  u32 in_flight = 0;
  for (int step = 0; step < steps; ++step, ring.advance()) {
    wait_for(ring.full(), ring.phase);
    const u64 a = describe(ring.tile() + threadIdx.x / 128 * 64 * 128), b = describe(ring.tile() + a_bytes);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k) multiply(sums, a + 2 * k, b + 2 * k, step > 0 || k > 0);
    asm volatile("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step > 0) release(in_flight);
    in_flight = ring.empty();
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  release(in_flight);
}

// Pack p holds row p % 2 * 8 and the 32 columns from p / 2 * 32, shared among four threads.
__forceinline__ float& element(Sums& sums, int pack, int i) {
  return sums[(pack / 2 * 4 + i / 2) * 4 + pack % 2 * 2 + i % 2];
}

// The cluster's blocks take turns at finishing each warp's packs.
__forceinline__ int unit_of(int pack) { return threadIdx.x / 32 * packs + pack; }
__forceinline__ bool owns(int pack) { return !can_split || (unit_of(pack) & (gridDim.y - 1)) == blockIdx.y; }

// Sends each partial pack to its owner, which adds them in a fixed order.
__forceinline__ void join_depths(Sums& sums, u32 inbox) {
  const auto slot = [&](int pack, int sender) {
    return inbox + ((unit_of(pack) & ~(gridDim.y - 1)) + sender) * 1024 + threadIdx.x % 32 * 16;
  };
  cluster_wait();  // every block has started, so its memory exists
#pragma unroll
  for (int pack = 0; pack < packs; ++pack) {
    if (owns(pack)) continue;
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(remote)
        : "r"(slot(pack, blockIdx.y)), "r"(unit_of(pack) & (gridDim.y - 1)));
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(remote + i * 128),
                   "f"(element(sums, pack, i)), "f"(element(sums, pack, i + 1)),
                   "f"(element(sums, pack, i + 2)), "f"(element(sums, pack, i + 3))
                   : "memory");
    }
  }
  cluster_arrive();
  cluster_wait();
#pragma unroll
  for (int pack = 0; pack < packs; ++pack) {
    for (int sender = 0; sender < gridDim.y && owns(pack); ++sender) {
      if (sender == blockIdx.y) continue;
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const float4 part =
            *static_cast<const float4*>(__cvta_shared_to_generic(slot(pack, sender) + i * 128));
        element(sums, pack, i) += part.x, element(sums, pack, i + 1) += part.y;
        element(sums, pack, i + 2) += part.z, element(sums, pack, i + 3) += part.w;
      }
    }
  }
}

// The epilogue of one warp's part of a tile.
struct Finisher {
  // How many packs' loads are in flight: as many as the registers that the sums leave can hold.
  static constexpr int fitting = 4 * (is_crowded ? 8 : 40) / sizeof(Fetched);
  static constexpr int batch = fitting < 1 ? 1 : fitting > packs ? packs : fitting;

  const Arguments& args;
  const Problem& problem;
  int row, column;
  Fetched fetched[batch];

  __forceinline__ int row_of(int pack) const { return row + pack % 2 * 8 + threadIdx.x % 32 / 4; }
  __forceinline__ int column_of(int pack) const { return column + pack / 2 * 32 + threadIdx.x % 4 * 8; }
  __forceinline__ bool is_mine(int pack) const {
    return owns(pack) && row_of(pack) < problem.rows && column_of(pack) < problem.columns;
  }

  __forceinline__ void fetch_pack(int pack) {
    if constexpr (lanes == 8) {
      fetch(args, min(row_of(pack), problem.rows - 1), min(column_of(pack), problem.columns - 8) / 8,
            fetched[pack % batch]);
    }
  }
  __forceinline__ void fetch_first_packs() {
#pragma unroll
    for (int pack = 0; pack < batch; ++pack) fetch_pack(pack);
  }

  // Without aligned rows, a pack goes through shared memory so that the warp's lanes store neighbouring
  // columns.
  __forceinline__ void finish_singly(int pack, const float (&values)[8]) {
    __shared__ float staged[consumer_warps][8][33];
    auto& own = staged[threadIdx.x / 32];
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) own[lane / 4][lane % 4 * 8 + i] = values[i];
    __syncwarp();
    const int at_column = column + pack / 2 * 32 + lane, first_row = row + pack % 2 * 8;
    float mine[8];
    Fetched operands[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mine[i] = own[i][lane];
      fetch(args, min(first_row + i, problem.rows - 1), min(at_column, problem.columns - 1), operands[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first_row + i < problem.rows && at_column < problem.columns)
        finish(args, first_row + i, at_column, operands[i], &mine[i]);
    }
  }

  __forceinline__ void finish_all(Sums& sums) {
#pragma unroll
    for (int pack = 0; pack < packs; ++pack) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = element(sums, pack, i);
      if constexpr (lanes == 8) {
        if (is_mine(pack)) finish(args, row_of(pack), column_of(pack) / 8, fetched[pack % batch], values);
      } else if (owns(pack)) {
        finish_singly(pack, values);
      }
      if (pack + batch < packs) fetch_pack(pack + batch);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * consumer_warps + 32, tile_columns > 128 ? 1 : 2)
    kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
           const __grid_constant__ Problem problem, const __grid_constant__ Arguments args) {
  extern __shared__ u8 memory[];
  __shared__ u64 barriers[2 * most_stages];
  Ring ring{(u32(__cvta_generic_to_shared(memory)) + 1023) & ~1023u, u32(__cvta_generic_to_shared(barriers)),
            problem.stages};
  const bool splits = can_split && gridDim.y > 1;
  const int first = problem.steps * blockIdx.y / gridDim.y,
            end = problem.steps * (blockIdx.y + 1) / gridDim.y;
  if (threadIdx.x < 2 * most_stages) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n\tfence.proxy.async.shared::cta;" ::"r"(
                     ring.barriers + 8 * threadIdx.x),
                 "r"(threadIdx.x < most_stages ? 1 : consumer_warps)
                 : "memory");
  }
  __syncthreads();
  if (splits) cluster_arrive();

  if (__shfl_sync(~0u, threadIdx.x / 32, 0) == consumer_warps) {
    if (threadIdx.x % 32 == 0) produce(a, b, problem, ring, first, end);
    __syncwarp();
    if (splits) cluster_wait(), cluster_arrive(), cluster_wait();
    return;
  }
  wait_for_earlier_kernels();
  for (int index = blockIdx.x; index < problem.row_tiles * problem.column_tiles; index += gridDim.x) {
    const Tile tile(problem, index);
    Finisher finisher{args, problem, tile.row + int(threadIdx.x) / 32 * 16, tile.column};
    finisher.fetch_first_packs();
    Sums sums;
    multiply_tile(sums, ring, end - first);
    if (splits) join_depths(sums, ring.tiles + problem.stages * stage_bytes);
    finisher.finish_all(sums);
  }
}
