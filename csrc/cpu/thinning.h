// Greedy Stein thinning. Each step adds one column of 2u to the objective, in float64 from direct
// differences, and takes the first least entry. Equal rows get equal bits, so ties are exact.
#pragma once

#include "cpu/panels.h"

namespace stein::STEIN_TARGET {

constexpr Index kThinningTask = 2 * kOwnerAlignment;

// Updates the objective of the points from `first` to `end`, and returns their least.
template <bool kPreconditioned, class Phi>
__attribute__((noinline)) STEIN_FLATTEN double add_column(
    Phi phi, const Problem& problem, Index item, ExactPoints<kPreconditioned> exact, Index chosen,
    Index first, Index end, const double* factors, double* objective) {
  using V = Pack<double, 2>;
  const double inverse_length = 1 / length_of(problem, item);
  const V twice(2 * amplitude_of(problem, item) * (factors ? factors[chosen] : 1));
  const double* source = exact.point(chosen);
  V most(-INFINITY);
  for (Index i = first; i < end; i += V::kSize) {
    PairSums<V> sums[1][1];
    direct_sums<kPreconditioned>(exact.point(i), 0, source, exact.d, inverse_length, sums);
    const V scale = factors ? twice * V::load(factors + i) : twice;
    const V value =
        V::load(objective + i) + scale * direct_value(phi(sums[0][0].r), sums[0][0], exact.d);
    value.store(objective + i);
    most = Math<V>::max(-value, most);
  }
  double lanes[V::kSize], least = INFINITY;
  most.store(lanes);
  for (double lane : lanes) least = lesser(least, -lane);
  return least;
}

STEIN_INLINE Index thinning_bytes(const Problem& problem) {
  return problem.batch * ceil_div(problem.owners.n, kThinningTask) * Index(sizeof(double));
}

template <bool kPreconditioned>
void thinning(const Problem& problem, const Job& job, const Context& context) {
  const Index n = problem.owners.n, tasks = ceil_div(n, kThinningTask), all = problem.batch * tasks;
  double* least = as<double>(job.scratch);
  for (Index step = job.sources.begin; step < job.sources.end; ++step) {
    for_each_task(all, context, [&](Index turn, int) {
      const Index task = step % 2 ? turn : all - 1 - turn;  // begins with what is still in cache
      const Index item = task / tasks, first = task % tasks * kThinningTask;
      const Panels<double, GeneralLayout<kPreconditioned>> points(problem, Side::owners, item);
      const Index chosen = as<Index>(job.operand)[item * job.columns + step - 1];
      with_profile(problem.profile, problem.beta, [&](auto phi) {
        least[task] = add_column(
            phi, problem, item, points.exact, chosen, first, lesser(first + kThinningTask, n),
            factors_of<double>(problem, job, item), as<double>(job.out) + item * job.stride);
      });
    });
    for_each_task(problem.batch, context, [&](Index item, int) {
      const auto first_least = [](const double* values, Index count) {
        Index best = 0;
        for (Index i = 1; i < count; ++i) best = values[i] < values[best] ? i : best;
        return best;
      };
      const Index first = first_least(least + item * tasks, tasks) * kThinningTask;
      const double* objective = as<double>(job.out) + item * job.stride + first;
      as<Index>(job.operand)[item * job.columns + step] =
          first + first_least(objective, lesser(kThinningTask, n - first));
    });
  }
}

}  // namespace stein::STEIN_TARGET
