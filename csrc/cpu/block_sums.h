// u summed over pairs of blocks of consecutive points. A task sums each block of sources as the
// row sums do, and then folds its lanes by their own blocks.
#pragma once

#include "cpu/owner_sums.h"
#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

// The tasks' sums, in scratch memory. A strip's first block is at least the last of the strip
// before it, so strip + block gives each strip's part of each block a row of its own.
template <class T>
struct BlockPartials {
  const Job& job;
  Address memory;

  Index columns() const { return job.blocks.sources.end - job.blocks.sources.begin; }
  Index rows() const {
    return ceil_div(job.owners.end - job.owners.begin, Strip<T>::kSize) + job.blocks.owners.end -
           job.blocks.owners.begin;
  }
  Index bytes(const Problem& problem) const {
    return problem.batch * rows() * columns() * Index(sizeof(double));
  }
  double* row(Index item, Index first_owner, Index block) const {
    const Index strip = (first_owner - job.owners.begin) / Strip<T>::kSize;
    return as<double>(memory) +
           (item * rows() + strip + block - job.blocks.owners.begin) * columns();
  }
};

template <class T>
__attribute__((noinline)) void block_sums(const Task& task, const Tiles<T>& tiles,
                                          const BlockPartials<T>& partials) {
  constexpr int kSize = Strip<T>::kSize;
  const Blocks& blocks = task.job.blocks;
  const Index* ends = as<const Index>(blocks.ends);
  const T* weights = as<const T>(task.job.operand);
  if (weights) weights += task.item * task.problem.sources.n;

  // For each block of the strip, its owners' weights, with zeros in the other lanes.
  double masks[kSize][kSize];
  const Index first_block = block_of(ends, blocks.owners, task.first_owner);
  const Index count =
      block_of(ends, blocks.owners, task.first_owner + task.owners - 1) + 1 - first_block;
  std::memset(masks, 0, count * sizeof(masks[0]));
  for (Index lane = 0, part = 0; lane < task.owners; ++lane) {
    part += task.first_owner + lane == ends[first_block + part];
    masks[part][lane] = weights ? weights[task.first_owner + lane] : 1;
  }
  double* const out = partials.row(task.item, task.first_owner, first_block);
  const Index columns = partials.columns();
  std::memset(out, 0, count * columns * sizeof(double));
  if (task.sources.begin >= task.sources.end) return;

  Index block = block_of(ends, blocks.sources, task.sources.begin);
  StripTotals<T> totals(0);
  const auto finish_block = [&] {
    for (Index part = 0; part < count; ++part) {
      out[part * columns + block - blocks.sources.begin] =
          sum_of_lanes(totals * StripTotals<T>::load(masks[part]));
    }
    totals = StripTotals<T>(0);
    ++block;
  };
  for (Index first = task.sources.begin; first < task.sources.end; first += kTileSources) {
    const Index size = lesser<Index>(kTileSources, task.sources.end - first);
    const TileWeights<T> factors(weights, first, size);
    if (first == ends[block]) finish_block();
    if (first + size <= ends[block]) {
      totals = totals + widen(tiles.sum(first, factors.or_null()));
      continue;
    }
    Strip<T> u[kTileSources], sum(0);
    tiles.compute(first, u);
    for (Index j = 0; j < size; ++j) {
      if (first + j == ends[block]) {
        totals = totals + widen(sum);
        sum = Strip<T>(0);
        finish_block();
      }
      sum = weights ? sum + Strip<T>::splat(factors.values[j]) * u[j] : sum + u[j];
    }
    totals = totals + widen(sum);
  }
  finish_block();
}

// Strip by strip, so that the order does not depend on how the owners were cut into jobs.
template <class T>
void collect_blocks(const Problem& problem, const BlockPartials<T>& partials,
                    const Context& context) {
  const Job& job = partials.job;
  const Index* ends = as<const Index>(job.blocks.ends);
  const Index count = job.blocks.count, columns = partials.columns();
  for_each_task(problem.batch, context, [&](Index item, int) {
    const double amplitude = amplitude_of(problem, item);
    for (Index first = job.owners.begin; first < job.owners.end; first += Strip<T>::kSize) {
      const Index last = lesser(first + Strip<T>::kSize, job.owners.end) - 1;
      for (Index block = block_of(ends, job.blocks.owners, first);; ++block) {
        const double* sums = partials.row(item, first, block);
        double* out =
            as<double>(job.out) + (item * count + block) * count + job.blocks.sources.begin;
        for (Index column = 0; column < columns; ++column) out[column] += amplitude * sums[column];
        if (ends[block] > last) break;
      }
    }
  });
}

}  // namespace stein::STEIN_TARGET
