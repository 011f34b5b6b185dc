// The Stein kernel of one pair, and its product form: u from a few dot products of per-point
// features, so that a tile of u is a few matrix products and an epilogue.
//
// At unit bandwidth, around the centre, a point has the whitened position w, the image
// p = precision x and the score s. Without a preconditioner w = p = x.
#pragma once

#include <cmath>

#include "common/profiles.h"

namespace stein::STEIN_TARGET {

// scores = s't, cross = (s - t)'m + d and metric = |m|^2, with m = precision (x - y).
template <class V>
STEIN_KERNEL_INLINE V stein_value(const Derivatives<V>& phi, V scores, V cross, V metric) {
  return phi.factor * (phi.value * scores + phi.slope * cross + phi.curvature * metric);
}

// When the product form keeps the accuracy promise. Its rounding errors grow with the squared
// norms of the two points, where those of direct differences grow with their distance.
template <class T>
struct Trust {
  T norm;   // the largest smaller norm, at r = 0
  T trace;  // 1 + d: the size that `cross` has even when the scores vanish

  // False if any pair of points with norms up to a and b can be trusted unseen.
  STEIN_INLINE bool suspects(T a, T b) const {
    return !(lesser(a, b) <= norm && a * b <= norm * trace * norm * trace);
  }
};

// `roughness` is the engine's rounding error relative to a chain of fused multiply-adds.
template <class T>
Trust<T> trust_for(Profile profile, double beta, double d, bool has_few_pairs, double roughness) {
  double sensitivity = 0;
  with_profile(profile, beta, [&](auto phi) { sensitivity = phi.sensitivity(); });
  // Engines sum in blocks, so the error of a dot product stops growing with d.
  const double rounding = roughness * (2 + std::sqrt(lesser(d, 256.0)) / 2);
  // The ratio of the promised tolerance to the unit roundoff, with a margin for three sigma.
  const double budget = sizeof(T) == 8 ? 2e5 : 48;
  // Among few pairs one cancelling value can be the whole sum; a steep power magnifies even the
  // rounding of 1 + r. Neither depends on the norms.
  const bool never = has_few_pairs || sensitivity > budget / 5;
  return {T(never ? -1 : budget / (rounding * (sensitivity + 1 / d))), T(1 + d)};
}

template <class T>
Trust<T> trust_for(const Problem& problem, double roughness) {
  const bool has_few_pairs = problem.owners.n * problem.sources.n <= 32 * 32;
  return trust_for<T>(problem.profile, problem.beta, double(problem.d), has_few_pairs, roughness);
}

// A layout lists a point's kProducts features, and its kTerms sums over the coordinates, which
// enter the formulas as (owner's term + source's term). Term 0 is always -|w|^2 / 2.
// `excess` is positive where a pair has to be computed from direct differences.

template <int kWhich, class V>
STEIN_KERNEL_INLINE V squared_distance(const V* products, const V* owner, const V* source) {
  return V(-2) * (products[kWhich] + (owner[kWhich] + source[kWhich]));
}

template <class Phi, class V, class T>
STEIN_KERNEL_INLINE V excess_in_distance(Phi phi, Trust<T> trust, const V* products, const V* owner,
                                         const V* source) {
  const V r = squared_distance<0>(products, owner, source);
  return V(-2) * Math<V>::max(owner[0], source[0]) - V(trust.norm) * phi.slack(r);
}

// RBF alone: u = exp(-r / 2) [(s - x)'(t - y) + x'y + a(x) + a(y)], a = x's - |x|^2 + d / 2.
struct GaussianLayout {
  static constexpr int kProducts = 2, kTerms = 2, kImageTerm = 0;
  static constexpr bool kPreconditioned = false, kWithRbf = true, kWithOthers = false;

  template <class V>
  STEIN_KERNEL_INLINE static void features(V w, V, V s, V* out) {
    out[0] = w;
    out[1] = s - w;
  }
  template <class V>
  STEIN_KERNEL_INLINE static void add_terms(V w, V, V s, V* terms) {
    terms[0] = terms[0] - V(0.5) * w * w;
    terms[1] = terms[1] + (w * (s - w) + V(0.5));
  }
  template <class V>
  STEIN_KERNEL_INLINE static V bracket(const V* products, const V* owner, const V* source) {
    return products[0] + (products[1] + (owner[1] + source[1]));
  }
  template <class V>
  STEIN_KERNEL_INLINE static V value(Rbf, const V* products, const V* owner, const V* source) {
    const V exponent = products[0] + (owner[0] + source[0]);
    return Math<V>::exp(exponent) * bracket(products, owner, source);
  }
  template <class V, class T>
  STEIN_KERNEL_INLINE static V excess(Rbf phi, Trust<T> trust, const V* products, const V* owner,
                                      const V* source) {
    return excess_in_distance(phi, trust, products, owner, source);
  }
};

// Any profile: the mixed products are s'q + p't = (p + s)'(q + t) - p'q - s't.
template <bool kWithPreconditioner>
struct GeneralLayout {
  static constexpr bool kPreconditioned = kWithPreconditioner;
  static constexpr bool kWithRbf = kPreconditioned, kWithOthers = true;
  static constexpr int kTerms = kPreconditioned ? 3 : 2, kProducts = kTerms + 1;
  static constexpr int kImageTerm = kPreconditioned ? 2 : 0, kScores = kTerms;

  template <class V>
  STEIN_KERNEL_INLINE static void features(V w, V p, V s, V* out) {
    out[kImageTerm] = p;
    out[0] = w;
    out[1] = p + s;
    out[kScores] = s;
  }
  template <class V>
  STEIN_KERNEL_INLINE static void add_terms(V w, V p, V s, V* terms) {
    terms[0] = terms[0] - V(0.5) * w * w;
    terms[1] = terms[1] + (p * s + V(0.5));
    if constexpr (kPreconditioned) terms[2] = terms[2] - V(0.5) * p * p;
  }
  template <class V>
  struct Parts {
    V r, metric, scores, cross;
  };
  template <class V>
  STEIN_KERNEL_INLINE static Parts<V> parts(const V* products, const V* owner, const V* source) {
    const V mixed = (products[1] - products[kImageTerm]) - products[kScores];
    return {squared_distance<0>(products, owner, source),
            squared_distance<kImageTerm>(products, owner, source), products[kScores],
            (owner[1] + source[1]) - mixed};
  }
  template <class Phi, class V>
  STEIN_KERNEL_INLINE static V value(Phi phi, const V* products, const V* owner, const V* source) {
    const auto [r, metric, scores, cross] = parts(products, owner, source);
    return stein_value(phi(r), scores, cross, metric);
  }
  template <class Phi, class V, class T>
  STEIN_KERNEL_INLINE static V excess(Phi phi, Trust<T> trust, const V* products, const V* owner,
                                      const V* source) {
    using M = Math<V>;
    const V r = squared_distance<0>(products, owner, source);
    const V in_r = excess_in_distance(phi, trust, products, owner, source);
    // `mixed` loses digits in proportion to |p| |q|, however far apart the points are.
    const V room = V(trust.norm / 2) * (V(trust.trace) + M::abs(products[kScores] * r));
    return M::max(in_r, owner[kImageTerm] * source[kImageTerm] - room * room);
  }
};

// The base kernel k in place of u.
struct BaseLayout {
  static constexpr int kProducts = 1, kTerms = 1, kImageTerm = 0;
  static constexpr bool kPreconditioned = false, kWithRbf = true, kWithOthers = true;

  template <class V>
  STEIN_KERNEL_INLINE static void features(V w, V, V, V* out) {
    out[0] = w;
  }
  template <class V>
  STEIN_KERNEL_INLINE static void add_terms(V w, V, V, V* terms) {
    terms[0] = terms[0] - V(0.5) * w * w;
  }
  template <class V>
  STEIN_KERNEL_INLINE static V value(Rbf, const V* products, const V* owner, const V* source) {
    return Math<V>::exp(products[0] + (owner[0] + source[0]));
  }
  template <class Phi, class V>
  STEIN_KERNEL_INLINE static V value(Phi phi, const V* products, const V* owner, const V* source) {
    const Derivatives<V> at = phi(squared_distance<0>(products, owner, source));
    return at.factor * at.value;
  }
  template <class Phi, class V, class T>
  STEIN_KERNEL_INLINE static V excess(Phi phi, Trust<T> trust, const V* products, const V* owner,
                                      const V* source) {
    return excess_in_distance(phi, trust, products, owner, source);
  }
};

// The norm by which Trust::suspects knows a point.
template <class Layout, class V>
STEIN_KERNEL_INLINE V norm_of(const V* terms) {
  return V(2) * Math<V>::max(-terms[0], -terms[Layout::kImageTerm]);
}

// Consumers that do not serve the base kernel leave out its code.
template <bool kWithBase = false, class Visitor>
auto with_layout(const Problem& problem, Visitor visit) {
  if constexpr (kWithBase) {
    if (problem.is_base) return visit(BaseLayout{});
  }
  if (problem.metric != Metric::identity) return visit(GeneralLayout<true>{});
  const bool is_gaussian = problem.profile == Profile::rbf && !problem.any_profile;
  return is_gaussian ? visit(GaussianLayout{}) : visit(GeneralLayout<false>{});
}

template <class Layout, class Visitor>
STEIN_KERNEL_INLINE void with_profile_of(const Problem& problem, Visitor visit) {
  with_profile<Layout::kWithRbf, Layout::kWithOthers>(problem.profile, problem.beta, visit);
}

}  // namespace stein::STEIN_TARGET
