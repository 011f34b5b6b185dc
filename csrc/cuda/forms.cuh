// The bootstrap's quadratic forms w'Uw, on the tensor cores.
//
// A lane's share of a tile is already laid out as a B operand whose k runs over the sources. So
// the multipliers of 16 draws, as an A operand, give (U w)[owner] for each draw with no data moved
// between lanes. The multipliers are small integers, exact as halves.
#pragma once

#include "cuda/tile.cuh"

namespace stein::STEIN_TARGET {

// A tile as B operands: [row tile][half of it] has 8 owners.
template <class T, int kRows>
struct TileOperand;

template <int kRows>
struct TileOperand<float, kRows> {
  std::uint32_t high[kRows][2][kColumnTiles], low[kRows][2][kColumnTiles];
  float unscale;

  struct Multipliers {
    std::uint32_t part[2][4];
  };

  STEIN_KERNEL_INLINE explicit TileOperand(const Tile<float, kRows>& u) {
    float largest = 0;
    for_each_entry<kRows>(
        [&](int i, int j, int e) { largest = fmaxf(largest, fabsf(u[i][j][e])); });
    const float scale = half_scale(lane_max(largest));
    unscale = 1 / scale;
    for_each_entry<kRows>([&](int i, int j, int e) {
      if (e % 2) return;
      split_halves(u[i][j][e] * scale, u[i][j][e + 1] * scale, high[i][e / 2][j], low[i][e / 2][j]);
    });
  }

  // groups[source group][draw g or g + 8]
  template <class Group>
  STEIN_KERNEL_INLINE static Multipliers multipliers(const Group (&groups)[2][2]) {
    Multipliers result;
    STEIN_UNROLL
    for (int e = 0; e < 8; ++e) result.part[e / 4][e % 4] = groups[e / 4][e % 2].halves(e % 4 / 2);
    return result;
  }

  STEIN_KERNEL_INLINE void multiply(const Multipliers& w, int row, int half, float (&c)[4]) const {
    STEIN_UNROLL
    for (int k = 0; k < 2; ++k) mma(c, w.part[k], low[row][half][2 * k], low[row][half][2 * k + 1]);
    STEIN_UNROLL
    for (int k = 0; k < 2; ++k)
      mma(c, w.part[k], high[row][half][2 * k], high[row][half][2 * k + 1]);
  }
};

template <int kRows>
struct TileOperand<double, kRows> {
  const Tile<double, kRows>& u;
  static constexpr double unscale = 1;

  struct Multipliers {
    double part[kColumnTiles * 2][2];
  };

  STEIN_KERNEL_INLINE explicit TileOperand(const Tile<double, kRows>& tile) : u(tile) {}

  template <class Group>
  STEIN_KERNEL_INLINE static Multipliers multipliers(const Group (&groups)[2][2]) {
    Multipliers result;
    STEIN_UNROLL
    for (int e = 0; e < kColumnTiles * 4; ++e) {
      const int k = e / 2;
      result.part[k][e % 2] = groups[k / 4][e % 2].times(1.0, k / 2 % 2, k % 2);
    }
    return result;
  }

  STEIN_KERNEL_INLINE void multiply(const Multipliers& w, int row, int half, double (&c)[4]) const {
    STEIN_UNROLL
    for (int k = 0; k < kColumnTiles * 2; ++k) mma(c, w.part[k], u[row][k / 2][2 * half + k % 2]);
  }
};

// `Group` holds one draw's multipliers of the points 2 t + 8 half + which, of a group of 16:
//   static address(operand, stride, group, t) and kDrawBytes locate them, and load reads them;
//   halves(half) packs two of them, and times(value, half, which) applies one.
template <class Group, class T, int kRows>
class Forms {
  static constexpr int kDraws = 16;
  static constexpr int kWarps = kTeams * kTeamWarps;

 public:
  static Index wanted_blocks(const Job&) { return 1024; }

  static Partials partials(const Problem&, const Job& job, Index owner_blocks, Index splits) {
    return {owner_blocks * splits * kWarps, 1, job.columns, 0, 1};
  }

  STEIN_KERNEL_INLINE Forms(const Problem& problem, const Job& job, const Partials&,
                            const Place& place)
      : problem_(problem), job_(job), place_(place) {}

  STEIN_KERNEL_INLINE void take(Index first_source, Tile<T, kRows>& u) {
    const Index last_owner = lesser(place_.first_owner + kRows * kGroup, job_.owners.end) - 1;
    if (last_owner < place_.first_owner || first_source > last_owner) return;  // all masked
    if (const T* factors = factors_of<T>(problem_, job_, place_.item)) {
      for_each_entry<kRows>([&](int row, int column, int e) {
        u[row][column][e] *=
            factors[place_.owner(row, e)] * factors[first_source + place_.source_offset(column, e)];
      });
    }
    const TileOperand<T, kRows> tile(u);
    const char* addresses[2 + kRows];
    STEIN_UNROLL
    for (int i = 0; i < 2 + kRows; ++i) {
      const Index first = i < 2 ? first_source + i * kGroup : place_.first_owner + (i - 2) * kGroup;
      const Index group = lesser(first, problem_.owners.n - 1) / kGroup;
      addresses[i] =
          Group::address(as<const char>(job_.operand), job_.stride, group, place_.lane % 4);
    }
    const int draws = int(job_.columns);
    double* totals =
        as<double>(job_.scratch) + (block_index() * kWarps + thread_index() / kWarp) * job_.columns;
    Draws upcoming = load(addresses, 0);
    STEIN_KEEP_ROLLED
    for (int first = 0; first < draws; first += kDraws) {
      const Draws current = upcoming;
      upcoming = load(addresses, first + kDraws);  // a step ahead, to hide the latency of L2
      const T form = forms(tile, current);
      const int draw = first + place_.lane / 4 + place_.lane % 2 * 8;
      if (place_.lane % 4 < 2 && draw < draws)
        add_to_own(totals + draw, double(form) * tile.unscale);
    }
  }

  STEIN_KERNEL_INLINE void finish() {}

 private:
  struct Draws {
    Group sources[2][2], owners[kRows][2];
  };

  STEIN_KERNEL_INLINE Draws load(const char* const (&addresses)[2 + kRows], int first) const {
    Draws draws;
    STEIN_UNROLL
    for (int e = 0; e < 2; ++e) {
      const unsigned draw = lesser(first + place_.lane / 4 + e * 8, int(job_.columns) - 1);
      STEIN_UNROLL
      for (int i = 0; i < 2 + kRows; ++i) {
        Group& group = i < 2 ? draws.sources[i][e] : draws.owners[i - 2][e];
        group = Group::load(addresses[i] + draw * Group::kDrawBytes, place_.lane % 4);
      }
    }
    return draws;
  }

  // The tile's part of draw g in even lanes, and of draw g + 8 in odd ones.
  STEIN_KERNEL_INLINE T forms(const TileOperand<T, kRows>& tile, const Draws& draws) const {
    const auto multipliers = tile.multipliers(draws.sources);
    T sums[4] = {};
    STEIN_UNROLL
    for (int i = 0; i < kRows * 2; ++i) {
      T c[4] = {};
      tile.multiply(multipliers, i / 2, i % 2, c);
      STEIN_UNROLL
      for (int e = 0; e < 4; ++e) sums[e] += draws.owners[i / 2][e / 2].times(c[e], i % 2, e % 2);
    }
    const T first = sums[0] + sums[1], second = sums[2] + sums[3];
    const bool odd = place_.lane % 2;
    const T half = (odd ? second : first) + shuffle_xor(odd ? first : second, 1);
    return half + shuffle_xor(half, 2);
  }

  const Problem& problem_;
  const Job& job_;
  const Place& place_;
};

}  // namespace stein::STEIN_TARGET
