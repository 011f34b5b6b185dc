// A small problem from its inputs to its result, in three or four launches with no preparation.
//
// It subtracts the points as given, so no input needs a safe path. The first kernel cuts d into
// chunks, and the last shares out the columns, so few points in many dimensions fill a card too.
//
//   sums:   each pair's sums over a chunk, for the tiles of one triangle
//   pairs:  adds the chunks, and finds the distances, or u and its pullback coefficients
//   value:  adds up u
//   apply:  the witness or the gradients
#include "common/pullback.h"
#include "cuda/entry_points.h"
#include "cuda/math.cuh"

namespace stein::STEIN_TARGET {
namespace {

// A block has a square of results. Its teams each take a part of the sum, with a patch per thread.
constexpr int kSide = 32, kSquare = kSide * kSide, kPatch = 4;
constexpr int kTeamThreads = kSquare / (kPatch * kPatch), kTeams = 4;
constexpr int kThreads = kTeams * kTeamThreads, kEach = kSquare / kThreads;
constexpr int kLine = kSide + kPatch;  // padded, against bank conflicts

template <class T>
constexpr int kDepth = 256 / sizeof(T);  // coordinates staged at once

template <class T>
struct alignas(16) Four {
  T value[kPatch];
};

struct Plan {
  CompactJob job;
  Index owner_tiles, source_tiles, tiles, chunk, chunks;
  int width;             // pairs to a block of the second kernel
  Address values;        // double [item]: the statistic
  Address totals;        // double [item][tile][block]: of u
  Address sums;          // T [item][tile][chunk][sum][source][owner]
  Address coefficients;  // T [item][tile][coefficient][source][owner]
  Index bytes;

  Plan(const CompactJob& job_) : job(job_) {
    constexpr Index kBlocks = 512, kLongestChunk = 1024, kShortestChunk = 64;
    source_tiles = ceil_div(job.n, kSide);
    owner_tiles = ceil_div(owners(), kSide);
    tiles = job.at ? owner_tiles * source_tiles : source_tiles * (source_tiles + 1) / 2;
    const Index wanted = ceil_div(job.d, ceil_div(kBlocks, job.batch * tiles));
    chunk = lesser(kLongestChunk, round_up(wanted, kShortestChunk));
    chunks = ceil_div(job.d, chunk);
    width = chunks > 128 ? 8 : chunks > 16 ? 32 : kThreads;
    const Index squares = job.batch * tiles * kSquare * (job.is_double ? 8 : 4);
    const bool is_witness = job.goal == Goal::witness;
    const bool has_scores = !is_witness && job.goal != Goal::distances;
    bytes = 64;  // past the value that tells of a result that is not finite
    const auto take = [&](Address& part, Index size) {
      part = job.scratch + bytes;
      bytes += round_up(size, 64);
    };
    take(values, job.batch * sizeof(double));
    take(totals, job.batch * tiles * (kSquare / width) * sizeof(double));
    take(sums, squares * chunks * (has_scores ? 3 : 1));
    take(coefficients, squares * (is_witness ? 2 : job.goal == Goal::gradient ? 3 : 0));
  }

  STEIN_INLINE Index owners() const { return job.at ? job.m : job.n; }
  STEIN_INLINE bool is_unbiased() const { return job.statistic == Statistic::u; }

  // A NaN if float32 cannot hold the scale, so that the result is refused.
  STEIN_INLINE double length(Index item) const {
    const double value = job.length * (job.bandwidths ? as<const double>(job.bandwidths)[item] : 1);
    return value > 1e-30 && value < 1e30 ? value : NAN;
  }
  // From the sum of u at unit bandwidth to the statistic.
  STEIN_INLINE double amplitude(Index item) const {
    return job.gain / (length(item) * length(item) * double(job.n) * double(job.n - is_unbiased()));
  }

  struct Corner {
    int owner, source;
  };
  STEIN_KERNEL_INLINE Corner corner(int tile) const {
    if (job.at) return {tile / int(source_tiles) * kSide, tile % int(source_tiles) * kSide};
    const int row = int((sqrtf(8.0f * tile + 2) - 1) / 2);
    return {row * kSide, (tile - row * (row + 1) / 2) * kSide};
  }
};

// Calls visit(e, total) for this thread's entries of the teams' square.
template <class T, class Place, class Visitor>
STEIN_KERNEL_INLINE void add_teams(Place place_and_value, Visitor visit) {
  T* shares = reinterpret_cast<T*>(shared_memory());
  block_barrier();
  STEIN_UNROLL
  for (int e = 0; e < kPatch * kPatch; ++e) {
    place_and_value(e / kPatch, e % kPatch, shares + thread_index() / kTeamThreads * kSquare);
  }
  block_barrier();
  STEIN_UNROLL
  for (int i = 0; i < kEach; ++i) {
    const T* own = shares + i * kThreads + thread_index();
    visit(i * kThreads + thread_index(),
          (own[0] + own[kSquare]) + (own[2 * kSquare] + own[3 * kSquare]));
  }
}

template <class T, bool kWitness>
struct StagedPoints {
  static constexpr int kFields = kWitness ? 1 : 2;
  Four<T> at[2][kFields][kSide][kDepth<T> / kPatch + 1];  // owners, then sources
};

// The grid is [item][tile][chunk]. Points past the end repeat the last one.
template <class T, bool kWitness>
STEIN_SHARED_KERNEL(kThreads, kWitness && sizeof(T) == 4 ? 2 : 1)
void sums_kernel(STEIN_CONSTANT Plan plan) {
  using Staged = StagedPoints<T, kWitness>;
  constexpr int kRowsAtOnce = kThreads / kDepth<T>, kAcross = kSide / kPatch;
  const CompactJob& job = plan.job;
  auto& staged = *reinterpret_cast<Staged*>(shared_memory());
  const unsigned square = unsigned(block_index()) / unsigned(plan.chunks);
  const Index item = square / unsigned(plan.tiles), d = job.d;
  const auto corner = plan.corner(square % unsigned(plan.tiles));
  const int thread = thread_index(), team = thread / kTeamThreads;
  const int owner = thread % kAcross, source = thread / kAcross % kAcross;
  if (block_index() == 0 && thread == 0) *as<T>(job.scratch) = 0;
  const T scales[2] = {T(Scaling(plan.length(item)).exact), T(plan.length(item))};
  const Index begin = unsigned(block_index()) % unsigned(plan.chunks) * plan.chunk;
  const Index end = lesser(d, begin + plan.chunk);

  PairSums<T> sums[kPatch][kPatch] = {};
  STEIN_KEEP_ROLLED
  for (Index first = begin; first < end; first += kDepth<T>) {
    const int k = thread % kDepth<T>;
    block_barrier();
    STEIN_UNROLL
    for (int e = 0; e < 2 * Staged::kFields; ++e) {
      const int side = e / Staged::kFields, field = e % Staged::kFields;
      const int count = int(side ? job.n : plan.owners());
      const T* from = as<const T>(field             ? job.score
                                  : side || !job.at ? job.x
                                                    : job.at) +
                      item * count * d + lesser(first + k, end - 1);
      T values[kSide / kRowsAtOnce];
      STEIN_UNROLL
      for (int i = 0; i < kSide / kRowsAtOnce; ++i) {
        const int row =
            (side ? corner.source : corner.owner) + i * kRowsAtOnce + thread / kDepth<T>;
        values[i] = load_constant(from + lesser(row, count - 1) * d);
      }
      STEIN_UNROLL
      for (int i = 0; i < kSide / kRowsAtOnce; ++i) {
        staged.at[side][field][i * kRowsAtOnce + thread / kDepth<T>][k / kPatch].value[k % kPatch] =
            first + k < end ? values[i] * scales[field] : 0;
      }
    }
    block_barrier();
    const int fours = int(ceil_div(lesser<Index>(kDepth<T>, end - first), kPatch));
    STEIN_KEEP_ROLLED
    for (int four = team; four < fours; four += kTeams) {
      STEIN_UNROLL
      for (int e = 0; e < kPatch * kPatch * kPatch; ++e) {
        const int j = e / kPatch / kPatch, i = e / kPatch % kPatch;
        const auto fields = [&](int side, int row) {
          const Four<T> x = staged.at[side][0][row][four];
          const Four<T> s = staged.at[side][Staged::kFields - 1][row][four];
          return Fields<T>{x.value[e % kPatch], s.value[e % kPatch], 0, 0};
        };
        add_coordinate<false, true>(sums[i][j], fields(0, owner + i * kAcross),
                                    fields(1, source + j * kAcross));
      }
    }
  }
  T* out = as<T>(plan.sums) + block_index() * (kWitness ? 1 : 3) * kSquare;
  STEIN_UNROLL
  for (int which = 0; which < (kWitness ? 1 : 3); ++which) {
    add_teams<T>(
        [&](int i, int j, T* shares) {
          const PairSums<T>& sum = sums[i][j];
          shares[(source + j * kAcross) * kSide + owner + i * kAcross] = which == 0 ? sum.r
                                                                         : which == 1
                                                                             ? sum.scores
                                                                             : sum.owner_drift;
        },
        [&](int e, T total) { out[which * kSquare + e] = total; });
  }
}

// Adds the values of the threads whose indices are equal modulo `width`, in a fixed order.
STEIN_KERNEL_INLINE double add_threads(double value, int width) {
  constexpr int kLanes = 32;
  double* shares = reinterpret_cast<double*>(shared_memory());
  for (int mask = width; mask < kLanes; mask *= 2) value += shuffle_xor(value, mask);
  block_barrier();
  shares[thread_index()] = value;
  block_barrier();
  double sum = 0;
  STEIN_UNROLL
  for (int warp = 0; warp < kThreads / kLanes; ++warp) {
    sum += shares[warp * kLanes + thread_index() % kLanes];
  }
  return sum;
}

// The grid is [item][tile][block]. With many chunks, kThreads / width threads share each pair's.
template <class T, bool kWitness>
STEIN_SHARED_KERNEL(kThreads, 2)
void pairs_kernel(STEIN_CONSTANT Plan plan) {
  using Pull = Pullback<false, kWitness>;
  constexpr int kSums = kWitness ? 1 : 3;
  const CompactJob& job = plan.job;
  const int thread = thread_index(), width = plan.width, blocks = kSquare / width;
  const unsigned square = unsigned(block_index()) / blocks;
  const int entry = unsigned(block_index()) % blocks * width + thread % width;
  const auto corner = plan.corner(square % unsigned(plan.tiles));
  const int owner = corner.owner + entry % kSide, source = corner.source + entry / kSide;

  const T* parts = as<const T>(plan.sums) + square * plan.chunks * kSums * kSquare + entry;
  double totals[3] = {};
  for (int chunk = thread / width; chunk < plan.chunks; chunk += kThreads / width) {
    STEIN_UNROLL
    for (int i = 0; i < kSums; ++i) totals[i] += parts[(Index(chunk) * kSums + i) * kSquare];
  }
  STEIN_UNROLL
  for (int i = 0; i < kSums; ++i) {
    if (width < kThreads) totals[i] = add_threads(totals[i], width);
  }

  const double rest = Scaling(plan.length(square / unsigned(plan.tiles))).rest;
  if (kWitness && job.goal == Goal::distances) {
    const Index n = job.n, first = square / unsigned(plan.tiles) * (n * (n - 1) / 2);
    if (thread < width && source < owner && owner < n) {
      as<T>(job.out)[first + Index(owner) * (owner - 1) / 2 + source] =
          T(totals[0] * (rest * rest));
    }
    return;
  }
  const bool counts = thread < width && owner < plan.owners() && source < job.n &&
                      !(plan.is_unbiased() && owner == source);
  const PairSums<T> sums{T(totals[0]), 0, T(totals[1]), T(totals[2]), 0};
  T coefficients[Pull::kCoefficients], scalars[3] = {};
  with_profile(job.profile, job.beta, [&](auto phi) {
    Pull::coefficients(phi, {false, false, true, true}, rest, job.d, sums, T(counts), coefficients,
                       scalars);
  });
  if (job.goal != Goal::value && thread < width) {
    coefficients[1] *= T(rest);  // as the others have, so that one scale serves the scores
    T* out = as<T>(plan.coefficients) + Index(square) * (kWitness ? 2 : 3) * kSquare + entry;
    STEIN_UNROLL
    for (int c = 0; c < (kWitness ? 2 : 3); ++c) out[c * kSquare] = coefficients[c];
  }
  if (!kWitness && (job.goal == Goal::value || job.statistic == Statistic::root)) {
    const double total = add_threads(scalars[0], 1) * (corner.owner == corner.source ? 1 : 2);
    if (thread == 0) as<double>(plan.totals)[block_index()] = total;
  }
}

template <class T>
STEIN_KERNEL_INLINE void write_result(const Plan& plan, Index index, double value) {
  as<T>(plan.job.out)[index] = T(value);
  if (!(T(value) * 0 == 0)) *as<T>(plan.job.scratch) = NAN;
}

// A block per item.
template <class T>
STEIN_KERNEL(kThreads)
void value_kernel(STEIN_CONSTANT Plan plan) {
  const Index item = block_index(), count = plan.tiles * (kSquare / plan.width);
  double sum = 0;
  for (Index i = thread_index(); i < count; i += kThreads) {
    sum += as<const double>(plan.totals)[item * count + i];
  }
  double value = add_threads(sum, 1) * plan.amplitude(item);
  if (thread_index() > 0) return;
  if (!plan.is_unbiased() && value < 0) value -= value;  // and -inf becomes a NaN
  if (plan.job.statistic == Statistic::root) value = sqrt(value);
  as<double>(plan.values)[item] = value;
  if (plan.job.goal == Goal::value) write_result<T>(plan, item, value);
}

template <class T, bool kWitness>
struct StagedTile {
  static constexpr int kCoefficients = kWitness ? 2 : 3;
  Four<T> at[kCoefficients + 2][kSide][kLine / kPatch];  // by source; then positions and scores
};

// The grid is [item][owner tile][columns].
template <class T, bool kWitness>
STEIN_SHARED_KERNEL(kThreads, kWitness && sizeof(T) == 4 ? 2 : 1)
void apply_kernel(STEIN_CONSTANT Plan plan) {
  using Staged = StagedTile<T, kWitness>;
  constexpr int kCount = Staged::kCoefficients, kAcross = kSide / kPatch;
  const CompactJob& job = plan.job;
  auto& staged = *reinterpret_cast<Staged*>(shared_memory());
  const Index d = job.d, owners = plan.owners();
  const unsigned pieces = unsigned(ceil_div(d, kSide)), strip = unsigned(block_index()) / pieces;
  const Index item = strip / unsigned(plan.owner_tiles);
  const Index first_column = unsigned(block_index()) % pieces * Index(kSide);
  const int owner_tile = strip % unsigned(plan.owner_tiles), thread = thread_index();
  const int column = thread % kAcross, owner = thread / kAcross % kAcross;
  const double length = plan.length(item);
  const Scaling scaling(length);
  const T scales[2] = {T(scaling.exact), T(length / scaling.rest)};
  const auto given = [&](Address array, Index count, Index row, int k) {
    return load_constant(as<const T>(array) + (item * count + lesser(row, count - 1)) * d +
                         lesser(first_column + k, d - 1));
  };

  T x[kPatch][kPatch], s[kPatch][kPatch], sums[kCount - 1][kPatch][kPatch] = {};
  STEIN_UNROLL
  for (int e = 0; e < kPatch * kPatch; ++e) {
    const int i = e / kPatch, j = e % kPatch, row = owner_tile * kSide + owner * kPatch + i;
    x[i][j] = given(job.at ? job.at : job.x, owners, row, column * kPatch + j) * scales[0];
    s[i][j] = kWitness ? 0 : given(job.score, owners, row, column * kPatch + j) * scales[1];
  }
  // A tile is loaded while the one before is used. Past the diagonal, it is a transpose.
  T next[kCount + 2][kEach];
  const auto load = [&](int tile) {
    const int row = greater(owner_tile, tile);
    const Index index = job.at ? owner_tile * plan.source_tiles + tile
                               : row * (row + 1) / 2 + lesser(owner_tile, tile);
    const T* from = as<const T>(plan.coefficients) + (item * plan.tiles + index) * kCount * kSquare;
    STEIN_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int e = i * kThreads + thread;
      STEIN_UNROLL
      for (int c = 0; c < kCount; ++c) next[c][i] = load_constant(from + c * kSquare + e);
      next[kCount][i] = given(job.x, job.n, tile * kSide + e / kSide, e % kSide);
      next[kCount + 1][i] = given(job.score, job.n, tile * kSide + e / kSide, e % kSide);
    }
  };
  constexpr bool kLoadsAhead = sizeof(T) == 4;  // float64 has no registers for it
  if (kLoadsAhead) load(0);
  STEIN_KEEP_ROLLED
  for (int tile = 0; tile < plan.source_tiles; ++tile) {
    if (!kLoadsAhead) load(tile);
    block_barrier();
    STEIN_UNROLL
    for (int e = 0; e < (kCount + 2) * kEach; ++e) {
      const int c = e / kEach, at = e % kEach * kThreads + thread;
      const bool flip = c < kCount && !job.at && tile > owner_tile;
      const int line = flip ? at % kSide : at / kSide, place = flip ? at / kSide : at % kSide;
      staged.at[c][line][place / kPatch].value[place % kPatch] =
          c < kCount ? next[c][e % kEach] : next[c][e % kEach] * scales[c - kCount];
    }
    block_barrier();
    if (kLoadsAhead && tile + 1 < plan.source_tiles) load(tile + 1);
    STEIN_UNROLL
    for (int step = 0; step < kSide / kTeams; ++step) {
      const int source = step * kTeams + thread / kTeamThreads;
      const Four<T> slope = staged.at[0][source][owner], value = staged.at[1][source][owner];
      const Four<T> radial = staged.at[kCount - 1][source][owner];
      const Four<T> y = staged.at[kCount][source][column],
                    t = staged.at[kCount + 1][source][column];
      STEIN_UNROLL
      for (int e = 0; e < kPatch * kPatch; ++e) {
        const int i = e / kPatch, j = e % kPatch;
        const T m = x[i][j] - y.value[j];
        sums[0][i][j] += slope.value[i] * m;
        sums[0][i][j] += value.value[i] * t.value[j];
        if constexpr (!kWitness) {
          sums[1][i][j] += radial.value[i] * m;
          sums[1][i][j] += slope.value[i] * (s[i][j] - t.value[j]);
        }
      }
    }
  }

  double scale = job.gain / (length * length * double(job.n));
  if constexpr (!kWitness) {
    scale = 2 * plan.amplitude(item) * as<const T>(job.upstreams)[item];
    if (job.statistic == Statistic::root) {
      const double root = as<const double>(plan.values)[item];
      scale *= root == 0 ? 0 : 0.5 / root;
    }
  }
  STEIN_UNROLL
  for (int v = 0; v < kCount - 1; ++v) {
    const Index first = (kWitness ? item : 2 * item + 1 - v) * owners;
    const double factor = v ? scale / length : scale * length;
    add_teams<T>(
        [&](int i, int j, T* shares) {
          shares[(owner * kPatch + i) * kSide + column * kPatch + j] = sums[v][i][j];
        },
        [&](int e, T total) {
          const Index row = owner_tile * kSide + e / kSide, k = first_column + e % kSide;
          if (row < owners && k < d) write_result<T>(plan, (first + row) * d + k, total * factor);
        });
  }
}

template <class T, bool kWitness>
void run(const Plan& plan, const Context& context) {
  const CompactJob& job = plan.job;
  constexpr int kTeamBytes = kTeams * kSquare * sizeof(T), kThreadBytes = kThreads * sizeof(double);
  const Index squares = job.batch * plan.tiles;
  launch(sums_kernel<T, kWitness>, squares * plan.chunks, kThreads,
         greater<int>(sizeof(StagedPoints<T, kWitness>), kTeamBytes), context, plan);
  launch(pairs_kernel<T, kWitness>, squares * (kSquare / plan.width), kThreads, kThreadBytes,
         context, plan);
  if (job.goal == Goal::value || (!kWitness && job.statistic == Statistic::root)) {
    launch(value_kernel<T>, job.batch, kThreads, kThreadBytes, context, plan);
  }
  if (job.goal == Goal::value || job.goal == Goal::distances) return;
  launch(apply_kernel<T, kWitness>, job.batch * plan.owner_tiles * ceil_div(job.d, kSide), kThreads,
         greater<int>(sizeof(StagedTile<T, kWitness>), kTeamBytes), context, plan);
}

}  // namespace

Index compact_bytes(const CompactJob& job, const Context&) { return Plan(job).bytes; }

Index compact(const CompactJob& job, Index, const Context& context) {
  with_precision(job.is_double, [&](auto real) {
    using T = decltype(real);
    const bool needs_only_distances = job.goal == Goal::witness || job.goal == Goal::distances;
    (needs_only_distances ? run<T, true> : run<T, false>)(Plan(job), context);
  });
  return kDone;
}

}  // namespace stein::STEIN_TARGET
