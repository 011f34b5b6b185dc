// The compact routine's two matrix products: of the features, into a tile; and of a tile's
// coefficients with the features, into the sums. In both, a strip of points lies in the lanes.
#pragma once

#include "cpu/compact_points.h"

namespace stein::STEIN_TARGET {

// Sources to a pass over a strip's tile, which then stays in L1.
constexpr Index kPassSources = 192;

template <class T, int kVectors>
__attribute__((noinline)) STEIN_FLATTEN void multiply_strip(const Vector<T>* owners,
                                                            const Vector<T>* sources, Index step,
                                                            Index count, Index depth, bool adds,
                                                            Vector<T>* out, Index out_step) {
  using V = Pack<T, kVectors>;
  constexpr int kSide = kLanes<T>;
  if (depth < 1) __builtin_unreachable();
  for (std::size_t j = 0; j < std::size_t(count); j += kBlockRows) {
    const T* scalars = reinterpret_cast<const T*>(sources + j / kSide * step) + j % kSide;
    V sums[kBlockRows];
    STEIN_UNROLL
    for (int r = 0; r < kBlockRows; ++r) sums[r] = V(0);
    for (Index k = 0; k < depth; ++k) {
      const V right = V::generate([&](int i) { return owners[i * step + k]; });
      STEIN_UNROLL
      for (int r = 0; r < kBlockRows; ++r) {
        sums[r] = sums[r] + V::splat(scalars[(r / kSide * step + k) * kSide + r % kSide]) * right;
      }
    }
    const auto for_each_sum = [&](auto visit) {
      STEIN_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        STEIN_UNROLL
        for (int r = 0; r < kBlockRows; ++r) visit(out[i * out_step + j + r], sums[r].part[i]);
      }
    };
    if (adds) {
      for_each_sum([](Vector<T>& to, Vector<T> sum) { to += sum; });
    } else {
      for_each_sum([](Vector<T>& to, Vector<T> sum) { to = sum; });
    }
  }
}

// Each vector of the strip meets the sources up to its own last point. With `adds`, the tile holds
// the products of earlier columns.
template <class T>
void multiply_pairs(int products, const Lines<T>& features, Range columns, Range strip,
                    Range sources, const Lines<T>& tile, bool adds) {
  const Index piece = piece_of(columns.end - columns.begin);
  for (Index vector = strip.begin; vector < strip.end && sources.begin < sources.end; ++vector) {
    const Index end =
        round_up(lesser(sources.end, (vector + 1) * kLanes<T>), CompactPoints<T>::kPanel);
    if (end <= sources.begin) continue;
    with_count<kBlockVectors>(strip.end - vector, [&](auto vectors) {
      for (int f = 0; f < products; ++f) {
        for (Index k = columns.begin; k < columns.end; k += piece) {
          multiply_strip<T, vectors.value>(
              features.at(f, vector, k), features.at(f, sources.begin / kLanes<T>, k),
              features.step, end - sources.begin, lesser(piece, columns.end - k),
              adds || k > columns.begin, tile.at(f, vector, sources.begin), tile.step);
        }
      }
    });
    sources.begin = end;
  }
}

// Gives the sources their view of a vector's coefficients.
template <class T>
__attribute__((noinline)) void mirror(int coefficients, const Lines<T>& tile, Index vector,
                                      Range sources, const Lines<T>& mirrored) {
  constexpr int kSide = kLanes<T>;
  const Index count = (lesser(sources.end, vector * kSide) - sources.begin) / kSide;
  for (int c = 0; c < coefficients; ++c) {
    const Vector<T>* from = tile.at(c, vector, sources.begin);
    Vector<T>* to = mirrored.at(c, sources.begin / kSide, vector * kSide);
    for (Index i = 0, step = mirrored.step; i < count; ++i) {
      Square<T> square;
      STEIN_UNROLL
      for (int e = 0; e < kSide; ++e) square[e] = from[i * kSide + e];
      transpose<T>(square);
      STEIN_UNROLL
      for (int e = 0; e < kSide; ++e) to[i * step + e] = square[e];
    }
  }
}

template <class T>
struct Gathering {
  const Vector<T>*coefficients, *features;
  Vector<T>*sums, *shared;  // the latter may be null
  Index coefficient_step, feature_step, sum_step, sources;
  T sign;
};

template <class T, int kVectors, int kRows>
__attribute__((noinline)) STEIN_FLATTEN void gather_columns(const Gathering<T>& g, Range columns) {
  using V = Pack<T, kVectors>;
  constexpr int kSide = kLanes<T>, kAtOnce = lesser(kSide, 4);
  const std::size_t count = g.sources;
  const Index step = g.coefficient_step, feature_step = g.feature_step;
  if (count < 1) __builtin_unreachable();
  for (Index k = columns.begin; k < columns.end; k += kRows) {
    V sums[kRows];
    STEIN_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] = V(0);
    const Vector<T>*coefficients = g.coefficients, *features = g.features + k;
    for (std::size_t j = 0; j < count; j += kAtOnce, coefficients += kAtOnce) {
      const T* scalars =
          reinterpret_cast<const T*>(features + j / kSide * feature_step) + j % kSide;
      STEIN_UNROLL
      for (int e = 0; e < kAtOnce; ++e) {
        const V right = V::generate([&](int i) { return coefficients[i * step + e]; });
        STEIN_UNROLL
        for (int r = 0; r < kRows; ++r)
          sums[r] = sums[r] + V::splat(scalars[r * kSide + e]) * right;
        asm volatile("" ::: "memory");  // or the loads are hoisted, and the sums spill
      }
    }
    const auto add_to = [&, sum_step = g.sum_step](Vector<T>* out, T sign) {
      STEIN_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        STEIN_UNROLL
        for (int r = 0; r < kRows; ++r) out[i * sum_step + k + r] += sign * sums[r].part[i];
      }
    };
    add_to(g.sums, g.sign);
    if (g.shared) add_to(g.shared, 1);
  }
}

// Adds the sources' terms to the strip's sums, in the columns and the entry after them.
template <class T>
void gather(const CompactPoints<T>& points, const Lines<T>& tile, Range strip, Range sources,
            const Lines<T>& features, Range columns, const Lines<T>& sums) {
  const Index count = columns.end - columns.begin + 1, whole = count / kBlockRows * kBlockRows;
  const auto sum = [&](int which) { return sums.at(which, strip.begin, columns.begin); };
  for (Index first = sources.begin; first < sources.end; first += kPassSources) {
    points.recipe.for_each_term(points.findings->is_spread, [&](Term term) {
      const Gathering<T> g{tile.at(term.coefficient, strip.begin, first),
                           features.at(term.feature, first / kLanes<T>, columns.begin),
                           sum(term.sum),
                           term.is_shared ? sum(term.sum + 1) : nullptr,
                           tile.step,
                           features.step,
                           sums.step,
                           lesser(kPassSources, sources.end - first),
                           T(term.sign)};
      with_count<kBlockVectors>(strip.end - strip.begin, [&](auto vectors) {
        constexpr int kVectors = vectors.value;
        gather_columns<T, kVectors, kBlockRows>(g, {0, whole});
        if (whole == count) return;
        with_count<kBlockRows - 1>(count - whole, [&](auto rows) {
          gather_columns<T, kVectors, rows.value>(g, {whole, count});
        });
      });
    });
  }
}

}  // namespace stein::STEIN_TARGET
