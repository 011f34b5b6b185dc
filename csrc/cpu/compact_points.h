// A compact problem's points: their weights, their features in the vector lanes, and whether
// products can be trusted on them.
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

// The witness's other points, if any, follow the sample's own, from a whole panel on.
template <class T>
struct CompactPoints {
  using V = Pack<T, 1>;
  static constexpr Index kPanel = greater(kLanes<T>, kBlockRows);
  static constexpr int kMoments = 4;  // |w|^2, p'(the second feature), |p|^2 and |s|^2

  static constexpr int kProbes = 9;

  struct Findings {
    bool is_spread;               // so that some pairs have to be judged
    T reach;                      // the norm within which none has, or 0
    double largest_weight, mass;  // the mass is the sum of the pairs' relative weights
    Index probes[kProbes];        // rows, evenly spaced by their weights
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
  Trust<T> trust() const { return trust_for<T>(job.profile, job.beta, double(d), false, 1); }

  // False for weights that are wrong, or so unequal that T could lose some.
  bool start(Index chunks) const {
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
      const double* whitener = as<const double>(job.whitener);
      if (*std::min_element(whitener, whitener + d) < 1e-15) return false;
    }
    // Among few pairs, one cancelling value can be the whole sum.
    return largest > kLeastWeight && (job.at || total >= 4) &&
           (!recipe.has_scores || trust().norm > 0);
  }

  // Among the points, and unmoved by a wild one: the median of three means of the probes.
  // It writes whole vectors.
  void find_centre(Range columns, T* centre) const {
    const auto least = [](V a, V b) { return -Math<V>::max(-a, -b); };
    const T* points[kProbes];
    for (int i = 0; i < kProbes; ++i) points[i] = point(findings->probes[i]);
    for (Index k = columns.begin; k < columns.end; k += V::kSize, centre += V::kSize) {
      V sums[3] = {V(0), V(0), V(0)};
      STEIN_UNROLL
      for (int i = 0; i < kProbes; ++i) sums[i % 3].part[0] += load_as<T>(points[i] + k, d - k);
      const V middle = least(Math<V>::max(sums[0], sums[1]), sums[2]);
      (Math<V>::max(least(sums[0], sums[1]), middle) * V(1.0 / 3)).store(centre);
    }
  }

  // The features of one vector of points. One more entry follows the columns, with which gathering
  // a feature gives the sum of the coefficients of p. Adds to the moments, unless they are null.
  void fill(Index vector, Range columns, const T* centre, const Lines<T>& lines,
            double* sums) const {
    const Index first = vector * V::kSize;
    for (Index begin = columns.begin; begin < columns.end; begin += kPiece) {
      const Range piece{begin, lesser(begin + kPiece, columns.end)};
      Piece given;
      if (job.metric == Metric::dense) {
        Matrix<double>{whitened, padded, d}.to_lanes<T>(first, piece, given.x);
        Matrix<double>{images, padded, d}.to_lanes<T>(first, piece, given.image);
      } else if (is_other(first)) {
        Matrix<T>{as<T>(job.at), job.m, d}.template to_lanes<T>(first - first_result, piece,
                                                                given.x);
      } else {
        Matrix<T>{as<T>(job.x), job.n, d}.template to_lanes<T>(first, piece, given.x);
      }
      if (recipe.has_scores && !is_other(first)) {
        Matrix<T>{as<T>(job.score), job.n, d}.template to_lanes<T>(first, piece, given.score);
      } else {
        std::fill_n(given.score, piece.end - begin, Vector<T>{});
      }
      with_count<3>(1 + int(job.metric), [&](auto metric) {
        fill_piece<Metric(metric.value - 1)>(given, vector, piece, centre + (begin - columns.begin),
                                             lines, sums);
      });
    }
    for (int f = 0; f < recipe.features; ++f) {
      *lines.at(f, vector, columns.end) = V(f != 1 ? 1 : recipe.is_gaussian ? -1 : 0).part[0];
    }
  }

  // Finds the terms. False if anything is not finite, or if a preconditioned sample is spread.
  bool judge(Index chunks) const {
    for (Index chunk = 1; chunk < chunks; ++chunk) {
      for (Index e = 0; e < kMoments * padded; ++e)
        moments[e] += moments[chunk * kMoments * padded + e];
    }
    // A gradient is (sum of R) p - R P, whose error grows with |p| and not with the pairs'
    // distances. So only if most points are within the kernel's reach of each other do those
    // need no judging. Since |p|^2 <= d |w|^2, the images then pass their own test too.
    using Wide = Pack<double, 1>;
    constexpr double kMostNorm = 8, kMostSquare = 1e30;
    Wide total(0), mass(0), squares(0), excess(-1);
    const Wide trusted(lesser<double>(trust().norm, kMostNorm));
    for (Index i = 0; i < padded; i += Wide::kSize) {
      const auto moment = [&](int which) { return Wide::load(moments + which * padded + i); };
      const Wide weight = Wide::of(load_as<double>(weights + i));
      store_as(terms + i, Wide(-0.5) * moment(0));
      store_as(terms + padded + i, moment(1) + Wide(0.5 * double(d)));
      store_as(terms + 2 * padded + i, Wide(-0.5) * moment(2));
      total = total - weight * Math<Wide>::max(-moment(0), Wide(-kMostNorm)), mass = mass + weight;
      squares = squares + moment(0) + moment(3);
      excess = Math<Wide>::max(excess, moment(0) - trusted);
    }
    if (!recipe.has_scores) return true;  // the caller bounds the errors of distances
    // Among points that all but coincide, (sum of B) s - B S cancels.
    if (recipe.sums > 1 && sum_of_lanes(total) < kLeastMeanNorm * sum_of_lanes(mass)) return false;
    const bool is_scattered =
        (recipe.sums && sum_of_lanes(total) > kMostMeanNorm * sum_of_lanes(mass)) ||
        (recipe.sums > 1 && pulls_from_a_clump());
    findings->is_spread = is_scattered || any_positive(excess);
    findings->reach = T(is_scattered ? 0 : trusted.part[0][0]);
    if (findings->is_spread && recipe.sums) {
      std::fill_n(as<T>(job.out), lesser(recipe.sums, 2) * (end - first_result) * d, 0);
    }
    return sum_of_lanes(squares) < kMostSquare &&
           !(findings->is_spread && recipe.is_preconditioned);
  }

  // Among the points, which begin and end at whole vectors.
  bool has_far(Range among) const {
    V largest(0);
    for (Index i = among.begin; i < among.end; i += V::kSize)
      largest = Math<V>::max(largest, -V::load(terms + i));
    return !findings->reach || any_positive(V(2) * largest - V::splat(findings->reach));
  }

  Index count_far() const {
    const double far =
        findings->reach ? findings->reach : lesser<double>(trust().norm, kMostMeanNorm);
    return std::count_if(terms, terms + end, [&](T term) { return -2 * term > far; });
  }

 private:
  static constexpr double kMostMeanNorm = 1.5, kLeastMeanNorm = sizeof(T) == 4 ? 1e-3 : 0;
  static constexpr double kLeastWeight = 1e-290;  // beside which a denormal one counts for nothing
  static constexpr Index kPiece = 64, kRun = 16;  // coordinates: in L1; and summed in T

  struct Piece {
    Vector<T> x[kPiece], image[kPiece], score[kPiece];
  };

  template <class Mass>
  void find_probes(Mass mass, Index (&probes)[kProbes]) const {
    double total = 0, before = 0;
    for (Index i = 0; i < job.n; ++i) total += mass(i);
    for (Index probe = 0, i = 0; probe < kProbes; probes[probe++] = i) {
      while (i + 1 < job.n && before + mass(i) < (probe + 0.5) / kProbes * total)
        before += mass(i++);
    }
  }

  // R grows with both scores. So the rows with the largest must not all lie close together, and
  // away from the centre. Scores of like sizes leave that to the centre's own probes.
  bool pulls_from_a_clump() const {
    constexpr double kUnequal = 64, kMostCancellation = sizeof(T) == 4 ? 8 : 1000;
    const double* squares = moments + 3 * padded;
    const auto [least, most] = std::minmax_element(squares, squares + job.n);
    if (*most + d < kUnequal * (*least + d)) return false;
    Index probes[kProbes];
    find_probes([&](Index i) { return weights[i] * std::sqrt(squares[i] + d); }, probes);
    int close = 0;
    for (int probe = 0; probe < kProbes; ++probe) {
      const Index i = probes[probe], j = probes[(probe + 1) % kProbes];
      const T *x = point(i), *y = point(j);
      double r = 0;
      for (Index k = 0; k < d; ++k) {
        const double scale = job.metric == Metric::diagonal ? as<const double>(job.whitener)[k] : 1;
        const double gap = job.metric == Metric::dense ? whitened[i * d + k] - whitened[j * d + k]
                                                       : (double(x[k]) - y[k]) * scale / job.length;
        r += gap * gap;
      }
      close += moments[i] > kMostCancellation * kMostCancellation * r;
    }
    return close >= kProbes - 2;  // a stray probe parts two neighbours
  }

  // One form serves with moments and without: a compiler could round two differently.
  template <Metric kMetric>
  __attribute__((noinline)) STEIN_FLATTEN void fill_piece(const Piece& given, Index vector,
                                                          Range piece, const T* centre,
                                                          const Lines<T>& lines,
                                                          double* sums) const {
    const auto line = [&](int feature) { return lines.at(feature, vector, piece.begin); };
    // A feature that is left out goes to the first, and is then overwritten.
    Vector<T>*first = line(0), *second = line(recipe.has_scores),
    *mixed = line(2 * recipe.has_mixed), *image = line(recipe.image);
    const double* whitener = as<const double>(job.whitener);
    const T inverse = T(1 / job.length), length = T(job.length),
            drift = recipe.is_gaussian ? -1 : 0;
    for (Index run = 0, count = piece.end - piece.begin; run < count; run += kRun) {
      Vector<T> parts[kMoments] = {};
      for (Index k = run, last = lesser(run + kRun, count); k < last; ++k) {
        Vector<T> w = kMetric == Metric::dense ? given.x[k] : (given.x[k] - centre[k]) * inverse;
        Vector<T> p = kMetric == Metric::dense ? given.image[k] : w;
        if constexpr (kMetric == Metric::diagonal) {
          w *= T(whitener[piece.begin + k]);
          p = w * T(whitener[piece.begin + k]);
        }
        const Vector<T> s = given.score[k] * length, z = s + drift * p;
        second[k] = z, mixed[k] = p + s;
        if constexpr (kMetric != Metric::identity) image[k] = p, parts[2] += p * p;
        first[k] = w;
        parts[0] += w * w, parts[1] += p * z, parts[3] += s * s;
      }
      STEIN_UNROLL
      for (int moment = 0; moment < kMoments; ++moment) {
        if (!sums || (moment == 2 && kMetric == Metric::identity)) continue;
        double* sum = sums + moment * padded + vector * V::kSize;
        (Widened<T, 1>::load(sum) + widen(V::of(parts[moment]))).store(sum);
      }
    }
  }
};

}  // namespace stein::STEIN_TARGET
