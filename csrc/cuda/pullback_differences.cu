// The witness and the gradients by differences, on multiply-add tiles. common/pullback.h has the
// formulas.
//
// A block has one owner per lane, and takes 32 sources at a time. In the first pass its warps share
// out the sources, and leave each pair's coefficients in shared memory. In the second they share
// out the coordinates.
#include "cuda/pullback_plan.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kSide = kWarp, kOwnSources = kSide / kWarps;

// A workspace, whatever its layout.
template <bool kPreconditioned>
struct ExactCopies {
  Address base;
  Index item_bytes, d;

  STEIN_INLINE ExactPoints<kPreconditioned> exact(Index item) const {
    return {as<double>(base + item * item_bytes), d};
  }
};

template <class T, class Pull>
struct Arguments {
  Problem problem;
  Job job;
  ExactCopies<Pull::kPreconditioned> owners, sources;
  PullPlan plan;
  Index owner_blocks;
};

template <class T, class Pull>
struct alignas(16) Shared {
  static constexpr int kChunk = 64 / sizeof(T);                      // coordinates staged at once
  T points[2][kChunk][kStagedFields<Pull::kPreconditioned>][kSide];  // owners, then sources
  T coefficients[kSide][Pull::kCoefficients][kSide];
};

template <class T, class Pull>
class Block {
  static constexpr bool kPre = Pull::kPreconditioned;
  static constexpr int kChunk = Shared<T, Pull>::kChunk, kOwnCoordinates = kChunk / kWarps;

 public:
  STEIN_KERNEL_INLINE Block(const Arguments<T, Pull>& arguments, Index item, Index first_owner,
                            double* totals)
      : a_(arguments),
        shared_(*reinterpret_cast<Shared<T, Pull>*>(shared_memory())),
        scaling_(length_of(arguments.problem, item)),
        lane_(thread_index() % kWarp),
        warp_(uniform(thread_index() / kWarp)),
        item_(item),
        owner_(first_owner + lane_),
        totals_(totals + owner_ - arguments.job.owners.begin) {}

  // The products may have served the tile for one of the block's two groups of owners.
  STEIN_KERNEL_INLINE void take(Index first_source, bool is_wanted) {
    find_coefficients(first_source, is_wanted);
    const Index d = a_.problem.d;
    STEIN_KEEP_ROLLED
    for (Index k = 0; k < d; k += kChunk) {
      d > kChunk ? stage(first_source, k) : block_barrier();
      if (k + warp_ * kOwnCoordinates < d) apply(k);
    }
  }

  // The warps add their scalars in turn, so that the order is fixed.
  STEIN_KERNEL_INLINE void finish() {
    double* shares = reinterpret_cast<double*>(&shared_);
    for (int i = 0; i < Pull::kScalars; ++i) {
      block_barrier();
      shares[thread_index()] = scalars_[i];
      block_barrier();
      double sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += shares[warp * kWarp + lane_];
      if (warp_ == 0) add(Pull::kVectors * a_.problem.d + i, sum);
    }
  }

 private:
  STEIN_KERNEL_INLINE Fields<T> point(int side, int k, int i) const {
    return staged<kPre>([&](int field) { return shared_.points[side][k][field][i]; });
  }

  STEIN_KERNEL_INLINE void add(Index row, double value) const {
    const Range owners = a_.job.owners;
    if (owner_ < owners.end) add_to_own(totals_ + row * (owners.end - owners.begin), value);
  }

  // Points past the end repeat the last one; their weights are zero.
  STEIN_KERNEL_INLINE void stage(Index first_source, Index first_k) const {
    const Job& job = a_.job;
    const double* points[2] = {
        a_.owners.exact(item_).point(lesser(owner_, job.owners.end - 1)),
        a_.sources.exact(item_).point(lesser(first_source + lane_, job.sources.end - 1))};
    block_barrier();
    STEIN_UNROLL
    for (int e = 0; e < 2 * kOwnCoordinates; ++e) {
      const int side = e % 2, k = warp_ * kOwnCoordinates + e / 2;
      stage_coordinate<T, kPre, double>(
          points[side], lesser(first_k + k, a_.problem.d - 1), scaling_.exact,
          [&](int field, double value) { shared_.points[side][k][field][lane_] = T(value); });
    }
    block_barrier();
  }

  STEIN_KERNEL_INLINE T weight(Index source) const {
    const Job& job = a_.job;
    if (source >= job.sources.end || owner_ >= job.owners.end) return 0;
    if (job.pull.off_diagonal && source == owner_) return 0;
    if (!job.operand) return 1;
    const Index row = item_ * a_.problem.sources.n + source;
    return as<const T>(job.operand)[job.pull.dense ? row * a_.problem.owners.n + owner_ : row];
  }

  STEIN_KERNEL_INLINE void find_coefficients(Index first_source, bool is_wanted) {
    const Problem& problem = a_.problem;
    const int first = warp_ * kOwnSources;
    PairSums<T> sums[kOwnSources] = {};
    STEIN_KEEP_ROLLED
    for (Index begin = 0; begin < problem.d; begin += kChunk) {
      stage(first_source, begin);
      const int count = int(lesser<Index>(kChunk, problem.d - begin));
      STEIN_KEEP_ROLLED
      for (int k = 0; k < count; ++k) {
        const Fields<T> owner = point(0, k, lane_);
        STEIN_UNROLL
        for (int j = 0; j < kOwnSources; ++j)
          add_coordinate<kPre>(sums[j], owner, point(1, k, first + j));
      }
    }
    T scalars[3] = {};
    with_profile(problem.profile, problem.beta, [&](auto phi) {
      STEIN_UNROLL
      for (int j = 0; j < kOwnSources; ++j) {
        T coefficients[Pull::kCoefficients];
        Pull::coefficients(phi, a_.job.pull, scaling_.rest, problem.d, sums[j],
                           is_wanted ? weight(first_source + first + j) : 0, coefficients, scalars);
        STEIN_UNROLL
        for (int c = 0; c < Pull::kCoefficients; ++c) {
          shared_.coefficients[first + j][c][lane_] = coefficients[c];
        }
      }
    });
    STEIN_UNROLL
    for (int i = 0; i < Pull::kScalars; ++i) scalars_[i] += scalars[i];
  }

  STEIN_KERNEL_INLINE void apply(Index first_k) const {
    const int first = warp_ * kOwnCoordinates;
    T sums[kOwnCoordinates][Pull::kCoefficients] = {};
    STEIN_KEEP_ROLLED
    for (int four = 0; four < kSide / 4; ++four) {  // unrolled by the width of a shared load
      STEIN_UNROLL
      for (int j = 4 * four; j < 4 * four + 4; ++j) {
        T coefficients[Pull::kCoefficients];
        STEIN_UNROLL
        for (int c = 0; c < Pull::kCoefficients; ++c)
          coefficients[c] = shared_.coefficients[j][c][lane_];
        STEIN_UNROLL
        for (int e = 0; e < kOwnCoordinates; ++e) {
          Pull::apply(coefficients, point(0, first + e, lane_), point(1, first + e, j), sums[e]);
        }
      }
    }
    STEIN_UNROLL
    for (int e = 0; e < kOwnCoordinates; ++e) {
      const Index k = first_k + first + e;
      T vectors[Pull::kVectors] = {};
      STEIN_UNROLL
      for (int c = 0; c < Pull::kCoefficients; ++c) vectors[Pull::vector_of(c)] += sums[e][c];
      STEIN_UNROLL
      for (int i = 0; i < Pull::kVectors; ++i) {
        if (k < a_.problem.d) add(i * a_.problem.d + k, vectors[i]);
      }
    }
  }

  const Arguments<T, Pull>& a_;
  Shared<T, Pull>& shared_;
  Scaling scaling_;
  int lane_, warp_;
  Index item_, owner_;
  double* totals_;
  double scalars_[3] = {};
};

// The grid is [item][split][owner block].
template <class T, class Pull>
STEIN_KERNEL(kThreads)
void differences_kernel(STEIN_CONSTANT Arguments<T, Pull> arguments) {
  const Job& job = arguments.job;
  const PullPlan& plan = arguments.plan;
  const unsigned index = unsigned(block_index()), copy = index / unsigned(arguments.owner_blocks);
  const Index item = copy / unsigned(plan.splits);
  const Index first_owner = Index(index % unsigned(arguments.owner_blocks)) * kSide;
  Block<T, Pull> block(arguments, item, job.owners.begin + first_owner,
                       as<double>(job.scratch) + copy * plan.copy_size);
  const Range tiles = plan.tiles_of(copy % unsigned(plan.splits));
  const int lane = thread_index() % kWarp;
  const Index group = lesser((first_owner + lane) / kGroup, plan.groups - 1);
  const char* flags = plan.untrusted ? plan.flags(item, group) : nullptr;
  bool has_sums = false;
  STEIN_KEEP_ROLLED
  for (Index first = tiles.begin; first < tiles.end; first += kGroup) {
    const Index ahead = first + lane % kGroup;
    if (flags && !any_lane(ahead < tiles.end && flags[ahead])) continue;
    STEIN_KEEP_ROLLED
    for (Index tile = first; tile < lesser(first + kGroup, tiles.end); ++tile) {
      const bool is_wanted = !flags || flags[tile];
      if (any_lane(is_wanted)) block.take(job.sources.begin + tile * kSide, is_wanted);
    }
    has_sums = true;
  }
  if (has_sums) block.finish();
}

}  // namespace

void pull_by_differences(const Problem& problem, const Job& job, const PullPlan& plan,
                         const Context& context) {
  with_precision(problem.is_double, [&](auto real) {
    with_pullback(problem, job, [&](auto pull) {
      using T = decltype(real);
      using Pull = decltype(pull);
      const Index blocks = ceil_div(job.owners.end - job.owners.begin, kSide);
      const auto copies = [&](Side side) {
        return with_layout(problem, [&](auto layout) {
          const Workspace<T, decltype(layout)> workspace(problem, side);
          return ExactCopies<Pull::kPreconditioned>{workspace.base, workspace.item_bytes,
                                                    problem.d};
        });
      };
      const Arguments<T, Pull> arguments{
          problem, job, copies(Side::owners), copies(Side::sources), plan, blocks};
      launch(differences_kernel<T, Pull>, problem.batch * plan.splits * blocks, kThreads,
             sizeof(Shared<T, Pull>), context, arguments);
    });
  });
}

}  // namespace stein::STEIN_TARGET
