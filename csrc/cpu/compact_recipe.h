// Which features a compact problem multiplies, and which of them its pairs' coefficients gather.
#pragma once

#include "common/basics.h"

namespace stein::STEIN_TARGET {

// A coefficient times a feature, added to a sum with a sign, and perhaps to the next sum too.
struct Term {
  int coefficient, feature, sum, sign;
  bool is_shared;
};

// The features are the whitened position w; s, or s - p in the Gaussian form; p + s; and last,
// with a preconditioner, the image p. Those that a goal has no use for are left out.
//
// With the coefficients of common/pullback_forms.h, the sums are A S - B P and B S + R P. Within
// the kernel's reach, three products make both: (A + B) S, B (P + S) and (R - B) P. With a
// preconditioner, R there is the part that the precision multiplies, and the rest has a third sum.
struct Recipe {
  bool is_preconditioned, is_gaussian, has_scores, has_mixed;
  int features, image, products, coefficients, sums;

  explicit Recipe(const CompactJob& job) {
    const bool has_value = job.goal != Goal::witness && job.goal != Goal::distances;
    is_preconditioned = job.metric != Metric::identity;
    is_gaussian = job.profile == Profile::rbf && !(is_preconditioned && has_value);
    has_scores = job.goal != Goal::distances;
    has_mixed = has_value && !is_gaussian;
    features = 1 + has_scores + has_mixed + is_preconditioned;
    image = is_preconditioned ? features - 1 : 0;
    products = has_value ? features : 1;
    sums = job.goal == Goal::gradient ? 2 + is_preconditioned
                                      : job.goal == Goal::witness || job.goal == Goal::scores;
    coefficients = sums ? sums + !is_gaussian : 0;
  }

  int tiles() const { return greater(products, coefficients); }
  bool shares_a_product(bool is_spread) const { return sums > 1 && !is_gaussian && !is_spread; }

  template <class Visitor>
  void for_each_term(bool is_spread, Visitor visit) const {
    visit(Term{0, 1, 0, 1, false});
    if (is_gaussian) {
      if (sums > 1) visit(Term{1, image, 1, 1, false});
      return;
    }
    const bool shares = shares_a_product(is_spread);
    visit(Term{1, shares ? 2 : image, 0, -1, shares});
    if (sums > 1 && !shares) visit(Term{1, 1, 1, 1, false});
    for (int sum = 1; sum < sums; ++sum) visit(Term{1 + sum, image, sum, 1, false});
  }
};

}  // namespace stein::STEIN_TARGET
