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

// What a kernel takes from the pipeline. A tail is further slots, which follow each tile's terms.
template <class T, class Layout>
struct WholeTiles {
  static constexpr int kRows = kRowTiles<T, Layout>;
  static constexpr bool kHasTail = false;
  STEIN_INLINE static constexpr bool uses(int) { return true; }
};

// A stage holds one or two of these, of each team's tail.
constexpr int kTailUnit = 8;

template <class T, class Layout, class Work = WholeTiles<T, Layout>>
struct Geometry {
  static constexpr int kRows = Work::kRows;
  static constexpr bool kUsesAll = Work::uses(Layout::kProducts - 1);
  static constexpr int kLastProduct = kUsesAll ? Layout::kProducts - 1 : Layout::kImageTerm;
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

  Address tail = 0;  // slots [item][tile], with the tiles padded to whole blocks
  int tail_slots = 0, tail_step = 0;

  // The caller cuts the grid.
  Geometry(const Problem& problem_, const Job& job_, int shared_limit)
      : problem(problem_),
        job(job_),
        owners(problem, Side::owners),
        sources(problem, Side::sources),
        trust(trust_for<T>(problem, Operands<T>::kRoughness)),
        slots(Operands<T>::slots(problem.d)),
        owner_blocks(ceil_div(job.owners.end - job.owners.begin, kBlockOwners)) {
    cut_shared_memory(shared_limit);
    if (!Work::kHasTail && !fits())
      throw std::runtime_error("this GPU has too little shared memory");
  }

  Geometry(const Problem& problem_, const Job& job_, Index wanted_blocks, const Context& context)
      : Geometry(problem_, job_, shared_memory_limit(context)) {
    cut_grid(wanted_blocks);
  }

  bool fits() const { return chunk > 0 && (!Work::kHasTail || tail_step > 0); }
  Index blocks() const { return problem.batch * splits * owner_blocks; }
  STEIN_INLINE Index tiles() const {
    return ceil_div(job.sources.end - job.sources.begin, kBlockSources);
  }

  void split_by(Index tiles_each) {
    splits = ceil_div(tiles(), tiles_each);
    split_sources = tiles_each * kBlockSources;
  }

  STEIN_KERNEL_INLINE Place place() const {
    const unsigned block = unsigned(block_index()), column = block / unsigned(owner_blocks);
    Place place;
    place.owner_block = block % unsigned(owner_blocks);
    place.split = column % unsigned(splits);
    place.item = column / unsigned(splits);
    place.lane = thread_index() % kWarp;
    const unsigned warp = uniform(thread_index() / kWarp);
    place.team_warp = warp % kTeamWarps;
    place.team = warp / kTeamWarps;
    place.first_owner =
        job.owners.begin + place.owner_block * kBlockOwners + place.team_warp * kRows * kGroup;
    return place;
  }

 private:
  // Independent of the card, so that the order of the sums is too.
  void cut_grid(Index wanted_blocks) {
    constexpr Index kFewBlocks = 256;  // below this, filling the card beats reusing the owners
    constexpr Index kTilesPerLoad = 16;
    const Index columns = problem.batch * owner_blocks;
    const Index fewest = lesser(kTilesPerLoad, 2 + tiles() * columns / kFewBlocks);
    split_by(greater(fewest, ceil_div(tiles(), ceil_div(wanted_blocks, columns))));
  }

  void cut_shared_memory(int limit) {
    stages = limit < (96 << 10) ? 2 : 3;  // Turing has 64 KB
    const Index all_owners = kOwnerGroups * owners.group_bytes;
    const auto longest = [&](Index bytes, int groups) {
      const Index fitting = bytes / (stages * groups * kSlotBytes) - 1;
      return int(fitting >= slots.count ? slots.count : greater<Index>(fitting, 0) / 2 * 2);
    };
    chunk = longest(limit - all_owners, kSourceGroups);
    resident = chunk >= lesser(slots.count, Work::kHasTail ? kTailUnit / 2 : 2);
    const int groups = kSourceGroups + (resident ? 0 : kOwnerGroups);
    if (!resident) chunk = longest(limit, groups);
    const int all = Layout::kProducts * slots.count;
    const bool shared = kUsesAll && resident && all <= kLongestChunk &&
                        stages * groups * (all + 1) * kSlotBytes + all_owners <= limit;
    span = shared ? all : slots.count;
    chunk = shared ? all : lesser(chunk, kLongestChunk);
    int group_slots = chunk + 1;
    if constexpr (Work::kHasTail) {  // which takes the place of a team's two groups
      const int room = (limit - (resident ? int(all_owners) : 0)) / (stages * groups * kSlotBytes);
      tail_step = lesser(2 * room / kTailUnit, 2) * kTailUnit;
      group_slots = greater(group_slots, tail_step / 2);
    }
    stage_group_bytes = group_slots * kSlotBytes;
    stage_bytes = groups * stage_group_bytes;
    shared_bytes = stages * stage_bytes + (resident ? int(all_owners) : 0);
  }
};

}  // namespace stein::STEIN_TARGET
