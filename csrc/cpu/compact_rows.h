// The linear passes of a compact problem: its points as rows at unit bandwidth, and its results.
#pragma once

#include <algorithm>

#include "common/pair.h"
#include "cpu/panels.h"

namespace stein::STEIN_TARGET {

static_assert(kCompactBlock % kPadding == 0);

// Calls visit(k, load, store) for each vector of a row of d. The last may be partial.
template <class T, class Visitor>
STEIN_INLINE void for_each_vector(Index d, Visitor visit) {
  using V = Pack<T, 1>;
  Index k = 0;
  for (; k + V::kSize <= d; k += V::kSize) {
    visit(k, [](const T* from) { return V::load(from); }, [](T* to, V value) { value.store(to); });
  }
  if (k == d) return;
  const Index bytes = (d - k) * sizeof(T);
  const auto load = [&](const T* from) {
    V value(0);
    std::memcpy(&value.part, from, bytes);
    return value;
  };
  visit(k, load, [&](T* to, V value) { std::memcpy(to, &value.part, bytes); });
}

// What preparing the rows finds out.
struct CompactSample {
  bool is_spread;               // so that each pair has to be judged
  double largest_weight, mass;  // the mass is the sum of the pairs' relative weights
};

// The scratch memory. The witness's other points, if any, follow the sample's own. Each feature is
// a row of d values, then a column that makes a product with the features give the coefficients'
// sum too, then zeros.
template <class T>
struct CompactRows {
  using V = Pack<T, 1>;

  Index n, d, stride;
  Index sources, first_result;  // the sample's points, and the first point that has a result
  bool is_rbf;
  int products, sums;  // of a pair; and of a point, each as wide as a feature
  Index strips;        // of a block
  Index height;        // of a strip
  Index chunks;        // into which d is cut, so that few points still make several tasks
  double* totals;      // [strip]: of u
  double* squares;     // [point]: |s|^2
  CompactSample* sample;
  std::uint64_t* untrusted;  // [strip][source]: a bit per owner
  T* centre;
  T* weights;   // [point]: over their largest
  T* terms;     // [-|p|^2 / 2, or that in the scores][point]
  T* features;  // [p; s, or s - p for RBF; p + s][point]
  T* gathered;  // [sum][point]
  T* pairs;     // [chunk][product][strip][source][owner]
  Index blocks;
  bool steps_run_apart;  // each on one thread, with its own `pairs`, since there are steps enough
  Index bytes = 0;

  CompactRows(const CompactJob& job, int threads, int thread = 0)
      : n(job.n + job.m),
        d(job.d),
        stride(round_up(d + 1, V::kSize)),
        sources(job.n),
        first_result(job.at ? job.n : 0),
        is_rbf(job.profile == Profile::rbf) {
    products = job.goal == Goal::witness || job.goal == Goal::distances ? 1 : is_rbf ? 2 : 3;
    sums = job.goal == Goal::gradient ? 2 : job.goal == Goal::witness;
    height = round_up(lesser(n, kCompactBlock), kBlockRows);
    strips = ceil_div(height, Strip<T>::kSize);
    chunks = greater<Index>(1, lesser(d / 512, 16 / strips / strips));
    blocks = ceil_div(n, kCompactBlock);
    steps_run_apart = blocks >= 6 * threads;
    const auto take = [&](auto*& part, Index count) {
      part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(job.scratch + bytes);
      bytes += round_up(count * Index(sizeof(*part)), 64);
    };
    take(totals, padded() / Strip<T>::kSize);
    take(squares, n);
    take(sample, 1);
    take(untrusted, strips * height * (steps_run_apart ? threads : 1));
    untrusted += thread * strips * height;
    take(centre, stride);
    take(weights, padded());
    take(terms, 2 * padded());
    take(features, greater(products, 2) * rows() * stride);
    take(gathered, sums * rows() * stride);
    const Index values = chunks * greater(products, 2) * strips * height * Strip<T>::kSize;
    take(pairs, values * (steps_run_apart ? threads : 1));
    pairs += thread * values;
  }

  STEIN_INLINE Index padded() const { return round_up(n, kPadding); }
  STEIN_INLINE Index rows() const { return round_up(n, kBlockRows); }
  STEIN_INLINE const T* point(const CompactJob& job, Index i) const {
    return i < sources ? as<const T>(job.x) + i * d : as<const T>(job.at) + (i - sources) * d;
  }
  STEIN_INLINE T* feature(int which, Index i) const {
    return features + (which * rows() + i) * stride;
  }
  STEIN_INLINE T* sum(int which, Index i) const { return gathered + (which * rows() + i) * stride; }
  STEIN_INLINE T* tile(int which, Index strip, Index chunk = 0) const {
    return pairs +
           ((chunk * greater(products, 2) + which) * strips + strip) * height * Strip<T>::kSize;
  }
};

// Calls visit(i) for each point, in tasks of a few thousand values.
template <class Visitor>
void for_each_point(Index n, Index d, const Context& context, Visitor visit) {
  const Index size = ceil_div(8192, d + 32);
  for_each_task(ceil_div(n, size), context, [&](Index task, int) {
    for (Index i = task * size; i < lesser(n, (task + 1) * size); ++i) visit(i);
  });
}

template <class T>
STEIN_FLATTEN void fill_row(const CompactJob& job, const CompactRows<T>& rows, Index i) {
  using V = Pack<T, 1>;
  const Index d = rows.d;
  const bool has_score = i < rows.sources;
  const T *x = rows.point(job, i), *score = has_score ? as<const T>(job.score) + i * d : x;
  const V inverse(1 / job.length), length(has_score ? job.length : 0);
  const bool is_rbf = rows.is_rbf, has_third = rows.products == 3,
             has_second = job.goal != Goal::distances;
  const T* centre = rows.centre;
  T *first = rows.feature(0, i), *second = rows.feature(1, i),
    *third = rows.feature(has_third ? 2 : 1, i);
  T* const filled[] = {first, second, third};
  for (T* row : filled) V(0).store(row + rows.stride - V::kSize);
  Widened<T, 1> totals[3] = {Widened<T, 1>(0), Widened<T, 1>(0), Widened<T, 1>(0)};
  V sums[3] = {V(0), V(0), V(0)};
  const auto flush = [&] {
    for (int e = 0; e < 3; ++e) totals[e] = totals[e] + widen(sums[e]), sums[e] = V(0);
  };
  for_each_vector<T>(d, [&](Index k, auto load, auto) {
    const V p = (load(x + k) - V::load(centre + k)) * inverse, s = load(score + k) * length;
    const V mixed = is_rbf ? s - p : s;
    p.store(first + k);
    if (has_second) mixed.store(second + k);
    if (has_third) (p + s).store(third + k);
    sums[0] = sums[0] + p * p;
    sums[1] = sums[1] + p * mixed;
    sums[2] = sums[2] + s * s;
    if (k / V::kSize % 16 == 15) flush();
  });
  flush();
  first[d] = 1;
  second[d] = is_rbf ? -1 : 0;
  rows.terms[i] = T(-0.5 * sum_of_lanes(totals[0]));
  rows.terms[rows.padded() + i] = T(sum_of_lanes(totals[1]) + 0.5 * double(d));
  rows.squares[i] = sum_of_lanes(totals[2]);
}

// False for weights that are wrong, or so unequal that T could lose some.
template <class T>
bool prepare_weights(const CompactJob& job, const CompactRows<T>& rows) {
  const double* given = as<const double>(job.weights);
  const double largest = given ? *std::max_element(given, given + rows.sources) : 1;
  double total = 0, pairs = 0, squares = 0;
  for (Index i = 0; i < rows.padded(); ++i) {
    const double weight = i >= rows.n ? 0 : given && i < rows.sources ? given[i] / largest : 1;
    if (!(weight == 0 || weight > 1e-9)) return false;
    rows.weights[i] = T(weight);
    pairs += 2 * total * weight, total += weight, squares += weight * weight;
  }
  *rows.sample = {false, largest, job.statistic == Statistic::u ? pairs : pairs + squares};
  // Among few pairs, one cancelling value can be the whole sum.
  return largest > 0 && (job.at || total >= 4);
}

// Among the points, and unmoved by a wild one: the median of three means of evenly spaced rows.
template <class T>
void prepare_centre(const CompactJob& job, const CompactRows<T>& rows) {
  using V = Pack<T, 1>;
  const auto least = [](V a, V b) { return -Math<V>::max(-a, -b); };
  V(0).store(rows.centre + rows.stride - V::kSize);
  const T* points[9];
  for (int i = 0; i < 9; ++i) points[i] = rows.point(job, i * rows.sources / 9);
  for_each_vector<T>(rows.d, [&](Index k, auto load, auto) {
    V sums[3] = {V(0), V(0), V(0)};
    STEIN_UNROLL
    for (int i = 0; i < 9; ++i) sums[i % 3] = sums[i % 3] + load(points[i] + k);
    const V middle = least(Math<V>::max(sums[0], sums[1]), sums[2]);
    (Math<V>::max(least(sums[0], sums[1]), middle) * V(1.0 / 3)).store(rows.centre + k);
  });
}

template <class T>
Index count_beyond(const CompactRows<T>& rows, double norm) {
  return std::count_if(rows.terms, rows.terms + rows.n, [&](T term) { return -2 * term > norm; });
}

// False if the tiles would do better, or if anything is not finite.
template <class T>
bool prepare_rows(const CompactJob& job, const CompactRows<T>& rows, const Context& context) {
  const Index n = rows.n, d = rows.d;
  if (!prepare_weights(job, rows)) return false;
  prepare_centre(job, rows);
  std::memset(rows.terms, 0, 2 * rows.padded() * sizeof(T));
  std::memset(rows.totals, 0, rows.padded() / Strip<T>::kSize * sizeof(double));
  for (int f = 0; f < greater(rows.products, 2); ++f) {
    std::memset(rows.feature(f, n), 0, (rows.rows() - n) * rows.stride * sizeof(T));
  }
  for_each_point(n, d, context, [&](Index i) { fill_row(job, rows, i); });

  if (job.goal == Goal::distances) return true;  // whose caller bounds their errors

  // A gradient is (sum of R) p - R P, whose error grows with |p| and not with the pairs' distances.
  // So no pair needs judging only if most are within the kernel's reach of each other.
  constexpr double kMostMeanNorm = 1.5, kMostNorm = 8, kMostSquare = 1e30;
  const double trusted = trust_for<T>(job.profile, job.beta, double(d), false, 1).norm;
  double total = 0, mass = 0, largest = 0;
  for (Index i = 0; i < n; ++i) {
    const double norm = -2 * double(rows.terms[i]);
    if (!(norm < kMostSquare && rows.squares[i] < kMostSquare)) return false;
    total += rows.weights[i] * norm, mass += rows.weights[i], largest = greater(largest, norm);
  }
  const bool is_spread = largest > lesser(trusted, kMostNorm) ||
                         (job.goal != Goal::value && total > kMostMeanNorm * mass);
  rows.sample->is_spread = is_spread;
  if (is_spread && rows.sums) {
    std::memset(as<void>(job.out), 0, rows.sums * (n - rows.first_result) * d * sizeof(T));
  }
  if (job.at) std::memset(rows.gathered, 0, rows.rows() * rows.stride * sizeof(T));
  // Pairs of far points may all need differences. The tiles take those faster, but for their
  // set-up. In a few dimensions, near points are often close enough to need them too.
  constexpr Index kFewFar = 64, kWide = 64, kLeastColumns = 6;
  return trusted > 0 &&
         (!is_spread || (n <= kCompactBlock && d >= kWide) || n <= kFewFar ||
          (d >= kLeastColumns && count_beyond(rows, lesser(trusted, kMostMeanNorm)) <= kFewFar));
}

// Whether T holds a factor with room to spare.
STEIN_INLINE bool is_moderate(double factor) {
  return factor == 0 || (std::abs(factor) > 1e-30 && std::abs(factor) < 1e30);
}

// Adds each point's own terms in closed form, and scales. False if the result overflows.
template <class T>
bool write_result(const CompactJob& job, const CompactRows<T>& rows, const Context& context) {
  using V = Pack<T, 1>;
  const Index n = rows.n, d = rows.d;
  if (job.goal == Goal::distances) return true;
  const bool is_unbiased = job.at || job.statistic == Statistic::u;
  double own = 0, trace = 0;  // phi(0) and -2 phi'(0) d, or zeros without the diagonal
  with_profile(job.profile, job.beta, [&](auto profile) {
    const auto phi = profile(Pack<double, 1>(0));
    own = is_unbiased ? 0 : (phi.factor * phi.value).part[0][0];
    trace = is_unbiased ? 0 : (phi.factor * phi.slope).part[0][0] * double(d);
  });
  const auto own_weight = [&](Index i) { return double(rows.weights[i]) * rows.weights[i]; };
  double value = 0;
  for (Index i = 0; i < n; ++i) value += own_weight(i) * (own * rows.squares[i] + trace);
  for (Index strip = 0; strip < rows.padded() / Strip<T>::kSize; ++strip)
    value += rows.totals[strip];
  const double amplitude = job.gain / (job.length * job.length) / rows.sample->mass;
  value = amplitude * (is_unbiased || !(value < 0) ? value : 0);
  if (T* const out = as<T>(job.goal == Goal::value ? job.out : job.value)) {
    *out = T(job.statistic == Statistic::root ? std::sqrt(value) : value);
    if (job.goal == Goal::value || !std::isfinite(*out)) return std::isfinite(*out);
  }

  double scale = job.upstream * amplitude;
  if (job.statistic == Statistic::root) scale = value > 0 ? scale / (2 * std::sqrt(value)) : 0;
  const bool is_witness = job.goal == Goal::witness, is_rbf = rows.is_rbf;
  const double to_score = is_witness
                              ? job.gain * rows.sample->largest_weight / job.length / double(job.n)
                              : 2 * scale * job.length;
  const double to_x = is_witness ? 0 : 2 * scale / job.length;
  if (!is_moderate(to_score) || !is_moderate(to_x)) return false;
  const bool has_differences = rows.sample->is_spread;
  for_each_point(n - rows.first_result, d, context, [&](Index result) {
    const Index i = rows.first_result + result;
    const T *position = rows.feature(0, i), *mixed = rows.feature(1, i), *first = rows.sum(0, i);
    const T *second = rows.sum(!is_witness, i),
            *score = job.at ? position : as<const T>(job.score) + i * d;
    T* out = as<T>(job.out) + result * d;
    T* out_in_score = out + (is_witness ? 0 : n * d);
    const V first_total = V::splat(first[d]), second_total = V::splat(second[d]);
    const V own_factor(own * own_weight(i) * job.length), score_factor(to_score),
        x_factor(is_rbf ? -to_x : to_x);
    V zero(0);  // unless something is not finite
    for_each_vector<T>(d, [&](Index k, auto load, auto store) {
      const V p = load(position + k), one = load(first + k);
      V in_score = score_factor * (one - first_total * p + own_factor * load(score + k));
      if (has_differences) in_score = in_score + score_factor * load(out_in_score + k);
      store(out_in_score + k, in_score);
      zero = zero + in_score * V(0);
      if (is_witness) return;
      const V drift = first_total * load(mixed + k);
      V in_x = x_factor * (second_total * p - load(second + k) + (is_rbf ? one + drift : -drift));
      if (has_differences) in_x = in_x + V(to_x) * load(out + k);
      store(out + k, in_x);
      zero = zero + in_x * V(0);
    });
    rows.squares[i] = sum_of_lanes(zero);
  });
  for (Index i = rows.first_result; i < n; ++i) {
    if (rows.squares[i] != 0) return false;
  }
  return true;
}

}  // namespace stein::STEIN_TARGET
