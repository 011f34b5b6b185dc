// A float64 copy of the points as given, and the safe path on it: pair sums from direct
// differences, which lose nothing however far from the centre the pair lies.
#pragma once

#include <type_traits>

#include "common/pair.h"

namespace stein::STEIN_TARGET {

// Panels of kExactPanel points, stored as [panel][coordinate][field][point].
constexpr int kExactPanel = 16;

// The last three exist with a preconditioner only. The image, precision (x - centre), is a sum of
// two doubles: differences of images then keep their digits, at O(d) a pair instead of O(d^2).
enum Field { kPosition, kScore, kWhitened, kImageHigh, kImageLow };

template <bool kPreconditioned>
struct ExactPoints {
  static constexpr int kStep = (kPreconditioned ? 5 : 2) * kExactPanel;  // per coordinate

  double* data;
  Index d;

  STEIN_INLINE static Index doubles(Index padded_n, Index d) {
    return padded_n / kExactPanel * d * kStep;
  }
  STEIN_INLINE double* point(Index i) const {
    return data + i / kExactPanel * d * kStep + i % kExactPanel;
  }
  template <class V>
  STEIN_KERNEL_INLINE static V load(const double* point, Index k, Field field) {
    return Math<V>::load(point + k * kStep + field * kExactPanel);
  }
  template <class V>
  STEIN_KERNEL_INLINE static void store(double* point, Index k, Field field, V value) {
    Math<V>::store(point + k * kStep + field * kExactPanel, value);
  }
};

// Coordinate k of the centre: the median of a few evenly spaced owners, which a burn-in does not
// move. Counting ranks needs no branches.
template <class T>
STEIN_KERNEL_INLINE void find_centre(const Problem& problem, Index item, Index k) {
  constexpr int kMost = 32;
  const Index n = problem.owners.n, d = problem.d;
  const int count = int(lesser<Index>(n, kMost));
  const T* first = as<const T>(problem.owners.x) + item * n * d + k;
  const Index step = n / count * d;
  T values[kMost], median = -INFINITY;
  for (int i = 0; i < kMost; ++i) values[i] = i < count ? first[i * step] : INFINITY;
  for (int i = 0; i < kMost; ++i) {
    int rank = 0;
    for (int j = 0; j < kMost; ++j) rank += values[j] < values[i];
    median = greater<T>(median, 2 * rank < count ? values[i] : -INFINITY);
  }
  as<T>(problem.centre)[item * d + k] = median;
}

// A GPU's threads share a point: each takes every step-th coordinate.
struct Share {
  Index first = 0, step = 1;
};

// Copies point i, and returns its |s|^2. Padding sits at the centre, where it upsets no norm.
template <class T, bool kPreconditioned>
STEIN_KERNEL_INLINE double copy_point(const Problem& problem, const Points& points, Index item,
                                      Index i, ExactPoints<kPreconditioned> exact,
                                      Share share = {}) {
  const Index d = problem.d, row = item * points.n + i;
  const bool real = i < points.n;
  const T* x = real ? as<const T>(points.x) + row * d : as<const T>(problem.centre) + item * d;
  const double length = length_of(problem, item);
  double* point = exact.point(i);
  double squared_score = 0;
  for (Index k = share.first; k < d; k += share.step) {
    const double s = real ? as<const T>(points.score)[row * d + k] * length : 0.0;
    point[k * exact.kStep + kPosition * kExactPanel] = x[k];
    point[k * exact.kStep + kScore * kExactPanel] = s;
    squared_score += s * s;
  }
  return squared_score;
}

// u(x, x).
template <class V>
STEIN_KERNEL_INLINE V diagonal_value(const Problem& problem, Index item, V squared_score) {
  V value;
  with_profile(problem.profile, problem.beta, [&](auto phi) {
    value =
        problem.is_base ? V(1) : stein_value(phi(V(0)), squared_score, V(double(problem.d)), V(0));
  });
  return V(amplitude_of(problem, item)) * value;
}

// a + b = sum + error, exactly.
template <class V>
STEIN_KERNEL_INLINE V sum_error(V a, V b, V sum) {
  const V from_b = sum - a;
  return (a - (sum - from_b)) + (b - from_b);
}

// Fills the preconditioner's fields of the lanes at `point`. Products of two high halves are
// exact, so this holds whether or not the compiler fuses them.
template <class V, class T>
STEIN_KERNEL_INLINE void precondition(const Problem& problem, const T* centre, double* point,
                                      Share share = {}) {
  using Exact = ExactPoints<true>;
  const Index d = problem.d;
  const bool dense = problem.metric == Metric::dense;
  for (Index a = share.first; a < d; a += share.step) {
    V whitened(0), high(0), low(0);
    for (Index b = dense ? 0 : a; b < (dense ? d : a + 1); ++b) {
      const Index entry = dense ? a * d + b : a;
      const V x = Exact::load<V>(point, b, kPosition), shift(-double(centre[b]));
      const V centred = x + shift, x_high = Math<V>::template leading_bits<26>(centred);
      const V x_low = (centred - x_high) + sum_error(x, shift, centred);
      const V factor(as<const double>(problem.precision)[entry]);
      const V factor_high = Math<V>::template leading_bits<26>(factor);
      const V product = factor_high * x_high, sum = high + product;
      low =
          low + (sum_error(high, product, sum) + factor * x_low + (factor - factor_high) * x_high);
      high = sum;
      whitened = whitened + V(as<const double>(problem.whitener)[entry]) * centred;
    }
    const V image = high + low;
    Exact::store(point, a, kWhitened, whitened);
    Exact::store(point, a, kImageHigh, image);
    Exact::store(point, a, kImageLow, sum_error(high, low, image));
  }
}

// Coordinate k of the w, p and s from which a layout makes its features and terms.
template <class V>
struct Coordinate {
  V w, p, s;
};

template <class V, bool kPreconditioned>
STEIN_KERNEL_INLINE Coordinate<V> unit_coordinate(const double* point, Index k, double centre,
                                                  double inverse_length) {
  using Exact = ExactPoints<kPreconditioned>;
  const V s = Exact::template load<V>(point, k, kScore), scale(inverse_length);
  if constexpr (kPreconditioned) {
    return {Exact::template load<V>(point, k, kWhitened) * scale,
            Exact::template load<V>(point, k, kImageHigh) * scale, s};
  } else {
    const V w = (Exact::template load<V>(point, k, kPosition) - V(centre)) * scale;
    return {w, w, s};
  }
}

// With m = precision (owner - source), at unit bandwidth.
template <class V>
struct PairSums {
  V r, metric, scores, owner_drift, source_drift;  // drift: that point's score times m
};

// One coordinate of a point. Its image is high + low.
template <class V>
struct Fields {
  V position, score, high, low;
};

template <bool kPreconditioned, class V>
STEIN_KERNEL_INLINE V image_difference(const Fields<V>& owner, const Fields<V>& source) {
  return kPreconditioned ? (owner.high - source.high) + (owner.low - source.low)
                         : owner.position - source.position;
}

// Where only the drifts' difference matters, kOneDrift puts it in owner_drift and saves a product.
template <bool kPreconditioned, bool kOneDrift = false, class V>
STEIN_KERNEL_INLINE void add_difference(PairSums<V>& sum, V gap, V m, V owner_score,
                                        V source_score) {
  if constexpr (kPreconditioned) sum.metric = sum.metric + m * m;
  sum.r = sum.r + gap * m;
  sum.scores = sum.scores + owner_score * source_score;
  if constexpr (kOneDrift) {
    sum.owner_drift = sum.owner_drift + (owner_score - source_score) * m;
  } else {
    sum.owner_drift = sum.owner_drift + owner_score * m;
    sum.source_drift = sum.source_drift + source_score * m;
  }
}

template <bool kPreconditioned, bool kOneDrift = false, class V>
STEIN_KERNEL_INLINE void add_coordinate(PairSums<V>& sum, const Fields<V>& owner,
                                        const Fields<V>& source) {
  add_difference<kPreconditioned, kOneDrift>(sum, owner.position - source.position,
                                             image_difference<kPreconditioned>(owner, source),
                                             owner.score, source.score);
}

// Brings sums of differences to unit bandwidth.
template <bool kPreconditioned, class V>
STEIN_KERNEL_INLINE void scale_sums(PairSums<V>& sum, double inverse_length) {
  const V scale(inverse_length), squared_scale(inverse_length * inverse_length);
  sum.r = sum.r * squared_scale;
  sum.metric = kPreconditioned ? sum.metric * squared_scale : sum.r;
  sum.owner_drift = sum.owner_drift * scale;
  sum.source_drift = sum.source_drift * scale;
}

// Pairs kOwners loads of V's lanes, `owner_gap` points apart, with kSources consecutive sources.
template <bool kPreconditioned, class V, int kOwners, int kSources>
STEIN_KERNEL_INLINE void direct_sums(const double* owners, int owner_gap, const double* sources,
                                     Index d, double inverse_length,
                                     PairSums<V> (&sums)[kOwners][kSources]) {
  using Exact = ExactPoints<kPreconditioned>;
  STEIN_UNROLL
  for (int e = 0; e < kOwners * kSources; ++e) {
    sums[e / kSources][e % kSources] = {V(0), V(0), V(0), V(0), V(0)};
  }
  for (Index k = 0; k < d; ++k) {
    STEIN_UNROLL
    for (int e = 0; e < kOwners * kSources; ++e) {
      const int i = e / kSources, j = e % kSources;
      const auto owner = [&](Field f) {
        return Exact::template load<V>(owners + i * owner_gap, k, f);
      };
      const auto source = [&](Field f) {
        return V(sources[k * Exact::kStep + f * kExactPanel + j]);
      };
      const auto fields = [](auto load) -> Fields<V> {
        return {load(kPosition), load(kScore), load(kPreconditioned ? kImageHigh : kPosition),
                load(kPreconditioned ? kImageLow : kPosition)};
      };
      add_coordinate<kPreconditioned>(sums[i][j], fields(owner), fields(source));
    }
  }
  STEIN_UNROLL
  for (int e = 0; e < kOwners * kSources; ++e) {
    scale_sums<kPreconditioned>(sums[e / kSources][e % kSources], inverse_length);
  }
}

template <class V>
STEIN_KERNEL_INLINE V direct_value(const Derivatives<V>& phi, const PairSums<V>& sums, Index d) {
  const V cross = (sums.owner_drift - sums.source_drift) + V(double(d));
  return stein_value(phi, sums.scores, cross, sums.metric);
}

// The safe path's counterpart of Layout::value.
template <class Layout, class V>
STEIN_KERNEL_INLINE V safe_value(const Derivatives<V>& phi, const PairSums<V>& sums, Index d) {
  return std::is_same_v<Layout, BaseLayout> ? phi.factor * phi.value : direct_value(phi, sums, d);
}

// k, s't k, s'grad_y k, t'grad_x k and the trace, for the source x and the owner y.
constexpr int kSteinTerms = 5;

template <class V>
STEIN_KERNEL_INLINE void direct_terms(const Derivatives<V>& phi, const PairSums<V>& sums, Index d,
                                      double gain, double amplitude, V (&terms)[kSteinTerms]) {
  const V factor = V(amplitude) * phi.factor;
  terms[0] = V(gain) * phi.factor * phi.value;
  terms[1] = factor * phi.value * sums.scores;
  terms[2] = -(factor * phi.slope * sums.source_drift);
  terms[3] = factor * phi.slope * sums.owner_drift;
  terms[4] = factor * (phi.slope * V(double(d)) + phi.curvature * sums.metric);
}

}  // namespace stein::STEIN_TARGET
