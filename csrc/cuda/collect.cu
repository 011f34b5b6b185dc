// The second stage of every sum: adds the copies that the blocks wrote, in a fixed order.
#include "cuda/entry_points.h"
#include "cuda/ptx.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kThreads = 256;

struct Collection {
  Problem problem;
  Job job;
  Partials partials;
  int width;  // sums per block; kThreads / width threads share the copies of each
};

STEIN_KERNEL(kThreads)
void collect_kernel(STEIN_CONSTANT Collection arguments) {
  const Partials& partials = arguments.partials;
  const Index size = partials.rows * partials.columns;
  const int width = arguments.width, sharers = kThreads / width, thread = thread_index();
  const Index index = block_index() * width + thread % width, item = index / size,
              at = index % size;
  const bool real = item < arguments.problem.batch;
  double sum = 0;
  if (real) {
    const double* copies = as<const double>(arguments.job.scratch) + item * partials.per_item();
    for (Index copy = thread / width; copy < partials.copies; copy += sharers) {
      sum += copies[copy * size + at];
    }
  }
  double* shares = reinterpret_cast<double*>(shared_memory());
  shares[thread] = sum;
  block_barrier();
  if (!real || thread >= width) return;
  for (int sharer = 1; sharer < sharers; ++sharer) sum += shares[sharer * width + thread];
  const Index row = item * partials.out_rows + partials.first_row + at / partials.columns;
  as<double>(arguments.job.out)[row * arguments.job.stride + at % partials.columns] +=
      amplitude_of(arguments.problem, item) * sum;
}

}  // namespace

void collect(const Problem& problem, const Job& job, const Partials& partials,
             const Context& context) {
  const int width = partials.copies > 256 ? 4 : partials.copies > 16 ? 32 : kThreads;
  const Index blocks = ceil_div(problem.batch * partials.rows * partials.columns, width);
  launch(collect_kernel, blocks, kThreads, kThreads * sizeof(double), context,
         Collection{problem, job, partials, width});
}

}  // namespace stein::STEIN_TARGET
