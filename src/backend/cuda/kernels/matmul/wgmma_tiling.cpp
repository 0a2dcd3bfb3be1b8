#include "backend/cuda/kernels/matmul/wgmma_tiling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/cuda/kernels/hopper/hopper.hpp"
#include "backend/cuda/kernels/matmul/gemm_cost.hpp"
#include "backend/cuda/kernels/matmul/wgmma_params.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace castiron::cuda {
namespace {

// Blocks that share a multiprocessor hide one's epilogue behind another's MMAs, or the next kernel's
// start behind this one.
Tiling complete(Tiling tiling, const GemmWork& work, const DeviceModel& gpu) {
  const TileShape tile = tiling.tile;
  // Each group but the first may start a tile early. On average half of them do.
  tiling.row_tiles =
      work.groups > 0
          ? std::min(work.rows, std::max(work.groups, work.rows / tile.rows + (work.groups + 1) / 2))
          : ceil_quotient(work.rows, tile.rows * tiling.pair);
  tiling.column_tiles = ceil_quotient(work.columns, tile.columns);
  const int64_t tiles = tiling.row_tiles * tiling.column_tiles;
  const bool is_small =
      tile.rows == 64 && tile.columns <= 64 && tile.taps == 1 && tiles > 2L * gpu.multiprocessors;
  const int64_t residents = is_small ? 3 : tile.residents();
  const int64_t stage_bytes = tile.stage_bytes();
  const int64_t partial_bytes = tiling.split > 1 ? int64_t{4} * tile.rows * tile.columns : 0;
  const int64_t inbox_bytes = tile.joins_in_ring() ? 0 : partial_bytes;
  const int64_t staging_bytes = work.has_aligned_rows ? 0 : int64_t{4224} * tile.warpgroups();
  const int64_t room =
      gpu.shared_bytes / residents - block_overhead_bytes - inbox_bytes - staging_bytes - 8 * work.groups;
  tiling.clusters = tiling.split > 1 ? tiles : std::min(tiles, residents * gpu.multiprocessors / tiling.pair);
  const int64_t steps = ceil_quotient(work.steps, tiling.split) * ceil_quotient(tiles, tiling.clusters);
  tiling.stages = std::min({room / stage_bytes, int64_t{WgmmaParams::most_stages}, steps});
  // If a block stays in one column of tiles, and each step in one stage, the weights need copying only once.
  tiling.keeps_weights = work.groups == 0 && tiles > tiling.clusters && tiling.pair == 1 &&
                         work.steps <= tiling.stages && work.rows >= work.columns &&
                         tiling.column_tiles <= least_band;
  if (tiling.keeps_weights) {
    tiling.clusters -= tiling.clusters % tiling.column_tiles;
    tiling.stages -= tiling.stages % work.steps;
  }
  tiling.shared_bytes = std::max(tiling.stages * stage_bytes + inbox_bytes, partial_bytes) + 1024;
  return tiling;
}

}  // namespace

int TileShape::spare_registers() const {
  const int limit = borrows_registers() ? (warpgroups() > 2 ? 160 : 232) : residents() > 1 ? 96 : 168;
  return std::clamp(limit - (promotes ? 2 : 1) * sums() - 32, 8, 48);
}

std::string TileShape::definitions() const {
  return text(
      "constexpr int tile_rows = {}, tile_columns = {}, teams = {}, taps = {}, reach = {}, slabs = {}, "
      "most_threads = "
      "{}, "
      "spare_registers = {};\nconstexpr bool can_split = {}, joins_in_ring = {}, can_pair = {}, "
      "borrows_registers = {}, promotes "
      "= {};\n",
      rows, columns, teams, taps, reach, slabs(), most_threads(), spare_registers(), can_split(),
      joins_in_ring(), can_pair(), borrows_registers(), promotes);
}

std::string Tiling::name() const {
  return text("{}x{}/{}{}{}{}{}", tile.rows, tile.columns, split, tile.is_alone ? " alone" : "",
              tile.taps > 1 ? " taps" : "", tile.teams > 1 ? " turns" : "", pair > 1 ? " pairs" : "");
}

std::vector<TileShape> tile_shapes(const GemmWork& work) {
  const int64_t columns = work.columns;
  const auto fits = [&](int64_t width) { return round_up(columns, width) * 8 <= columns * 9; };
  std::vector<TileShape> shapes;
  const auto offer = [&](TileShape tile, bool is_useful) {
    if (is_useful && work.group_columns % tile.columns == 0) shapes.push_back(tile);
  };
  if (work.promotes) {
    for (const auto& [rows, width] : {std::pair(64, 32), {64, 64}, {128, 64}, {128, 128}, {128, 192}})
      offer({.rows = rows, .columns = width, .promotes = true}, width <= 64 || fits(width));
    return shapes;
  }
  offer({64, 32}, true);
  const bool is_narrow = columns <= 32 || work.group_columns % 64 != 0;
  offer({128, 32}, is_narrow);
  offer({64, 64}, columns > 32);
  offer({128, 64}, columns > 32);
  // Without aligned rows, the epilogue needs more registers than these leave.
  offer({64, 96}, fits(96) && work.has_aligned_rows && !work.is_conv);
  offer({128, 96}, (fits(96) || (columns > 64 && columns < 96)) && work.has_aligned_rows && !work.is_conv);
  offer({128, 128}, columns > 96 && work.has_aligned_rows);
  if (work.taps > 1) {
    const auto has_room = [&](int64_t width) { return columns > width / 2 && work.taps * width <= 384; };
    offer({64, 32, 1, work.taps, work.reach}, true);
    offer({128, 32, 1, work.taps, work.reach}, is_narrow);
    offer({128, 32, 2, work.taps, work.reach}, work.taps > 3);
    offer({64, 64, 1, work.taps, work.reach}, has_room(64) && work.taps <= 3);
    offer({128, 64, 2, work.taps, work.reach}, has_room(64));
    offer({128, 128, 2, work.taps, work.reach}, has_room(128));
  }
  // A tile that takes a whole multiprocessor cannot start early, which only deep MMAs make up for.
  if (work.steps < 6 || columns < 128) return shapes;
  offer({128, 128, 2}, true);
  offer({128, 192, 2}, fits(192));
  // The epilogue of unaligned rows is so long that it must hide behind another team's MMAs.
  if (!work.has_aligned_rows) return shapes;
  offer({128, 256}, fits(256));
  offer({192, 192}, fits(192));
  offer({128, 192}, fits(192));
  for (const auto& [rows, width] : {std::pair(128, 96), {128, 128}, {128, 160}, {192, 128}, {192, 160}})
    offer({.rows = rows, .columns = width, .is_alone = true}, fits(width));
  return shapes;
}

std::vector<TileShape> winning_shapes(GemmWork work, std::span<const int64_t> row_counts,
                                      const DeviceModel& gpu) {
  const std::vector<TileShape> shapes = tile_shapes(work);
  std::vector<TileShape> winners;
  for (const int64_t rows : row_counts) {
    work.rows = rows;
    const std::vector<Tiling> all = tilings(work, shapes, gpu);
    const auto known = std::ranges::find_if(
        all, [&](const Tiling& one) { return std::ranges::count(winners, one.tile) > 0; });
    // Each is one more kernel to compile.
    if (known == all.end() || known->cycles > 1.025 * all[0].cycles) winners.push_back(all[0].tile);
  }
  return winners;
}

std::vector<int64_t> likely_row_counts(int64_t unit) {
  constexpr int64_t many_rows = 1 << 19;
  std::vector<int64_t> counts;
  const auto climb = [&](int64_t rungs, int64_t least, int64_t most) {
    for (int64_t count = 1; counts.empty() || count * unit <= most;
         count += std::max<int64_t>(std::bit_floor<uint64_t>(count) / rungs, 1)) {
      if (count * unit >= least && std::ranges::count(counts, count * unit) == 0)
        counts.push_back(count * unit);
    }
  };
  climb(1, 1, many_rows);
  climb(2, 1, many_rows);
  // With a few waves of tiles, a little more or less changes which fill the last.
  climb(4, 512, 8192);
  return counts;
}

std::vector<Tiling> tilings(const GemmWork& whole, const std::vector<TileShape>& shapes,
                            const DeviceModel& gpu) {
  std::vector<Tiling> all;
  for (const TileShape tile : shapes) {
    GemmWork work = whole;
    if (tile.taps > 1) {
      work.rows = std::llround(static_cast<double>(work.rows) * work.growth);
      work.steps /= tile.taps;
    }
    const int64_t tiles = ceil_quotient(work.rows, tile.rows) * ceil_quotient(work.columns, tile.columns);
    all.push_back(complete({tile}, work, gpu));
    if (work.groups > 0) continue;
    if (tile.can_pair() && work.rows > tile.rows)
      all.push_back(complete({.tile = tile, .pair = 2}, work, gpu));
    for (int64_t split = 2; tile.can_split() && split <= std::min<int64_t>(8, work.steps); split *= 2) {
      if (tiles * split <=
          (tile.residents() > 1 ? 2L * gpu.multiprocessors : gpu.usable_multiprocessors(split)))
        all.push_back(complete({tile, split}, work, gpu));
    }
  }
  // A stage is released only once the next has been started.
  std::erase_if(all, [](const Tiling& tiling) { return tiling.tile.taps > 1 && tiling.stages < 2; });
  // The rates are from weights that are in L2. In a model, a tile that cannot start early also waits for its
  // first ones.
  for (Tiling& tiling : all)
    tiling.cycles = estimate_cycles(whole, tiling, gpu) + (tiling.tile.residents() == 1 ? 600 : 0);
  std::ranges::stable_sort(all, {}, &Tiling::cycles);
  return all;
}

}  // namespace castiron::cuda
