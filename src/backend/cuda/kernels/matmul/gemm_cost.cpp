#include "backend/cuda/kernels/matmul/gemm_cost.hpp"

#include <algorithm>
#include <cmath>

namespace castiron::cuda {
namespace {

double cube(double x) { return x * x * x; }
double real(int64_t number) { return static_cast<double>(number); }

// The part of both operands that L2 cannot keep.
double missing_share(const GemmWork& work, const DeviceModel& gpu, const GemmRates& rates) {
  const double bytes = 128 * real(work.steps) * (real(work.columns) + (work.is_conv ? 0 : real(work.rows)));
  return std::max(1 - rates.l2_share * real(gpu.l2_bytes) / bytes, 0.0);
}

// A step waits for the tensor cores, for its own copies, for L2 as a whole, or for the step before.
double step_cycles(const GemmWork& work, const Tiling& tiling, double busy, bool is_lone, double missing,
                   const GemmRates& rates) {
  const TileShape tile = tiling.tile;
  const double area = tile.rows * tile.columns;
  const double copied = tiling.keeps_weights ? 0 : tile.columns * tile.taps;
  // Narrow MMAs wait for shared memory.
  const double products = tile.taps == 1
                              ? std::max(area / 32, rates.narrow * (tile.rows + area / 64))
                              : std::max(area / 32, tile.rows + area / 64) * tile.taps * work.slices / 4;
  const double copying =
      128 * std::max((tile.rows + copied) / (work.is_conv ? rates.window_copy_rate : rates.copy_rate),
                     (tile.rows + copied * (tiling.pair > 1 ? rates.pair_share : 1)) * busy *
                         (1 + rates.l2_miss * missing) / rates.l2_rate);
  // Large stages leave few copies in flight, unless another block has some too.
  const double in_flight = real(std::max<int64_t>(tiling.stages - 1, 1) * (is_lone ? 1 : tile.residents()));
  const double waiting = tiling.stages * tiling.split >= work.steps ? 0
                         : tile.taps > 1                            ? rates.tap_latency
                                                                    : rates.copy_latency * (1 + missing);
  const double latency = std::max(
      rates.step + (tile.rows == 64 && is_lone ? rates.lone_column * tile.columns : 0), waiting / in_flight);
  return std::cbrt(cube(products * rates.product) + cube(copying) + cube(latency));
}

}  // namespace

double estimate_cycles(GemmWork work, const Tiling& tiling, const DeviceModel& gpu, const GemmRates& rates) {
  const TileShape tile = tiling.tile;
  const double missing = missing_share(work, gpu, rates);
  const double fetching =
      128 * real(work.steps * work.columns) * missing / rates.memory_rate / gpu.multiprocessors;
  work.steps /= tile.taps;
  const double split = real(tiling.split);
  const double units = real(tiling.row_tiles * tiling.column_tiles * tiling.pair) * split;
  const double load = std::ceil(units / real(gpu.usable_multiprocessors(tiling.split)));
  const double busy = units / load / gpu.multiprocessors;
  const double area = tile.rows * tile.columns;
  const double multiplying =
      step_cycles(work, tiling, busy, load == 1, missing, rates) * std::ceil(real(work.steps) / split);
  const double residual = tile.is_crowded() ? rates.crowded_residual : rates.residual;
  const double finishing =
      rates.finish + area / split *
                         (rates.store + (work.has_activation ? rates.activation : 0) +
                          (work.has_residual ? residual : 0) + (work.has_aligned_rows ? 0 : rates.unaligned));
  const bool overlaps = load > 1 && (tile.teams > 1 || tile.residents() > 1);
  const double overlap = tile.teams > 1 ? rates.team_overlap : rates.overlap;
  const double computing =
      load * (overlaps ? std::hypot(multiplying, overlap * finishing) : multiplying + finishing) +
      (overlaps ? 0 : (load - 1) * (rates.exposed_finish - 1) * finishing) +
      (tile.teams > 1 ? rates.last_finish * finishing : 0) -
      (tile.residents() > 1 && load == 1 ? rates.early_start * finishing : 0);
  const double result_bytes =
      real(work.result_bytes + (work.has_residual ? std::max<int64_t>(work.result_bytes, 2) : 0));
  const double storing =
      real(work.rows) * real(work.columns) * result_bytes / rates.result_rate / gpu.multiprocessors;
  const double tiles = std::cbrt(cube(computing) + cube(storing));
  const double joining = rates.split + (load > 1 ? rates.crowded_split : 0) + rates.split_block * split +
                         rates.split_result * area + (tile.joins_in_ring() ? rates.ring_result * area : 0);
  return rates.launch +
         std::cbrt(cube(tiles * (1 + rates.throttle * busy * tiles / (tiles + 50000))) + cube(fetching)) +
         (split > 1 ? joining : 0) + (tiling.pair > 1 ? rates.pair : 0) +
         (tile.residents() == 1 ? rates.alone : 0);
}

double estimate_library_cycles(const GemmWork& work, bool needs_a_pass, const DeviceModel& gpu,
                               const GemmRates& rates) {
  const double results = real(work.rows) * real(work.columns) / gpu.multiprocessors;
  const double sum_bytes = real(std::max<int64_t>(work.result_bytes, 2));
  const double products = rates.library_product * results * real(work.steps) / 32;
  const double moving = (128 * real(work.steps) * real(work.columns + work.rows) *
                             missing_share(work, gpu, rates) / gpu.multiprocessors +
                         results * sum_bytes * (work.has_residual ? 2 : 1)) /
                        rates.library_memory_rate;
  return rates.library_launch + rates.library_step * real(work.steps) + std::hypot(products, moving) +
         (needs_a_pass ? rates.library_pass + 2 * sum_bytes * results / rates.library_pass_rate : 0);
}

}  // namespace castiron::cuda
