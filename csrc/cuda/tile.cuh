// The tile kernel. As in FlashAttention, a block keeps its owners, streams the sources through
// shared memory, multiplies on the tensor cores and applies the epilogue in registers. Each warp
// then hands its tile of u to a consumer, so the matrix never reaches memory.
#pragma once

#include "cuda/tile_products.cuh"

namespace stein::STEIN_TARGET {

// Calls visit(row tile, column tile, entry) for each of a lane's values.
template <int kRows, class Visitor>
STEIN_KERNEL_INLINE void for_each_entry(Visitor visit) {
  STEIN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    STEIN_UNROLL
    for (int e = 0; e < kColumnTiles * 4; ++e) visit(row, e / 4, e % 4);
  }
}

template <class T, class Layout>
class TileEngine {
  using G = Geometry<T, Layout>;
  static constexpr int kRows = G::kRows;

 public:
  STEIN_KERNEL_INLINE TileEngine(const G& geometry, const Place& place, Index first_source,
                                 int tiles)
      : g_(geometry), place_(place), products_(geometry, place, first_source, tiles) {
    const Job& job = g_.job;
    whole_end_ = sources_for(job, place.first_owner, 1, 1).end;
    if (place.first_owner + kRows * kGroup > job.owners.end) whole_end_ = 0;
  }

  // The warp's next tile, at unit bandwidth, with zeros for the pairs outside the job.
  STEIN_KERNEL_INLINE void next(Index first_source, Tile<T, kRows>& u) {
    Tile<T, kRows> products[Layout::kProducts] = {};
    const Stage stage = products_.next(products);

    unsigned untrusted = 0;
    if (is_suspect(stage)) {
      with_profile_of<Layout>(g_.problem,
                              [&](auto phi) { untrusted = find_untrusted(phi, stage, products); });
      asm volatile("" ::: "memory");  // reloading the terms is cheaper than spilling to keep them
    }
    with_profile_of<Layout>(g_.problem, [&](auto phi) {
      for_each_pair(stage, products, [&](int row, int column, int e, auto... pair) {
        u[row][column][e] = Layout::value(phi, pair...);
      });
    });
    if (untrusted) recompute(untrusted, first_source, u);
    mask(first_source, u);
  }

 private:
  STEIN_KERNEL_INLINE static const TermsSlot<T>& owner_terms(const Stage& stage, int row) {
    return *reinterpret_cast<const TermsSlot<T>*>(stage.owners + row * stage.owner_step);
  }
  STEIN_KERNEL_INLINE static const TermsSlot<T>& source_terms(const Stage& stage, int column) {
    return *reinterpret_cast<const TermsSlot<T>*>(stage.sources + column / 2 * stage.source_step);
  }

  // Calls visit(row tile, column tile, entry, products, owner's terms, source's terms).
  template <class Visitor>
  STEIN_KERNEL_INLINE void for_each_pair(const Stage& stage, const Tile<T, kRows>* products,
                                         Visitor visit) const {
    for_each_entry<kRows>([&](int row, int column, int e) {
      const TermsSlot<T>& owners = owner_terms(stage, row);
      const TermsSlot<T>& sources = source_terms(stage, column);
      T dots[Layout::kProducts], owner[Layout::kTerms], source[Layout::kTerms];
      STEIN_UNROLL
      for (int f = 0; f < Layout::kProducts; ++f) {
        dots[f] = products[f][row][column][e];
        if constexpr (sizeof(T) == 4) dots[f] *= owners.unscale[f] * sources.unscale[f];
      }
      STEIN_UNROLL
      for (int f = 0; f < Layout::kTerms; ++f) {
        owner[f] = owners.terms[f][place_.lane / 4 + e / 2 * 8];
        source[f] = sources.terms[f][place_.source_offset(column % 2, e)];
      }
      visit(row, column, e, &dots[0], &owner[0], &source[0]);
    });
  }

  STEIN_KERNEL_INLINE bool is_suspect(const Stage& stage) const {
    T owners = 0;
    STEIN_UNROLL
    for (int row = 0; row < kRows; ++row)
      owners = Math<T>::max(owners, owner_terms(stage, row).norm);
    return g_.trust.suspects(
        owners, Math<T>::max(source_terms(stage, 0).norm, source_terms(stage, 2).norm));
  }

  // One bit for each 16 x 8 result that holds an untrusted pair, the same in every lane.
  template <class Phi>
  STEIN_KERNEL_INLINE unsigned find_untrusted(Phi phi, const Stage& stage,
                                              const Tile<T, kRows>* products) const {
    if (g_.trust.norm < 0) return (1u << kRows * kColumnTiles) - 1;
    unsigned bits = 0;
    for_each_pair(stage, products, [&](int row, int column, int e, auto... pair) {
      bool bad = Layout::excess(phi, g_.trust, pair...) > 0;
      if (e == 0) bad |= owner_terms(stage, row).unfit + source_terms(stage, column).unfit > 0;
      if (bad) bits |= 1u << (row * kColumnTiles + column);
    });
    STEIN_UNROLL
    for (int other = 1; other < kWarp; other *= 2) bits |= shuffle_xor(bits, other);
    return bits;
  }

  STEIN_KERNEL_INLINE void recompute(unsigned untrusted, Index first_source,
                                     Tile<T, kRows>& u) const {
    const Problem& problem = g_.problem;
    const double inverse_length = 1 / length_of(problem, place_.item);
    STEIN_KEEP_ROLLED
    for (int which = 0; which < kRows * kColumnTiles; ++which) {
      const Index owner = place_.first_owner + which / kColumnTiles * kGroup;
      const Index source = first_source + which % kColumnTiles * 8;
      if (!(untrusted >> which & 1) || owner >= g_.job.owners.end || source >= g_.job.sources.end) {
        continue;
      }
      PairSums<double> sums[2][2];
      direct_fragment(g_.owners, g_.sources, place_.item, owner, source, inverse_length, sums);
      T values[4];
      STEIN_UNROLL
      for (int e = 0; e < 4; ++e) {
        const PairSums<double>& pair = sums[e / 2][e % 2];
        const auto phi = exact_profile(problem.profile, problem.beta, pair.r);
        values[e] = T(safe_value<Layout>(phi, pair, problem.d));
      }
      // Selects, since an index known only at run time would move the tile to local memory.
      for_each_entry<kRows>([&](int row, int column, int e) {
        u[row][column][e] = which == row * kColumnTiles + column ? values[e] : u[row][column][e];
      });
    }
  }

  STEIN_KERNEL_INLINE void mask(Index first_source, Tile<T, kRows>& u) const {
    const Job& job = g_.job;
    const Index lead = place_.first_owner - first_source;
    if (first_source + kWarpSources <= whole_end_ && lead + kRows * kGroup <= job.lags.end) return;
    const auto clip = [](Index count) {
      return int(lesser<Index>(greater<Index>(count, -99), 99));
    };
    const int owners = clip(job.owners.end - place_.first_owner);
    const int sources = clip(job.sources.end - first_source);
    const int least = job.triangle ? clip(job.lags.begin - lead) : -kWarpSources;
    const int end = clip(job.lags.end - lead);
    for_each_entry<kRows>([&](int row, int column, int e) {
      const int owner = row * kGroup + place_.lane / 4 + e / 2 * 8;
      const int source = place_.source_offset(column, e);
      if (owner >= owners || source >= sources || owner - source < least || owner - source >= end) {
        u[row][column][e] = 0;
      }
    });
  }

  const G& g_;
  const Place& place_;
  TileProducts<T, Layout> products_;
  Index whole_end_;  // tiles that end by this source are masked only by the longest lag
};

template <class T, class Layout>
struct TileArguments {
  Geometry<T, Layout> geometry;
  Partials partials;
};

// A consumer is a class template over <T, kRows> with
//   static Partials partials(problem, job, owner_blocks, splits), static wanted_blocks(job),
//   a constructor from (problem, job, partials, place), take(first_source, tile) and finish().
// If its partials are not plain copies, it also has a static collect(problem, job, partials,
// split_sources, context).
template <class T, class Layout, template <class, int> class Sink>
STEIN_KERNEL(kBlockThreads)
void tile_kernel(STEIN_CONSTANT TileArguments<T, Layout> arguments) {
  using G = Geometry<T, Layout>;
  const G& g = arguments.geometry;
  const Job& job = g.job;
  const Place place = g.place();
  const Index block_owner = job.owners.begin + place.owner_block * G::kBlockOwners;

  const Index split_begin = job.sources.begin + place.split * g.split_sources;
  const Range sources = sources_for(job, block_owner, G::kBlockOwners, kBlockSources);
  const Index begin = greater(sources.begin, split_begin);
  const Index end = lesser(sources.end, split_begin + g.split_sources);
  if (begin >= end) return;

  const int tiles = int(ceil_div(end - begin, kBlockSources));
  TileEngine<T, Layout> engine(g, place, begin, tiles);
  Sink<T, G::kRows> sink(g.problem, job, arguments.partials, place);
  STEIN_KEEP_ROLLED
  for (int tile = 0; tile < tiles; ++tile) {
    const Index first_source = begin + Index(tile) * kBlockSources + place.team * kWarpSources;
    Tile<T, G::kRows> u;
    engine.next(first_source, u);
    sink.take(first_source, u);
  }
  sink.finish();
}

template <class Sink, class = void>
constexpr bool kCollects = false;
template <class Sink>
constexpr bool kCollects<Sink, decltype(void(&Sink::collect))> = true;

template <template <class, int> class Sink, bool kWithBase = false>
Index run_tiles(const Problem& problem, const Job& job, const Context& context) {
  return with_precision(problem.is_double, [&](auto real) {
    return with_layout<kWithBase>(problem, [&](auto layout) {
      using T = decltype(real);
      using Layout = decltype(layout);
      using Chosen = Sink<T, kRowTiles<T, Layout>>;
      const Geometry<T, Layout> g(problem, job, Chosen::wanted_blocks(job), context);
      const Partials partials = Chosen::partials(problem, job, g.owner_blocks, g.splits);
      const Index bytes = problem.batch * partials.per_item() * Index(sizeof(double));
      if (!job.scratch) return bytes;
      if (bytes) fill_with_zeros(job.scratch, bytes, context);
      launch(tile_kernel<T, Layout, Sink>, g.blocks(), kBlockThreads, g.shared_bytes, context,
             TileArguments<T, Layout>{g, partials});
      if constexpr (kCollects<Chosen>) {
        Chosen::collect(problem, job, partials, g.split_sources, context);
      } else if (bytes) {
        collect(problem, job, partials, context);
      }
      return bytes;
    });
  });
}

}  // namespace stein::STEIN_TARGET
