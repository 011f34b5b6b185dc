// The safe path of the compact routine: one pair at a time, with the vectors along d.
#pragma once

#include "common/pullback.h"
#include "cpu/compact_rows.h"

namespace stein::STEIN_TARGET {

// Returns the pair's weighted u, and adds its terms to job.out, where write_result finds them.
template <class T>
__attribute__((noinline)) STEIN_FLATTEN double add_pair(const CompactJob& job,
                                                        const CompactRows<T>& rows, Index owner,
                                                        Index source) {
  using V = Pack<T, 1>;
  using Wide = Pack<double, 1>;
  const Index d = rows.d;
  const T *x = rows.point(job, owner), *y = rows.point(job, source);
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
    const Wide weight(double(rows.weights[owner]) * rows.weights[source]);
    Pullback<false, false>::coefficients(phi, {false, false, true, true}, scaling.rest, d, sums,
                                         weight, coefficients, scalars);
  });
  if (job.goal == Goal::value) return scalars[0].part[0][0];

  const auto narrow = [&](int c) { return V(coefficients[c].part[0][0]); };
  const V slope = narrow(0), value = narrow(1), radial = narrow(2), push = narrow(3);
  const auto add = [&](Index point, const T* own, const T* own_score, const T* other,
                       const T* score) {
    T* in_x = as<T>(job.out) + (point - rows.first_result) * d;
    T* in_score = in_x + (job.goal == Goal::gradient ? rows.n * d : 0);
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

}  // namespace stein::STEIN_TARGET
