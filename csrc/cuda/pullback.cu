// The witness and the gradients: by products where they can be trusted, and else by differences.
#include "common/pullback_forms.h"
#include "cuda/pullback_plan.cuh"

namespace stein::STEIN_TARGET {

Index pullback(const Problem& problem, const Job& job, const Context& context) {
  // Enough blocks to fill a card many times over, but each split costs a copy of the sums.
  constexpr Index kBlocks = 2048, kFewBlocks = 256, kMostValues = 1 << 24, kShortestSplit = 16;
  const bool by_products = has_product_form(problem, job) && !problem.is_double &&
                           trust_for<float>(problem, Operands<float>::kRoughness).norm > 0;
  const Index owners = job.owners.end - job.owners.begin;
  const Index rows = with_pullback(problem, job, [&](auto pull) { return pull.rows(problem.d); });
  PullPlan plan{};
  plan.tiles = ceil_div(job.sources.end - job.sources.begin, kWarpSources);
  plan.groups = ceil_div(owners, kGroup);
  plan.copy_size = rows * owners;
  const Index blocks = problem.batch * (by_products ? product_blocks(problem, job, context)
                                                    : ceil_div(owners, kWarp));
  const Index wanted =
      greater(lesser(ceil_div(kBlocks, blocks), plan.tiles / kShortestSplit), kFewBlocks / blocks);
  const Index affordable = kMostValues / (problem.batch * plan.copy_size);
  const Index copies = by_products ? 2 : 1;
  plan.split_tiles = ceil_div(plan.tiles, greater(copies, lesser(wanted, affordable)));
  plan.splits = round_up(ceil_div(plan.tiles, plan.split_tiles), copies);

  const Partials partials{plan.splits, rows, owners, 0, rows};
  const Index sums_bytes = round_up(problem.batch * partials.per_item() * sizeof(double), 256);
  const Index flag_bytes = by_products ? problem.batch * plan.groups * plan.flag_stride() : 0;
  const Index zeroed = round_up(sums_bytes + flag_bytes, 256);
  if (!job.scratch) {
    return zeroed + (by_products ? pull_by_products(problem, job, plan, 0, context) : 0);
  }
  fill_with_zeros(job.scratch, zeroed, context);
  if (by_products) {
    plan.untrusted = job.scratch + sums_bytes;
    pull_by_products(problem, job, plan, job.scratch + zeroed, context);
  }
  pull_by_differences(problem, job, plan, context);
  Job by_rows = job;
  by_rows.out += job.owners.begin * sizeof(double);
  by_rows.stride = problem.owners.n;
  collect(problem, by_rows, partials, context);
  return 0;
}

}  // namespace stein::STEIN_TARGET
