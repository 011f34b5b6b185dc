// u summed over pairs of blocks of consecutive points. Most warps' owners lie in one block,
// so a lane keeps one sum, until its sources reach the next block.
#include "cuda/owner_sums.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kThreads = 256;

// A warp's first block of owners is at least the last of the warp before it, so warp + block gives
// each warp's part of each block a row of its own. Likewise split + block gives a column.
STEIN_INLINE double* partial_sum(const Job& job, const Partials& partials, Index item, int team,
                                 Index row, Index column) {
  row += (item * kTeams + team) * partials.rows - job.blocks.owners.begin;
  return as<double>(job.scratch) + row * partials.columns + column - job.blocks.sources.begin;
}

struct Collection {
  Problem problem;
  Job job;
  Partials partials;
  Index warp_owners, split_sources;
};

// Which parts of `size` points, counted from the start of `points`, meet the block.
STEIN_INLINE Range parts_meeting(const Index* ends, Index block, Range points, Index size) {
  const Index begin = greater(block ? ends[block - 1] : 0, points.begin) - points.begin;
  return {begin / size, ceil_div(lesser(ends[block], points.end) - points.begin, size)};
}

// A warp adds up one pair of blocks, in a fixed order.
STEIN_KERNEL(kThreads)
void collect_blocks_kernel(STEIN_CONSTANT Collection arguments) {
  const Job& job = arguments.job;
  const Blocks& blocks = job.blocks;
  const Index rows = blocks.owners.end - blocks.owners.begin;
  const Index columns = blocks.sources.end - blocks.sources.begin;
  const Index index = block_index() * (kThreads / kWarp) + thread_index() / kWarp;
  const Index item = index / (rows * columns), row = blocks.owners.begin + index / columns % rows,
              column = blocks.sources.begin + index % columns;
  if (item >= arguments.problem.batch || column > row) return;
  const Index* ends = as<const Index>(blocks.ends);
  const Range warps = parts_meeting(ends, row, job.owners, arguments.warp_owners);
  const Range splits = parts_meeting(ends, column, job.sources, arguments.split_sources);
  double sum = 0;
  for (Index warp = warps.begin + thread_index() % kWarp; warp < warps.end; warp += kWarp) {
    for (Index split = splits.begin; split < splits.end; ++split) {
      for (int team = 0; team < kTeams; ++team) {
        sum += *partial_sum(job, arguments.partials, item, team, warp + row, split + column);
      }
    }
  }
  for (int other = 1; other < kWarp; other *= 2) sum += shuffle_xor(sum, other);
  if (thread_index() % kWarp) return;
  as<double>(job.out)[(item * blocks.count + row) * blocks.count + column] +=
      amplitude_of(arguments.problem, item) * sum;
}

template <class T, int kRows>
class BlockSums : public OwnerSums<T, kRows> {
  static constexpr int kWarpOwners = kRows * kGroup;
  using OwnerSums<T, kRows>::job_;
  using OwnerSums<T, kRows>::place_;

 public:
  using OwnerSums<T, kRows>::OwnerSums;

  static Partials partials(const Problem&, const Job& job, Index owner_blocks, Index splits) {
    const Blocks& blocks = job.blocks;
    return {kTeams, owner_blocks * kTeamWarps + blocks.owners.end - blocks.owners.begin,
            splits + blocks.sources.end - blocks.sources.begin, 0, 0};
  }

  static void collect(const Problem& problem, const Job& job, const Partials& partials,
                      Index split_sources, const Context& context) {
    const Blocks& blocks = job.blocks;
    const Index pairs = problem.batch * (blocks.owners.end - blocks.owners.begin) *
                        (blocks.sources.end - blocks.sources.begin);
    launch(collect_blocks_kernel, ceil_div(pairs, kThreads / kWarp), kThreads, 0, context,
           Collection{problem, job, partials, kWarpOwners, split_sources});
  }

  STEIN_KERNEL_INLINE void take(Index first_source, const Tile<T, kRows>& u) {
    const int sources = within(job_.sources.end, first_source, kWarpSources);
    if (sources == 0 || place_.first_owner >= job_.owners.end) return;
    if (source_block_ < 0) {
      source_block_ = int(block_of(ends(), job_.blocks.sources, first_source));
      owner_block_ = int(block_of(ends(), job_.blocks.owners, place_.first_owner));
    }
    STEIN_KEEP_ROLLED
    for (int begin = 0;; ++source_block_) {
      const int end = within(ends()[source_block_], first_source, sources);
      if (end > begin) add(first_source, begin, end, u);
      if (end == sources) return;
      begin = end;
      finish();
    }
  }

  STEIN_KERNEL_INLINE void finish() {
    if (source_block_ >= 0) deposit(owner_block_, total_);
    total_ = 0;
  }

 private:
  STEIN_KERNEL_INLINE const Index* ends() const { return as<const Index>(job_.blocks.ends); }

  // How many of the `count` points from `first` lie before `end`.
  STEIN_KERNEL_INLINE static int within(Index end, Index first, int count) {
    return int(lesser<Index>(greater<Index>(end - first, 0), count));
  }

  // The tile's sources from `begin` to `end`.
  STEIN_KERNEL_INLINE void add(Index first_source, int begin, int end, const Tile<T, kRows>& u) {
    T weights[kColumnTiles][2] = {{1, 1}, {1, 1}, {1, 1}, {1, 1}}, sums[kRows];
    if (job_.operand) this->load(first_source, 0, weights);
    STEIN_UNROLL
    for (int e = 0; e < kColumnTiles * 2; ++e) {
      const int source = place_.source_offset(e / 2, e);
      if (source < begin || source >= end) weights[e / 2][e % 2] = 0;
    }
    const int owners = within(job_.owners.end, place_.first_owner, kWarpOwners);
    const int own = place_.lane / 4 + place_.lane % 2 * 8;  // as half_sum leaves them
    STEIN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row] = this->half_sum(u[row], weights);
      if (!job_.operand) continue;
      const Index owner = place_.first_owner + lesser(row * kGroup + own, owners - 1);
      sums[row] *= as<const T>(job_.operand)[place_.item * this->problem_.owners.n + owner];
    }
    STEIN_KEEP_ROLLED
    for (int block = owner_block_, first = 0, stop; first < owners; first = stop, ++block) {
      stop = within(ends()[block], place_.first_owner, owners);
      T sum = 0;
      STEIN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (row * kGroup + own >= first && row * kGroup + own < stop) sum += sums[row];
      }
      first == 0 ? void(total_ += sum) : deposit(block, sum);
    }
  }

  STEIN_KERNEL_INLINE void deposit(int block, double sum) const {
    for (int other = 1; other < kWarp; other *= 2) sum += shuffle_xor(sum, other);
    if (place_.lane != 0) return;
    const Index warp = place_.owner_block * kTeamWarps + place_.team_warp;
    add_to_own(partial_sum(job_, this->partials_, place_.item, place_.team, warp + block,
                           place_.split + source_block_),
               sum);
  }

  double total_ = 0;  // of these two blocks
  int owner_block_ = 0, source_block_ = -1;
};

}  // namespace

Index block_sums(const Problem& problem, const Job& job, const Context& context) {
  return run_tiles<BlockSums>(problem, job, context);
}

}  // namespace stein::STEIN_TARGET
