// The matrix of u between a few points and many, or its product. The many are read once, straight
// from the input, and every pair is taken by differences.
#pragma once

#include <algorithm>

#include "common/exact.h"
#include "cpu/microkernel.h"
#include "cpu/phases.h"
#include "cpu/squares.h"

namespace stein::STEIN_TARGET {

template <class T>
class FewRows {
  static constexpr int kVectors = 2;
  using V = Pack<double, kVectors>;
  static constexpr Index kBlock = 64, kPiece = 64;  // of the many points, and of the coordinates
  static constexpr Index kMostTasks = 1024;

 public:
  FewRows(const CompactJob& job, int, Arena& arena)
      : job_(job),
        are_rows_(job.n <= job.m),
        few_(lesser(job.n, job.m)),
        many_(greater(job.n, job.m)),
        points_{as<const T>(are_rows_ ? job.at : job.x), many_, job.d},
        scores_{as<const T>(are_rows_ ? job.at_score : job.score), many_, job.d},
        size_(round_up(greater(ceil_div(many_, kMostTasks), 256 + 4 * job.columns), kBlock)),
        tasks_(ceil_div(many_, size_)),
        partials_(arena.take<double>(are_rows_ ? tasks_ * few_ * job.columns : 0)) {}

  void run(Phases& phases) const {
    const Index d = job_.d, values = few_ * job_.columns;
    phases.require([&] {
      if (are_rows_) std::fill_n(partials_, tasks_ * values, 0);
      return few_ <= kFewRows;
    });
    const double work = 24.0 * (d + job_.columns) + few_ * (8.0 * d + 4 * job_.columns + 100);
    // In T where that saves much, and where the tiles would have trusted it too.
    const bool is_narrow = few_ * d >= 512 && many_ >= 1024 &&
                           trust_for<T>(job_.profile, job_.beta, double(d), false, 1).norm > 1;
    const auto find = job_.metric != Metric::identity ? &FewRows::find<double, true>
                      : is_narrow                     ? &FewRows::find<T, false>
                                                      : &FewRows::find<double, false>;
    phases.run(tasks_, work * size_, [&](Index task, int) {
      for (Index first = task * size_; first < lesser(many_, (task + 1) * size_); first += kBlock) {
        alignas(64) double u[kFewRows][kBlock];
        const Index count = lesser(kBlock, many_ - first);
        (this->*find)(first, count, u);
        const bool is_finite = job_.goal == Goal::gram ? store(first, count, u)
                               : are_rows_
                                   ? sum_over_many(first, count, u, partials_ + task * values)
                                   : sum_over_few(first, count, u);
        if (!is_finite) phases.fail();
      }
    });
    phases.require([&] {
      bool is_finite = true;
      for (Index e = 0; are_rows_ && e < values; ++e) {
        double sum = 0;
        for (Index task = 0; task < tasks_; ++task) sum += partials_[task * values + e];
        is_finite &= std::isfinite(as<T>(job_.out)[e] = T(sum));
      }
      return is_finite;
    });
  }

 private:
  using Block = double (*)[kBlock];

  // A piece's coordinates are summed as Real, and the pieces in float64.
  template <class Real, bool kPreconditioned>
  __attribute__((noinline)) STEIN_FLATTEN void find(Index first, Index count, Block u) const {
    using Part = Pack<Real, kVectors>;
    using Wide = Widened<Real, kVectors>;
    const Index d = job_.d;
    const double *precision = as<const double>(job_.precision), square = job_.length * job_.length;
    for (Index lane = 0; lane < count; lane += Part::kSize) {
      struct {
        Wide r, metric, scores, drift;
      } sums[kFewRows];
      for (Index begin = 0; begin < d; begin += kPiece) {
        const Range piece{begin, lesser(begin + kPiece, d)};
        Vector<Real> x[kVectors][kPiece], s[kVectors][kPiece];
        for (int i = 0; i < kVectors; ++i) {
          points_.template to_lanes<Real>(first + lane + i * kLanes<Real>, piece, x[i]);
          scores_.template to_lanes<Real>(first + lane + i * kLanes<Real>, piece, s[i]);
        }
        for (Index f = 0; f < few_; ++f) {
          const T* y = as<const T>(are_rows_ ? job_.x : job_.at) + f * d;
          const T* t = as<const T>(are_rows_ ? job_.score : job_.at_score) + f * d;
          PairSums<Part> part{Part(0), Part(0), Part(0), Part(0), Part(0)};
          for (Index k = piece.begin; k < piece.end; ++k) {
            const Part score = Part::generate([&](int i) { return s[i][k - begin]; }),
                       other = Part::splat(t[k]);
            const Part difference =
                Part::generate([&](int i) { return x[i][k - begin]; }) - Part::splat(y[k]);
            const Part m = kPreconditioned ? Part(precision[k]) * difference : difference;
            add_difference<kPreconditioned, true>(part, difference, m, score, other);
          }
          const auto add = [&](Wide& sum, const Part& term) {
            sum = begin ? sum + widen(term) : widen(term);
          };
          add(sums[f].r, part.r), add(sums[f].scores, part.scores),
              add(sums[f].drift, part.owner_drift);
          if constexpr (kPreconditioned) add(sums[f].metric, part.metric);
        }
      }
      with_profile(job_.profile, job_.beta, [&](auto phi) {
        for (Index f = 0; f < few_; ++f) {
          const auto& [r, metric, scores, drift] = sums[f];
          const Wide value =
              stein_value(phi(r * Wide(1 / square)), scores * Wide(square), drift + Wide(double(d)),
                          (kPreconditioned ? metric : r) * Wide(1 / square));
          (Wide(job_.gain / square) * value).store(u[f] + lane);
        }
      });
    }
  }

  // Writes `count` values `step` apart. False if one is not finite.
  STEIN_INLINE static bool write(const double* values, Index count, T* out, Index step) {
    T narrow[kBlock];
    int faults = 0;
    for (Index i = 0; i < count; ++i) faults |= !std::isfinite(narrow[i] = T(values[i]));
    if (step == 1) std::copy_n(narrow, count, out);
    for (Index i = 0; step > 1 && i < count; ++i) out[i * step] = narrow[i];
    return !faults;
  }

  bool store(Index first, Index count, Block u) const {
    const Index step = are_rows_ ? 1 : few_, line = are_rows_ ? many_ : 1;
    bool is_finite = true;
    for (Index f = 0; f < few_; ++f)
      is_finite &= write(u[f], count, as<T>(job_.out) + f * line + first * step, step);
    return is_finite;
  }

  bool sum_over_many(Index first, Index count, Block u, double* sums) const {
    const Index columns = job_.columns, end = round_up(count, V::kSize);
    for (Index column = 0; column < columns; ++column) {
      alignas(64) double v[kBlock];
      const T* given = as<const T>(job_.operand) + first * columns + column;
      for (Index i = 0; i < count; ++i) v[i] = given[i * columns];
      std::fill(v + count, v + end, 0);
      for (Index f = 0; f < few_; ++f) {
        V sum(0);
        for (Index i = 0; i < end; i += V::kSize) sum = sum + V::load(u[f] + i) * V::load(v + i);
        sums[f * columns + column] += sum_of_lanes(sum);
      }
    }
    return true;
  }

  bool sum_over_few(Index first, Index count, Block u) const {
    const Index columns = job_.columns;
    bool is_finite = true;
    for (Index column = 0; column < columns; ++column) {
      alignas(64) double sums[kBlock];
      for (Index i = 0; i < count; i += V::kSize) {
        V sum(0);
        for (Index f = 0; f < few_; ++f)
          sum = sum + V::load(u[f] + i) * V(as<const T>(job_.operand)[f * columns + column]);
        sum.store(sums + i);
      }
      is_finite &= write(sums, count, as<T>(job_.out) + first * columns + column, columns);
    }
    return is_finite;
  }

  const CompactJob& job_;
  bool are_rows_;  // the few
  Index few_, many_;
  Matrix<T> points_, scores_;  // of the many
  Index size_, tasks_;
  double* partials_;  // [task][row][column]
};

}  // namespace stein::STEIN_TARGET
