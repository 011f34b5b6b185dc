// The witness and the gradients as matrix products, in the manner of FlashAttention's backward
// pass. A tile's coefficients come from the products of its layout, and then multiply the sources'
// features. With the pairs' A = phi, B = -2 phi' and R, and the sources' rows P and S,
//
//   du/ds = A S - B P + (B 1) p                 which is also the witness
//   du/dx = (R 1) p - R P + (B 1) s - B S
//
// A form has kCoefficients for each pair. Coefficient c multiplies the feature feature_of(c), and
// adds to the sum vector_of(c). Each owner also keeps kTotals plain sums. From these, `vectors` and
// `scalars` give the rows that common/pullback.h lists.
#pragma once

#include "common/pullback.h"

namespace stein::STEIN_TARGET {

// Any profile and preconditioner: Pullback's own coefficients, with m = p - q taken apart.
template <bool kPreconditioned, bool kWitnessOnly>
struct GeneralForm {
  using Layout = GeneralLayout<kPreconditioned>;
  using Pull = Pullback<kPreconditioned, kWitnessOnly>;
  static constexpr int kCoefficients = Pull::kCoefficients, kVectors = Pull::kVectors;
  static constexpr int kTotals = kVectors + Pull::kScalars;
  static constexpr bool kWithOthers = true;

  STEIN_INLINE static constexpr bool uses(int product) {
    return !kWitnessOnly || product == 0 || product == Layout::kImageTerm;
  }
  STEIN_INLINE static constexpr int feature_of(int c) {
    return c % 2 ? Layout::kScores : Layout::kImageTerm;
  }
  STEIN_INLINE static constexpr int vector_of(int c) { return Pull::vector_of(c); }
  // The one coefficient of each sum that multiplies positions.
  STEIN_INLINE static constexpr int of_positions(int vector) { return 2 * vector; }

  template <class Phi, class V>
  STEIN_KERNEL_INLINE static void coefficients(Phi phi, const V* products, const V* owner,
                                               const V* source, V weight, V* out, V* totals) {
    const auto [r, metric, scores, cross] = Layout::parts(products, owner, source);
    const PairSums<V> sums{r, metric, scores, cross, V(0)};
    Pull::coefficients(phi, {false, false, true, true}, 1, 0, sums, weight, out, totals + kVectors);
    STEIN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[v] = totals[v] + out[2 * v];
      out[2 * v] = -out[2 * v];
    }
  }
  template <class V>
  STEIN_KERNEL_INLINE static void vectors(V p, const V* sums, const V* totals, V* out) {
    STEIN_UNROLL
    for (int v = 0; v < kVectors; ++v) out[v] = sums[v] + totals[v] * p;
  }
  template <class V>
  STEIN_KERNEL_INLINE static V scalar(int which, const V* totals) {
    return totals[kVectors + which];
  }
};

// For RBF, A = B = k and R = -(u + 2 k), so k (S - P) and (u + k) P serve. It has no h du/dh.
template <bool kWitnessOnly>
struct GaussianForm {
  using Layout = GaussianLayout;
  using Pull = Pullback<false, kWitnessOnly>;
  static constexpr int kVectors = Pull::kVectors, kCoefficients = kVectors, kTotals = kVectors;
  static constexpr bool kWithOthers = false;

  STEIN_INLINE static constexpr bool uses(int product) { return product < kVectors; }
  STEIN_INLINE static constexpr int feature_of(int c) { return 1 - c; }
  STEIN_INLINE static constexpr int vector_of(int c) { return c; }
  STEIN_INLINE static constexpr int of_positions(int vector) { return vector; }

  // The totals are those of k and u.
  template <class V>
  STEIN_KERNEL_INLINE static void coefficients(Rbf, const V* products, const V* owner,
                                               const V* source, V weight, V* out, V* totals) {
    out[0] = weight * Math<V>::exp(products[0] + (owner[0] + source[0]));
    totals[0] = totals[0] + out[0];
    if constexpr (!kWitnessOnly) {
      const V bracket = Layout::bracket(products, owner, source);
      totals[1] = totals[1] + out[0] * bracket;
      out[1] = out[0] * bracket + out[0];
    }
  }
  template <class V>
  STEIN_KERNEL_INLINE static void vectors(V p, const V* sums, const V* totals, V* out) {
    out[0] = sums[0] + totals[0] * p;
    if constexpr (!kWitnessOnly) out[1] = (sums[1] - (totals[1] + totals[0]) * p) - out[0];
  }
  template <class V>
  STEIN_KERNEL_INLINE static V scalar(int which, const V* totals) {
    return which == 1 ? V(0) : totals[which == 0 ? kTotals - 1 : 0];
  }
};

// A tile goes back to direct differences if a pair's coefficients cannot be trusted, or if
// (c 1) p - c P cancels: its error grows with |p|, where that of c m grows with |m|.
template <class Form, class T>
struct TileTrust {
  using Layout = typename Form::Layout;
  // How many times |m| the owners' |p| may be, on the tile's weighted average.
  static constexpr double kMostCancellation = sizeof(T) == 8 ? 1000 : 4;

  // Positive for a pair that cannot be trusted.
  template <class Phi, class V>
  STEIN_KERNEL_INLINE static V excess(Phi phi, Trust<T> trust, const V* products, const V* owner,
                                      const V* source) {
    if constexpr (Form::Pull::kScalars == 0) {
      return excess_in_distance(phi, trust, products, owner, source);
    } else {
      return Layout::excess(phi, trust, products, owner, source);
    }
  }

  template <class V>
  STEIN_KERNEL_INLINE static V reach(const V* owner) {
    return Math<V>::sqrt(-owner[Layout::kImageTerm]) * V(1 / kMostCancellation);
  }

  // The tile cancels if a sum's margins, over all its pairs, are negative.
  template <class V>
  STEIN_KERNEL_INLINE static void add_margins(const V* products, const V* owner, const V* source,
                                              V reach, const V* coefficients, V* margins) {
    constexpr int kImage = Layout::kImageTerm;
    const V half_square = products[kImage] + (owner[kImage] + source[kImage]);
    const V gap = Math<V>::rough_sqrt(Math<V>::abs(half_square)) - reach;
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) {
      margins[v] = margins[v] + Math<V>::abs(coefficients[Form::of_positions(v)]) * gap;
    }
  }
};

// The witness's own gradients leave out terms that the layouts cannot separate.
STEIN_INLINE bool has_product_form(const Problem& problem, const Job& job) {
  return problem.with_features && (job.consumer == Consumer::witness ||
                                   (job.pull.owner_gradient && job.pull.source_gradient));
}

template <class Visitor>
auto with_form(const Problem& problem, const Job& job, Visitor visit) {
  return with_layout(problem, [&](auto layout) {
    using Layout = decltype(layout);
    const bool witness = job.consumer == Consumer::witness;
    if constexpr (Layout::kWithOthers) {
      constexpr bool kPre = Layout::kPreconditioned;
      return witness ? visit(GeneralForm<kPre, true>{}) : visit(GeneralForm<kPre, false>{});
    } else {
      return witness ? visit(GaussianForm<true>{}) : visit(GaussianForm<false>{});
    }
  });
}

}  // namespace stein::STEIN_TARGET
