// Dense outputs: the Gram matrix from the tiles, and its separate terms from direct differences.
#pragma once

#include "cpu/tile.h"

namespace stein::STEIN_TARGET {

template <class T>
STEIN_INLINE void write_line(const Task& task, Index line, const T (&values)[Strip<T>::kSize]) {
  T* out = as<T>(task.job.out) + line * task.problem.owners.n + task.first_owner;
  if (task.owners == Strip<T>::kSize) {
    std::memcpy(out, values, sizeof(values));
  } else {
    std::memcpy(out, values, task.owners * sizeof(T));
  }
}

template <class T>
__attribute__((noinline)) void gram(const Task& task, const Tiles<T>& tiles) {
  const Widened<T, kBlockVectors> amplitude(amplitude_of(task.problem, task.item));
  for_each_slab(task, tiles, [&](Index first, Index count, const T* u) {
    for (Index j = 0; j < count; ++j) {
      T values[Strip<T>::kSize];
      store_as(values, amplitude * widen(Strip<T>::load(u + j * Strip<T>::kSize)));
      write_line(task, task.item * task.problem.sources.n + first + j, values);
    }
  });
}

template <class T, class Layout>
STEIN_FLATTEN void terms(const Task& task) {
  const Problem& problem = task.problem;
  const Panels<T, Layout> owners(problem, Side::owners, task.item);
  const Panels<T, Layout> sources(problem, Side::sources, task.item);
  const double amplitude = amplitude_of(problem, task.item);
  for (Index source = task.sources.begin; source < task.sources.end; source += 2) {
    T lines[2][kSteinTerms][Strip<T>::kSize];
    for_each_direct_pair(task, owners, sources, source, [&](int lane, auto& sums) {
      for (int e = 0; e < 2; ++e) {
        Pack<double, 1> values[kSteinTerms];
        with_profile_of<Layout>(problem, [&](auto phi) {
          direct_terms(phi(sums[e].r), sums[e], problem.d, problem.gain, amplitude, values);
        });
        for (int term = 0; term < kSteinTerms; ++term)
          store_as(lines[e][term] + lane, values[term]);
      }
    });
    for (Index e = 0; e < 2 && source + e < task.sources.end; ++e) {
      for (int term = 0; term < kSteinTerms; ++term) {
        const Index line = (task.item * kSteinTerms + term) * problem.sources.n + source + e;
        write_line(task, line, lines[e][term]);
      }
    }
  }
}

}  // namespace stein::STEIN_TARGET
