// The safe path of the compact routine: one pair at a time, with the vectors along d.
#pragma once

#include "common/pullback.h"
#include "cpu/compact_coefficients.h"

namespace stein::STEIN_TARGET {

// Up to so many points, taking every pair here costs less than setting up the tiles for a wide d.
constexpr Index kFewPoints = 384;

// Calls visit(k, load, store) for each vector of a row of d. The last may be partial.
template <class T, class Visitor>
STEIN_INLINE void for_each_vector(Index d, Visitor visit) {
  using V = Pack<T, 1>;
  const auto take = [&](Index k, Index count) {
    visit(
        k, [=](const T* from) { return V::of(load_as<T>(from, count)); },
        [=](T* to, V value) { store_some<T>(to, value.part[0], count); });
  };
  Index k = 0;
  for (; k + V::kSize <= d; k += V::kSize) take(k, V::kSize);
  if (k < d) take(k, d - k);
}

// Returns the pair's weighted u, and adds its terms to job.out, where write_vectors finds them.
template <class T>
__attribute__((noinline)) STEIN_FLATTEN double add_pair(const CompactPoints<T>& points, Index owner,
                                                        Index source) {
  const CompactJob& job = points.job;
  using V = Pack<T, 1>;
  using Wide = Pack<double, 1>;
  const Index d = points.d;
  const T *x = points.point(owner), *y = points.point(source);
  const T *t = as<const T>(job.score) + source * d, *s = job.at ? t : t + (owner - source) * d;
  const Scaling scaling(job.length);
  const V exact(scaling.exact), length(job.length);

  PairSums<Wide> sums{Wide(0), Wide(0), Wide(0), Wide(0), Wide(0)};
  for (Index first = 0; first < d; first += 16 * V::kSize) {
    PairSums<V> part{V(0), V(0), V(0), V(0), V(0)};
    for_each_vector<T>(lesser<Index>(16 * V::kSize, d - first), [&](Index k, auto load, auto) {
      const auto fields = [&](const T* point, const T* score) {
        return Fields<V>{load(point + first + k) * exact, load(score + first + k) * length, V(0),
                         V(0)};
      };
      add_coordinate<false, true>(part, fields(x, s), fields(y, t));
    });
    sums.r = sums.r + Wide(sum_of_lanes(part.r));
    sums.scores = sums.scores + Wide(sum_of_lanes(part.scores));
    sums.owner_drift = sums.owner_drift + Wide(sum_of_lanes(part.owner_drift));
  }
  Wide coefficients[4], scalars[3] = {Wide(0), Wide(0), Wide(0)};
  with_profile(job.profile, job.beta, [&](auto phi) {
    const Wide weight(double(points.weights[owner]) * points.weights[source]);
    Pullback<false, false>::coefficients(phi, {false, false, true, true}, scaling.rest, d, sums,
                                         weight, coefficients, scalars);
  });
  if (job.goal == Goal::value) return scalars[0].part[0][0];

  const auto narrow = [&](int c) { return V(coefficients[c].part[0][0]); };
  const V slope = narrow(0), value = narrow(1), radial = narrow(2), push = narrow(3);
  const auto add = [&](Index point, const T* own, const T* own_score, const T* other,
                       const T* score) {
    T* in_x = as<T>(job.out) + (point - points.first_result) * d;
    T* in_score = in_x + (job.goal == Goal::gradient ? job.n * d : 0);
    for_each_vector<T>(d, [&](Index k, auto load, auto store) {
      const V m = load(own + k) * exact - load(other + k) * exact, pull = load(score + k) * length;
      store(in_score + k, load(in_score + k) + (slope * m + value * pull));
      if (job.goal != Goal::gradient) return;
      store(in_x + k, load(in_x + k) + (radial * m + push * (pull - load(own_score + k) * length)));
    });
  };
  add(owner, x, s, y, t);
  if (!job.at) add(source, y, t, x, s);
  return scalars[0].part[0][0];
}

// The pairs whose bits find_coefficients has set.
template <class T>
void add_untrusted(const CompactPoints<T>& points, Index vector, Range sources,
                   const LaneBits* untrusted) {
  for (Index source = sources.begin; source < lesser(sources.end, (vector + 1) * kLanes<T>);
       ++source) {
    for (unsigned bits = untrusted[source - sources.begin]; bits; bits &= bits - 1) {
      const Index owner = vector * kLanes<T> + __builtin_ctz(bits);
      if (owner > source) points.totals[vector] += 2 * add_pair(points, owner, source);
    }
  }
}

}  // namespace stein::STEIN_TARGET
