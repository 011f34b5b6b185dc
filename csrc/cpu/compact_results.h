// From a compact problem's sums to its results: each point's own terms in closed form, and scaling.
#pragma once

#include "cpu/compact_points.h"

namespace stein::STEIN_TARGET {

// Whether T holds a factor with room to spare.
STEIN_INLINE bool is_moderate(double factor) {
  return factor == 0 || (std::abs(factor) > 1e-30 && std::abs(factor) < 1e30);
}

// Writes the statistic, and finds the factors of the other results. False if any overflows.
template <class T>
bool write_value(const CompactPoints<T>& points) {
  const CompactJob& job = points.job;
  if (job.goal == Goal::distances) return true;
  auto& findings = *points.findings;
  const bool is_unbiased = job.at || job.statistic == Statistic::u;
  double own = 0, trace = 0;  // phi(0) and -2 phi'(0) d, or zeros without the diagonal
  with_profile(job.profile, job.beta, [&](auto profile) {
    const auto phi = profile(Pack<double, 1>(0));
    own = is_unbiased ? 0 : (phi.factor * phi.value).part[0][0];
    trace = is_unbiased ? 0 : (phi.factor * phi.slope).part[0][0] * double(points.d);
  });
  findings.own = own * job.length;
  if (job.goal == Goal::witness) {
    findings.to_score = job.gain * findings.largest_weight / job.length / double(job.n);
    return is_moderate(findings.to_score);
  }
  Vector<double> diagonal{};
  for (Index i = 0; i < points.padded; i += kLanes<double>) {
    const Vector<double> weight = load_as<double>(points.weights + i);
    diagonal +=
        weight * weight * (own * load_as<double>(points.moments + 3 * points.padded + i) + trace);
  }
  double value = sum_of_lanes(Pack<double, 1>::of(diagonal));
  for (Index vector = 0; vector < points.vectors; ++vector) value += points.totals[vector];
  const double amplitude = job.gain / (job.length * job.length) / findings.mass;
  value = amplitude * (is_unbiased || !(value < 0) ? value : 0);
  if (T* const out = as<T>(job.goal == Goal::value ? job.out : job.value)) {
    *out = T(job.statistic == Statistic::root ? std::sqrt(value) : value);
    if (job.goal == Goal::value || !std::isfinite(*out)) return std::isfinite(*out);
  }
  double scale = job.upstream * amplitude;
  if (job.statistic == Statistic::root) scale = value > 0 ? scale / (2 * std::sqrt(value)) : 0;
  findings.to_score = 2 * scale * job.length;
  findings.to_x = 2 * scale / job.length;
  return std::isfinite(value) && is_moderate(findings.to_score) && is_moderate(findings.to_x);
}

// Writes the columns of a vector's points. False if they overflow. What a dense precision has yet
// to multiply goes to `points.centred`.
template <class T>
__attribute__((noinline)) STEIN_FLATTEN bool write_vectors(const CompactPoints<T>& points,
                                                           Index vector, const Lines<T>& features,
                                                           Range columns, const Lines<T>& sums) {
  using V = Vector<T>;
  constexpr int kSide = kLanes<T>;
  const CompactJob& job = points.job;
  const Recipe& recipe = points.recipe;
  const auto findings = *points.findings;
  const Index d = points.d, first = vector * kSide,
              count = lesser<Index>(kSide, points.end - first);
  const Index depth = columns.end - columns.begin, corner = first * d + columns.begin;
  const auto line = [&](const Lines<T>& lines, int layer) {
    return lines.at(layer, vector, columns.begin);
  };
  const V *p = line(features, recipe.image), *second = line(features, 1), *one = line(sums, 0);
  V zero{};  // unless something is not finite

  // entry(k) has the points in its lanes. finish(row, offset, width, values) returns a row's.
  const auto write = [&](auto* out, auto entry, auto finish) {
    for (Index k = 0; k < depth; k += kSide) {
      const auto write_square = [&](Index rows, Index width) {
        Square<T> square;
        STEIN_UNROLL
        for (int e = 0; e < kSide; ++e) square[e] = e < width ? entry(k + e) : V{};
        transpose<T>(square);
        STEIN_UNROLL
        for (int e = 0; e < kSide; ++e) {
          if (e >= rows) break;
          const V values = finish(e, e * d + k, width, square[e]);
          zero += values * T(0);
          store_some<T>(out + e * d + k, values, width);
        }
      };
      count == kSide&& k + kSide <= depth ? write_square(kSide, kSide)
                                          : write_square(count, depth - k);
    }
  };
  // In a spread sample, `out` holds the terms of the untrusted pairs.
  const auto scaled = [&](T* out, double factor, double own) {
    const T* score = as<const T>(job.score) + (own ? corner : 0);
    return [=, weights = points.weights + first, factor = T(factor), own = T(own)](
               int row, Index offset, Index width, V values) {
      if (own != 0) values += own * weights[row] * weights[row] * load_as<T>(score + offset, width);
      if (findings.is_spread) values += load_as<T>(out + offset, width);
      return factor * values;
    };
  };

  T* in_x = as<T>(job.out) + (corner - points.first_result * d);
  T* in_score = in_x + (recipe.sums > 1 ? job.n * d : 0);
  const V total = one[depth];
  write(
      in_score, [&](Index k) { return one[k] - total * p[k]; },
      scaled(in_score, findings.to_score, findings.own));
  if (recipe.sums > 1) {
    const V *two = line(sums, 1), *three = line(sums, recipe.sums - 1);
    const auto radial = [&](const V* sum, Index k) { return sum[depth] * p[k] - sum[k]; };
    const auto inner = [&](Index k) { return radial(two, k) - total * second[k]; };
    const double* precision = as<const double>(job.precision);
    write(
        in_x,
        [&](Index k) {
          if (recipe.is_gaussian) return -(radial(two, k) + (one[k] + total * second[k]));
          if (job.metric == Metric::identity) return inner(k);
          if (job.metric == Metric::dense) return radial(three, k);
          return radial(three, k) + T(precision[columns.begin + k]) * inner(k);
        },
        scaled(in_x, findings.to_x, 0));
    if (job.metric == Metric::dense) {
      double* out = points.centred + corner;
      write(out, inner, [&](int, Index offset, Index width, V values) {
        return findings.is_spread ? values + load_as<T>(out + offset, width) : values;
      });
    }
  }
  return sum_of_lanes(Pack<T, 1>::of(zero)) == 0;
}

}  // namespace stein::STEIN_TARGET
