#include "backend/cuda/codegen/teams.hpp"

#include "support/arithmetic.hpp"

namespace castiron::cuda {
namespace {

// Long columns that are read once and take many microseconds, as in a pool over whole images. Every thread
// ends by joining a vector of totals, so one wave of large blocks is best, and clusters pack well only into
// half of the GPU.
Teams for_long_columns(const ReductionSizes& job, int64_t processors) {
  Teams teams{.spread = job.rows / 8 < processors / 2 ? 4 : 8};
  const int64_t runs = ceil_quotient(job.rows, teams.spread);
  while (teams.cluster < 8 && 2 * runs * teams.cluster <= processors / 2) teams.cluster *= 2;
  teams.size = 512 / teams.spread;
  if (teams.cluster == 1 && job.steps >= 6 * round_steps * teams.size) teams.size *= 2;
  return teams;
}

}  // namespace

Teams choose_teams(const ReductionSizes& job, const DeviceModel& gpu) {
  const auto& [rows, steps, by_columns, has_vectors, stores_each_step, reread_bytes] = job;
  const int64_t processors = gpu.multiprocessors;
  int spread = by_columns ? 8 : 1;
  // Clusters take longer to start and to join than a round of loads.
  const bool may_cluster = gpu.has_clusters && steps * spread >= 12000;
  if (may_cluster && by_columns && has_vectors && !stores_each_step && rows * steps >= 1 << 19 &&
      rows >= 32 && rows <= 8 * processors)
    return for_long_columns(job, processors);
  while (spread > (may_cluster ? 2 : 1) && rows * (may_cluster ? 8 : 1) / spread < processors / 2 &&
         steps > 32)
    spread /= 2;
  int team = 1;
  int64_t cluster = 1;
  const int64_t least_steps = by_columns ? round_steps : 1;  // for each member
  while (may_cluster && cluster < 8 && ceil_quotient(rows, spread) * cluster < 2 * processors &&
         steps * spread >= 512 * round_steps * cluster) {
    cluster *= 2;
  }
  // Teams grow until the GPU is full. Those that reduce a row go on until they read whole cache lines or
  // take it in one round, and until the rows that are under way stay in L2 from one pass to the next.
  while (team * spread < (cluster > 1 || by_columns ? 512 : 1024) && team * cluster * least_steps < steps &&
         (rows * team * cluster < 1024 * processors ||
          (!by_columns && team < 32 && team * round_steps < steps) ||
          steps * reread_bytes > 192 * cluster * team || (cluster > 1 && team * spread < 256))) {
    team *= 2;
  }
  return {team, spread, cluster};
}

}  // namespace castiron::cuda
