// The witness and the gradients on the tensor cores. common/pullback_forms.h has the formulas.
//
// The points' features come through the tile kernel's pipeline. If a group's sums fit a warp's
// registers, one kernel finds each tile's coefficients and applies them. For a wider d, one kernel
// stashes the coefficients, and the next applies them with the columns shared out among its blocks.
#include "cuda/pullback_sums.cuh"

namespace stein::STEIN_TARGET {
namespace {

// Tiles of columns, and groups of owners to a warp: as many of each as the registers allow.
template <class Form>
constexpr int kApplyingWidth = Form::kVectors == 3        ? 6
                               : Form::kCoefficients == 4 ? 14
                                                          : 16;
constexpr int kFusedWidth = 8;
template <class Form, bool kFused>
constexpr int kPullRows = Form::kCoefficients <= (kFused ? 1 : 4) ? 2 : 1;
template <class Form>
constexpr bool kCanFuse = Form::kVectors < 3;

template <class Form, bool kFused>
struct PullWork {
  static constexpr int kRows = kPullRows<Form, kFused>;
  static constexpr bool kHasTail = kFused;  // the sources' features for the second product
  STEIN_INLINE static constexpr bool uses(int product) { return Form::uses(product); }
};

template <class Form, bool kFused>
using PullGeometry = Geometry<float, typename Form::Layout, PullWork<Form, kFused>>;
template <class Form>
using FusedSums = ColumnSums<Form, kPullRows<Form, true>, kFusedWidth,
                             Form::kVectors == 2 ? Form::kCoefficients / 2 : 0>;

template <class Form, bool kFused>
struct PipelineArguments {
  ProductArguments<Form> common;
  PullGeometry<Form, kFused> geometry;
};

template <class Form>
struct ApplyingArguments {
  ProductArguments<Form> common;
  int stages;
};

constexpr int kApplyingWarps = 8, kTransposingWarps = 8;

template <class Form>
constexpr int kStashParts = sizeof(TileOperands<Form>) / sizeof(Fragment);
template <class Form>
constexpr int kApplyingStageBytes = kApplyingWidth<Form> * kColumnSlots<Form> * kSlotBytes;

template <class Form>
PullGeometry<Form, true> fused_geometry(const Problem& problem, const Job& job,
                                        const Context& context) {
  const int sums = FusedSums<Form>::shared_bytes(ceil_div(problem.d, kColumns));
  return {problem, job, shared_memory_limit(context) - sums};
}

template <class Form>
bool is_fused(const Problem& problem, const Job& job, const Context& context) {
  if constexpr (kCanFuse<Form>) {
    return problem.d <= kFusedWidth * kColumns &&
           fused_geometry<Form>(problem, job, context).fits();
  } else {
    return false;
  }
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

// A warp's way through its team's tiles of the block's split.
template <class Form, bool kFused>
struct WarpTiles {
  static constexpr int kRows = kPullRows<Form, kFused>;
  using Products = Tile<float, kRows>[Form::Layout::kProducts];

  const Place& place;
  Index first_group;  // of the warp's owners, among the job's
  Index first;        // of the block's tiles of kWarpSources
  int count;
  TileProducts<float, typename Form::Layout, PullWork<Form, kFused>> stream;

  STEIN_KERNEL_INLINE WarpTiles(const PullGeometry<Form, kFused>& g, const Place& place_)
      : place(place_),
        first_group((place.first_owner - g.job.owners.begin) / kGroup),
        first(place.split * (g.split_sources / kWarpSources)),
        count(int(lesser(g.split_sources / kBlockSources, g.tiles() - first / kTeams))),
        stream(g, place, g.job.sources.begin + first * kWarpSources, count) {}

  STEIN_KERNEL_INLINE Index tile(int index) const { return first + index * kTeams + place.team; }
};

// Each team adds to a copy of the sums of its own.
template <class Form>
STEIN_KERNEL(kBlockThreads)
void fused_kernel(STEIN_CONSTANT PipelineArguments<Form, true> arguments) {
  using Tiles = WarpTiles<Form, true>;
  constexpr int kRows = Tiles::kRows;
  const auto& a = arguments.common;
  const auto& g = arguments.geometry;
  const Place place = g.place();
  Tiles tiles(g, place);
  FusedSums<Form> sums(a, place.item, tiles.first_group, place.split * kTeams + place.team, 0,
                       g.shared_bytes);
  sums.run(tiles.count, [&](int index) {
    typename Tiles::Products products = {};
    const Stage stage = tiles.stream.next(products);
    const Index tile = tiles.tile(index);
    TileOperands<Form> operands[kRows];
    bool counts = false;
    STEIN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const bool is_found =
          CoefficientTile<Form>(a, place, row, tile, stage).find(products, row, operands[row]);
      if (!is_found) operands[row] = {};
      counts |= is_found;
    }
    const char* slots = nullptr;
    sums.add(counts, operands, [&](int unit) {
      return slots = unit % 2 && g.tail_step > kTailUnit ? slots + kTailUnit * kSlotBytes
                                                         : tiles.stream.tail();
    });
  });
}

template <class Form>
STEIN_KERNEL_INLINE Fragment* stashed(const ProductArguments<Form>& a, Index item, Index group,
                                      Index tile) {
  const Index index = (item * a.plan.groups + group) * a.plan.tiles + tile;
  return as<Fragment>(a.stash) + index * kStashParts<Form> * kWarp + thread_index() % kWarp;
}

template <class Form>
STEIN_KERNEL(kBlockThreads)
void stash_kernel(STEIN_CONSTANT PipelineArguments<Form, false> arguments) {
  using Tiles = WarpTiles<Form, false>;
  const auto& a = arguments.common;
  const Place place = arguments.geometry.place();
  Tiles tiles(arguments.geometry, place);
  STEIN_KEEP_ROLLED
  for (int index = 0; index < tiles.count; ++index) {
    typename Tiles::Products products = {};
    const Stage stage = tiles.stream.next(products);
    const Index tile = tiles.tile(index);
    STEIN_UNROLL
    for (int row = 0; row < Tiles::kRows; ++row) {
      TileOperands<Form> operands;
      if (!CoefficientTile<Form>(a, place, row, tile, stage).find(products, row, operands))
        continue;
      Fragment* out = stashed(a, place.item, tiles.first_group + row, tile);
      STEIN_UNROLL
      for (int part = 0; part < kStashParts<Form>; ++part) {
        out[part * kWarp] = reinterpret_cast<const Fragment*>(&operands)[part];
      }
    }
  }
}

// The grid is [item][split][block of groups][piece of the columns]: neighbours read the same
// coefficients, from L2. A block's warps share the sources' features.
template <class Form>
STEIN_KERNEL(kApplyingWarps* kWarp)
void apply_kernel(STEIN_CONSTANT ApplyingArguments<Form> arguments) {
  const auto& a = arguments.common;
  const unsigned pieces = unsigned(ceil_div(a.column_tiles, kApplyingWidth<Form>));
  const unsigned blocks = unsigned(ceil_div(a.plan.groups, kApplyingWarps));
  const unsigned block = unsigned(block_index()) / pieces, copy = block / blocks;
  const int warp = uniform(thread_index() / kWarp), lane = thread_index() % kWarp;
  const Index item = copy / unsigned(a.plan.splits), split = copy % unsigned(a.plan.splits);
  const Index group = block % blocks * kApplyingWarps + warp;
  const Index first_column_tile = unsigned(block_index()) % pieces * kApplyingWidth<Form>;
  const Range tiles = a.plan.tiles_of(split);
  ColumnSums<Form, 1, kApplyingWidth<Form>> sums(a, item, group, split, first_column_tile);

  Index ahead = tiles.begin;
  const auto start_copy = [&](int stage) {
    if (ahead >= tiles.end) return;
    const Fragment* from = a.columns(item, ahead++, first_column_tile) + thread_index();
    char* to =
        shared_memory() + stage * kApplyingStageBytes<Form> + warp * kSlotBytes + lane * kLaneBytes;
    STEIN_UNROLL
    for (int slot = 0; slot < kApplyingWidth<Form> * kColumnSlots<Form>; slot += kApplyingWarps) {
      copy_async(to + slot * kSlotBytes, from + slot * kWarp, slot + warp < sums.slots());
    }
  };
  Ring ring;
  Ring::open(arguments.stages, start_copy);
  sums.run(int(tiles.end - tiles.begin), [&](int index) {
    const Index tile = tiles.begin + index;
    const bool counts = group < a.plan.groups && !a.plan.flags(item, group)[tile];
    TileOperands<Form> operands[1];
    STEIN_UNROLL
    for (int part = 0; part < kStashParts<Form>; ++part) {
      reinterpret_cast<Fragment*>(operands)[part] =
          counts ? load_fragment<Fragment>(stashed(a, item, group, tile) + part * kWarp)
                 : Fragment{};
    }
    const char* slots =
        shared_memory() + kApplyingStageBytes<Form> *
                              ring.turn(arguments.stages, 0, kApplyingWarps * kWarp, start_copy);
    sums.add(counts, operands, [&](int unit) { return slots + unit * kTailUnit * kSlotBytes; });
  });
}

template <class Form>
Index applying_blocks(Index groups, Index d) {
  return ceil_div(groups, kApplyingWarps) * ceil_div(d, kApplyingWidth<Form> * kColumns);
}

template <class Form>
Index run_form(const Problem& problem, const Job& job, const PullPlan& plan, Address memory,
               const Context& context) {
  const bool fuses = is_fused<Form>(problem, job, context);
  const Index tiles = problem.batch * plan.tiles, d = problem.d;
  const Index column_tiles = ceil_div(d, kColumns);
  const Index transposed = round_up(tiles * sizeof(SourceTile), kSlotBytes);
  const Index stash = transposed + problem.batch * round_up(plan.tiles, kTeams) * column_tiles *
                                       kColumnSlots<Form> * kSlotBytes;
  if (!memory) {
    return stash + (fuses ? 0 : tiles * plan.groups * kStashParts<Form> * kSlotBytes);
  }
  const ProductArguments<Form> arguments{problem,
                                         job,
                                         plan,
                                         {problem, Side::owners},
                                         {problem, Side::sources},
                                         trust_for<float>(problem, Operands<float>::kRoughness),
                                         column_tiles,
                                         memory,
                                         memory + transposed,
                                         memory + stash};
  launch(transpose_kernel<Form>, tiles, kTransposingWarps * kWarp,
         2 * kTransposingWarps * kWarp * sizeof(float), context, arguments);
  if (!fuses) {
    constexpr Index kBlocks = 1024,
                    kTilesPerLoad = 16;  // filling the card beats reusing the owners
    PullGeometry<Form, false> g(problem, job, shared_memory_limit(context));
    g.split_by(
        lesser(kTilesPerLoad, ceil_div(problem.batch * g.owner_blocks * g.tiles(), kBlocks)));
    launch(stash_kernel<Form>, g.blocks(), kBlockThreads, g.shared_bytes, context,
           PipelineArguments<Form, false>{arguments, g});
    const int stages = lesser(3, shared_memory_limit(context) / kApplyingStageBytes<Form>);
    launch(apply_kernel<Form>, problem.batch * plan.splits * applying_blocks<Form>(plan.groups, d),
           kApplyingWarps * kWarp, stages * kApplyingStageBytes<Form>, context,
           ApplyingArguments<Form>{arguments, stages});
  } else if constexpr (kCanFuse<Form>) {
    auto g = fused_geometry<Form>(problem, job, context);
    g.split_by(plan.split_tiles);
    g.tail = arguments.transposed;
    g.tail_slots = int(column_tiles) * kColumnSlots<Form>;
    launch(fused_kernel<Form>, g.blocks(), kBlockThreads,
           g.shared_bytes + FusedSums<Form>::shared_bytes(column_tiles), context,
           PipelineArguments<Form, true>{arguments, g});
  }
  return 0;
}

}  // namespace

Index product_blocks(const Problem& problem, const Job& job, const Context& context) {
  const Index groups = ceil_div(job.owners.end - job.owners.begin, kGroup);
  return with_form(problem, job, [&](auto form) {
    using Form = decltype(form);
    return is_fused<Form>(problem, job, context)
               ? ceil_div(groups, kTeams * kTeamWarps * kPullRows<Form, true>)
               : applying_blocks<Form>(groups, problem.d);
  });
}

Index pull_by_products(const Problem& problem, const Job& job, const PullPlan& plan, Address memory,
                       const Context& context) {
  return with_form(problem, job, [&](auto form) {
    return run_form<decltype(form)>(problem, job, plan, memory, context);
  });
}

}  // namespace stein::STEIN_TARGET
