// How features are stored for the tensor cores, and how a warp multiplies them.
//
// Points come in groups of 16. A group is a list of slots of 512 bytes, in which each lane finds
// its operand of one mma as 16 consecutive bytes, so loads need no transposing and meet no bank
// conflicts. The slots of each product come first, and then one of terms.
//
// With g = lane / 4 and t = lane % 4, entry e of a lane's 16 x 8 result belongs to the owner
// g + 8 (e / 2) and the source 2 t + e % 2.
#pragma once

#include "common/exact.h"
#include "cuda/math.cuh"

namespace stein::STEIN_TARGET {

constexpr int kWarp = 32;
constexpr int kGroup = 16;
constexpr int kSlotBytes = 512;
constexpr int kLaneBytes = kSlotBytes / kWarp;
static_assert(kGroup == kExactPanel);

// A warp's tile spans two groups of sources: four results of 8 columns.
constexpr int kWarpSources = 2 * kGroup;
constexpr int kColumnTiles = kWarpSources / 8;

template <class T>
struct alignas(16) TermsSlot {
  T terms[3][kGroup];
  T unscale[4];  // per product: what undoes the scaling of its features
  T norm;        // the largest in the group, or infinity if no pair of it can be trusted
  T unfit;       // 1 if the features do not fit the operands' range, else 0

  // A lane's two neighbouring sources, in one load.
  struct alignas(2 * sizeof(T)) Pair {
    T value[2];
  };
  STEIN_KERNEL_INLINE Pair pair(int term, int index) const {
    return reinterpret_cast<const Pair*>(terms[term])[index];
  }
};
static_assert(sizeof(TermsSlot<double>) <= kSlotBytes);

// The slots of one product: `split` of them in pairs, then those that take one mma each.
struct Slots {
  int split;
  int count;
};

template <class T>
struct Operands;

// A feature is high + low, both halves; its product is high low + low high + high high.
// Sixteen coordinates fill a pair of slots, high and low. Up to ten left over are cheaper
// joined: all three parts side by side, in one or two slots.
template <>
struct Operands<float> {
  struct alignas(16) Fragment {
    std::uint32_t part[4];
  };

  // Split operands have 22 bits, and tensor cores truncate where they add.
  static constexpr double kRoughness = 3;

  static Slots slots(Index d) {
    const int left = int(d % 16), split = 2 * int(d / 16 + (left > 10));
    return {split, split + (left > 10 ? 0 : int(ceil_div(3 * left, 16)))};
  }

  STEIN_KERNEL_INLINE static void multiply(float (&c)[4], const Fragment& owners,
                                           const Fragment& sources, int half) {
    mma(c, owners.part, sources.part[2 * half], sources.part[2 * half + 1]);
  }
};

template <>
struct Operands<double> {
  struct alignas(16) Fragment {
    double part[2];
  };

  static constexpr double kRoughness = 1;

  static Slots slots(Index d) { return {0, int(ceil_div(d, 4))}; }

  STEIN_KERNEL_INLINE static void multiply(double (&c)[4], const Fragment& owners,
                                           const Fragment& sources, int half) {
    mma(c, owners.part, sources.part[half]);
  }
};

// One slot of a group of owners, against those of a warp's two groups of sources.
template <class T, class Fragment>
STEIN_KERNEL_INLINE void add_product(const Fragment& owners, const Fragment (&sources)[2],
                                     T (&sums)[kColumnTiles][4]) {
  STEIN_UNROLL
  for (int c = 0; c < kColumnTiles; ++c)
    Operands<T>::multiply(sums[c], owners, sources[c / 2], c % 2);
}

// The same for a pair of slots. Tensor cores truncate, which would bias a long sum. So each step
// starts from zero, small parts first, and is added by a rounding instruction.
template <class T, class Fragment>
STEIN_KERNEL_INLINE void add_split_product(const Fragment& high, const Fragment& low,
                                           const Fragment (&source_high)[2],
                                           const Fragment (&source_low)[2],
                                           T (&sums)[kColumnTiles][4]) {
  T step[kColumnTiles][4] = {};
  add_product(high, source_low, step);
  add_product(low, source_high, step);
  add_product(high, source_high, step);
  STEIN_UNROLL
  for (int e = 0; e < kColumnTiles * 4; ++e) sums[e / 4][e % 4] += step[e / 4][e % 4];
}

// Tiles that overhang the last group read whatever follows it, and are masked.
constexpr int kOverhangGroups = 16;

// One side's workspace: for each item the exact copy, then the groups.
template <class T, class Layout>
struct Workspace {
  using Exact = ExactPoints<Layout::kPreconditioned>;

  Address base;
  Index d, groups, group_bytes, exact_bytes, item_bytes;

  Workspace(const Problem& problem, Side side)
      : base(points_of(problem, side).workspace),
        d(problem.d),
        groups(ceil_div(points_of(problem, side).n, kGroup)),
        group_bytes(problem.with_features
                        ? (Index(Layout::kProducts) * Operands<T>::slots(d).count + 1) * kSlotBytes
                        : 0),
        exact_bytes(Exact::doubles(groups * kGroup, d) * Index(sizeof(double))),
        item_bytes(exact_bytes + groups * group_bytes) {}

  STEIN_INLINE Exact exact(Index item) const { return {as<double>(base + item * item_bytes), d}; }

  Index bytes(Index batch) const { return batch * item_bytes + kOverhangGroups * group_bytes; }

  STEIN_INLINE char* group(Index item, Index index) const {
    return as<char>(base + item * item_bytes + exact_bytes + index * group_bytes);
  }
};

// The safe path for one 16 x 8 result: the sums of this lane's four pairs.
template <class T, class Layout>
STEIN_KERNEL_INLINE void direct_fragment(const Workspace<T, Layout>& owners,
                                         const Workspace<T, Layout>& sources, Index item,
                                         Index first_owner, Index first_source,
                                         double inverse_length, PairSums<double> (&sums)[2][2]) {
  const int lane = thread_index() % kWarp;
  direct_sums<Layout::kPreconditioned>(owners.exact(item).point(first_owner + lane / 4), 8,
                                       sources.exact(item).point(first_source + lane % 4 * 2),
                                       owners.d, inverse_length, sums);
}

// One copy of the long float64 exp and log per kernel, not one per pair and profile.
static STEIN_OUT_OF_LINE Derivatives<double> exact_profile(Profile profile, double beta, double r) {
  Derivatives<double> result{};
  with_profile(profile, beta, [&](auto phi) { result = phi(r); });
  return result;
}

}  // namespace stein::STEIN_TARGET
