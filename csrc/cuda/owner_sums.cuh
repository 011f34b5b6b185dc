// What the consumers that sum over each owner's sources have in common.
#pragma once

#include "cuda/tile.cuh"

namespace stein::STEIN_TARGET {

template <class T, int kRows>
class OwnerSums {
 public:
  // Many short blocks even out the triangle, but each one costs a copy of its owners' sums.
  static Index wanted_blocks(const Job& job) { return greater<Index>(512, 8192 / job.columns); }

  static Partials partials(const Problem& problem, const Job& job, Index, Index splits) {
    return {splits * kTeams, job.owners.end - job.owners.begin, job.columns, job.owners.begin,
            problem.owners.n};
  }

  STEIN_KERNEL_INLINE OwnerSums(const Problem& problem, const Job& job, const Partials& partials,
                                const Place& place)
      : problem_(problem), job_(job), partials_(partials), place_(place) {}

 protected:
  using Factors = T[kColumnTiles][2];

  // The operand's entries for this lane's sources.
  STEIN_KERNEL_INLINE void load(Index first_source, Index column, Factors& factors) const {
    const T* operand = as<const T>(job_.operand) + place_.item * problem_.sources.n * job_.stride;
    STEIN_UNROLL
    for (int e = 0; e < kColumnTiles * 2; ++e) {
      const Index source = first_source + place_.source_offset(e / 2, e);
      factors[e / 2][e % 2] = operand[lesser(source, job_.sources.end - 1) * job_.stride + column];
    }
  }

  // Half the sum over the sources: an even lane gets that of owner g, an odd one of g + 8.
  STEIN_KERNEL_INLINE T half_sum(const T (&u)[kColumnTiles][4], const Factors& factors) const {
    T sums[2] = {u[0][0] * factors[0][0], u[0][2] * factors[0][0]};
    STEIN_UNROLL
    for (int e = 1; e < kColumnTiles * 2; ++e) {
      sums[0] += u[e / 2][e % 2] * factors[e / 2][e % 2];
      sums[1] += u[e / 2][2 + e % 2] * factors[e / 2][e % 2];
    }
    const bool odd = place_.lane % 2;
    return (odd ? sums[1] : sums[0]) + shuffle_xor(odd ? sums[0] : sums[1], 1);
  }

  // Joins the two halves, and adds them to this warp's copy of the sums.
  template <class Sum>
  STEIN_KERNEL_INLINE void deposit(int row, Index column, Sum half) const {
    const Sum sum = half + shuffle_xor(half, 2);
    const Index owner = place_.owner(row, place_.lane % 2 * 2);
    if (place_.lane % 4 >= 2 || owner >= job_.owners.end) return;
    const Index copy = place_.item * partials_.copies + place_.split * kTeams + place_.team;
    const Index at = (copy * partials_.rows + owner - job_.owners.begin) * job_.columns + column;
    add_to_own(as<double>(job_.scratch) + at, sum);
  }

  const Problem& problem_;
  const Job& job_;
  const Partials& partials_;
  const Place& place_;
};

}  // namespace stein::STEIN_TARGET
