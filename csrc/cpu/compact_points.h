// A compact problem's points: their weights, and the layout of what is kept for them.
#pragma once

#include <algorithm>

#include "common/pair.h"
#include "cpu/compact_recipe.h"
#include "cpu/microkernel.h"
#include "cpu/phases.h"
#include "cpu/squares.h"

namespace stein::STEIN_TARGET {

// Lines of vectors, for each of some layers and each vector's worth of points. A line runs over
// coordinates or over sources.
template <class T>
struct Lines {
  Vector<T>* data;
  Index layer_step, step;
  Index first_vector = 0, first_entry = 0;

  // An odd step spreads the lines over the cache's sets.
  static Lines take(Arena& arena, Index layers, Index vectors, Index entries, Index copies = 1) {
    const Index step = entries | 1;
    return {arena.take<Vector<T>>(copies * layers * vectors * step), vectors * step, step};
  }
  // The same shape, some layers further on, and for other points.
  Lines moved(Index layers, Index vector, Index entry) const {
    return {data + layers * layer_step, layer_step, step, vector, entry};
  }
  STEIN_INLINE Vector<T>* at(Index layer, Index vector, Index entry) const {
    return data + (layer * layer_step + (vector - first_vector) * step + (entry - first_entry));
  }
};

// One vector of owners against some sources.
template <class T>
struct PairLine {
  Vector<T>* tile;
  Index layer_step, count;
  const T *own, *others;  // terms
  Index term_step;
  const Vector<T>* weights;  // for each source, or with a step of 0 a few vectors of ones
  Index weight_step;
  T share;  // 1 if the recipe shares a product, else 0
  T trace;  // of the precision, which bounds its eigenvalues
};

template <class Visitor>
STEIN_INLINE void with_metric(Metric metric, Visitor visit) {
  with_count<3>(1 + int(metric), [&](auto count) {
    visit(std::integral_constant<Metric, Metric(count.value - 1)>{});
  });
}

constexpr int kMoments = 4;  // |w|^2, p'(the second feature), |p|^2 and |s|^2
constexpr int kProbes = 9;

// The witness's other points, if any, follow the sample's own, from a whole panel on.
template <class T>
struct CompactPoints {
  static constexpr Index kPanel = greater(kLanes<T>, kBlockRows);

  struct Findings {
    bool is_spread;               // so that some pairs have to be judged
    T reach;                      // the norm within which none has, or 0
    double largest_weight, mass;  // the mass is the sum of the pairs' relative weights
    Index probes[kProbes];        // rows, evenly spaced by their weights
    double least_precision;       // of a diagonal one, or else 0
    double untrusted;             // pairs, by estimate
    double own, to_score, to_x;   // factors of the results
  };

  const CompactJob& job;
  Recipe recipe;
  Index d, first_result, end, padded, vectors;
  Findings* findings;
  T* weights;       // over their largest, and 0 for the padding
  T* terms;         // [term][point], as in common/pair.h
  double* moments;  // [chunk of the coordinates][moment][point]
  double* totals;   // [vector]: of u
  // With a dense preconditioner: (padded, d) each, at unit bandwidth.
  double *centred, *whitened, *images;

  CompactPoints(const CompactJob& job_, Index chunks, Arena& arena)
      : job(job_),
        recipe(job),
        d(job.d),
        first_result(job.at ? round_up(job.n, kPanel) : 0),
        end(job.at ? first_result + job.m : job.n),
        padded(round_up(end, kPanel)),
        vectors(ceil_div(end, kLanes<T>)),
        findings(arena.take<Findings>(1)),
        weights(arena.take<T>(padded)),
        terms(arena.take<T>(3 * padded)),
        moments(arena.take<double>(chunks * kMoments * padded)),
        totals(arena.take<double>(vectors)) {
    for (double** rows : {&centred, &whitened, &images}) {
      *rows = arena.take<double>(job.metric == Metric::dense ? padded * d : 0);
    }
  }

  bool is_other(Index i) const { return job.at && i >= first_result; }
  const T* point(Index i) const {
    return is_other(i) ? as<const T>(job.at) + lesser(i - first_result, job.m - 1) * d
                       : as<const T>(job.x) + lesser(i, job.n - 1) * d;
  }
  double pairs() const { return double(job.n) * (job.at ? double(job.m) : double(job.n - 1) / 2); }
  Trust<T> trust() const { return trust_for<T>(job.profile, job.beta, double(d), false, 1); }

  // False for weights that are wrong, or so unequal that T could lose some.
  bool start(Index chunks) const {
    constexpr double kLeastWeight = 1e-290;  // beside which a denormal one counts for nothing
    *findings = {};
    std::fill_n(moments, chunks * kMoments * padded, 0);
    std::fill_n(totals, vectors, 0);
    std::fill_n(weights, padded, 0);
    std::fill(weights + first_result, weights + end, 1);
    const double* given = as<const double>(job.weights);
    const double largest = given ? *std::max_element(given, given + job.n) : 1;
    double total = job.n, pairs = total * (total - 1), squares = total;
    if (given) total = pairs = squares = 0;
    if (!given) std::fill_n(weights, job.n, 1);
    for (Index i = 0; given && i < job.n; ++i) {
      const double weight = given[i] / largest;
      if (!(weight == 0 || weight > 1e-9)) return false;
      weights[i] = T(weight);
      pairs += 2 * total * weight, total += weight, squares += weight * weight;
    }
    findings->largest_weight = largest;
    findings->mass = job.statistic == Statistic::u ? pairs : pairs + squares;
    for (int probe = 0; probe < kProbes; ++probe) findings->probes[probe] = probe * job.n / kProbes;
    if (given) find_probes([&](Index i) { return weights[i]; }, findings->probes);
    if (job.metric == Metric::diagonal) {
      const double* precision = as<const double>(job.precision);
      findings->least_precision = *std::min_element(precision, precision + d);
      if (findings->least_precision < 1e-30) return false;
    }
    // Among few pairs, one cancelling value can be the whole sum.
    return largest > kLeastWeight && (job.at || total >= 8) &&
           (!recipe.has_scores || trust().norm > 0);
  }

  template <class Mass>
  void find_probes(Mass mass, Index (&probes)[kProbes]) const {
    double total = 0, before = 0;
    for (Index i = 0; i < job.n; ++i) total += mass(i);
    for (Index probe = 0, i = 0; probe < kProbes; probes[probe++] = i) {
      while (i + 1 < job.n && before + mass(i) < (probe + 0.5) / kProbes * total)
        before += mass(i++);
    }
  }
};

}  // namespace stein::STEIN_TARGET
