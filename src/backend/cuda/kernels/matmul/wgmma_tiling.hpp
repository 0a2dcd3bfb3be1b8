// The ways in which wgmma_gemm.cuh can cover a GEMM.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/driver/device_model.hpp"

namespace castiron::cuda {

// The fewest tiles across a band, as Tile in wgmma_producer.cuh has it.
constexpr int64_t least_band = 8;

// Tensor cores keep about 14 bits of a sum of float8. Up to this depth that costs far less than rounding to
// float8 does.
constexpr int64_t deepest_float8_sum = 4096;

// What is fixed when the kernel is compiled.
struct TileShape {
  int rows;
  int columns;
  int teams = 1;
  // Of a convolution: how many taps along a line a step multiplies, from one copy of their pixels.
  int taps = 1;
  int reach = 0;          // the pixels between the first and the last of those
  bool promotes = false;  // whether its MMAs have sums of their own, which are added up every few steps
  bool is_alone = false;  // whether it takes a whole multiprocessor, though two would fit

  int stage_bytes() const { return 128 * (rows + (reach + 7) / 8 * 8 + taps * columns); }
  // Of 64 rows, for each warpgroup. A team that takes turns is one warpgroup.
  int slabs() const { return teams > 1 ? rows / 64 : 1; }
  int warpgroups() const { return teams * rows / 64 / slabs(); }
  int sums() const { return slabs() * columns / 2; }  // for each thread
  // Whether the producer is a whole warpgroup, which gives its registers to the consumers.
  bool borrows_registers() const { return (promotes ? 2 : 1) * sums() >= 128 || warpgroups() > 2; }
  int threads() const { return 128 * warpgroups() + (borrows_registers() ? 128 : 32); }
  // How many blocks a multiprocessor's registers must hold.
  int residents() const { return is_alone || columns > 128 || teams > 1 || borrows_registers() ? 1 : 2; }
  // What the kernel is compiled for, which caps its registers.
  int most_threads() const { return residents() > 1 ? 640 : threads(); }
  bool is_crowded() const { return spare_registers() <= 16 && rows == 128; }
  // What a consumer can spend on its epilogue's loads.
  int spare_registers() const;
  bool can_split() const {
    return rows == 64 || (residents() == 1 && taps == 1 && !promotes && sums() <= 128);
  }
  // Whether the partial sums of a split depth take the place of the stages, for want of room beside them.
  bool joins_in_ring() const { return can_split() && residents() == 1; }
  bool can_pair() const { return residents() == 1 && columns % 64 == 0; }

  // The constants that the kernel's includer defines.
  std::string definitions() const;
  bool operator==(const TileShape&) const = default;
};

struct GemmWork {
  int64_t rows;
  int64_t columns;
  int64_t steps;  // along the depth, of 128 bytes each
  bool is_conv;
  bool has_residual;
  bool has_activation;
  bool has_aligned_rows;
  int64_t groups = 0;  // of a grouped matmul
  // If a convolution's taps along a line may share a step: how many there are and their reach, the slices of
  // 32 bytes that a step has, and the rows that are then computed for each that is stored.
  int taps = 1;
  int reach = 0;
  int slices = 4;
  double growth = 1;
  bool promotes = false;      // as in TileShape
  int64_t result_bytes = 2;   // of an element
  int64_t group_columns = 0;  // of a grouped convolution, whose tiles each lie in one group
};

struct Tiling {
  TileShape tile;
  int64_t split = 1;  // blocks that share a tile's depth
  int64_t pair = 1;   // blocks that share their tiles' weights
  bool keeps_weights = false;
  int64_t row_tiles = 0;  // a pair's tiles count as one
  int64_t column_tiles = 0;
  int64_t clusters = 0;
  int64_t stages = 0;
  int64_t shared_bytes = 0;
  double cycles = 0;

  std::string name() const;
};

// Those that suit these weights and this epilogue, whatever the rows.
std::vector<TileShape> tile_shapes(const GemmWork& work);

// A ladder of multiples of `unit`, the roundest first.
std::vector<int64_t> likely_row_counts(int64_t unit);

// Enough of tile_shapes to be about the quickest for each of these.
std::vector<TileShape> winning_shapes(GemmWork work, std::span<const int64_t> row_counts,
                                      const DeviceModel& gpu);

// The quickest first.
std::vector<Tiling> tilings(const GemmWork& whole, const std::vector<TileShape>& shapes,
                            const DeviceModel& gpu);

}  // namespace castiron::cuda
