// The coefficients of the product form, for 16 owners against 32 sources, in float32.
#pragma once

#include "common/pullback_forms.h"
#include "cuda/pullback_plan.cuh"
#include "cuda/tile_products.cuh"

namespace stein::STEIN_TARGET {

using Fragment = Operands<float>::Fragment;
constexpr int kTileEntries = kColumnTiles * 4;  // of a lane
constexpr int kColumns = 8;                     // of one result of the second product

// The features that the coefficients multiply: of even coefficients, then of odd ones.
template <class Form>
constexpr int kGathered = lesser(Form::kCoefficients, 2);

// Of a tile of columns: a high and a low part for each.
template <class Form>
constexpr int kColumnSlots = 2 * kGathered<Form>;

// What a tile of sources adds to its groups' terms.
struct alignas(16) SourceTile {
  float unscale[2];  // of each gathered feature
  float unfit;
};

template <class Form>
struct ProductArguments {
  Problem problem;
  Job job;
  PullPlan plan;
  Workspace<float, typename Form::Layout> owners, sources;
  Trust<float> trust;
  Index column_tiles;
  Address headers;     // SourceTile [item][tile]
  Address transposed;  // Fragment [item][tile][column tile][feature][high, low][lane]
  Address stash;       // TileOperands, as Fragment [item][group][tile][part][lane]

  STEIN_INLINE SourceTile& header(Index item, Index tile) const {
    return as<SourceTile>(headers)[item * plan.tiles + tile];
  }
  STEIN_INLINE Fragment* columns(Index item, Index tile, Index column_tile) const {
    const Index index = (item * round_up(plan.tiles, kTeams) + tile) * column_tiles + column_tile;
    return as<Fragment>(transposed) + index * (kColumnSlots<Form> * kWarp);
  }
};

// A lane's coefficients as A operands, whose k runs over the sources, and its share of the totals.
// A row is the owner g or g + 8.
template <class Form>
struct alignas(16) TileOperands {
  Fragment high[Form::kCoefficients][2], low[Form::kCoefficients][2];
  float unscale[Form::kVectors][2];
  float totals[2][Form::kTotals];
};

STEIN_KERNEL_INLINE float lane_sum(float value, int last = 16) {
  STEIN_UNROLL
  for (int mask = 1; mask <= last; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

// Finds the coefficients of one of a warp's groups of owners, against one tile of sources.
template <class Form>
class CoefficientTile {
  using Layout = typename Form::Layout;
  using Judge = TileTrust<Form, float>;
  using Header = TermsSlot<float>;
  using Values = float[kTileEntries];

 public:
  // `stage` is at the terms.
  STEIN_KERNEL_INLINE CoefficientTile(const ProductArguments<Form>& arguments, const Place& place,
                                      int row, Index tile, const Stage& stage)
      : a_(arguments),
        item_(place.item),
        group_((place.first_owner - a_.job.owners.begin) / kGroup + row),
        tile_(tile),
        lane_(place.lane),
        has_second_(a_.job.sources.begin + tile * kWarpSources + kGroup < a_.job.sources.end),
        owners_(stage.owners + row * stage.owner_step),
        sources_{stage.sources, stage.sources + (has_second_ ? stage.source_step : 0)} {}

  // False if the tile lies outside the job, or is left to the differences.
  template <int kRows>
  STEIN_KERNEL_INLINE bool find(const Tile<float, kRows>* given, int row,
                                TileOperands<Form>& out) const {
    if (group_ >= a_.plan.groups || tile_ >= a_.plan.tiles) return false;
    Values products[Layout::kProducts], weights, coefficients[Form::kCoefficients];
    // What follows the last group may be anything, so the first one's terms stand in, with no
    // weight.
    STEIN_UNROLL
    for (int e = 0; e < Layout::kProducts * kTileEntries; ++e) {
      const int f = e / kTileEntries, entry = e % kTileEntries;
      products[f][entry] = entry < 8 || has_second_ ? given[f][row][entry / 4][entry % 4] : 0;
    }
    find_weights(a_.job.sources.begin + tile_ * kWarpSources, weights);

    const SourceTile tile_header = *in_global_memory(&a_.header(item_, tile_));
    const Header &own = header(owners_), &one = header(sources_[0]), &two = header(sources_[1]);
    bool untrusted = tile_header.unfit + own.unfit + one.unfit + two.unfit > 0;
    const bool is_suspect = a_.trust.suspects(own.norm, fmaxf(one.norm, two.norm));
    float margins[Form::kVectors] = {};
    STEIN_UNROLL
    for (int e = 0; e < 2 * Form::kTotals; ++e) out.totals[e % 2][e / 2] = 0;
    with_profile<true, Form::kWithOthers>(a_.problem.profile, a_.problem.beta, [&](auto phi) {
      if (is_suspect) {
        for_each_pair(products, [&](int e, auto... pair) {
          untrusted |= (weights[e] != 0) & (Judge::excess(phi, a_.trust, pair...) > 0);
        });
        asm volatile("" ::: "memory");  // reloading the terms is cheaper than spilling to keep them
      }
      for_each_pair(products, [&](int e, auto dots, auto owner, auto source) {
        float values[Form::kCoefficients];
        Form::coefficients(phi, dots, owner, source, weights[e], values, out.totals[row_of(e)]);
        Judge::add_margins(dots, owner, source, Judge::reach(owner), values, margins);
        STEIN_UNROLL
        for (int c = 0; c < Form::kCoefficients; ++c) coefficients[c][e] = values[c];
      });
    });
    if (is_untrusted(untrusted, margins)) {
      if (lane_ == 0) a_.plan.flags(item_, group_)[tile_] = 1;
      return false;
    }
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) split(v, coefficients, tile_header, out);
    return true;
  }

 private:
  STEIN_KERNEL_INLINE static constexpr int row_of(int e) { return e % 4 / 2; }
  STEIN_KERNEL_INLINE int source_of(int e) const { return e / 4 * 8 + lane_ % 4 * 2 + e % 2; }

  STEIN_KERNEL_INLINE static const Header& header(const char* terms) {
    return *reinterpret_cast<const Header*>(terms);
  }

  STEIN_KERNEL_INLINE void find_weights(Index first_source, Values& weights) const {
    const Job& job = a_.job;
    const Index first_owner = job.owners.begin + group_ * kGroup, lead = first_owner - first_source;
    const int owners = int(lesser<Index>(job.owners.end - first_owner, kGroup));
    const int sources = int(lesser<Index>(job.sources.end - first_source, kWarpSources));
    const bool has_diagonal = job.pull.off_diagonal && lead >= 0 && lead < kWarpSources;
    STEIN_UNROLL
    for (int e = 0; e < kTileEntries; ++e) weights[e] = 1;
    if (job.operand) {
      const Index line = job.pull.dense ? a_.problem.owners.n : 1;
      const float* given =
          as<const float>(job.operand) + (item_ * a_.problem.sources.n + first_source) * line;
      STEIN_UNROLL
      for (int e = 0; e < kTileEntries; ++e) {
        const Index owner = first_owner + lesser(lane_ / 4 + 8 * row_of(e), owners - 1);
        weights[e] = load_constant(given + lesser(source_of(e), sources - 1) * line +
                                   (job.pull.dense ? owner : 0));
      }
    }
    if (owners == kGroup && sources == kWarpSources && !has_diagonal) return;
    const int skipped = has_diagonal ? int(lead) : kWarpSources;
    STEIN_UNROLL
    for (int e = 0; e < kTileEntries; ++e) {
      const int owner = lane_ / 4 + 8 * row_of(e), source = source_of(e);
      if ((owner >= owners) | (source >= sources) | (source - owner == skipped)) weights[e] = 0;
    }
  }

  // Calls visit(entry, products, owner's terms, source's terms).
  template <class Visitor>
  STEIN_KERNEL_INLINE void for_each_pair(const Values* products, Visitor visit) const {
    STEIN_UNROLL
    for (int e = 0; e < kTileEntries; ++e) {
      const Header &own = header(owners_), &other = header(sources_[e / 8]);
      float dots[Layout::kProducts], owner[Layout::kTerms], source[Layout::kTerms];
      STEIN_UNROLL
      for (int f = 0; f < Layout::kProducts; ++f) {
        dots[f] = products[f][e] * (own.unscale[f] * other.unscale[f]);
      }
      STEIN_UNROLL
      for (int f = 0; f < Layout::kTerms; ++f) {
        owner[f] = own.terms[f][lane_ / 4 + 8 * row_of(e)];
        source[f] = other.pair(f, e / 4 % 2 * 4 + lane_ % 4).value[e % 2];
      }
      visit(e, &dots[0], &owner[0], &source[0]);
    }
  }

  STEIN_KERNEL_INLINE static bool is_untrusted(bool has_bad_pair,
                                               const float (&margins)[Form::kVectors]) {
    bool is_doubtful = has_bad_pair;
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) is_doubtful |= margins[v] < 0;
    if (!any_lane(is_doubtful)) return false;
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) has_bad_pair |= lane_sum(margins[v]) < 0;
    return any_lane(has_bad_pair);
  }

  // The terms of one sum share their accumulators, so each row brings them to one scale.
  STEIN_KERNEL_INLINE static void split(int vector, const Values* coefficients,
                                        const SourceTile& tile, TileOperands<Form>& out) {
    const auto for_each_term = [&](auto visit) {
      STEIN_UNROLL
      for (int c = 0; c < Form::kCoefficients; ++c) {
        if (Form::vector_of(c) == vector) visit(c);
      }
    };
    float top = 0, share[Form::kCoefficients];
    for_each_term([&](int c) { top = fmaxf(top, tile.unscale[c % 2]); });
    for_each_term([&](int c) {
      share[c] = Form::kWithOthers ? tile.unscale[c % 2] * reciprocal_of_power(top) : 1;
    });
    STEIN_UNROLL
    for (int row = 0; row < 2; ++row) {
      float largest = 0;
      for_each_term([&](int c) {
        float size = 0;
        STEIN_UNROLL
        for (int e = 0; e < kTileEntries; ++e) {
          if (row_of(e) == row) size = fmaxf(size, fabsf(coefficients[c][e]));
        }
        largest = fmaxf(largest, size * share[c]);
      });
      const float scale = half_scale(lane_max(largest, 1, 2));
      out.unscale[vector][row] = top * reciprocal_of_power(scale);
      for_each_term([&](int c) {
        STEIN_UNROLL
        for (int j = 0; j < kColumnTiles; ++j) {
          const float* pair = &coefficients[c][4 * j + 2 * row];
          const int part = j % 2 * 2 + row;
          split_halves(pair[0] * (scale * share[c]), pair[1] * (scale * share[c]),
                       out.high[c][j / 2].part[part], out.low[c][j / 2].part[part]);
        }
      });
    }
  }

  const ProductArguments<Form>& a_;
  Index item_, group_, tile_;
  int lane_;
  bool has_second_;
  const char *owners_, *sources_[2];
};

}  // namespace stein::STEIN_TARGET
