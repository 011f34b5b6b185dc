// The value, the gradient and the witness of a small or compact sample: one that lies within a few
// bandwidths of its centre, as it does at the median. All three are then the matrix products of
// common/pullback_forms.h. A step takes two blocks of points, finds their pairs' coefficients once,
// and multiplies them by both blocks' rows. Vectors run along d there, so few points in many
// dimensions keep the lanes and the threads busy.
//
// In a sample that is more spread out, each pair is judged, and may be left to differences.
#pragma once

#include <chrono>

#include "common/pullback_forms.h"
#include "cpu/compact_differences.h"

namespace stein::STEIN_TARGET {

template <class T>
class CompactStep {
  static constexpr Index kWidth = Strip<T>::kSize;

 public:
  // The owners' block is the sources', or a later one.
  CompactStep(const CompactJob& job, const CompactRows<T>& rows, Index owner_block,
              Index source_block, bool is_first)
      : job_(job),
        rows_(rows),
        owners_(block(owner_block)),
        sources_(block(source_block)),
        strips_(ceil_div(owners_.end - owners_.begin, kWidth)),
        is_first_(is_first && !job.at) {}

  // for_each(count, task) runs the tasks, on one thread or on all.
  template <class ForEach>
  void run(ForEach for_each) const {
    if (sources_.begin >= rows_.sources || owners_.end <= rows_.first_result) return;
    const Index chunks = rows_.chunks;
    for_each(strips_ * chunks, [&](Index task, int) {
      const Index strip = strips_ - 1 - task / chunks;  // the tallest first
      with_vectors(ceil_div(owners_in(strip), kLanes<T>),
                   [&](auto vectors) { multiply_pairs<vectors.value>(strip, task % chunks); });
      if (chunks == 1) find_coefficients(strip);
    });
    for (Index strip = 0; chunks > 1 && strip < strips_; ++strip) {
      add_chunks(strip);
      find_coefficients(strip);
    }
    for (Index strip = 0; rows_.sample->is_spread && strip < strips_; ++strip) add_untrusted(strip);
    if (!rows_.sums) return;
    const Index groups = strips_ + (is_diagonal() || job_.at ? 0 : kCompactBlock / kWidth);
    const Index pieces = ceil_div(rows_.stride, kTaskColumns);
    for_each(groups * pieces, [&](Index task, int) {
      const Index group = task % groups, column = task / groups * kTaskColumns;
      const Index first =
          group < strips_ ? first_owner(group) : sources_.begin + (group - strips_) * kWidth;
      gather(first, {column, lesser(column + kTaskColumns, rows_.stride)});
    });
  }

 private:
  static constexpr Index kTaskColumns = 8 * kWidth;

  Range block(Index index) const {
    return {index * kCompactBlock, lesser((index + 1) * kCompactBlock, rows_.n)};
  }
  bool is_diagonal() const { return owners_.begin == sources_.begin; }
  Index first_owner(Index strip) const { return owners_.begin + strip * kWidth; }
  Index owners_in(Index strip) const { return lesser(kWidth, owners_.end - first_owner(strip)); }
  // A strip meets the sources before it, and its own points both ways round.
  Index sources_of(Index strip) const {
    if (first_owner(strip) + kWidth <= rows_.first_result) return 0;
    return lesser(lesser(sources_.end, rows_.sources), first_owner(strip) + kWidth) -
           sources_.begin;
  }

  void add_untrusted(Index strip) const {
    for (Index j = 0; j < sources_of(strip); ++j) {
      for (std::uint64_t bits = rows_.untrusted[strip * rows_.height + j]; bits; bits &= bits - 1) {
        const Index owner = first_owner(strip) + __builtin_ctzll(bits), source = sources_.begin + j;
        if (owner <= source || owner < rows_.first_result) continue;
        rows_.totals[owner / kWidth] += 2 * add_pair(job_, rows_, owner, source);
      }
    }
  }

  template <class Visitor>
  STEIN_INLINE static void with_vectors(Index count, Visitor visit) {
    if (count == 1) return visit(std::integral_constant<int, 1>{});
    if (count == 2) return visit(std::integral_constant<int, 2>{});
    visit(std::integral_constant<int, kBlockVectors>{});
  }

  template <int kVectors>
  __attribute__((noinline)) STEIN_FLATTEN void multiply_pairs(Index strip, Index chunk) const {
    using V = Pack<T, kVectors>;
    const Index stride = rows_.stride, count = owners_in(strip), height = sources_of(strip);
    const Index begin = rows_.d * chunk / rows_.chunks, end = rows_.d * (chunk + 1) / rows_.chunks;
    const Index piece = piece_of(end - begin);
    if (!height) return;
    alignas(64) T panel[kLongestDepth][V::kSize];
    if (count < V::kSize) std::memset(panel, 0, piece * sizeof(panel[0]));
    for (int f = 0; f < rows_.products; ++f) {
      for (Index k = begin; k < end; k += piece) {
        const Index depth = lesser(piece, end - k);
        transpose(rows_.feature(f, first_owner(strip)) + k, stride, count, depth, &panel[0][0],
                  V::kSize);
        for (Index j = 0; j < height; j += kBlockRows) {
          V sums[kBlockRows];
          multiply<kBlockRows, T>(rows_.feature(f, sources_.begin + j) + k, stride, 1, &panel[0][0],
                                  V::kSize, depth, sums);
          T* out = rows_.tile(f, strip, chunk) + j * kWidth;
          STEIN_UNROLL
          for (int r = 0; r < kBlockRows; ++r, out += kWidth)
            (k == begin ? sums[r] : V::load(out) + sums[r]).store(out);
        }
      }
    }
  }

  // In squares of 16 bytes a side, which every target can shuffle.
  STEIN_INLINE static void transpose(const T* from, Index stride, Index count, Index depth, T* to,
                                     Index width) {
    constexpr int kSide = 16 / sizeof(T);
    using Part = typename VectorOf<T, 16>::Type;
    // Rows and columns are padded, so a square may reach past the last of either.
    for (Index i = 0; i < count; i += kSide) {
      for (Index k = 0; k < depth; k += kSide) {
        Part in[kSide], out[kSide];
        STEIN_UNROLL
        for (int e = 0; e < kSide; ++e) in[e] = load_vector<Part>(from + (i + e) * stride + k);
        if constexpr (kSide == 2) {
          out[0] = Part{in[0][0], in[1][0]};
          out[1] = Part{in[0][1], in[1][1]};
        } else {
          const auto low = [](Part a, Part b) { return Part{a[0], b[0], a[1], b[1]}; };
          const auto high = [](Part a, Part b) { return Part{a[2], b[2], a[3], b[3]}; };
          const Part mixed[] = {low(in[0], in[2]), low(in[1], in[3]), high(in[0], in[2]),
                                high(in[1], in[3])};
          STEIN_UNROLL
          for (int e = 0; e < 4; ++e)
            out[e] = e % 2 ? high(mixed[e - 1], mixed[e]) : low(mixed[e], mixed[e + 1]);
        }
        STEIN_UNROLL
        for (int e = 0; e < kSide; ++e)
          std::memcpy(to + (k + e) * width + i, &out[e], sizeof(Part));
      }
    }
  }

  void add_chunks(Index strip) const {
    using V = Pack<T, 1>;
    for (int f = 0; f < rows_.products; ++f) {
      for (Index j = 0; j < sources_of(strip); ++j) {
        for (Index i = j * kWidth; i < j * kWidth + owners_in(strip); i += V::kSize) {
          V sum(0);
          for (Index chunk = 0; chunk < rows_.chunks; ++chunk)
            sum = sum + V::load(rows_.tile(f, strip, chunk) + i);
          sum.store(rows_.tile(f, strip) + i);
        }
      }
    }
  }

  void store_distances(Index strip) const {
    using V = Pack<T, 1>;
    const Index n = rows_.n, first = first_owner(strip), end = first + owners_in(strip);
    for (Index source = 0; source < sources_of(strip); ++source) {
      const Index j = sources_.begin + source, begin = greater(first, j + 1);
      const T *products = rows_.tile(0, strip) + source * kWidth + (begin - first),
              *norms = rows_.terms + begin;
      T* out = as<T>(job_.out) + j * (2 * n - j - 1) / 2 + (begin - j - 1);
      const V norm = V::splat(rows_.terms[j]);
      for_each_vector<T>(end - begin, [&](Index k, auto load, auto store) {
        store(out + k, V(-2) * (load(products + k) + (load(norms + k) + norm)));
      });
    }
  }

  void find_coefficients(Index strip) const {
    if (job_.goal == Goal::distances) return store_distances(strip);
    std::fill_n(rows_.untrusted + strip * rows_.height, rows_.sample->is_spread ? rows_.height : 0,
                0);
    with_profile(job_.profile, job_.beta, [&](auto phi) {
      const auto find =
          job_.goal == Goal::value      ? &CompactStep::epilogue<Goal::value, decltype(phi)>
          : job_.goal == Goal::gradient ? &CompactStep::epilogue<Goal::gradient, decltype(phi)>
                                        : &CompactStep::epilogue<Goal::witness, decltype(phi)>;
      for (Index lane = 0; lane < owners_in(strip); lane += kLanes<T>)
        (this->*find)(phi, strip, lane);
    });
  }

  // Puts one vector of owners' coefficients in place of their products: A, -B and R, or for RBF k
  // and u + k.
  template <Goal kGoal, class Phi>
  __attribute__((noinline)) STEIN_FLATTEN void epilogue(Phi profile, Index strip,
                                                        Index lane) const {
    using V = Pack<T, 1>;
    using M = Math<V>;
    const Index owner = first_owner(strip) + lane, height = sources_of(strip);
    const Index before = lesser(height, first_owner(strip) - sources_.begin);
    const T *norms = rows_.terms, *drifts = norms + rows_.padded();
    const V own_norm = V::load(norms + owner), own_drift = V::load(drifts + owner);
    T *first = rows_.tile(0, strip) + lane, *second = rows_.tile(1, strip) + lane;
    T* third = rows_.tile(rows_.products == 3 ? 2 : 1, strip) + lane;
    T places[V::kSize];
    for (int e = 0; e < V::kSize; ++e) places[e] = T(e);
    const V place = V::load(places), own_weight = V::load(rows_.weights + owner);
    const Index first_source = sources_.begin;
    const T* weights = rows_.weights + first_source;
    const bool is_spread = rows_.sample->is_spread, is_plain = !is_spread && !job_.weights;
    const Trust<T> trust = trust_for<T>(job_.profile, job_.beta, double(rows_.d), false, 1);

    // Zero for the pairs that are left to the differences. Both ways round, it is the same.
    const auto weight = [&](Index j) -> V {
      const V both = own_weight * V::splat(weights[j]);
      if (!is_spread) return both;
      const V dots[] = {V::load(first + j * kWidth), V(0),
                        kGoal == Goal::witness ? V(0) : V::load(second + j * kWidth)};
      const V other = V::splat(norms[first_source + j]);
      using Form =
          std::conditional_t<std::is_same_v<Phi, Rbf>, GaussianForm<kGoal == Goal::witness>,
                             GeneralForm<false, kGoal == Goal::witness>>;
      using Judge = TileTrust<Form, T>;
      V excess = Judge::excess(profile, trust, dots, &own_norm, &other);
      if constexpr (kGoal != Goal::value) {
        const V r = squared_distance<0>(dots, &own_norm, &other);
        excess = M::max(excess, V(-2) * M::max(own_norm, other) -
                                    V(Judge::kMostCancellation * Judge::kMostCancellation) * r);
      }
      excess = M::if_greater(both, V(0), excess, V(0));
      if (!any_positive(excess)) return both;
      for (int e = 0; e < V::kSize; ++e) {
        rows_.untrusted[strip * rows_.height + j] |= std::uint64_t(excess.part[0][e] > 0)
                                                     << (lane + e);
      }
      return M::if_greater(excess, V(0), V(0), both);
    };

    // Returns the pairs' u.
    const auto pairs = [&](Index j, V keep) -> V {
      const Index at = j * kWidth;
      const V positions = V::load(first + at);
      const V r =
          M::max(V(-2) * (positions + (own_norm + V::splat(norms[first_source + j]))), V(0));
      const Derivatives<V> phi = profile(r);
      const V factor = keep * phi.factor;
      constexpr bool kRbf = std::is_same_v<Phi, Rbf>;
      if constexpr (kGoal == Goal::witness) {
        (factor * phi.value).store(first + at);
        if constexpr (!kRbf) (-(factor * phi.slope)).store(second + at);
        return V(0);
      }
      const V own[] = {own_norm, own_drift};
      const V other[] = {V::splat(norms[first_source + j]), V::splat(drifts[first_source + j])};
      if constexpr (kRbf) {
        const V dots[] = {positions, V::load(second + at)};
        const V u = factor * GaussianLayout::bracket(dots, own, other);
        if constexpr (kGoal == Goal::gradient) {
          factor.store(first + at);
          (u + factor).store(second + at);
        }
        return u;
      } else {
        const V scores = V::load(second + at), dots[] = {positions, V::load(third + at), scores};
        const V cross = GeneralLayout<false>::parts(dots, own, other).cross;
        if constexpr (kGoal == Goal::value) return keep * stein_value(phi, scores, cross, r);
        V coefficients[4], scalars[] = {V(0), V(0), V(0)};
        Pullback<false, false>::coefficients(profile, {false, false, true, true}, 1, 0,
                                             PairSums<V>{r, r, scores, cross, V(0)}, keep,
                                             coefficients, scalars);
        coefficients[1].store(first + at);
        coefficients[3].store(second + at);
        coefficients[2].store(third + at);
        return scalars[0];
      }
    };
    Widened<T, 1> total(0);
    for (Index begin = 0; begin < before; begin += kWidth) {
      V sum(0);
      const Index end = lesser(begin + kWidth, before);
      for (Index j = begin; is_plain && j < end; ++j) sum = sum + pairs(j, own_weight);
      for (Index j = begin; !is_plain && j < end; ++j) sum = sum + pairs(j, weight(j));
      total = total + widen(V(2) * sum);
    }
    V sum(0);
    for (Index j = before; j < height; ++j) {
      const V gap = M::abs(place - V(double(first_source + j - owner)));
      sum = sum + pairs(j, M::if_greater(gap, V(0), weight(j), V(0)));
    }
    rows_.totals[first_owner(strip) / kWidth] += sum_of_lanes(total + widen(sum));
  }

  // Adds the step's terms to these columns of the sums of the strip's worth of points from `first`.
  void gather(Index first, Range columns) const {
    for (Index column = columns.begin; column < columns.end;) {
      const Index left = (columns.end - column) / kLanes<T>;
      const Index vectors = left == 4 ? 2 : lesser<Index>(left, kBlockVectors);
      with_vectors(vectors, [&](auto count) { gather_columns<count.value>(first, column); });
      column += vectors * kLanes<T>;
    }
  }

  template <int kVectors>
  __attribute__((noinline)) STEIN_FLATTEN void gather_columns(Index first, Index column) const {
    using V = Pack<T, kVectors>;
    const bool is_owner = first >= owners_.begin,
               is_source = !job_.at && (!is_owner || is_diagonal());
    const Index own_strip = (first - owners_.begin) / kWidth, stride = rows_.stride;
    // Each sum's terms: a coefficient and a feature.
    constexpr int kGeneral[2][2][2] = {{{0, 1}, {1, 0}}, {{2, 0}, {1, 1}}},
                  kForRbf[2][2] = {{0, 1}, {1, 0}};
    for (int which = 0; which < rows_.sums; ++which) {
      for (Index i = first; i < lesser(first + kWidth, rows_.n); i += kBlockRows) {
        V sums[kBlockRows];
        STEIN_UNROLL
        for (int r = 0; r < kBlockRows; ++r) sums[r] = V(0);
        for (int term = 0; term < (rows_.is_rbf ? 1 : 2); ++term) {
          const int* pair = rows_.is_rbf ? kForRbf[which] : kGeneral[which][term];
          if (which == 1 && term == 1) {  // the tile holds -B, and this sum wants B
            STEIN_UNROLL
            for (int r = 0; r < kBlockRows; ++r) sums[r] = -sums[r];
          }
          if (is_owner) {
            add_products<1, kWidth>(rows_.tile(pair[0], own_strip) + (i - first),
                                    rows_.feature(pair[1], sources_.begin) + column, stride,
                                    sources_of(own_strip), sums);
          }
          for (Index strip = is_owner ? own_strip + 1 : 0; is_source && strip < strips_; ++strip) {
            add_products<kWidth, 1>(rows_.tile(pair[0], strip) + (i - sources_.begin) * kWidth,
                                    rows_.feature(pair[1], first_owner(strip)) + column, stride,
                                    owners_in(strip), sums);
          }
        }
        const V sign(which == 1 && !rows_.is_rbf ? -1 : 1);
        STEIN_UNROLL
        for (int r = 0; r < kBlockRows; ++r) {
          T* out = rows_.sum(which, i + r) + column;
          (is_first_ ? sign * sums[r] : V::load(out) + sign * sums[r]).store(out);
        }
      }
    }
  }

  template <int kRowStep, int kStep, class V>
  STEIN_INLINE static void add_products(const T* scalars, const T* vectors, Index stride,
                                        Index depth, V (&sums)[kBlockRows]) {
    for (Index k = 0; k < depth; ++k, scalars += kStep, vectors += stride) {
      const V right = V::load(vectors);
      STEIN_UNROLL
      for (int r = 0; r < kBlockRows; ++r)
        sums[r] = sums[r] + V::splat(scalars[r * kRowStep]) * right;
    }
  }

  const CompactJob& job_;
  const CompactRows<T>& rows_;
  Range owners_, sources_;
  Index strips_;
  bool is_first_;  // of both blocks
};

inline Index compact_bytes(const CompactJob& job, const Context& context) {
  return with_precision(job.is_double, [&](auto real) {
    return CompactRows<decltype(real)>(job, context.threads).bytes;
  });
}

template <class T>
Index compact_steps(const CompactJob& job, Index step, Context context) {
  constexpr double kLeastSharedWork =
      1e6;  // below this, waking the threads costs more than they save
  constexpr std::chrono::milliseconds kTurn(50);
  constexpr Index kColumnsAtOnce =
      8192;  // steps times d, for each thread between two looks at the clock
  const int threads = context.threads;
  const CompactRows<T> rows(job, threads);
  if (double(job.n) * double(rows.n + 64) * double(job.d + 16) < kLeastSharedWork)
    context.threads = 1;
  const auto start = std::chrono::steady_clock::now();
  if (step == 0 && !prepare_rows(job, rows, context)) return kDeclined;
  // In round k, block i meets block k - i. No block has two steps in a round, so they can run at
  // once, and each block's sums get their terms in one order whatever the threads.
  const Index blocks = rows.blocks;
  const auto take = [&](Index index, int thread, auto for_each) {
    const Index round = index / blocks, owners = index % blocks,
                sources = (round - owners + blocks) % blocks;
    const CompactRows<T> own(job, threads, thread);
    if (sources <= owners) CompactStep<T>(job, own, owners, sources, round == 0).run(for_each);
  };
  while (step < blocks * blocks) {
    if (rows.steps_run_apart) {
      const Index count = lesser(blocks - step % blocks,
                                 threads * greater<Index>(2, kColumnsAtOnce / (job.d + 32)));
      for_each_task(count, context, [&](Index index, int thread) {
        take(step + index, thread, [](Index tasks, auto task) {
          for (Index each = 0; each < tasks; ++each) task(each, 0);
        });
      });
      step += count;
    } else {
      take(step++, 0, [&](Index tasks, auto task) { for_each_task(tasks, context, task); });
    }
    if (std::chrono::steady_clock::now() - start > kTurn) return step;
  }
  return write_result(job, rows, context) ? kDone : kDeclined;
}

inline Index compact(const CompactJob& job, Index step, const Context& context) {
  return with_precision(
      job.is_double, [&](auto real) { return compact_steps<decltype(real)>(job, step, context); });
}

}  // namespace stein::STEIN_TARGET
