// The safe path of the compact routine: one pair at a time, with the vectors along d.
#pragma once

#include "common/pullback.h"
#include "cpu/compact_coefficients.h"

namespace stein::STEIN_TARGET {

// The tiles take pairs by differences faster, but for their set-up. Both favour them at a small d.
template <class T>
bool beats_the_tiles(const CompactPoints<T>& points, double untrusted) {
  return untrusted <= (points.d < 64 ? 6e3 + points.pairs() / 32 : 7.5e4 + points.pairs() / 8);
}

// The pairs whose bits find_coefficients has set, but for those within the vector.
template <class T>
Index count_untrusted(Index vector, Range sources, const LaneBits* untrusted) {
  Index count = 0;
  for (Index j = sources.begin; j < lesser(sources.end, vector * kLanes<T>); ++j)
    count += __builtin_popcount(untrusted[j - sources.begin]);
  return count;
}

// Calls visit(k, load, add, count) for each vector of a row of d. The last may be partial.
template <class T, class Visitor>
STEIN_INLINE void for_each_vector(Index d, Visitor visit) {
  using V = Pack<T, 1>;
  const auto take = [&](Index k, Index count) {
    visit(
        k, [=](const auto* from) { return V::of(load_as<T>(from, count)); },
        [=](auto* to, V value) {
          store_some<T>(to, (V::of(load_as<T>(to, count)) + value).part[0], count);
        },
        count);
  };
  Index k = 0;
  for (; k + V::kSize <= d; k += V::kSize) take(k, V::kSize);
  if (k < d) take(k, d - k);
}

// The untrusted pairs add their terms to job.out, and those that a dense precision has yet to
// multiply to `centred`. There write_vectors finds them.
template <class T>
void clear_untrusted_sums(const CompactPoints<T>& points, Phases& phases) {
  phases.run(1, 1, [&](Index, int) {
    if (!points.findings->is_spread) return;
    const Index sums = points.recipe.sums, count = (points.end - points.first_result) * points.d;
    std::fill_n(as<T>(points.job.out), lesser<Index>(sums, 2) * count, 0);
    if (points.job.metric == Metric::dense) std::fill_n(points.centred, count, 0);
  });
}

// Returns the pair's weighted u, or a NaN, with which the routine declines.
template <Metric kMetric, class T>
__attribute__((noinline)) STEIN_FLATTEN double add_pair(const CompactPoints<T>& points, Index owner,
                                                        Index source) {
  const CompactJob& job = points.job;
  using V = Pack<T, 1>;
  using Wide = Pack<double, 1>;
  const Index d = points.d;
  const T *x = points.point(owner), *y = points.point(source);
  const T *t = as<const T>(job.score) + source * d, *s = job.at ? t : t + (owner - source) * d;
  const double *whitener = as<const double>(job.whitener),
               *precision = as<const double>(job.precision);
  const Scaling scaling(job.length);
  const V exact(scaling.exact), length(job.length);
  const double rest = kMetric == Metric::dense ? 1 : scaling.rest;

  // Of the whitened points, and of their images. Both are short of the factor `rest`.
  const auto differences = [&](Index k, auto load, Index count) -> std::pair<V, V> {
    if constexpr (kMetric == Metric::dense) {
      const auto of = [&](const double* rows) {
        T gaps[V::kSize] = {};
        for (Index e = 0; e < count; ++e)
          gaps[e] = T(rows[owner * d + k + e] - rows[source * d + k + e]);
        return V::load(gaps);
      };
      return {of(points.whitened), of(points.images)};
    } else {
      const V gap = load(x + k) * exact - load(y + k) * exact;
      if constexpr (kMetric == Metric::identity) return {gap, gap};
      return {gap * load(whitener + k), gap * load(precision + k)};
    }
  };

  PairSums<Wide> sums{Wide(0), Wide(0), Wide(0), Wide(0), Wide(0)};
  for (Index first = 0; first < d; first += 16 * V::kSize) {
    V r(0), metric(0), scores(0), drift(0);
    for_each_vector<T>(
        lesser<Index>(16 * V::kSize, d - first), [&](Index k, auto load, auto, Index count) {
          const auto [w, m] = differences(first + k, load, count);
          const V own = load(s + first + k) * length, other = load(t + first + k) * length;
          r = r + w * w, metric = metric + m * m;
          scores = scores + own * other, drift = drift + (own - other) * m;
        });
    sums.r = sums.r + Wide(sum_of_lanes(r));
    sums.metric = sums.metric + Wide(sum_of_lanes(metric));
    sums.scores = sums.scores + Wide(sum_of_lanes(scores));
    sums.owner_drift = sums.owner_drift + Wide(sum_of_lanes(drift));
  }
  // Images that were rounded to float64 cannot part points that lie closer than this.
  constexpr double kResolution = sizeof(T) == 4 ? 1e-16 : 1e-6;
  const bool is_lost = kMetric == Metric::dense &&
                       sums.r.part[0][0] < kResolution * points.moments[owner] &&
                       !std::equal(x, x + d, y);
  const Wide weight(is_lost ? NAN : double(points.weights[owner]) * points.weights[source]);
  Wide coefficients[5], scalars[3] = {Wide(0), Wide(0), Wide(0)};
  with_profile(job.profile, job.beta, [&](auto phi) {
    Pullback<true, false>::coefficients(phi, {false, false, true, true}, rest, d, sums, weight,
                                        coefficients, scalars);
  });
  if (job.goal == Goal::value) return scalars[0].part[0][0];

  const auto narrow = [&](int c) { return V(coefficients[c].part[0][0]); };
  const V slope = narrow(0), value = narrow(1), radial = narrow(2), push = narrow(3),
          bend = narrow(4);
  T* in_x = as<T>(job.out);
  T* in_score = in_x + (job.goal == Goal::gradient ? job.n * d : 0);
  for_each_vector<T>(d, [&](Index k, auto load, auto add, Index count) {
    const V m = differences(k, load, count).second;
    const V own = load(s + k) * length, other = load(t + k) * length;
    const Index i = (owner - points.first_result) * d + k, j = source * d + k;
    add(in_score + i, slope * m + value * other);
    if (!job.at) add(in_score + j, value * own - slope * m);
    if (job.goal != Goal::gradient) return;
    const auto add_to_both = [&](auto* rows, V term) { add(rows + i, term), add(rows + j, -term); };
    const V inner = push * (other - own) + bend * m;
    if constexpr (kMetric == Metric::dense) {
      add_to_both(in_x, radial * m), add_to_both(points.centred, inner);
    } else {
      add_to_both(in_x,
                  radial * m + (kMetric == Metric::diagonal ? load(precision + k) * inner : inner));
    }
  });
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
      if (owner <= source) continue;
      with_metric(points.job.metric, [&](auto metric) {
        points.totals[vector] += 2 * add_pair<metric.value>(points, owner, source);
      });
    }
  }
}

}  // namespace stein::STEIN_TARGET
