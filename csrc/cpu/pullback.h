// The witness and the gradients by differences: a strip of owners, one vector at a time, against
// slabs of sources that stay in L1 for both passes. common/pullback.h has the formulas.
#pragma once

#include <algorithm>

#include "common/pullback.h"
#include "cpu/tile.h"

namespace stein::STEIN_TARGET {

// A vector of owners' weights with a tile of sources, which are zero outside the job.
template <class T>
void load_weights(const Task& task, int vector, Index first_source, int count,
                  Pack<T, 1> (&weights)[kTileSources]) {
  using V = Pack<T, 1>;
  const Problem& problem = task.problem;
  const T* operand = as<const T>(task.job.operand);
  const Index row = task.item * problem.sources.n + first_source;
  const Index owner = task.first_owner + vector * V::kSize;
  const Index lanes = lesser<Index>(V::kSize, task.owners - vector * V::kSize);
  V real(1);
  for (Index i = lanes; i < V::kSize; ++i) real.part[0][i] = 0;
  for (int j = 0; j < kTileSources; ++j) {
    if (j >= count) {
      weights[j] = V(0);
    } else if (!task.job.pull.dense) {
      weights[j] = operand ? real * V::splat(operand[row + j]) : real;
    } else if (lanes == V::kSize) {
      weights[j] = V::load(operand + (row + j) * problem.owners.n + owner);
    } else {
      weights[j] = V(0);
      std::memcpy(&weights[j].part, operand + (row + j) * problem.owners.n + owner,
                  lanes * sizeof(T));
    }
  }
  if (!task.job.pull.off_diagonal) return;
  const Index end = lesser(owner + V::kSize, first_source + count);
  for (Index i = greater(owner, first_source); i < end; ++i) {
    weights[i - first_source].part[0][i - owner] = 0;
  }
}

// A vector of owners' part of the output.
template <class T>
class Rows {
  using V = Pack<T, 1>;

 public:
  Rows(const Task& task, int vector, Index rows)
      : n_(task.problem.owners.n),
        lanes_(lesser<Index>(V::kSize, task.owners - vector * V::kSize)),
        amplitude_(amplitude_of(task.problem, task.item)),
        first_(as<double>(task.job.out) + task.item * rows * n_ + task.first_owner +
               vector * V::kSize) {}

  STEIN_INLINE void add(Index row, V sums) const {
    using Wide = Widened<T, 1>;
    double* out = first_ + row * n_;
    if (lanes_ == V::kSize) return (Wide::load(out) + Wide(amplitude_) * widen(sums)).store(out);
    for (Index i = 0; i < lanes_; ++i) out[i] += amplitude_ * sums.part[0][i];
  }

 private:
  Index n_, lanes_;
  double amplitude_;
  double* first_;
};

template <class T, class Pull>
class DirectPullback {
  using V = Pack<T, 1>;
  static constexpr bool kPre = Pull::kPreconditioned;
  static constexpr int kFields = kStagedFields<kPre>, kSlab = kTileSources;
  // Sources per step of the first pass, and coordinates per step of the second: either way, the
  // accumulators take half of the registers.
  static constexpr int kBlock = (kVectorBytes == 64 ? 4 : 2) * (Pull::kScalars ? 1 : 2);

 public:
  static Index scratch_bytes(Index d) {
    const Index values = (kFields * d + Pull::rows(d)) * Strip<T>::kSize + kFields * d * kSlab;
    return round_up(values * Index(sizeof(T)), 64);
  }

  DirectPullback(const Task& task, ExactPoints<kPre> owners, ExactPoints<kPre> sources,
                 Address scratch)
      : task_(task),
        exact_owners_(owners),
        exact_sources_(sources),
        d_(task.problem.d),
        scaling_(length_of(task.problem, task.item)),
        sources_(as<T>(scratch)),
        owners_(sources_ + kFields * d_ * kSlab),
        totals_(reinterpret_cast<V*>(owners_ + kFields * d_ * Strip<T>::kSize)) {}

  // Adds a tile of sources to the sums of the vectors of owners whose bits are set.
  void take(unsigned vectors, Index first_source, int count) {
    if (!vectors) return;
    stage<kSlab>(exact_sources_, first_source, sources_);
    for (int i = 0; i * V::kSize < task_.owners; ++i) {
      if (!(vectors >> i & 1)) continue;
      if (!(staged_ >> i & 1))
        stage<V::kSize>(exact_owners_, task_.first_owner + i * V::kSize, owners(i));
      if (!(summed_ >> i & 1)) std::fill_n(totals_ + i * Pull::rows(d_), Pull::rows(d_), V(0));
      staged_ |= 1u << i, summed_ |= 1u << i;
      tile(i, first_source, count);
    }
  }

  // Moves the sums to the output.
  void deposit() {
    for (int i = 0; summed_; ++i, summed_ >>= 1) {
      const Rows<T> rows(task_, i, Pull::rows(d_));
      for (Index row = 0; summed_ & 1 && row < Pull::rows(d_); ++row) {
        rows.add(row, totals_[i * Pull::rows(d_) + row]);
      }
    }
  }

 private:
  using Coefficients = V[kSlab][Pull::kCoefficients];

  T* owners(int vector) const { return owners_ + vector * kFields * d_ * V::kSize; }

  STEIN_INLINE static Fields<V> owner(const T* owners, Index k) {
    return staged<kPre>([&](int f) { return V::load(owners + (k * kFields + f) * V::kSize); });
  }
  STEIN_INLINE static Fields<V> source(const T* sources, Index k) {
    return staged<kPre>([&](int f) { return V::splat(sources[(k * kFields + f) * kSlab]); });
  }

  template <int kCount>
  __attribute__((noinline)) STEIN_FLATTEN void stage(ExactPoints<kPre> exact, Index first,
                                                     T* to) const {
    using Wide = Pack<double, 1>;
    const double scale = scaling_.exact;
    for (int lane = 0; lane < kCount; lane += Wide::kSize) {
      const double* point = exact.point(first + lane);
      for (Index k = 0; k < exact.d; ++k) {
        stage_coordinate<T, kPre, Wide>(point, k, scale, [&](int f, Wide value) {
          store_as(to + (k * kFields + f) * kCount + lane, value);
        });
      }
    }
  }

  void tile(int vector, Index first_source, int count) const {
    PairSums<V> sums[kSlab];
    V weights[kSlab];
    Coefficients coefficients;
    V* totals = totals_ + vector * Pull::rows(d_);
    if (Pull::kScalars && task_.job.pull.owner_gradient && task_.job.pull.source_gradient) {
      sum_pieces<(Pull::kScalars > 0)>(owners(vector), count, sums);
    } else {
      sum_pieces<false>(owners(vector), count, sums);
    }
    load_weights(task_, vector, first_source, count, weights);
    with_profile(task_.problem.profile, task_.problem.beta, [&](auto phi) {
      epilogue(phi, sums, weights, count, coefficients, totals + Pull::kVectors * d_);
    });
    Index k = 0;
    for (; k + kBlock <= d_; k += kBlock)
      apply<kBlock>(owners(vector), k, count, coefficients, totals);
    for (; k + 2 <= d_; k += 2) apply<2>(owners(vector), k, count, coefficients, totals);
    if (k < d_) apply<1>(owners(vector), k, count, coefficients, totals);
  }

  template <bool kOneDrift>
  void sum_pieces(const T* owners, int count, PairSums<V>* sums) const {
    sum_pairs<false, kOneDrift>(owners, 0, count, sums);
    for (Index k = kLongestDepth; k < d_; k += kLongestDepth) {
      sum_pairs<true, kOneDrift>(owners, k, count, sums);
    }
  }

  template <bool kAdd, bool kOneDrift>
  __attribute__((noinline)) STEIN_FLATTEN void sum_pairs(const T* owners, Index begin, int count,
                                                         PairSums<V>* __restrict out) const {
    const Index end = lesser(begin + kLongestDepth, d_);
    if (end <= begin) __builtin_unreachable();
    for (int j = 0; j < count; j += kBlock) {
      PairSums<V> sums[kBlock];
      STEIN_UNROLL
      for (int e = 0; e < kBlock; ++e) sums[e] = {V(0), V(0), V(0), V(0), V(0)};
      for (Index k = begin; k < end; ++k) {
        const Fields<V> x = owner(owners, k);
        STEIN_UNROLL
        for (int e = 0; e < kBlock; ++e)
          add_coordinate<kPre, kOneDrift>(sums[e], x, source(sources_ + j + e, k));
      }
      STEIN_UNROLL
      for (int e = 0; e < kBlock; ++e) {
        const auto keep = [&](V PairSums<V>::* sum) {
          out[j + e].*sum = kAdd ? out[j + e].*sum + sums[e].*sum : sums[e].*sum;
        };
        keep(&PairSums<V>::r);
        if constexpr (Pull::kScalars > 0) {
          if constexpr (kPre) keep(&PairSums<V>::metric);
          keep(&PairSums<V>::scores);
          keep(&PairSums<V>::owner_drift);
          keep(&PairSums<V>::source_drift);
        }
      }
    }
  }

  template <class Phi>
  __attribute__((noinline)) STEIN_FLATTEN void epilogue(Phi phi, const PairSums<V>* sums,
                                                        const V* weights, int count,
                                                        Coefficients& __restrict out,
                                                        V* totals) const {
    const PullOptions options = task_.job.pull;
    const double rest = scaling_.rest;
    const Index d = d_;
    V scalars[3] = {V(0), V(0), V(0)};
    for (int j = 0; j < count; ++j) {
      Pull::coefficients(phi, options, rest, d, sums[j], weights[j], out[j], scalars);
    }
    for (int i = 0; i < Pull::kScalars; ++i) totals[i] = totals[i] + scalars[i];
  }

  template <int kCoordinates>
  __attribute__((noinline)) STEIN_FLATTEN void apply(const T* owners, Index k, int count,
                                                     const Coefficients& coefficients,
                                                     V* totals) const {
    constexpr int kSums = Pull::kCoefficients;
    V sums[kCoordinates][kSums];
    STEIN_UNROLL
    for (int e = 0; e < kCoordinates; ++e) {
      STEIN_UNROLL
      for (int c = 0; c < kSums; ++c) sums[e][c] = V(0);
    }
    const T* sources = sources_ + k * kFields * kSlab;
    if (count < 1) __builtin_unreachable();
    for (int j = 0; j < count; ++j) {
      STEIN_UNROLL
      for (int e = 0; e < kCoordinates; ++e) {
        Pull::apply(coefficients[j], owner(owners, k + e), source(sources + j, e), sums[e]);
      }
    }
    STEIN_UNROLL
    for (int vector = 0; vector < Pull::kVectors; ++vector) {
      V* rows = totals + vector * d_ + k;
      STEIN_UNROLL
      for (int e = 0; e < kCoordinates; ++e) {
        V sum = rows[e];
        STEIN_UNROLL
        for (int c = 0; c < kSums; ++c) sum = Pull::vector_of(c) == vector ? sum + sums[e][c] : sum;
        rows[e] = sum;
      }
    }
  }

  const Task& task_;
  ExactPoints<kPre> exact_owners_, exact_sources_;
  unsigned staged_ = 0, summed_ = 0;  // a bit per vector of owners
  Index d_;
  Scaling scaling_;
  T* sources_;
  T* owners_;
  V* totals_;  // [vector][row]
};

}  // namespace stein::STEIN_TARGET
