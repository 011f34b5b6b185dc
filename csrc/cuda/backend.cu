// The CUDA kernels as a Backend.
#include <stdexcept>

#include "cuda/entry_points.h"

namespace stein::STEIN_TARGET {
namespace {

Index dispatch(const Problem& problem, const Job& job, const Context& context) {
  switch (job.consumer) {
    case Consumer::row_sums: return row_sums(problem, job, context);
    case Consumer::block_sums: return block_sums(problem, job, context);
    case Consumer::matvec: return matvec(problem, job, context);
    case Consumer::gram: return gram(problem, job, context);
    case Consumer::terms: return terms(problem, job, context);
    case Consumer::sign_forms: return sign_forms(problem, job, context);
    case Consumer::count_forms: return count_forms(problem, job, context);
    case Consumer::witness:
    case Consumer::pullback: return pullback(problem, job, context);
    case Consumer::thinning: return thinning(problem, job, context);
  }
  throw std::invalid_argument("unknown consumer");
}

Index scratch_bytes(const Problem& problem, const Job& job, const Context& context) {
  Job query = job;
  query.scratch = 0;
  return dispatch(problem, query, context);
}

void run(const Problem& problem, const Job& job, const Context& context) {
  if (!job.scratch) throw std::invalid_argument("a job needs scratch memory, even of no size");
  dispatch(problem, job, context);
}

Index rbm_scratch_bytes(const RbmJob&, const Context&) { return 0; }

}  // namespace

const Backend& backend() {
  static const Backend table{"cuda",    workspace_bytes,
                             prepare,   scratch_bytes,
                             run,       rbm_scratch_bytes,
                             rbm_score, fourier_sums,
                             nullptr,   nullptr,
                             nullptr,   compact_bytes,
                             compact,   false};
  return table;
}

}  // namespace stein::STEIN_TARGET
