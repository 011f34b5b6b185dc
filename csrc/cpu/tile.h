// The tile engine: u for a strip of owners and kTileSources sources, into a buffer in L1.
// Each product gets all the registers in turn; the epilogue then reads them back.
#pragma once

#include "cpu/panels.h"

namespace stein::STEIN_TARGET {

// One task: a strip of owners against the job's sources.
struct Task {
  const Problem& problem;
  const Job& job;
  Index item;
  Index first_owner, owners;
  Range sources;  // cut to the lags, in a triangle
};

// Consumers see only this, so they are compiled once and not once per profile.
template <class T>
class Tiles {
 public:
  // u[j] for the source first_source + j, at unit bandwidth, with zeros outside the job.
  virtual void compute(Index first_source, Strip<T>* u) const = 0;

  // The sum of that tile's u[j], times weights[j] unless those are null.
  virtual Strip<T> sum(Index first_source, const T* weights) const = 0;

 protected:
  ~Tiles() = default;
};

// Calls visit(lane, sums) for the strip's lanes against the sources `source` and `source` + 1.
template <class T, class Layout, class Visitor>
STEIN_INLINE void for_each_direct_pair(const Task& task, const Panels<T, Layout>& owners,
                                       const Panels<T, Layout>& sources, Index source,
                                       Visitor visit) {
  const double inverse_length = 1 / length_of(task.problem, task.item);
  for (int lane = 0; lane < Strip<T>::kSize; lane += kLanes<double>) {
    PairSums<Pack<double, 1>> sums[1][2];
    direct_sums<Layout::kPreconditioned>(owners.exact.point(task.first_owner + lane), 0,
                                         sources.exact.point(source), owners.d, inverse_length,
                                         sums);
    visit(lane, sums[0]);
  }
}

// A task's owners and sources, and the products of their features.
template <class T, class Layout>
class PanelPair {
  using V = Strip<T>;
  static constexpr int kPanel = Panels<T, Layout>::kPanel;

 public:
  const Panels<T, Layout> owners, sources;

  explicit PanelPair(const Task& task)
      : owners(task.problem, Side::owners, task.item),
        sources(task.problem, Side::sources, task.item),
        piece_(piece_of(task.problem.d)) {
    for (int f = 0; f < Layout::kProducts; ++f) {
      for (int i = 0; i < kBlockVectors; ++i) {
        owner_features_[f][i] = owners.feature(f, task.first_owner + i * kLanes<T>);
      }
    }
  }

  STEIN_INLINE V owner_feature(int product, Index k) const {
    return V::generate(
        [&](int i) { return load_vector<Vector<T>>(owner_features_[product][i] + k * kPanel); });
  }

  // out[j], for each source of a tile.
  STEIN_INLINE void multiply(int product, Index first_source, V* out) const {
    multiply_piece<false>(product, first_source, 0, out);
    for (Index k = piece_; k < sources.d; k += piece_) {
      multiply_piece<true>(product, first_source, k, out);
    }
  }

 private:
  template <bool kAdd>
  __attribute__((noinline)) void multiply_piece(int product, Index first_source, Index k,
                                                V* __restrict out) const {
    const Index d = sources.d, depth = lesser(piece_, d - k);
    const T* vectors[kBlockVectors];
    STEIN_UNROLL
    for (int i = 0; i < kBlockVectors; ++i) vectors[i] = owner_features_[product][i] + k * kPanel;
    const T* panel = sources.feature(product, first_source) + k * kPanel;
    for (const V* end = out + kTileSources; out != end; panel += d * kPanel) {
      STEIN_UNROLL
      for (int j = 0; j < kPanel; j += kBlockRows) {
        V sums[kBlockRows];
        STEIN_TARGET::multiply(panel + j, 1, kPanel, vectors, kPanel, depth, sums);
        STEIN_UNROLL
        for (int r = 0; r < kBlockRows; ++r, ++out) *out = kAdd ? *out + sums[r] : sums[r];
      }
    }
  }

  Index piece_;
  const T* owner_features_[Layout::kProducts][kBlockVectors];
};

template <class T, class Layout, class Phi>
class TileEngine final : public Tiles<T> {
  using V = Strip<T>;
  using Products = V[Layout::kProducts][kTileSources];
  static constexpr int kPanel = Panels<T, Layout>::kPanel;
  // Up to this d, a trip through the buffer costs more than a small register block does.
  static constexpr int kShallow = kVectorBytes == 64 ? (Layout::kProducts <= 2 ? 16 : 13) : 8;
  // Sources per step there. More of them save loads, but leave the epilogue too few registers.
  static constexpr int kShallowRows = kVectorBytes == 64 && Layout::kProducts < 4 ? 2 : 1;
  static constexpr int kMostShallowRows =
      kVectorBytes == 64 && Layout::kProducts <= 2 ? 4 : kShallowRows;

 public:
  TileEngine(const Task& task, Phi phi)
      : task_(task),
        phi_(phi),
        pair_(task),
        trust_(trust_for<T>(task.problem, 1)),
        owner_norm_(pair_.owners.norm(task.first_owner, V::kSize)) {
    for (int f = 0; f < Layout::kTerms; ++f) {
      owner_terms_[f] = V::load(pair_.owners.terms + f * pair_.owners.padded + task.first_owner);
    }
    for (int f = 0; f < Layout::kProducts; ++f) {
      for (Index k = 0; k < lesser<Index>(pair_.owners.d, kShallow); ++k) {
        shallow_features_[k][f] = pair_.owner_feature(f, k);
      }
    }
  }

  void compute(Index first_source, V* u) const override {
    std::uint32_t untrusted = ~0u;  // a bit per source
    if (trust_.norm >= 0) {
      Products products;
      for (int f = 0; f < Layout::kProducts; ++f) pair_.multiply(f, first_source, products[f]);
      untrusted = find_untrusted(first_source, products);
      if (~untrusted) epilogue(first_source, products, u);
    }
    if (untrusted) recompute(untrusted, first_source, u);
    if (!is_whole(first_source)) mask(first_source, u);
  }

  V sum(Index first_source, const T* weights) const override {
    if (pair_.owners.d <= kShallow && is_whole(first_source) && !is_suspect(first_source)) {
      if (weights) {
        return pair_.owners.d < 6 ? shallow_sum<true, kShallowRows>(first_source, weights)
                                  : shallow_sum<true, kMostShallowRows>(first_source, weights);
      }
      return pair_.owners.d < 6 ? shallow_sum<false, kShallowRows>(first_source, nullptr)
                                : shallow_sum<false, kMostShallowRows>(first_source, nullptr);
    }
    V u[kTileSources], sums[2] = {V(0), V(0)};  // two chains cover the latency of an addition
    compute(first_source, u);
    for (int j = 0; j < kTileSources; j += 2) {
      sums[0] = weights ? sums[0] + V::splat(weights[j]) * u[j] : sums[0] + u[j];
      sums[1] = weights ? sums[1] + V::splat(weights[j + 1]) * u[j + 1] : sums[1] + u[j + 1];
    }
    return sums[0] + sums[1];
  }

 private:
  STEIN_INLINE bool is_suspect(Index first_source) const {
    return trust_.suspects(owner_norm_, pair_.sources.norm(first_source, kTileSources));
  }

  STEIN_INLINE bool is_whole(Index first_source) const {
    const Index end = first_source + kTileSources;
    const Index lead = task_.first_owner - first_source;
    const Range lags = task_.job.lags;
    return task_.owners == V::kSize && end <= task_.sources.end &&
           (!task_.job.triangle ||
            (lead - kTileSources + 1 >= lags.begin && lead + V::kSize <= lags.end));
  }

  // Calls visit(j, products, owners' terms, source's terms) for each source of the tile.
  template <class Visitor>
  STEIN_INLINE void for_each_source(Index first_source, const Products& products,
                                    Visitor visit) const {
    const T* terms = pair_.sources.terms + first_source;
    const Index padded = pair_.sources.padded;
    for (int j = 0; j < kTileSources; ++j) {
      V dots[Layout::kProducts], source[Layout::kTerms];
      STEIN_UNROLL
      for (int f = 0; f < Layout::kProducts; ++f) dots[f] = products[f][j];
      STEIN_UNROLL
      for (int f = 0; f < Layout::kTerms; ++f) source[f] = V::splat(terms[f * padded + j]);
      visit(j, &dots[0], &owner_terms_[0], &source[0]);
    }
  }

  __attribute__((noinline)) STEIN_FLATTEN void epilogue(Index first_source,
                                                        const Products& products,
                                                        V* __restrict u) const {
    const Phi phi = phi_;
    for_each_source(first_source, products,
                    [&](int j, auto... pair) { u[j] = Layout::value(phi, pair...); });
  }

  // Products, epilogue and sum in one pass, all in registers.
  template <bool kWeighted, int kRows>
  __attribute__((noinline)) STEIN_FLATTEN V shallow_sum(Index first_source,
                                                        const T* weights) const {
    const Phi phi = phi_;
    const Index d = pair_.sources.d, padded = pair_.sources.padded;
    const T* terms = pair_.sources.terms + first_source;
    V sum(0);
    for (int first = 0; first < kTileSources; first += kPanel) {
      const T* panel = pair_.sources.feature(0, first_source + first);
      for (int j = 0; j < kPanel; j += kRows) {
        V dots[kRows][Layout::kProducts];
        const auto step = [&](Index k, bool starts) {
          STEIN_UNROLL
          for (int e = 0; e < Layout::kProducts * kRows; ++e) {
            const int f = e / kRows, r = e % kRows;
            const V product =
                V::splat(panel[f * padded * d + k * kPanel + j + r]) * shallow_features_[k][f];
            dots[r][f] = starts ? product : dots[r][f] + product;
          }
        };
        step(0, true);
        for (Index k = 1; k < d; ++k) step(k, false);
        STEIN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          V source[Layout::kTerms];
          STEIN_UNROLL
          for (int f = 0; f < Layout::kTerms; ++f)
            source[f] = V::splat(terms[f * padded + first + j + r]);
          const V u = Layout::value(phi, dots[r], owner_terms_, source);
          sum = kWeighted ? sum + V::splat(weights[first + j + r]) * u : sum + u;
        }
      }
    }
    return sum;
  }

  STEIN_FLATTEN std::uint32_t find_untrusted(Index first_source, const Products& products) const {
    if (!is_suspect(first_source)) return 0;
    std::uint32_t bits = 0;
    for_each_source(first_source, products, [&](int j, auto... pair) {
      bits |= std::uint32_t(any_positive(Layout::excess(phi_, trust_, pair...))) << j;
    });
    return bits;
  }

  __attribute__((noinline)) STEIN_FLATTEN void recompute(std::uint32_t untrusted,
                                                         Index first_source, V* u) const {
    for (int j = 0; j < kTileSources && first_source + j < task_.sources.end; j += 2) {
      if (!(untrusted >> j & 3)) continue;
      for_each_direct_pair(
          task_, pair_.owners, pair_.sources, first_source + j, [&](int lane, auto& sums) {
            STEIN_UNROLL
            for (int e = 0; e < 2; ++e) {
              store_as(reinterpret_cast<T*>(u + j + e) + lane,
                       safe_value<Layout>(phi_(sums[e].r), sums[e], pair_.owners.d));
            }
          });
    }
  }

  void mask(Index first_source, V* u) const {
    const Index sources = task_.sources.end - first_source;
    const Index lead = task_.first_owner - first_source;
    const Range lags =
        task_.job.triangle ? task_.job.lags : Range{lead - kTileSources, lead + V::kSize};
    T indices[V::kSize];
    for (int i = 0; i < V::kSize; ++i) indices[i] = i < task_.owners ? T(i) : T(-1);
    const V lanes = V::load(indices);
    for (int j = 0; j < kTileSources; ++j) {
      const V last_masked(double(greater<Index>(lags.begin - 1 + j - lead, -1)));
      const V end(double(j < sources ? lags.end + j - lead : -1));
      u[j] = Math<V>::if_greater(lanes, last_masked, Math<V>::if_greater(end, lanes, u[j], V(0)),
                                 V(0));
    }
  }

  const Task& task_;
  Phi phi_;
  PanelPair<T, Layout> pair_;
  Trust<T> trust_;
  T owner_norm_;
  V shallow_features_[kShallow][Layout::kProducts];
  V owner_terms_[Layout::kTerms];
};

// Calls consume(tiles) with the engine that serves the task's problem.
template <class T, class Consume>
void with_tiles(const Task& task, Consume consume) {
  with_layout<true>(task.problem, [&](auto layout) {
    using Layout = decltype(layout);
    with_profile_of<Layout>(task.problem, [&](auto phi) {
      consume(static_cast<const Tiles<T>&>(TileEngine<T, Layout, decltype(phi)>(task, phi)));
    });
  });
}

// Products with a matrix take several tiles at once, to amortise their accumulators.
constexpr int kSlabSources = 4 * kTileSources;

// Calls visit(first source, count, u) for each slab of the task's tiles.
template <class T, template <class> class Source, class Visitor>
STEIN_INLINE void for_each_slab(const Task& task, const Source<T>& tiles, Visitor visit) {
  Strip<T> u[kSlabSources];
  for (Index first = task.sources.begin; first < task.sources.end; first += kSlabSources) {
    const Index count = lesser<Index>(kSlabSources, task.sources.end - first);
    for (int j = 0; j < count; j += kTileSources) tiles.compute(first + j, u + j);
    visit(first, count, reinterpret_cast<const T*>(u));
  }
}

}  // namespace stein::STEIN_TARGET
