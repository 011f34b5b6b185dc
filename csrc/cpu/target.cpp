// The CPU kernels as a Backend. This file is compiled once per instruction set.
#include "cpu/block_sums.h"
#include "cpu/compact.h"
#include "cpu/dense.h"
#include "cpu/distances.h"
#include "cpu/forms.h"
#include "cpu/fourier.h"
#include "cpu/owner_sums.h"
#include "cpu/product.h"
#include "cpu/pullback_products.h"
#include "cpu/rbm.h"
#include "cpu/sift.h"
#include "cpu/thinning.h"

#define STEIN_QUOTE(name) #name
#define STEIN_NAME_OF(target) STEIN_QUOTE(target)

namespace stein::STEIN_TARGET {
namespace {

Index workspace_bytes(const Problem& problem, Side side) {
  return with_precision(problem.is_double, [&](auto real) {
    return with_layout<true>(problem, [&](auto layout) {
      return problem.batch * Panels<decltype(real), decltype(layout)>::bytes(problem, side);
    });
  });
}

void prepare(const Problem& problem, Side side, Range range, const Context& context) {
  const auto prepare_one = with_precision(problem.is_double, [&](auto real) {
    return with_layout<true>(
        problem, [&](auto layout) { return &prepare_panel<decltype(real), decltype(layout)>; });
  });
  if (side == Side::owners && range.begin == 0) {
    const auto find = problem.is_double ? find_centre<double> : find_centre<float>;
    for_each_task(problem.batch, context, [&](Index item, int) {
      for (Index k = 0; k < problem.d; ++k) find(problem, item, k);
    });
  }
  const Index tasks = ceil_div(range.end - range.begin, kPadding);
  for_each_task(problem.batch * tasks, context, [&](Index task, int) {
    const Index first = range.begin + task % tasks * kPadding;
    for (Index i = 0; i < kPadding; i += kExactPanel)
      prepare_one(problem, side, task / tasks, first + i);
  });
}

bool is_forms(const Job& job) {
  return job.consumer == Consumer::sign_forms || job.consumer == Consumer::count_forms;
}

bool is_pullback(const Job& job) {
  return job.consumer == Consumer::witness || job.consumer == Consumer::pullback;
}

template <class T>
Index bytes_per_thread(const Problem& problem, const Job& job) {
  if (!is_pullback(job)) return round_up(job.columns * Index(sizeof(StripTotals<T>)), 64);
  return pullback_bytes<T>(problem, job);
}

// Scratch is each thread's own part, then each task's part of the forms or the block sums.
template <class T>
struct Schedule {
  Index strips, tasks, thread_bytes, parts_offset, bytes;

  Schedule(const Problem& problem, const Job& job, const Context& context)
      : strips(ceil_div(job.owners.end - job.owners.begin, Strip<T>::kSize)),
        tasks(problem.batch * strips),
        thread_bytes(bytes_per_thread<T>(problem, job)),
        parts_offset(context.threads * thread_bytes),
        bytes(parts_offset) {
    if (is_forms(job)) bytes += tasks * job.columns * Index(sizeof(double));
    if (job.consumer == Consumer::block_sums) bytes += BlockPartials<T>{job, 0}.bytes(problem);
  }
};

template <class T>
void run_task(const Task& task, Address scratch, double* forms, const BlockPartials<T>& blocks) {
  const Consumer consumer = task.job.consumer;
  if (consumer == Consumer::terms) {
    return with_layout(task.problem, [&](auto layout) { terms<T, decltype(layout)>(task); });
  }
  if (is_pullback(task.job)) {
    return with_form(task.problem, task.job,
                     [&](auto form) { pull_back<T, decltype(form)>(task, scratch); });
  }
  with_tiles<T>(task, [&](const Tiles<T>& tiles) {
    if (consumer == Consumer::row_sums) row_sums(task, tiles);
    if (consumer == Consumer::block_sums) block_sums(task, tiles, blocks);
    if (consumer == Consumer::matvec) matvec(task, tiles, as<StripTotals<T>>(scratch));
    if (consumer == Consumer::gram) gram(task, tiles);
    if (consumer == Consumer::sign_forms) sign_forms(task, tiles, as<Strip<T>>(scratch), forms);
    if (consumer == Consumer::count_forms) count_forms(task, tiles, as<Strip<T>>(scratch), forms);
  });
}

template <class T>
void run_tasks(const Problem& problem, const Job& job, const Context& context) {
  const Schedule<T> schedule(problem, job, context);
  const BlockPartials<T> blocks{job, job.scratch + schedule.parts_offset};
  const auto forms_of = [&](Index task) {
    return is_forms(job) ? as<double>(job.scratch + schedule.parts_offset) + task * job.columns
                         : nullptr;
  };
  for_each_task(schedule.tasks, context, [&](Index reversed, int thread) {
    const Index index = schedule.tasks - 1 - reversed;  // a triangle's longest strips go first
    const Index first = job.owners.begin + index % schedule.strips * Strip<T>::kSize;
    const Index owners = lesser<Index>(Strip<T>::kSize, job.owners.end - first);
    const Range sources = sources_for(job, first, owners, kTileSources);
    if (is_forms(job)) std::memset(forms_of(index), 0, job.columns * sizeof(double));
    run_task<T>({problem, job, index / schedule.strips, first, owners, sources},
                job.scratch + thread * schedule.thread_bytes, forms_of(index), blocks);
  });
  if (job.consumer == Consumer::block_sums) collect_blocks(problem, blocks, context);
  if (!is_forms(job)) return;

  constexpr Index kColumns = 128;
  const Index parts = ceil_div(job.columns, kColumns);
  for_each_task(problem.batch * parts, context, [&](Index part, int) {
    const Index item = part / parts, first = part % parts * kColumns;
    const Index end = lesser(first + kColumns, job.columns);
    const double amplitude = amplitude_of(problem, item);
    double* out = as<double>(job.out) + item * job.stride;
    for (Index strip = 0; strip < schedule.strips; ++strip) {
      const double* forms = forms_of(item * schedule.strips + strip);
      for (Index draw = first; draw < end; ++draw) out[draw] += amplitude * forms[draw];
    }
  });
}

Index scratch_bytes(const Problem& problem, const Job& job, const Context& context) {
  if (job.consumer == Consumer::thinning) return thinning_bytes(problem);
  return with_precision(problem.is_double, [&](auto real) {
    return Schedule<decltype(real)>(problem, job, context).bytes;
  });
}

void run(const Problem& problem, const Job& job, const Context& context) {
  if (job.consumer == Consumer::thinning) {
    return (problem.metric == Metric::identity ? thinning<false> : thinning<true>)(problem, job,
                                                                                   context);
  }
  with_precision(problem.is_double,
                 [&](auto real) { run_tasks<decltype(real)>(problem, job, context); });
}

Index rbm_scratch_bytes(const RbmJob& job, const Context& context) {
  return with_precision(job.is_double, [&](auto real) {
    using T = decltype(real);
    return Index(sizeof(T)) *
           (job.batch * PackedRbm<T>::size(job) + context.threads * rbm_thread_values<T>(job));
  });
}

void run_rbm(const RbmJob& job, const Context& context) {
  with_precision(job.is_double, [&](auto real) { rbm_score<decltype(real)>(job, context); });
}

void run_fourier(const FourierJob& job, const Context& context) {
  with_precision(job.is_double, [&](auto real) { fourier_sums<decltype(real)>(job, context); });
}

void run_distances(const DistanceJob& job, const Context& context) {
  with_precision(job.is_double, [&](auto real) { distances<decltype(real)>(job, context); });
}

Index run_sift(const SiftJob& job) {
  return with_precision(job.is_double, [&](auto real) { return sift<decltype(real)>(job); });
}

}  // namespace

const Backend& backend() {
  static const Backend table{STEIN_NAME_OF(STEIN_TARGET),
                             workspace_bytes,
                             prepare,
                             scratch_bytes,
                             run,
                             rbm_scratch_bytes,
                             run_rbm,
                             run_fourier,
                             run_distances,
                             run_sift,
                             product,
                             compact_bytes,
                             compact,
                             true};
  return table;
}

}  // namespace stein::STEIN_TARGET
