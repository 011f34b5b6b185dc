// The linear passes of a compact problem: its points as rows at unit bandwidth, and its results.
#pragma once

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

// The scratch memory. Each feature is a row of d values, then a column that makes a product with
// the features give the coefficients' sum too, then zeros.
template <class T>
struct CompactRows {
  using V = Pack<T, 1>;

  Index n, d, stride;
  bool is_rbf;
  int products, sums;  // of a pair; and of a point, each as wide as a feature
  Index strips;        // of a block
  Index height;        // of a strip
  Index chunks;        // into which d is cut, so that few points still make several tasks
  double* totals;      // [strip]: of u
  double* squares;     // [point]: |s|^2
  T* centre;
  T* terms;     // [-|p|^2 / 2, or that in the scores][point]
  T* features;  // [p; s, or s - p for RBF; p + s][point]
  T* gathered;  // [sum][point]
  T* pairs;     // [chunk][product][strip][source][owner]
  Index blocks;
  bool steps_run_apart;  // each on one thread, with its own `pairs`, since there are steps enough
  Index bytes = 0;

  CompactRows(const CompactJob& job, int threads, int thread = 0)
      : n(job.n), d(job.d), stride(round_up(d + 1, V::kSize)), is_rbf(job.profile == Profile::rbf) {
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
    take(centre, stride);
    take(terms, 2 * padded());
    take(features, greater(products, 2) * rows() * stride);
    take(gathered, sums * rows() * stride);
    const Index values = chunks * greater(products, 2) * strips * height * Strip<T>::kSize;
    take(pairs, values * (steps_run_apart ? threads : 1));
    pairs += thread * values;
  }

  STEIN_INLINE Index padded() const { return round_up(n, kPadding); }
  STEIN_INLINE Index rows() const { return round_up(n, kBlockRows); }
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
  const T *x = as<const T>(job.x) + i * d, *score = as<const T>(job.score) + i * d;
  const V inverse(1 / job.length), length(job.length);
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

// False unless every pair can be trusted to the product form, which a NaN cannot.
template <class T>
bool prepare_rows(const CompactJob& job, const CompactRows<T>& rows, const Context& context) {
  using V = Pack<T, 1>;
  const Index n = rows.n, d = rows.d, count = lesser<Index>(n, 8);
  V(0).store(rows.centre + rows.stride - V::kSize);
  for_each_vector<T>(d, [&](Index k, auto load, auto) {
    V sum(0);
    for (Index i = 0; i < count; ++i)
      sum = sum + load(as<const T>(job.x) + i * (n / count) * d + k);
    (sum * V(1.0 / double(count))).store(rows.centre + k);
  });
  std::memset(rows.terms, 0, 2 * rows.padded() * sizeof(T));
  std::memset(rows.totals, 0, rows.padded() / Strip<T>::kSize * sizeof(double));
  for (int f = 0; f < greater(rows.products, 2); ++f) {
    std::memset(rows.feature(f, n), 0, (rows.rows() - n) * rows.stride * sizeof(T));
  }
  for_each_point(n, d, context, [&](Index i) { fill_row(job, rows, i); });

  if (job.goal == Goal::distances) return true;  // whose caller bounds their errors

  // A gradient is (sum of R) p - R P, whose error grows with |p| and not with the pairs' distances.
  // So most pairs must be within the kernel's reach of each other.
  constexpr double kMostMeanNorm = 1.5, kMostNorm = 8, kMostSquaredScore = 1e30;
  const double trusted = trust_for<T>(job.profile, job.beta, double(d), false, 1).norm;
  double total = 0;
  for (Index i = 0; i < n; ++i) {
    const double norm = -2 * double(rows.terms[i]);
    if (!(norm <= lesser(trusted, kMostNorm) && rows.squares[i] < kMostSquaredScore)) return false;
    total += norm;
  }
  return job.goal == Goal::value || total <= kMostMeanNorm * double(n);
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
  const bool is_unbiased = job.goal != Goal::witness && job.statistic == Statistic::u;
  double own = 0, trace = 0;  // phi(0) and -2 phi'(0) d, or zeros without the diagonal
  with_profile(job.profile, job.beta, [&](auto profile) {
    const auto phi = profile(Pack<double, 1>(0));
    own = is_unbiased ? 0 : (phi.factor * phi.value).part[0][0];
    trace = is_unbiased ? 0 : (phi.factor * phi.slope).part[0][0] * double(d);
  });
  double value = trace * double(n);
  for (Index i = 0; i < n; ++i) value += own * rows.squares[i];
  for (Index strip = 0; strip < rows.padded() / Strip<T>::kSize; ++strip)
    value += rows.totals[strip];
  const double amplitude =
      job.gain / (job.length * job.length) / (double(n) * double(n - is_unbiased));
  value = amplitude * (is_unbiased || !(value < 0) ? value : 0);
  if (job.goal == Goal::value) {
    *as<T>(job.out) = T(job.statistic == Statistic::root ? std::sqrt(value) : value);
    return std::isfinite(*as<T>(job.out));
  }

  double scale = job.upstream * amplitude;
  if (job.statistic == Statistic::root) scale = value > 0 ? scale / (2 * std::sqrt(value)) : 0;
  const bool is_witness = job.goal == Goal::witness, is_rbf = rows.is_rbf;
  const double to_score = is_witness ? job.gain / job.length / double(n) : 2 * scale * job.length;
  const double to_x = is_witness ? 0 : 2 * scale / job.length;
  if (!is_moderate(to_score) || !is_moderate(to_x)) return false;
  for_each_point(n, d, context, [&](Index i) {
    const T *position = rows.feature(0, i), *mixed = rows.feature(1, i), *first = rows.sum(0, i);
    const T *second = rows.sum(!is_witness, i), *score = as<const T>(job.score) + i * d;
    T* out = as<T>(job.out) + i * d;
    const V first_total = V::splat(first[d]), second_total = V::splat(second[d]);
    const V own_factor(own * job.length), score_factor(to_score), x_factor(is_rbf ? -to_x : to_x);
    V zero(0);  // unless something is not finite
    for_each_vector<T>(d, [&](Index k, auto load, auto store) {
      const V p = load(position + k), one = load(first + k);
      const V in_score = score_factor * (one - first_total * p + own_factor * load(score + k));
      store(out + (is_witness ? 0 : n * d) + k, in_score);
      zero = zero + in_score * V(0);
      if (is_witness) return;
      const V drift = first_total * load(mixed + k);
      const V in_x =
          x_factor * (second_total * p - load(second + k) + (is_rbf ? one + drift : -drift));
      store(out + k, in_x);
      zero = zero + in_x * V(0);
    });
    rows.squares[i] = sum_of_lanes(zero);
  });
  for (Index i = 0; i < n; ++i) {
    if (rows.squares[i] != 0) return false;
  }
  return true;
}

}  // namespace stein::STEIN_TARGET
