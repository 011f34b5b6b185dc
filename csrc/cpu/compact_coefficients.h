// The compact routine's epilogue: a vector of owners' coefficients, in place of their products.
#pragma once

#include "cpu/compact_products.h"
#include "cpu/compact_trust.h"

namespace stein::STEIN_TARGET {

// Returns the sum of the pairs' weighted u. A pack's parts are consecutive sources. kPlain is for
// weights of 1, and pairs that need no judging.
template <class T, Goal kGoal, bool kPreconditioned, bool kPlain, class Phi>
__attribute__((noinline)) STEIN_FLATTEN double find_line(const PairLine<T>& given, Phi profile) {
  constexpr bool kGaussian = std::is_same_v<Phi, Rbf> && !kPreconditioned;
  constexpr bool kIsLight = kGaussian || kGoal == Goal::witness || kVectorBytes == 64;
  constexpr int kParts = lesser(kLanes<T>, kIsLight ? 4 : 2);
  using V = Pack<T, kParts>;
  using Layout = std::conditional_t<kGaussian, GaussianLayout, GeneralLayout<kPreconditioned>>;
  const PairLine<T> line = given;
  V own[Layout::kTerms], total(0);
  for (int f = 0; f < Layout::kTerms; ++f) {
    own[f] = V::of(load_as<T>(line.own + f * line.term_step));
  }
  for (Index j = 0; j < line.count; j += kParts) {
    const auto layer = [&](int f) {
      return reinterpret_cast<T*>(line.tile + f * line.layer_step + j);
    };
    const V weight = V::load(reinterpret_cast<const T*>(line.weights + j * line.weight_step));
    V other[Layout::kTerms], dots[Layout::kProducts];
    STEIN_UNROLL
    for (int f = 0; f < Layout::kTerms; ++f) {
      other[f] =
          V::generate([&](int i) { return line.others[f * line.term_step + j + i] - Vector<T>{}; });
    }
    dots[0] = V::load(layer(0));
    if constexpr (kGaussian) {
      const V exponent = dots[0] + (own[0] + other[0]);
      const V k = kPlain ? Math<V>::moderate_exp(exponent) : weight * Math<V>::exp(exponent);
      if constexpr (kGoal != Goal::value) k.store(layer(0));
      if constexpr (kGoal != Goal::witness) {
        dots[1] = V::load(layer(1));
        const V bracket = Layout::bracket(dots, own, other);
        total = total + k * bracket;
        if constexpr (kGoal == Goal::gradient) (k * bracket + k).store(layer(1));
      }
    } else if constexpr (kGoal == Goal::witness) {
      const Derivatives<V> phi = profile(squared_distance<0>(dots, own, other));
      (weight * phi.factor * phi.value).store(layer(0));
      (weight * phi.factor * phi.slope).store(layer(1));
    } else {
      dots[Layout::kScores] = V::load(layer(1));
      dots[1] = V::load(layer(2));
      if constexpr (kPreconditioned) dots[Layout::kImageTerm] = V::load(layer(3));
      const auto [r, metric, scores, cross] = Layout::parts(dots, own, other);
      if constexpr (kGoal == Goal::value) {
        total = total + weight * stein_value(profile(r), scores, cross, metric);
      } else {
        // Matern's twist is all but infinite at 0, so rounding must not leave a metric there.
        const V distance = Math<V>::max(r, V(0));
        const V bounded = kPreconditioned ? -Math<V>::max(-Math<V>::max(metric, V(0)),
                                                          -V::splat(line.trace) * distance)
                                          : distance;
        V c[5], scalars[] = {total, V(0), V(0)};
        Pullback<kPreconditioned, false>::coefficients(
            profile, {false, false, true, true}, 1, 0,
            PairSums<V>{distance, bounded, scores, cross, V(0)}, weight, c, scalars);
        total = scalars[0];
        c[0].store(layer(1));
        if constexpr (kGoal == Goal::scores) {
          c[1].store(layer(0));
        } else {
          (c[1] + V::splat(line.share) * c[0]).store(layer(0));
          (c[kPreconditioned ? 4 : 2] - V::splat(line.share) * c[0]).store(layer(2));
          if constexpr (kPreconditioned) c[2].store(layer(3));
        }
      }
    }
  }
  return kGoal == Goal::witness ? 0 : sum_of_lanes(total);
}

template <class T>
double find_line(const CompactJob& job, const PairLine<T>& line) {
  double total = 0;
  with_profile(job.profile, job.beta, [&](auto phi) {
    constexpr bool kGains = std::is_same_v<decltype(phi), Rbf>;  // from a form for plain pairs
    const auto find = [&](auto goal) {
      if constexpr (goal.value != Goal::witness) {
        if (job.metric != Metric::identity) return find_line<T, goal.value, true, false>(line, phi);
      }
      return line.weight_step ? find_line<T, goal.value, false, false>(line, phi)
                              : find_line<T, goal.value, false, kGains>(line, phi);
    };
    total = job.goal == Goal::witness  ? find(std::integral_constant<Goal, Goal::witness>{})
            : job.goal == Goal::value  ? find(std::integral_constant<Goal, Goal::value>{})
            : job.goal == Goal::scores ? find(std::integral_constant<Goal, Goal::scores>{})
                                       : find(std::integral_constant<Goal, Goal::gradient>{});
  });
  return total;
}

template <class T>
void store_distances(const CompactPoints<T>& points, const Lines<T>& tile, Index vector,
                     Range sources) {
  const Index n = points.end, first = vector * kLanes<T>, end = lesser(n, first + kLanes<T>);
  const T* norms = points.terms;
  const Vector<T> own = load_as<T>(norms + first), *products = tile.at(0, vector, sources.begin);
  for (Index j = sources.begin; j < lesser(sources.end, end - 1); ++j) {
    const Vector<T> squares = T(-2) * (*products++ + (own + norms[j]));
    T* out = as<T>(points.job.out) + j * (2 * n - j - 1) / 2;
    if (j < first) store_some<T>(out + (first - j - 1), squares, end - first);
    for (Index i = j + 1; j >= first && i < end; ++i) out[i - j - 1] = squares[i - first];
  }
}

// For at most kPassSources, of which it takes those up to the vector's last point. In a spread
// sample it fills `untrusted`, from the first source.
template <class T>
void find_coefficients(const CompactPoints<T>& points, const Lines<T>& tile, Index vector,
                       Range sources, LaneBits* untrusted) {
  constexpr int kSide = kLanes<T>;
  const CompactJob& job = points.job;
  if (job.goal == Goal::distances) return store_distances(points, tile, vector, sources);
  const Index first = vector * kSide;
  const bool is_spread = points.findings->is_spread;
  const Vector<T> own = load_as<T>(points.weights + first);
  const auto find = [&](Index begin, Index end, bool is_plain, double times) {
    if (begin >= end) return;
    const bool is_judged =
        is_spread && (has_far(points, {first, first + kSide}) || has_far(points, {begin, end}));
    is_plain &= !is_judged;
    if (is_spread) std::fill_n(untrusted + (begin - sources.begin), end - begin, 0);
    Vector<T> weights[kPassSources];
    const PairLine<T> line{tile.at(0, vector, begin),
                           tile.layer_step,
                           end - begin,
                           points.terms + first,
                           points.terms + begin,
                           points.padded,
                           weights,
                           !is_plain,
                           T(points.recipe.shares_a_product(is_spread)),
                           T(points.d)};
    for (int j = 0; is_plain && j < 4; ++j) weights[j] = own;
    for (Index j = begin; !is_plain && j < end; ++j) weights[j - begin] = own * points.weights[j];
    for (int e = 0; begin == first && e < kSide; ++e) weights[e][e] = 0;
    if (is_judged) judge_line(points, line, weights, untrusted + (begin - sources.begin));
    points.totals[vector] += times * find_line(job, line);
  };
  const Index before = lesser(round_up(sources.end, kSide), first);
  find(sources.begin, before, !job.weights && before <= job.n && first + kSide <= points.end, 2);
  if (sources.begin <= first && first < sources.end) find(first, first + kSide, false, 1);
}

}  // namespace stein::STEIN_TARGET
