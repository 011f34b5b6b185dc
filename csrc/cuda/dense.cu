// Dense outputs: the Gram matrix from the tiles, and its separate terms from direct differences.
#include "cuda/tile.cuh"

namespace stein::STEIN_TARGET {
namespace {

template <class T, int kRows>
class Gram {
 public:
  static Index wanted_blocks(const Job&) { return 8192; }
  static Partials partials(const Problem&, const Job&, Index, Index) { return {}; }

  STEIN_KERNEL_INLINE Gram(const Problem& problem, const Job& job, const Partials&,
                           const Place& place)
      : problem_(problem),
        job_(job),
        place_(place),
        amplitude_(amplitude_of(problem, place.item)) {}

  STEIN_KERNEL_INLINE void take(Index first_source, const Tile<T, kRows>& u) {
    const int owners = int(lesser<Index>(job_.owners.end - place_.owner(0, 0), kRows * kGroup));
    STEIN_UNROLL
    for (int j = 0; j < kColumnTiles * 2; ++j) {
      const Index source = first_source + place_.source_offset(j / 2, j);
      if (source >= job_.sources.end) continue;
      const Index line = place_.item * problem_.sources.n + source;
      T* out = as<T>(job_.out) + line * problem_.owners.n + place_.owner(0, 0);
      STEIN_UNROLL
      for (int i = 0; i < kRows * 2; ++i) {
        if (i * 8 < owners) out[i * 8] = T(amplitude_ * u[i / 2][j / 2][i % 2 * 2 + j % 2]);
      }
    }
  }

  STEIN_KERNEL_INLINE void finish() {}

 private:
  const Problem& problem_;
  const Job& job_;
  const Place& place_;
  double amplitude_;
};

constexpr int kTermsThreads = 128;

template <class T, class Layout>
struct TermsArguments {
  Problem problem;
  Job job;
  Workspace<T, Layout> owners, sources;
  Index row_tiles, column_tiles;
};

// A warp per 16 x 8 result.
template <class T, class Layout>
STEIN_KERNEL(kTermsThreads)
void terms_kernel(STEIN_CONSTANT TermsArguments<T, Layout> arguments) {
  const Problem& problem = arguments.problem;
  const Job& job = arguments.job;
  const Index warp = (block_index() * kTermsThreads + thread_index()) / kWarp;
  const Index line = warp / arguments.row_tiles, item = line / arguments.column_tiles;
  if (item >= problem.batch) return;
  const Index first_owner = job.owners.begin + warp % arguments.row_tiles * kGroup;
  const Index first_source = job.sources.begin + line % arguments.column_tiles * 8;
  PairSums<double> sums[2][2];
  direct_fragment(arguments.owners, arguments.sources, item, first_owner, first_source,
                  1 / length_of(problem, item), sums);
  const int lane = thread_index() % kWarp;
  const double amplitude = amplitude_of(problem, item);
  STEIN_UNROLL
  for (int e = 0; e < 4; ++e) {
    const Index owner = first_owner + lane / 4 + e / 2 * 8;
    const Index source = first_source + lane % 4 * 2 + e % 2;
    if (owner >= job.owners.end || source >= job.sources.end) continue;
    const PairSums<double>& pair = sums[e / 2][e % 2];
    double values[kSteinTerms];
    direct_terms(exact_profile(problem.profile, problem.beta, pair.r), pair, problem.d,
                 problem.gain, amplitude, values);
    STEIN_UNROLL
    for (int term = 0; term < kSteinTerms; ++term) {
      const Index row = (item * kSteinTerms + term) * problem.sources.n + source;
      as<T>(job.out)[row * problem.owners.n + owner] = T(values[term]);
    }
  }
}

}  // namespace

Index gram(const Problem& problem, const Job& job, const Context& context) {
  return run_tiles<Gram>(problem, job, context);
}

Index terms(const Problem& problem, const Job& job, const Context& context) {
  if (!job.scratch) return 0;
  with_precision(problem.is_double, [&](auto real) {
    with_layout(problem, [&](auto layout) {
      using T = decltype(real);
      using Layout = decltype(layout);
      const Index rows = ceil_div(job.owners.end - job.owners.begin, kGroup);
      const Index columns = ceil_div(job.sources.end - job.sources.begin, 8);
      const TermsArguments<T, Layout> arguments{
          problem, job, {problem, Side::owners}, {problem, Side::sources}, rows, columns};
      const Index blocks = ceil_div(problem.batch * rows * columns * kWarp, kTermsThreads);
      launch(terms_kernel<T, Layout>, blocks, kTermsThreads, 0, context, arguments);
    });
  });
  return 0;
}

}  // namespace stein::STEIN_TARGET
