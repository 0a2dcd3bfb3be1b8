// How wgmma_gemm.cuh turns a warp's sums into results: joining split depths, then the generated epilogue.
#pragma once

#include "backend/cuda/kernels/matmul/wgmma_producer.cuh"

// A warp has 16 rows of each slab. The weights arrive with their rows shuffled, so that a thread's sums form
// packs of 8 columns, in one or two runs.
using Sums = Sum[slabs][tile_columns / 2];
// So many packs, one for each of a thread's rows, have the same columns.
constexpr int thread_rows = 2 * slabs;
constexpr int packs = thread_rows * tile_columns / 32;
// Two runs, or rows that are aligned to only half of a pack, are finished in halves.
constexpr int pack_parts = lanes == 4 ? 2 : 1;

// A pack's 32 columns are shared among four threads.
__forceinline__ Sum& element(Sums& sums, int pack, int i) {
  return sums[pack / 2 % slabs][(pack / thread_rows * 4 + i / 2) * 4 + pack % 2 * 2 + i % 2];
}

// The blocks that split a depth take turns at finishing each warp's packs.
__forceinline__ int unit_of(int pack) { return threadIdx.x / 32 * packs + pack; }
__forceinline__ u32 owner_of(int pack) { return unit_of(pack) & (gridDim.y - 1); }
__forceinline__ int bytes_to_receive() {
  return (team_warps * packs - team_warps * packs / gridDim.y) * 1024;
}

// Until every warp of the cluster has finished its MMAs.
__forceinline__ void wait_for_vacant_rings(u32 barrier) {
  if (const u32 lane = threadIdx.x % 32; lane < gridDim.y)
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, lane)) : "memory");
  wait_for(barrier, 0);
}

// Sends each partial pack to its owner, which adds them in a fixed order.
__forceinline__ void join_depths(Sums& sums, u32 inbox, u32 barrier) {
  const auto slot = [&](int pack, int sender) {
    return inbox + ((unit_of(pack) & ~(gridDim.y - 1)) + sender) * 1024 + threadIdx.x % 32 * 16;
  };
#pragma unroll
  for (int pack = 0; pack < packs; ++pack) {
    if (owner_of(pack) == blockIdx.y) continue;
    const u32 remote = in_block(slot(pack, blockIdx.y), owner_of(pack));
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) memcpy(&words[j], &element(sums, pack, i + j), 4);
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::
              "r"(remote + i * 128),
          "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(in_block(barrier, owner_of(pack)))
          : "memory");
    }
  }
  wait_for(barrier, 0);
#pragma unroll
  for (int pack = 0; pack < packs; ++pack) {
    if (owner_of(pack) != blockIdx.y) continue;
#pragma unroll 1
    for (u32 other = 1; other < gridDim.y; ++other) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        using Four = typename Choose<same<Sum, float>, float4, int4>::Type;
        const Four part =
            *static_cast<const Four*>(__cvta_shared_to_generic(slot(pack, blockIdx.y ^ other) + i * 128));
        element(sums, pack, i) += part.x, element(sums, pack, i + 1) += part.y;
        element(sums, pack, i + 2) += part.z, element(sums, pack, i + 3) += part.w;
      }
    }
  }
}

// The epilogue of one warp's part of a tile.
struct Finisher {
  // How many packs' loads have started once `finished` packs are done: as many as fit the registers that the
  // sums leave, and each finished pack leaves 8 more.
  static constexpr int started(int finished) {
    const auto bytes_until = [&](int end) {
      const int columns = (end + thread_rows - 1) / thread_rows - finished / thread_rows;
      return pack_parts * ((end - finished) * (sizeof(ByRow) / 2 * 2) + columns * (sizeof(ByColumn) / 2 * 2));
    };
    int end = finished + 1;
    while (end < finished + 10 && bytes_until(end + 1) <= 4 * (spare_registers + 8 * finished)) ++end;
    return end < packs ? end : packs;
  }

  const Arguments& args;
  const WgmmaParams& params;
  int row, column, end_row;
  Fetched fetched[packs][pack_parts];
  int stored_rows[thread_rows];  // where the taps share a step

  __forceinline__ int first_row(int pack) const { return row + pack / 2 % slabs * 64 + pack % 2 * 8; }
  __forceinline__ int first_column(int pack) const { return column + pack / thread_rows * 32; }
  __forceinline__ int row_of(int pack) const {
    return taps > 1 ? stored_rows[pack % thread_rows] : first_row(pack) + threadIdx.x % 32 / 4;
  }
  // Of a pack's element, in its group of 32.
  static __forceinline__ int place_of(int i) {
    return (i / column_run * 4 + threadIdx.x % 4) * column_run + i % column_run;
  }
  __forceinline__ int column_of(int pack, int part) const {
    return first_column(pack) + place_of(part * lanes);
  }
  __forceinline__ bool owns(int pack) const {
    return !can_split || is_paired(params) || owner_of(pack) == blockIdx.y;
  }
  // A tile that has moved back leaves the columns that it then shares to the tile before.
  __forceinline__ bool has_column(int at) const {
    return shifts_last_tile ? at >= (column + tile_columns - 1) / tile_columns * tile_columns
                            : at < params.columns;
  }

  template <int First, int End>
  __forceinline__ void fetch_packs() {
#pragma unroll
    for (int i = First * pack_parts; i < End * pack_parts && lanes > 1; ++i) {
      const int pack = i / pack_parts, part = i % pack_parts;
      const u32 at = u32(min(column_of(pack, part), params.columns - lanes)) / lanes;
      if (pack % thread_rows == 0) {
        fetch_by_column(args, at, fetched[pack][part]);
      } else {
        fetched[pack][part].by_column = fetched[pack - 1][part].by_column;
      }
      fetch_by_row(args, min(row_of(pack), params.rows - 1), at, fetched[pack][part]);
    }
  }
  __forceinline__ void start() {
#pragma unroll
    for (int i = 0; taps > 1 && i < thread_rows; ++i) {
      const u32 pixel = first_row(i) + threadIdx.x % 32 / 4, line = pixel / params.output[0];
      stored_rows[i] =
          pixel - line * params.output[0] < params.output[0] - reach ? pixel - line * reach : end_row;
    }
    fetch_packs<0, started(0)>();
  }

  // Without aligned rows, a pack goes through shared memory so that the warp's lanes store neighbouring
  // columns.
  __forceinline__ void finish_singly(int pack, const Sum (&values)[8]) {
    __shared__ Sum staged[teams * team_warps][8][33];
    auto& own = staged[threadIdx.x / 32];
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) own[lane / 4][place_of(i)] = values[i];
    __syncwarp();
    const int at_column = first_column(pack) + lane;
    Sum mine[8];
    Fetched operands[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mine[i] = own[i][lane];
      fetch(args, min(first_row(pack) + i, params.rows - 1), min(at_column, params.columns - 1), operands[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first_row(pack) + i < end_row && has_column(at_column))
        finish(args, first_row(pack) + i, at_column, operands[i], &mine[i]);
    }
  }

  // Single columns go a slab at a time, since the addresses of all the slabs' rows would not fit in
  // registers.
  static constexpr int pack_in_turn(int turn) {
    constexpr int slab_packs = packs / slabs;
    return lanes > 1 ? turn : turn % slab_packs / 2 * thread_rows + turn / slab_packs * 2 + turn % 2;
  }

  template <int Turn = 0>
  __forceinline__ void finish_all(Sums& sums) {
    constexpr int pack = pack_in_turn(Turn);
    Sum values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = element(sums, pack, i);
    if constexpr (lanes > 1) {
#pragma unroll
      for (int part = 0; part < pack_parts; ++part) {
        const int at = column_of(pack, part);
        if (owns(pack) && row_of(pack) < end_row && has_column(at))
          finish(args, row_of(pack), u32(at) / lanes, fetched[pack][part], values + part * lanes);
      }
    } else if (owns(pack)) {
      finish_singly(pack, values);
    }
    if constexpr (Turn + 1 < packs) {
      fetch_packs<started(Turn), started(Turn + 1)>();
      finish_all<Turn + 1>(sums);
    }
  }
};
