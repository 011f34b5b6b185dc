// A compact problem's features, with its points in the vector lanes, and their moments.
#pragma once

#include "cpu/compact_points.h"

namespace stein::STEIN_TARGET {

// Among the points, and unmoved by a wild one: the median of three means of the probes.
// It writes whole vectors.
template <class T>
void find_centre(const CompactPoints<T>& points, Range columns, T* centre) {
  using V = Pack<T, 1>;
  const auto least = [](V a, V b) { return -Math<V>::max(-a, -b); };
  const T* probes[kProbes];
  for (int i = 0; i < kProbes; ++i) probes[i] = points.point(points.findings->probes[i]);
  for (Index k = columns.begin, d = points.d; k < columns.end; k += V::kSize, centre += V::kSize) {
    V sums[3] = {V(0), V(0), V(0)};
    STEIN_UNROLL
    for (int i = 0; i < kProbes; ++i) sums[i % 3].part[0] += load_as<T>(probes[i] + k, d - k);
    const V middle = least(Math<V>::max(sums[0], sums[1]), sums[2]);
    (Math<V>::max(least(sums[0], sums[1]), middle) * V(1.0 / 3)).store(centre);
  }
}

// Some coordinates of a vector of points, which stay in L1.
template <class T>
struct Piece {
  static constexpr Index kSize = 64;
  Vector<T> x[kSize], image[kSize], score[kSize];
};

// One form serves with moments and without: a compiler could round two differently.
template <Metric kMetric, class T>
__attribute__((noinline)) STEIN_FLATTEN void fill_piece(const CompactPoints<T>& points,
                                                        const Piece<T>& given, Index vector,
                                                        Range piece, const T* centre,
                                                        const Lines<T>& lines, double* sums) {
  using V = Pack<T, 1>;
  constexpr Index kRun = 16;  // coordinates that are summed in T
  const CompactJob& job = points.job;
  const Recipe& recipe = points.recipe;
  const auto line = [&](int feature) { return lines.at(feature, vector, piece.begin); };
  const bool has_mixed = recipe.has_mixed;
  // Scores that are left out go to the first feature, and are then overwritten.
  Vector<T>*first = line(0), *second = line(recipe.has_scores), *mixed = line(2 * has_mixed),
  *image = line(recipe.image);
  const double* whitener = as<const double>(job.whitener);
  const T inverse = T(1 / job.length), length = T(job.length), drift = recipe.is_gaussian ? -1 : 0;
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
      second[k] = z;
      if (has_mixed) mixed[k] = p + s;
      if constexpr (kMetric != Metric::identity) image[k] = p, parts[2] += p * p;
      first[k] = w;
      parts[0] += w * w, parts[1] += p * z, parts[3] += s * s;
    }
    STEIN_UNROLL
    for (int moment = 0; moment < kMoments; ++moment) {
      if (!sums || (moment == 2 && kMetric == Metric::identity)) continue;
      double* sum = sums + moment * points.padded + vector * V::kSize;
      (Widened<T, 1>::load(sum) + widen(V::of(parts[moment]))).store(sum);
    }
  }
}

// The features of one vector of points. One more entry follows the columns, with which gathering
// a feature gives the sum of the coefficients of p. Adds to the moments, unless they are null.
template <class T>
void fill_features(const CompactPoints<T>& points, Index vector, Range columns, const T* centre,
                   const Lines<T>& lines, double* sums) {
  using V = Pack<T, 1>;
  const CompactJob& job = points.job;
  const Recipe& recipe = points.recipe;
  const Index first = vector * V::kSize, d = points.d;
  for (Index begin = columns.begin; begin < columns.end; begin += Piece<T>::kSize) {
    const Range piece{begin, lesser(begin + Piece<T>::kSize, columns.end)};
    Piece<T> given;
    if (job.metric == Metric::dense) {
      Matrix<double>{points.whitened, points.padded, d}.to_lanes<T>(first, piece, given.x);
      Matrix<double>{points.images, points.padded, d}.to_lanes<T>(first, piece, given.image);
    } else if (points.is_other(first)) {
      Matrix<T>{as<T>(job.at), job.m, d}.template to_lanes<T>(first - points.first_result, piece,
                                                              given.x);
    } else {
      Matrix<T>{as<T>(job.x), job.n, d}.template to_lanes<T>(first, piece, given.x);
    }
    if (recipe.has_scores && !points.is_other(first)) {
      Matrix<T>{as<T>(job.score), job.n, d}.template to_lanes<T>(first, piece, given.score);
    } else {
      std::fill_n(given.score, piece.end - begin, Vector<T>{});
    }
    with_metric(job.metric, [&](auto metric) {
      fill_piece<metric.value>(points, given, vector, piece, centre + (begin - columns.begin),
                               lines, sums);
    });
  }
  for (int f = 0; f < recipe.features; ++f) {
    *lines.at(f, vector, columns.end) = V(f != 1 ? 1 : recipe.is_gaussian ? -1 : 0).part[0];
  }
}

}  // namespace stein::STEIN_TARGET
