// How a job is cut into blocks, and a block's shared memory into stages.
#pragma once

#include <stdexcept>

#include "cuda/entry_points.h"
#include "cuda/fragments.cuh"

namespace stein::STEIN_TARGET {

// A block is kTeams teams of kTeamWarps warps. The warps of a team share their sources; the teams
// share the owners. Each scheduler of a multiprocessor gets one warp of each team, and the teams
// drift apart, so one's epilogue runs under the other's products.
constexpr int kTeamWarps = 4;
constexpr int kTeams = 2;
constexpr int kBlockThreads = kTeams * kTeamWarps * kWarp;
constexpr int kBlockSources = kTeams * kWarpSources;
constexpr int kLongestChunk = 8;
static_assert(kSourceAlignment % kBlockSources == 0);

// Groups of owners per warp: as many as leave every product's accumulators in registers.
template <class T, class Layout>
constexpr int kRowTiles = sizeof(T) == 4 ? (Layout::kProducts == 1 ? 4 : 6 - Layout::kProducts) : 1;

template <class T, class Layout>
struct Geometry {
  static constexpr int kRows = kRowTiles<T, Layout>;
  static constexpr int kOwnerGroups = kTeamWarps * kRows;
  static constexpr int kBlockOwners = kOwnerGroups * kGroup;
  static constexpr int kSourceGroups = kBlockSources / kGroup;
  static_assert(kOwnerAlignment % kBlockOwners == 0 && kOwnerGroups <= kOverhangGroups);

  Problem problem;
  Job job;
  Workspace<T, Layout> owners, sources;
  Trust<T> trust;
  Slots slots;

  // The grid is [item][split][owner block]: neighbours read the same sources, from L2.
  Index owner_blocks, splits, split_sources;

  // A stage holds, per group, `chunk` slots of one span; the last also holds the terms. A span is
  // one product, or all of them where they are short enough to share a stage.
  // Owners are resident, loaded once, if they fit. If not, they pass through the stages too.
  bool resident;
  int stages, span, chunk, stage_group_bytes, stage_bytes, shared_bytes;

  Geometry(const Problem& problem_, const Job& job_, Index wanted_blocks, const Context& context)
      : problem(problem_),
        job(job_),
        owners(problem, Side::owners),
        sources(problem, Side::sources),
        trust(trust_for<T>(problem, Operands<T>::kRoughness)),
        slots(Operands<T>::slots(problem.d)) {
    cut_grid(wanted_blocks);
    cut_shared_memory(shared_memory_limit(context));
  }

  Index blocks() const { return problem.batch * splits * owner_blocks; }

 private:
  // Independent of the card, so that the order of the sums is too.
  void cut_grid(Index wanted_blocks) {
    constexpr Index kFewBlocks = 256;  // below this, filling the card beats reusing the owners
    constexpr Index kTilesPerLoad = 16;
    const Index tiles = ceil_div(job.sources.end - job.sources.begin, kBlockSources);
    owner_blocks = ceil_div(job.owners.end - job.owners.begin, kBlockOwners);
    const Index columns = problem.batch * owner_blocks;
    const Index fewest = lesser(kTilesPerLoad, 2 + tiles * columns / kFewBlocks);
    const Index per_split = greater(fewest, ceil_div(tiles, ceil_div(wanted_blocks, columns)));
    splits = ceil_div(tiles, per_split);
    split_sources = per_split * kBlockSources;
  }

  void cut_shared_memory(int limit) {
    stages = limit < (96 << 10) ? 2 : 3;  // Turing has 64 KB
    const Index all_owners = kOwnerGroups * owners.group_bytes;
    const auto longest = [&](Index bytes, int groups) {
      const Index fitting = bytes / (stages * groups * kSlotBytes) - 1;
      return int(fitting >= slots.count ? slots.count : greater<Index>(fitting, 0) / 2 * 2);
    };
    chunk = longest(limit - all_owners, kSourceGroups);
    resident = chunk >= lesser(slots.count, 2);
    const int groups = kSourceGroups + (resident ? 0 : kOwnerGroups);
    if (!resident) chunk = longest(limit, groups);
    if (chunk == 0) throw std::runtime_error("this GPU has too little shared memory");
    const int all = Layout::kProducts * slots.count;
    const bool shared = resident && all <= kLongestChunk &&
                        stages * groups * (all + 1) * kSlotBytes + all_owners <= limit;
    span = shared ? all : slots.count;
    chunk = shared ? all : lesser(chunk, kLongestChunk);
    stage_group_bytes = (chunk + 1) * kSlotBytes;
    stage_bytes = groups * stage_group_bytes;
    shared_bytes = stages * stage_bytes + (resident ? int(all_owners) : 0);
  }
};

// Where a thread is in the grid.
struct Place {
  Index item, split, owner_block;
  int team, team_warp, lane;
  Index first_owner;  // of the warp

  STEIN_KERNEL_INLINE Index owner(int row_tile, int entry) const {
    return first_owner + row_tile * kGroup + lane / 4 + entry / 2 * 8;
  }
  STEIN_KERNEL_INLINE int source_offset(int column_tile, int entry) const {
    return column_tile * 8 + lane % 4 * 2 + entry % 2;
  }
};

}  // namespace stein::STEIN_TARGET
