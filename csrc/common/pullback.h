// The derivatives of u in its owner's position and score, summed over the sources. That in the
// score is the witness. Here both come from differences of the inputs as given, in the working
// precision: the safe path of common/pullback_forms.h. At unit bandwidth, with m = precision (x -
// y):
//
//   du/ds = phi t + slope m
//   du/dx = radial m + precision [slope (s - t) + 2 curvature m]
//
// A tile takes two passes over the coordinates: one for each pair's coefficients, and one that
// applies them.
#pragma once

#include "common/exact.h"

namespace stein::STEIN_TARGET {

// 1 / length = exact * rest. A power of two scales the positions without rounding them.
struct Scaling {
  double exact, rest;

  STEIN_INLINE explicit Scaling(double length) {
    int exponent = 0;
    rest = 1 / frexp(length, &exponent);
    exact = ldexp(1.0, -exponent);
  }
};

// Staged points are stored as [coordinate][field][point].
template <bool kPreconditioned>
constexpr int kStagedFields = kPreconditioned ? 4 : 2;

// Coordinate k of the lanes at `point`, ready to be rounded to T by store(field, value).
template <class T, bool kPreconditioned, class V, class Store>
STEIN_KERNEL_INLINE void stage_coordinate(const double* point, Index k, double scale, Store store) {
  using Exact = ExactPoints<kPreconditioned>;
  store(0, Exact::template load<V>(point, k, kPosition) * V(scale));
  store(1, Exact::template load<V>(point, k, kScore));
  if constexpr (kPreconditioned) {
    const V image = Exact::template load<V>(point, k, kImageHigh) * V(scale);
    const V high = sizeof(T) == 8 ? image : Math<V>::template leading_bits<24>(image);
    store(2, high);
    store(3, (image - high) + Exact::template load<V>(point, k, kImageLow) * V(scale));
  }
}

// load(field) reads a staged coordinate.
template <bool kPreconditioned, class Load>
STEIN_KERNEL_INLINE auto staged(Load load) -> Fields<decltype(load(0))> {
  return {load(0), load(1), load(kPreconditioned ? 2 : 0), load(kPreconditioned ? 3 : 0)};
}

// The output has d rows for each of kVectors sums, and then kScalars rows:
//   du/ds; the part of du/dx outside the precision; that inside it, short of its term in s;
//   u; h du/dh; the factor of that term in s.
// The witness has the first alone. Without a preconditioner the next two are one.
template <bool kWithPreconditioner, bool kWitnessOnly>
struct Pullback {
  static constexpr bool kPreconditioned = kWithPreconditioner;
  static constexpr int kCoefficients = kWitnessOnly ? 2 : kPreconditioned ? 5 : 4;
  static constexpr int kVectors = (kCoefficients + 1) / 2, kScalars = kWitnessOnly ? 0 : 3;

  // Even coefficients multiply m, and odd ones t.
  STEIN_INLINE static constexpr int vector_of(int coefficient) {
    return kPreconditioned && coefficient == 3 ? 2 : coefficient / 2;
  }

  STEIN_INLINE static Index rows(Index d) { return kVectors * d + kScalars; }

  // `sums` are as add_coordinate leaves them.
  template <class Profile, class V>
  STEIN_KERNEL_INLINE static void coefficients(Profile profile, const PullOptions& options,
                                               double rest, Index d, PairSums<V> sums, V weight,
                                               V* out, V* scalars) {
    scale_sums<kPreconditioned>(sums, rest);
    const Derivatives<V> phi = profile(sums.r);
    const V factor = weight * phi.factor, slope = factor * phi.slope;
    out[1] = factor * phi.value;
    if constexpr (kWitnessOnly) {
      out[0] = slope * V(rest);
    } else {
      const V at_owner(double(options.owner_gradient)), at_source(double(options.source_gradient));
      const V both = at_owner * at_source, curvature = factor * phi.curvature;
      const V cross =
          at_source * sums.owner_drift - at_owner * sums.source_drift + both * V(double(d));
      const V drift = slope * cross, bend = curvature * both * sums.metric;
      const V radial = curvature * cross - slope * sums.scores + bend * profile.twist(sums.r, phi);
      const V twice_curvature = curvature * (V(2 * rest) * both);
      out[0] = slope * (V(rest) * at_source);
      out[2] = radial * V(rest);
      out[3] = slope * -at_owner;
      if constexpr (kPreconditioned) {
        out[4] = twice_curvature;
      } else {
        out[2] = out[2] + twice_curvature;
      }
      scalars[0] = scalars[0] + (out[1] * sums.scores + (drift + bend));
      scalars[1] = scalars[1] - (radial * sums.r + V(2) * drift + V(4) * bend);
      scalars[2] = scalars[2] + slope * at_source;
    }
  }

  template <class V>
  STEIN_KERNEL_INLINE static void apply(const V* coefficients, const Fields<V>& owner,
                                        const Fields<V>& source, V* sums) {
    const V m = image_difference<kPreconditioned>(owner, source);
    STEIN_UNROLL
    for (int c = 0; c < kCoefficients; ++c) {
      sums[c] = sums[c] + coefficients[c] * (c % 2 ? source.score : m);
    }
  }
};

template <class Visitor>
auto with_pullback(const Problem& problem, const Job& job, Visitor visit) {
  const bool witness = job.consumer == Consumer::witness;
  if (problem.metric == Metric::identity) {
    return witness ? visit(Pullback<false, true>{}) : visit(Pullback<false, false>{});
  }
  return witness ? visit(Pullback<true, true>{}) : visit(Pullback<true, false>{});
}

}  // namespace stein::STEIN_TARGET
