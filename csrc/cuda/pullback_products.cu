// The witness and the gradients on the tensor cores. common/pullback_forms.h has the formulas.
//
// If a group's sums fit a warp's registers, one kernel finds each tile's coefficients and applies
// them. For a wider d, one kernel stashes the coefficients, and the next applies them with the
// columns shared out among its blocks.
#include "cuda/pullback_tile.cuh"

namespace stein::STEIN_TARGET {
namespace {

// Tiles of columns, and warps to a block: as many of each as the registers allow.
template <class Form>
constexpr int kWidth = Form::kVectors < 3 ? 8 : 4;
template <class Form>
constexpr bool kCanFuse = Form::kVectors < 3;
template <class Form>
constexpr int kFusedWarps = Form::kVectors == 1 && !Form::Layout::kPreconditioned ? 12 : 8;
template <class Form>
using FusedSums = ColumnSums<Form, kWidth<Form>, Form::kVectors == 2 ? Form::kCoefficients / 2 : 0,
                             kFusedWarps<Form> * kWarp>;
constexpr int kWideWarps = 4, kTransposingWarps = 8;

template <class Form>
constexpr int kStashParts = sizeof(TileOperands<Form>) / sizeof(Fragment);

template <class Form>
bool is_fused(Index d) {
  return kCanFuse<Form> && d <= kWidth<Form> * kColumns;
}

// A block per tile of sources: their gathered features as B operands, whose k runs over them.
template <class Form>
STEIN_KERNEL(kTransposingWarps* kWarp)
void transpose_kernel(STEIN_CONSTANT ProductArguments<Form> a) {
  using Layout = typename Form::Layout;
  const Index item = block_index() / a.plan.tiles, tile = block_index() % a.plan.tiles;
  const Index first = a.job.sources.begin + tile * kWarpSources, d = a.problem.d;
  const int lane = thread_index() % kWarp, warp = thread_index() / kWarp;
  const double inverse_length = 1 / length_of(a.problem, item);
  const auto feature = [&](int which, int source, Index k) {
    if (first + source >= a.job.sources.end || k >= d) return 0.0f;
    const auto [w, p, s] = unit_coordinate<double, Layout::kPreconditioned>(
        a.sources.exact(item).point(first + source), k,
        as<const float>(a.problem.centre)[item * d + k], inverse_length);
    double features[Layout::kProducts];
    Layout::features(w, p, s, features);
    return float(features[Form::feature_of(which)]);
  };
  auto* sizes = reinterpret_cast<float (*)[kTransposingWarps][kWarp]>(shared_memory());
  SourceTile header{};
  STEIN_UNROLL
  for (int which = 0; which < kGathered<Form>; ++which) {
    float own = 0;
    for (Index k = warp; k < d; k += kTransposingWarps) {
      own = fmaxf(own, fabsf(feature(which, lane, k)));
    }
    sizes[which][warp][lane] = own;
    block_barrier();
    for (int other = 0; other < kTransposingWarps; ++other) {
      own = fmaxf(own, sizes[which][other][lane]);
    }
    // Halves resolve 2^-39 of the tile's largest feature, and each point needs 2^-23 of its own.
    const float largest = lane_max(own), scale = half_scale(largest);
    if (any_lane(own > 0 && (largest > 0x1p16f * own || own < 0x1p-80f))) header.unfit = 1;
    header.unscale[which] = 1 / scale;
    for (Index column_tile = warp; column_tile < a.column_tiles; column_tile += kTransposingWarps) {
      const Index k = column_tile * kColumns + lane / 4;
      Fragment high, low;
      STEIN_UNROLL
      for (int j = 0; j < kColumnTiles; ++j) {
        const int source = 8 * j + lane % 4 * 2;
        split_halves(feature(which, source, k) * scale, feature(which, source + 1, k) * scale,
                     high.part[j], low.part[j]);
      }
      Fragment* out = a.columns(item, tile, column_tile) + 2 * which * kWarp + lane;
      out[0] = high;
      out[kWarp] = low;
    }
  }
  if (thread_index() == 0) a.header(item, tile) = header;
}

// The grid is [item][part][block of groups]: neighbours read the same sources, from L2.
struct WarpPlace {
  Index item, part, group;

  STEIN_KERNEL_INLINE WarpPlace(Index block, Index parts, Index groups, int warps) {
    const unsigned blocks = unsigned(ceil_div(groups, warps)), column = unsigned(block) / blocks;
    item = column / unsigned(parts);
    part = column % unsigned(parts);
    group = unsigned(block) % blocks * warps + uniform(thread_index() / kWarp);
  }
};

template <class Form>
STEIN_KERNEL(kFusedWarps<Form>* kWarp)
void fused_kernel(STEIN_CONSTANT ProductArguments<Form> a) {
  const WarpPlace place(block_index(), a.plan.splits, a.plan.groups, kFusedWarps<Form>);
  if (place.group >= a.plan.groups) return;
  const CoefficientTiles<Form> tiles(a, place.item, place.group);
  FusedSums<Form>(a, place.item, place.group, place.part, 0)
      .run([&](int tile, TileOperands<Form>& operands) { return tiles.find(tile, operands); });
}

template <class Form>
STEIN_KERNEL_INLINE Fragment* stashed(const ProductArguments<Form>& a, const WarpPlace& place,
                                      Index tile) {
  const Index index = (place.item * a.plan.groups + place.group) * a.plan.tiles + tile;
  return as<Fragment>(a.stash) + index * kStashParts<Form> * kWarp + thread_index() % kWarp;
}

// A block per tile of sources.
template <class Form>
STEIN_KERNEL(kWideWarps* kWarp)
void stash_kernel(STEIN_CONSTANT ProductArguments<Form> a) {
  const WarpPlace place(block_index(), a.plan.tiles, a.plan.groups, kWideWarps);
  TileOperands<Form> operands;
  if (place.group >= a.plan.groups) return;
  if (!CoefficientTiles<Form>(a, place.item, place.group).find(place.part, operands)) return;
  Fragment* out = stashed(a, place, place.part);
  STEIN_UNROLL
  for (int part = 0; part < kStashParts<Form>; ++part) {
    out[part * kWarp] = reinterpret_cast<const Fragment*>(&operands)[part];
  }
}

// Neighbouring blocks take different columns of the same coefficients.
template <class Form>
STEIN_KERNEL(kWideWarps* kWarp)
void apply_kernel(STEIN_CONSTANT ProductArguments<Form> a) {
  const Index pieces = ceil_div(a.column_tiles, kWidth<Form>);
  const WarpPlace place(block_index() / pieces, a.plan.splits, a.plan.groups, kWideWarps);
  if (place.group >= a.plan.groups) return;
  ColumnSums<Form, kWidth<Form>> sums(a, place.item, place.group, place.part,
                                      block_index() % pieces * kWidth<Form>);
  const char* untrusted = a.plan.flags(place.item, place.group);
  sums.run([&](int tile, TileOperands<Form>& operands) {
    if (untrusted[tile]) return false;
    const Fragment* parts = stashed(a, place, tile);
    STEIN_UNROLL
    for (int part = 0; part < kStashParts<Form>; ++part) {
      reinterpret_cast<Fragment*>(&operands)[part] = load_fragment<Fragment>(parts + part * kWarp);
    }
    return true;
  });
}

template <class Form>
Index blocks_of(Index groups, Index d) {
  return is_fused<Form>(d) ? ceil_div(groups, kFusedWarps<Form>)
                           : ceil_div(groups, kWideWarps) * ceil_div(d, kWidth<Form> * kColumns);
}

template <class Form>
Index run_form(const Problem& problem, const Job& job, const PullPlan& plan, Address memory,
               const Context& context) {
  const Index tiles = problem.batch * plan.tiles, d = problem.d;
  const Index column_tiles = ceil_div(d, kColumns);
  const Index transposed = round_up(tiles * sizeof(SourceTile), kSlotBytes);
  const Index stash = transposed + tiles * column_tiles * kGathered<Form> * 2 * kSlotBytes;
  if (!memory) {
    return stash + (is_fused<Form>(d) ? 0 : tiles * plan.groups * kStashParts<Form> * kSlotBytes);
  }
  const ProductArguments<Form> arguments{problem,
                                         job,
                                         plan,
                                         {problem, Side::owners},
                                         {problem, Side::sources},
                                         trust_for<float>(problem, Operands<float>::kRoughness),
                                         Operands<float>::slots(d),
                                         column_tiles,
                                         memory,
                                         memory + transposed,
                                         memory + stash};
  launch(transpose_kernel<Form>, tiles, kTransposingWarps * kWarp,
         2 * kTransposingWarps * kWarp * sizeof(float), context, arguments);
  const Index blocks = problem.batch * plan.splits * blocks_of<Form>(plan.groups, d);
  if (!is_fused<Form>(d)) {
    launch(stash_kernel<Form>, tiles * ceil_div(plan.groups, kWideWarps), kWideWarps * kWarp, 0,
           context, arguments);
    launch(apply_kernel<Form>, blocks, kWideWarps * kWarp, 0, context, arguments);
  } else if constexpr (kCanFuse<Form>) {
    launch(fused_kernel<Form>, blocks, kFusedWarps<Form> * kWarp, FusedSums<Form>::kSharedBytes,
           context, arguments);
  }
  return 0;
}

}  // namespace

Index product_blocks(const Problem& problem, const Job& job) {
  const Index groups = ceil_div(job.owners.end - job.owners.begin, kGroup);
  return with_form(problem, job,
                   [&](auto form) { return blocks_of<decltype(form)>(groups, problem.d); });
}

Index pull_by_products(const Problem& problem, const Job& job, const PullPlan& plan, Address memory,
                       const Context& context) {
  return with_form(problem, job, [&](auto form) {
    return run_form<decltype(form)>(problem, job, plan, memory, context);
  });
}

}  // namespace stein::STEIN_TARGET
