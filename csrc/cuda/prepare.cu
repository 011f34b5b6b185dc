// The linear pass: the exact copy of the points, then their features as mma operands.
#include "cuda/entry_points.h"
#include "cuda/fragments.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kThreads = 128, kMostWarps = 16;

template <class T, class Layout>
struct Preparation {
  Problem problem;
  Side side;
  Workspace<T, Layout> workspace;
  Slots slots;
  Index first_group, groups;
  int warps;
};

// A thread per coordinate.
template <class T>
STEIN_KERNEL(kThreads)
void centre_kernel(STEIN_CONSTANT Problem problem) {
  const Index index = block_index() * kThreads + thread_index();
  if (index < problem.batch * problem.d)
    find_centre<T>(problem, index / problem.d, index % problem.d);
}

// Reads the features of one group.
template <class T, class Layout>
struct GroupReader {
  const double* points;
  const T* centre;
  Index d;
  double inverse_length;

  STEIN_KERNEL_INLINE Coordinate<double> coordinate(int point, Index k) const {
    return unit_coordinate<double, Layout::kPreconditioned>(points + point, k, centre[k],
                                                            inverse_length);
  }
  STEIN_KERNEL_INLINE double feature(int product, int point, Index k) const {
    if (k >= d) return 0;
    const auto [w, p, s] = coordinate(point, k);
    double features[Layout::kProducts];
    Layout::features(w, p, s, features);
    return features[product];
  }
};

template <class Layout>
STEIN_KERNEL_INLINE Operands<double>::Fragment fragment(const GroupReader<double, Layout>& reader,
                                                        Side, Slots, int product, int slot, float) {
  const int lane = thread_index() % kWarp, k = 4 * slot + lane % 4;
  return {{reader.feature(product, lane / 4, k), reader.feature(product, lane / 4 + 8, k)}};
}

template <class Layout>
STEIN_KERNEL_INLINE Operands<float>::Fragment fragment(const GroupReader<float, Layout>& reader,
                                                       Side side, Slots slots, int product,
                                                       int slot, float scale) {
  const int lane = thread_index() % kWarp;
  const auto element = [&](int point, int column) {
    const int joined = 16 * (slot - slots.split) + column;
    const bool is_split = slot < slots.split;
    const Index k = is_split ? slot / 2 * 16 + column : slots.split / 2 * 16 + joined / 3;
    const bool is_low = is_split ? slot % 2 : joined % 3 == (side == Side::owners ? 0 : 1);
    const double value = reader.feature(product, point, k) * scale;
    const float high = round_to_half(float(value));
    return is_low ? float(value - high) : high;
  };
  Operands<float>::Fragment result;
  STEIN_UNROLL
  for (int part = 0; part < 4; ++part) {
    // An A operand alternates between the rows g and g + 8; a B operand has one column per pair.
    const int upper = side == Side::owners ? part % 2 : part / 2;
    const int later = side == Side::owners ? part / 2 : part % 2;
    const int point = lane / 4 + 8 * upper, column = lane % 4 * 2 + 8 * later;
    result.part[part] = pack_halves(element(point, column), element(point, column + 1));
  }
  return result;
}

// Combines, in a fixed order, the values of the threads that share a point.
template <class Combine>
STEIN_KERNEL_INLINE double over_point(double value, int warps, Combine combine) {
  value = combine(value, shuffle_xor(value, kGroup));
  if (warps == 1) return value;
  double* shares = reinterpret_cast<double*>(shared_memory());
  block_barrier();
  shares[thread_index()] = value;
  block_barrier();
  value = shares[thread_index() % kWarp];
  for (int warp = 1; warp < warps; ++warp) {
    value = combine(value, shares[warp * kWarp + thread_index() % kWarp]);
  }
  return value;
}

STEIN_KERNEL_INLINE double sum_over_point(double value, int warps) {
  return over_point(value, warps, [](double a, double b) { return a + b; });
}

template <class T, class Layout>
STEIN_KERNEL_INLINE void pack(const Preparation<T, Layout>& job, Index item, Index group,
                              Share share) {
  const Problem& problem = job.problem;
  const int thread = thread_index(), point = thread % kGroup;
  const GroupReader<T, Layout> reader{job.workspace.exact(item).point(group * kGroup),
                                      as<const T>(problem.centre) + item * problem.d, problem.d,
                                      1 / length_of(problem, item)};
  char* out = job.workspace.group(item, group);
  auto& header = *reinterpret_cast<TermsSlot<T>*>(out + job.workspace.group_bytes - kSlotBytes);

  double terms[Layout::kTerms] = {}, sizes[Layout::kProducts] = {};
  for (Index k = share.first; k < problem.d; k += share.step) {
    const auto [w, p, s] = reader.coordinate(point, k);
    double features[Layout::kProducts];
    Layout::features(w, p, s, features);
    Layout::add_terms(w, p, s, terms);
    STEIN_UNROLL
    for (int f = 0; f < Layout::kProducts; ++f) sizes[f] = fmax(sizes[f], fabs(features[f]));
  }
  // The slot is copied whole, so none of it stays unwritten.
  if (thread < kWarp) reinterpret_cast<typename Operands<T>::Fragment*>(&header)[thread] = {};
  block_barrier();
  STEIN_UNROLL
  for (int f = 0; f < Layout::kTerms; ++f) {
    terms[f] = sum_over_point(terms[f], job.warps);
    if (thread < kGroup) header.terms[f][point] = T(terms[f]);
  }

  const bool real = group * kGroup + point < points_of(problem, job.side).n;
  bool unfit = false;
  STEIN_UNROLL
  for (int f = 0; f < Layout::kProducts; ++f) {
    float scale = 1;
    if constexpr (sizeof(T) == 4) {
      // Halves resolve 2^-39 of the group's largest feature. Each point needs 2^-23 of its own
      // size, or of 1, below which the trace term dominates u.
      const double own =
          over_point(sizes[f], job.warps, [](double a, double b) { return fmax(a, b); });
      const double largest = lane_max(own);
      unfit |= real && (largest > 0x1p16 * fmax(own, 1.0) || largest > 0x1p50);
      scale = half_scale(float(fmax(largest, 0x1p-30)));
    }
    if (thread == 0) header.unscale[f] = 1 / scale;
    for (int slot = thread / kWarp; slot < job.slots.count; slot += job.warps) {
      auto* fragments = reinterpret_cast<typename Operands<T>::Fragment*>(
          out + (Index(f) * job.slots.count + slot) * kSlotBytes);
      fragments[thread % kWarp] = fragment(reader, job.side, job.slots, f, slot, scale);
    }
  }
  const T norm = T(lane_max(norm_of<Layout>(terms)));
  const bool any_unfit = any_lane(unfit);
  if (thread == 0) {
    header.norm = any_unfit ? T(INFINITY) : norm;
    header.unfit = T(any_unfit);
  }
}

// A block per group, with more warps for a wider d.
template <class T, class Layout>
STEIN_KERNEL(kMostWarps* kWarp)
void prepare_kernel(STEIN_CONSTANT Preparation<T, Layout> job) {
  const Problem& problem = job.problem;
  const Points& points = points_of(problem, job.side);
  const Index item = block_index() / job.groups;
  const Index group = job.first_group + block_index() % job.groups;
  const Index i = group * kGroup + thread_index() % kGroup;
  const Share share{thread_index() / kGroup, job.warps * kWarp / kGroup};
  const auto exact = job.workspace.exact(item);
  const double squared_score =
      sum_over_point(copy_point<T>(problem, points, item, i, exact, share), job.warps);
  if (points.diagonal && i < points.n && share.first == 0) {
    as<double>(points.diagonal)[item * points.n + i] = diagonal_value(problem, item, squared_score);
  }
  block_barrier();
  if constexpr (Layout::kPreconditioned) {
    precondition<double>(problem, as<const T>(problem.centre) + item * problem.d, exact.point(i),
                         share);
    block_barrier();
  }
  if (problem.with_features) pack(job, item, group, share);
}

}  // namespace

Index workspace_bytes(const Problem& problem, Side side) {
  return with_precision(problem.is_double, [&](auto real) {
    return with_layout<true>(problem, [&](auto layout) {
      return Workspace<decltype(real), decltype(layout)>(problem, side).bytes(problem.batch);
    });
  });
}

void prepare(const Problem& problem, Side side, Range range, const Context& context) {
  with_precision(problem.is_double, [&](auto real) {
    with_layout<true>(problem, [&](auto layout) {
      using T = decltype(real);
      using Layout = decltype(layout);
      const Index first = range.begin / kGroup, groups = ceil_div(range.end, kGroup) - first;
      const int warps = int(lesser<Index>(kMostWarps, ceil_div(problem.d, 16)));
      const Preparation<T, Layout> job{
          problem, side, {problem, side}, Operands<T>::slots(problem.d), first, groups, warps};
      if (side == Side::owners && range.begin == 0) {
        launch(centre_kernel<T>, ceil_div(problem.batch * problem.d, kThreads), kThreads, 0,
               context, problem);
      }
      launch(prepare_kernel<T, Layout>, problem.batch * groups, warps * kWarp,
             warps * kWarp * sizeof(double), context, job);
      if (!problem.with_features) return;
      // Or leftovers in the overhang could sway, from run to run, which pairs take the safe path.
      const Index used = problem.batch * job.workspace.item_bytes;
      fill_with_zeros(job.workspace.base + used, job.workspace.bytes(problem.batch) - used,
                      context);
    });
  });
}

}  // namespace stein::STEIN_TARGET
