// The consumers that sum over each owner's sources: row sums and U v.
#pragma once

#include "cpu/tile.h"

namespace stein::STEIN_TARGET {

template <class T>
using StripTotals = Widened<T, kBlockVectors>;

template <class T>
void deposit(const Task& task, Index column, const StripTotals<T>& totals) {
  double lanes[Strip<T>::kSize];
  (StripTotals<T>(amplitude_of(task.problem, task.item)) * totals).store(lanes);
  const Index row = task.item * task.problem.owners.n + task.first_owner, stride = task.job.stride;
  for (Index i = 0; i < task.owners; ++i) {
    as<double>(task.job.out)[(row + i) * stride + column] += lanes[i];
  }
}

// The weights of a tile's sources, padded with zeros, if there are any.
template <class T>
struct TileWeights {
  T values[kTileSources];
  bool exist;

  STEIN_INLINE TileWeights(const T* weights, Index first, Index count) : exist(weights) {
    if (!exist) return;
    std::memset(values, 0, sizeof(values));
    std::memcpy(values, weights + first, count * sizeof(T));
  }
  STEIN_INLINE const T* or_null() const { return exist ? values : nullptr; }
};

template <class T>
__attribute__((noinline)) void row_sums(const Task& task, const Tiles<T>& tiles) {
  const T* weights = as<const T>(task.job.operand);
  if (weights) weights += task.item * task.problem.sources.n;
  StripTotals<T> totals(0);
  for (Index first = task.sources.begin; first < task.sources.end; first += kTileSources) {
    const TileWeights<T> factors(weights, first,
                                 lesser<Index>(kTileSources, task.sources.end - first));
    totals = totals + widen(tiles.sum(first, factors.or_null()));
  }
  deposit<T>(task, 0, totals);
}

// `totals` is the thread's scratch, one per column.
template <class T>
__attribute__((noinline)) void matvec(const Task& task, const Tiles<T>& tiles,
                                      StripTotals<T>* totals) {
  const Job& job = task.job;
  const T* operand = as<const T>(job.operand) + task.item * task.problem.sources.n * job.stride;
  for (Index column = 0; column < job.columns; ++column) totals[column] = StripTotals<T>(0);
  for_each_slab(task, tiles, [&](Index first, Index count, const T* u) {
    for_each_row_block(job.columns, [&](Index column, auto rows) {
      Strip<T> sums[rows.value];
      multiply(operand + first * job.stride + column, 1, job.stride, u, Strip<T>::kSize, count,
               sums);
      STEIN_UNROLL
      for (int r = 0; r < rows.value; ++r) totals[column + r] = totals[column + r] + widen(sums[r]);
    });
  });
  for (Index column = 0; column < job.columns; ++column) deposit<T>(task, column, totals[column]);
}

}  // namespace stein::STEIN_TARGET
