// Squared distances over i < j from direct differences, for the median bandwidth.
#pragma once

#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

template <class V>
STEIN_INLINE V squared_distances(const double* columns, Index n, Index d, Index first, Index j) {
  V sum(0);
  for (Index k = 0; k < d; ++k) {
    const V delta = V::load(columns + k * n + first) - V(columns[k * n + j]);
    sum = sum + delta * delta;
  }
  return sum;
}

template <class T>
void distances(const DistanceJob& job, const Context& context) {
  using V = Pack<double, kDistancePadding / kLanes<double> / (kVectorBytes == 16 ? 2 : 1)>;
  constexpr Index kTaskRows = 64;
  const Index n = job.n, tasks = ceil_div(n, kTaskRows);
  for_each_task(job.batch * tasks, context, [&](Index task, int) {
    const Index item = task / tasks, begin = (tasks - 1 - task % tasks) * kTaskRows;
    const Index end = lesser(n, begin + kTaskRows);
    const double* columns = as<const double>(job.columns) + item * job.d * n;
    T* out = as<T>(job.out) + item * (n * (n - 1) / 2);
    for (Index first = 0; first < end; first += V::kSize) {
      for (Index j = greater(begin, first + 1); j < end; ++j) {
        const V sums = squared_distances<V>(columns, n, job.d, first, j);
        T* to = out + j * (j - 1) / 2 + first;
        if (first + V::kSize <= j) {
          store_as(to, sums);
        } else {
          T lanes[V::kSize];
          store_as(lanes, sums);
          std::memcpy(to, lanes, (j - first) * sizeof(T));
        }
      }
    }
  });
}

}  // namespace stein::STEIN_TARGET
