// Greedy Stein thinning. Each step is two launches: one adds a column of 2u to the objective and
// finds each block's least entry, and one picks among the blocks. The host never waits between.
#include "cuda/entry_points.h"
#include "cuda/fragments.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kThreads = 256;

struct Candidate {
  double value;
  Index index;
};

STEIN_KERNEL_INLINE Candidate better(Candidate a, Candidate b) {
  return b.value < a.value || (b.value == a.value && b.index < a.index) ? b : a;
}

// The best of the block, in thread 0.
STEIN_KERNEL_INLINE Candidate best_of_block(Candidate own) {
  auto* candidates = reinterpret_cast<Candidate*>(shared_memory());
  const int thread = thread_index();
  candidates[thread] = own;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    block_barrier();
    if (thread < half) candidates[thread] = own = better(own, candidates[thread + half]);
  }
  return own;
}

template <bool kPreconditioned>
struct Step {
  Problem problem;
  Job job;
  Workspace<double, GeneralLayout<kPreconditioned>> points;
  Index blocks, step;
};

template <bool kPreconditioned>
STEIN_KERNEL(kThreads)
void column_kernel(STEIN_CONSTANT Step<kPreconditioned> a) {
  const Problem& problem = a.problem;
  const Index item = block_index() / a.blocks;
  const Index first = block_index() % a.blocks * kThreads + thread_index();
  const auto exact = a.points.exact(item);
  const Index last = as<Index>(a.job.operand)[item * a.job.columns + a.step - 1];
  const double* chosen = exact.point(last);
  const double* factors = factors_of<double>(problem, a.job, item);
  const double inverse_length = 1 / length_of(problem, item);
  const double twice = 2 * amplitude_of(problem, item) * (factors ? factors[last] : 1);
  double* objective = as<double>(a.job.out) + item * a.job.stride;
  Candidate best{INFINITY, 0};
  for (Index i = first; i < problem.owners.n; i += a.blocks * kThreads) {
    PairSums<double> sums[1][1];
    direct_sums<kPreconditioned>(exact.point(i), 0, chosen, problem.d, inverse_length, sums);
    const auto phi = exact_profile(problem.profile, problem.beta, sums[0][0].r);
    objective[i] += twice * (factors ? factors[i] : 1) * direct_value(phi, sums[0][0], problem.d);
    best = better(best, {objective[i], i});
  }
  best = best_of_block(best);
  if (thread_index() == 0) as<Candidate>(a.job.scratch)[block_index()] = best;
}

template <bool kPreconditioned>
STEIN_KERNEL(kThreads)
void pick_kernel(STEIN_CONSTANT Step<kPreconditioned> a) {
  const Index item = block_index();
  Candidate best{INFINITY, 0};
  for (Index block = thread_index(); block < a.blocks; block += kThreads) {
    best = better(best, as<Candidate>(a.job.scratch)[item * a.blocks + block]);
  }
  best = best_of_block(best);
  if (thread_index() == 0) as<Index>(a.job.operand)[item * a.job.columns + a.step] = best.index;
}

template <bool kPreconditioned>
void run_steps(const Problem& problem, const Job& job, Index blocks, const Context& context) {
  constexpr int kShared = kThreads * sizeof(Candidate);
  for (Index step = job.sources.begin; step < job.sources.end; ++step) {
    const Step<kPreconditioned> arguments{problem, job, {problem, Side::owners}, blocks, step};
    launch(column_kernel<kPreconditioned>, problem.batch * blocks, kThreads, kShared, context,
           arguments);
    launch(pick_kernel<kPreconditioned>, problem.batch, kThreads, kShared, context, arguments);
  }
}

}  // namespace

Index thinning(const Problem& problem, const Job& job, const Context& context) {
  const Index blocks = lesser<Index>(ceil_div(problem.owners.n, kThreads), 2048);
  const auto run = problem.metric == Metric::identity ? run_steps<false> : run_steps<true>;
  if (job.scratch) run(problem, job, blocks, context);
  return problem.batch * blocks * Index(sizeof(Candidate));
}

}  // namespace stein::STEIN_TARGET
