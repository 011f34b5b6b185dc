// The host functions that the .cu files offer one another.
#pragma once

#include "common/basics.h"

namespace stein::STEIN_TARGET {

Index workspace_bytes(const Problem&, Side);
void prepare(const Problem&, Side, Range, const Context&);

// With job.scratch null, each of these only returns the bytes of scratch that it needs.
Index row_sums(const Problem&, const Job&, const Context&);
Index block_sums(const Problem&, const Job&, const Context&);
Index matvec(const Problem&, const Job&, const Context&);
Index gram(const Problem&, const Job&, const Context&);
Index terms(const Problem&, const Job&, const Context&);
Index sign_forms(const Problem&, const Job&, const Context&);
Index count_forms(const Problem&, const Job&, const Context&);
Index pullback(const Problem&, const Job&, const Context&);
Index thinning(const Problem&, const Job&, const Context&);

// Partial sums, [item][copy][row][column], each written by one thread of a tile kernel.
struct Partials {
  Index copies, rows, columns;
  Index first_row, out_rows;  // where they belong in job.out, [item][out_rows][job.stride]

  STEIN_INLINE Index per_item() const { return copies * rows * columns; }
};

// Adds the copies to job.out, in a fixed order and times the amplitude.
void collect(const Problem&, const Job&, const Partials&, const Context&);

Index compact_bytes(const CompactJob&, const Context&);
Index compact(const CompactJob&, Index step, const Context&);

void rbm_score(const RbmJob&, const Context&);
void fourier_sums(const FourierJob&, const Context&);

}  // namespace stein::STEIN_TARGET
