// The linear pass: the exact copy of the points, then their features, packed into panels.
#pragma once

#include "common/exact.h"
#include "cpu/microkernel.h"
#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

// A tile has a strip of owners in the vector lanes, and broadcasts its sources one by one. Sums
// over the sources then never cross lanes.
template <class T>
using Strip = Pack<T, kBlockVectors>;
constexpr int kTileSources = kWordRows;

// Whole strips and whole tiles, on every target.
constexpr Index kPadding = 96;
static_assert(kPadding % Strip<float>::kSize == 0 && kOwnerAlignment % kPadding == 0);
static_assert(kPadding % kTileSources == 0 && kSourceAlignment % kTileSources == 0);

// One problem's part of a side's workspace.
template <class T, class Layout>
struct Panels {
  using Exact = ExactPoints<Layout::kPreconditioned>;
  static constexpr int kPanel = greater(kLanes<T>, kBlockRows);

  Index d, padded;
  Exact exact;
  T* features = nullptr;  // [product][panel][coordinate][point]
  T* terms = nullptr;     // [term][point]
  T* norms = nullptr;     // the largest of each exact panel

  Panels(const Problem& problem, Side side, Index item)
      : d(problem.d), padded(round_up(points_of(problem, side).n, kPadding)) {
    exact = {as<double>(points_of(problem, side).workspace + item * bytes(problem, side)), d};
    if (!problem.with_features) return;
    features = reinterpret_cast<T*>(exact.data + Exact::doubles(padded, d));
    terms = features + Layout::kProducts * padded * d;
    norms = terms + Layout::kTerms * padded;
  }

  static Index bytes(const Problem& problem, Side side) {
    const Index n = round_up(points_of(problem, side).n, kPadding);
    const Index values = (Layout::kProducts * problem.d + Layout::kTerms) * n + n / kExactPanel;
    const Index feature_bytes = problem.with_features ? values * Index(sizeof(T)) : 0;
    return round_up(Exact::doubles(n, problem.d) * 8 + feature_bytes, 64);
  }

  // Coordinate k of this feature is kPanel * k further on.
  STEIN_INLINE T* feature(int product, Index i) const {
    return features + (product * padded + (i & -kPanel)) * d + (i & (kPanel - 1));
  }

  STEIN_INLINE T norm(Index first, Index count) const {
    T largest = 0;
    for (Index panel = first / kExactPanel; panel <= (first + count - 1) / kExactPanel; ++panel) {
      largest = greater(largest, norms[panel]);
    }
    return largest;
  }
};

template <class T, class Layout>
void prepare_panel(const Problem& problem, Side side, Index item, Index first) {
  constexpr int kPanel = Panels<T, Layout>::kPanel;
  using V = Pack<double, kPanel / kLanes<double>>;
  const Points& points = points_of(problem, side);
  const Panels<T, Layout> panels(problem, side, item);
  const T* centre = as<const T>(problem.centre) + item * problem.d;
  const double inverse_length = 1 / length_of(problem, item);

  double squared_scores[kExactPanel], diagonal[kExactPanel], norms[kExactPanel] = {};
  for (int i = 0; i < kExactPanel; ++i) {
    squared_scores[i] = copy_point<T>(problem, points, item, first + i, panels.exact);
  }
  for (int lane = 0; lane < kExactPanel; lane += kPanel) {
    double* point = panels.exact.point(first + lane);
    if constexpr (Layout::kPreconditioned) precondition<V>(problem, centre, point);
    diagonal_value(problem, item, V::load(squared_scores + lane)).store(diagonal + lane);
    if (!problem.with_features) continue;
    V terms[Layout::kTerms], features[Layout::kProducts];
    for (V& term : terms) term = V(0);
    for (Index k = 0; k < problem.d; ++k) {
      const auto [w, p, s] =
          unit_coordinate<V, Layout::kPreconditioned>(point, k, centre[k], inverse_length);
      Layout::features(w, p, s, features);
      Layout::add_terms(w, p, s, terms);
      STEIN_UNROLL
      for (int f = 0; f < Layout::kProducts; ++f) {
        store_as(panels.feature(f, first + lane) + k * kPanel, features[f]);
      }
    }
    for (int f = 0; f < Layout::kTerms; ++f) {
      store_as(panels.terms + f * panels.padded + first + lane, terms[f]);
    }
    norm_of<Layout>(terms).store(norms + lane);
  }
  double largest = 0;
  for (int i = 0; i < kExactPanel && first + i < points.n; ++i) {
    largest = greater(largest, norms[i]);
    if (points.diagonal) as<double>(points.diagonal)[item * points.n + first + i] = diagonal[i];
  }
  if (problem.with_features) panels.norms[first / kExactPanel] = T(largest);
}

}  // namespace stein::STEIN_TARGET
