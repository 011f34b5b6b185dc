// The value, the gradient and the witness of a small or compact sample: one that lies within a few
// bandwidths of its centre, as it does at the median. All three are then the matrix products of
// common/pullback_forms.h. A pair's coefficients are found once, and serve both its points.
//
// In a sample that is more spread out, each pair is judged, and may be left to differences.
#include "cpu/compact.h"

#include "cpu/compact_tall.h"
#include "cpu/compact_wide.h"
#include "cpu/few_rows.h"

namespace stein::STEIN_TARGET {
namespace {

template <class Visitor>
void with_routine(const CompactJob& job, int threads, Arena& arena, Visitor visit) {
  with_precision(job.is_double, [&](auto real) {
    using T = decltype(real);
    if (job.goal == Goal::gram || job.goal == Goal::matvec)
      return visit(FewRows<T>(job, threads, arena));
    if (WideCompact<T>::serves(job)) return visit(WideCompact<T>(job, threads, arena));
    visit(TallCompact<T>(job, threads, arena));
  });
}

}  // namespace

Index compact_bytes(const CompactJob& job, const Context& context) {
  Arena arena{0};
  arena.take<Phases::Place>(1);
  with_routine(job, context.threads, arena, [](const auto&) {});
  return arena.bytes;
}

Index compact(const CompactJob& job, Index step, const Context& context) {
  Arena arena{job.scratch};
  Phases phases(*arena.take<Phases::Place>(1), step == 0, context);
  with_routine(job, context.threads, arena, [&](const auto& routine) { routine.run(phases); });
  return phases.outcome();
}

}  // namespace stein::STEIN_TARGET
