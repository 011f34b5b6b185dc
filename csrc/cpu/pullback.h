// The witness and the gradients: a strip of owners, one vector at a time, against slabs of sources
// that stay in L1 for both passes. common/pullback.h has the formulas.
#pragma once

#include "common/pullback.h"
#include "cpu/tile.h"

namespace stein::STEIN_TARGET {

template <class T, class Pull>
class PullbackEngine {
  using V = Pack<T, 1>;
  static constexpr bool kPre = Pull::kPreconditioned;
  static constexpr int kFields = kStagedFields<kPre>, kSlab = kTileSources;
  // Sources per step of the first pass, and coordinates per step of the second: either way, the
  // accumulators take half of the registers.
  static constexpr int kBlock = (kVectorBytes == 64 ? 4 : 2) * (Pull::kScalars ? 1 : 2);
  static constexpr Index kFlushSources = 1024;  // bounds the length of sums in T

 public:
  static Index scratch_bytes(Index d) {
    const Index values = (kFields * d + Pull::rows(d)) * Strip<T>::kSize + kFields * d * kSlab;
    return round_up(values * Index(sizeof(T)), 64);
  }

  PullbackEngine(const Task& task, Address scratch)
      : task_(task),
        d_(task.problem.d),
        scaling_(length_of(task.problem, task.item)),
        sources_(as<T>(scratch)),
        owners_(sources_ + kFields * d_ * kSlab),
        totals_(reinterpret_cast<V*>(owners_ + kFields * d_ * Strip<T>::kSize)) {}

  void run() {
    const int vectors = int(ceil_div(task_.owners, V::kSize));
    for (int i = 0; i < vectors; ++i) {
      stage<V::kSize>(Side::owners, first_owner(i), owners(i));
    }
    for (Index begin = task_.sources.begin; begin < task_.sources.end; begin += kFlushSources) {
      const Index end = lesser(begin + kFlushSources, task_.sources.end);
      for (Index row = 0; row < vectors * Pull::rows(d_); ++row) totals_[row] = V(0);
      for (Index first = begin; first < end; first += kSlab) {
        stage<kSlab>(Side::sources, first, sources_);
        for (int i = 0; i < vectors; ++i) tile(i, first, int(lesser<Index>(kSlab, end - first)));
      }
      for (int i = 0; i < vectors; ++i) deposit(i);
    }
  }

 private:
  using Coefficients = V[kSlab][Pull::kCoefficients];

  Index first_owner(int vector) const { return task_.first_owner + vector * V::kSize; }
  Index lanes(int vector) const {
    return lesser<Index>(V::kSize, task_.owners - vector * V::kSize);
  }
  T* owners(int vector) const { return owners_ + vector * kFields * d_ * V::kSize; }

  STEIN_INLINE static Fields<V> owner(const T* owners, Index k) {
    return staged<kPre>([&](int f) { return V::load(owners + (k * kFields + f) * V::kSize); });
  }
  STEIN_INLINE static Fields<V> source(const T* sources, Index k) {
    return staged<kPre>([&](int f) { return V::splat(sources[(k * kFields + f) * kSlab]); });
  }

  template <int kCount>
  __attribute__((noinline)) STEIN_FLATTEN void stage(Side side, Index first, T* to) const {
    using Wide = Pack<double, 1>;
    const auto exact = Panels<T, GeneralLayout<kPre>>(task_.problem, side, task_.item).exact;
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
    load_weights(vector, first_source, count, weights);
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

  void load_weights(int vector, Index first_source, int count, V* weights) const {
    const Problem& problem = task_.problem;
    const T* operand = as<const T>(task_.job.operand);
    const Index row = task_.item * problem.sources.n + first_source, owner = first_owner(vector);
    for (int j = 0; j < count; ++j) {
      if (!task_.job.pull.dense) {
        weights[j] = V::splat(operand ? operand[row + j] : T(1));
      } else if (lanes(vector) == V::kSize) {
        weights[j] = V::load(operand + (row + j) * problem.owners.n + owner);
      } else {
        weights[j] = V(0);
        std::memcpy(&weights[j].part, operand + (row + j) * problem.owners.n + owner,
                    lanes(vector) * sizeof(T));
      }
    }
    if (!task_.job.pull.off_diagonal) return;
    const Index end = lesser(owner + V::kSize, first_source + count);
    for (Index i = greater(owner, first_source); i < end; ++i) {
      weights[i - first_source].part[0][i - owner] = 0;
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

  void deposit(int vector) const {
    const Index rows = Pull::rows(d_), n = task_.problem.owners.n, count = lanes(vector);
    const double amplitude = amplitude_of(task_.problem, task_.item);
    double* out = as<double>(task_.job.out) + task_.item * rows * n + first_owner(vector);
    using Wide = Widened<T, 1>;
    for (Index row = 0; row < rows; ++row, out += n) {
      const V& total = totals_[vector * rows + row];
      if (count == V::kSize) {
        (Wide::load(out) + Wide(amplitude) * widen(total)).store(out);
      } else {
        for (Index i = 0; i < count; ++i) out[i] += amplitude * total.part[0][i];
      }
    }
  }

  const Task& task_;
  Index d_;
  Scaling scaling_;
  T* sources_;
  T* owners_;
  V* totals_;  // [vector][row]
};

}  // namespace stein::STEIN_TARGET
