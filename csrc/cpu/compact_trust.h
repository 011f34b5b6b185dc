// Whether the compact routine's products can be trusted: on a whole sample, and on single pairs.
#pragma once

#include "common/pullback_forms.h"
#include "cpu/compact_points.h"

namespace stein::STEIN_TARGET {

// R grows with both scores. So the rows with the largest must not all lie close together, and
// away from the centre. Scores of like sizes leave that to the centre's own probes.
template <class T>
bool pulls_from_a_clump(const CompactPoints<T>& points) {
  const CompactJob& job = points.job;
  const Index d = points.d;
  constexpr double kUnequal = 64, kMostCancellation = sizeof(T) == 4 ? 8 : 1000;
  const double* squares = points.moments + 3 * points.padded;
  const auto [least, most] = std::minmax_element(squares, squares + job.n);
  if (*most + d < kUnequal * (*least + d)) return false;
  Index probes[kProbes];
  points.find_probes([&](Index i) { return points.weights[i] * std::sqrt(squares[i] + d); },
                     probes);
  int close = 0;
  for (int probe = 0; probe < kProbes; ++probe) {
    const Index i = probes[probe], j = probes[(probe + 1) % kProbes];
    const T *x = points.point(i), *y = points.point(j);
    double r = 0;
    for (Index k = 0; k < d; ++k) {
      const double scale = job.metric == Metric::diagonal ? as<const double>(job.whitener)[k] : 1;
      const double gap = job.metric == Metric::dense
                             ? points.whitened[i * d + k] - points.whitened[j * d + k]
                             : (double(x[k]) - y[k]) * scale / job.length;
      r += gap * gap;
    }
    close += points.moments[i] > kMostCancellation * kMostCancellation * r;
  }
  return close >= kProbes - 2;  // a stray probe parts two neighbours
}

// Finds the terms, and whether the sample is spread. False if the routine has to decline it.
template <class T>
bool judge_sample(const CompactPoints<T>& points, Index chunks) {
  const Recipe& recipe = points.recipe;
  const Index padded = points.padded, d = points.d;
  double* const moments = points.moments;
  T* const terms = points.terms;
  for (Index chunk = 1; chunk < chunks; ++chunk) {
    for (Index e = 0; e < kMoments * padded; ++e)
      moments[e] += moments[chunk * kMoments * padded + e];
  }
  // A gradient is (sum of R) p - R P, whose error grows with |p| and not with the pairs'
  // distances. So only if most points are within the kernel's reach of each other do those
  // need no judging. Since |p|^2 <= d |w|^2, the images then pass their own test too.
  using Wide = Pack<double, 1>;
  constexpr double kMostNorm = 8, kMostMeanNorm = 1.5, kMostSquare = 1e30,
                   kLeastMeanNorm = sizeof(T) == 4 ? 1e-3 : 0;
  Wide total(0), mass(0), squares(0), excess(-1);
  const Wide trusted(lesser<double>(points.trust().norm, kMostNorm));
  for (Index i = 0; i < padded; i += Wide::kSize) {
    const auto moment = [&](int which) { return Wide::load(moments + which * padded + i); };
    const Wide weight = Wide::of(load_as<double>(points.weights + i));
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
      (recipe.sums > 1 && pulls_from_a_clump(points));
  points.findings->is_spread = is_scattered || any_positive(excess);
  points.findings->reach = T(is_scattered ? 0 : trusted.part[0][0]);
  return sum_of_lanes(squares) < kMostSquare;
}

// Among the points, which begin and end at whole vectors.
template <class T>
bool has_far(const CompactPoints<T>& points, Range among) {
  using V = Pack<T, 1>;
  const T reach = points.findings->reach;
  V largest(0);
  for (Index i = among.begin; i < among.end; i += V::kSize)
    largest = Math<V>::max(largest, -V::load(points.terms + i));
  return !reach || any_positive(V(2) * largest - V::splat(reach));
}

// A bit for each lane, in a line for each vector of owners.
using LaneBits = std::uint16_t;

template <class T, bool kWitness, bool kPreconditioned, class Phi>
__attribute__((noinline)) STEIN_FLATTEN void judge_line(const CompactPoints<T>& points,
                                                        const PairLine<T>& line, Phi profile,
                                                        Vector<T>* weights, LaneBits* untrusted) {
  using V = Pack<T, 1>;
  using M = Math<V>;
  using Form = std::conditional_t<std::is_same_v<Phi, Rbf> && !kPreconditioned,
                                  GaussianForm<kWitness>, GeneralForm<kPreconditioned, kWitness>>;
  using Judge = TileTrust<Form, T>;
  constexpr int kImage = Form::Layout::kImageTerm;
  const Trust<T> trust = points.trust();
  const V reach = V::splat(points.findings->reach);
  const V cancellation(Judge::kMostCancellation * Judge::kMostCancellation);
  V own[3] = {}, other[3] = {}, dots[4] = {};
  for (int f : {0, kImage}) own[f] = V::load(line.own + f * line.term_step);
  for (Index j = 0; j < line.count; ++j) {
    const auto layer = [&](int f) { return V::of(line.tile[f * line.layer_step + j]); };
    for (int f : {0, kImage}) other[f] = V::splat(line.others[f * line.term_step + j]);
    dots[0] = layer(0);
    if constexpr (!kWitness) dots[GeneralLayout<kPreconditioned>::kScores] = layer(1);
    if constexpr (!kWitness && kPreconditioned) dots[kImage] = layer(3);
    V excess = Judge::excess(profile, trust, dots, own, other);
    if (points.recipe.sums) {
      const auto smaller_norm = [&](int f) { return V(-2) * M::max(own[f], other[f]); };
      const V r = squared_distance<0>(dots, own, other);
      V loss = smaller_norm(0) - cancellation * r;
      if constexpr (kPreconditioned) {
        // The witness's products give no |m|, so it has to assume the worst.
        const V metric = kWitness ? V(points.findings->least_precision) * r
                                  : squared_distance<kImage>(dots, own, other);
        loss = M::max(loss, smaller_norm(kImage) - cancellation * metric);
      }
      excess = M::max(excess, -M::max(-loss, reach - smaller_norm(0)));
    }
    const V weight = V::of(weights[j]);
    excess = M::if_greater(weight, V(0), excess, V(0));
    const V kept = M::if_greater(excess, V(0), V(0), weight);
    weights[j] = kept.part[0];
    // Its distance could be far below zero, where the profile is not finite.
    line.tile[j] = M::if_greater(kept, V(0), dots[0], -(own[0] + other[0])).part[0];
    untrusted[j] |= lane_bits(excess.part[0] > 0);
  }
}

// Takes the weight from each pair that is left to the differences, and sets its bit. Both ways
// round, the verdict is the same.
template <class T>
void judge_line(const CompactPoints<T>& points, const PairLine<T>& line, Vector<T>* weights,
                LaneBits* untrusted) {
  with_profile(points.job.profile, points.job.beta, [&](auto phi) {
    with_count<4>(1 + (points.job.goal == Goal::witness) + 2 * points.recipe.is_preconditioned,
                  [&](auto form) {
                    judge_line<T, form.value % 2 == 0, (form.value > 2)>(points, line, phi, weights,
                                                                         untrusted);
                  });
  });
}

}  // namespace stein::STEIN_TARGET
