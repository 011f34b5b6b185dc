// A float64 matrix product with fixed bits. Those of BLAS change with the thread count, and may
// differ between two equal rows, which would break the ties of a chain's repeats once it is
// whitened.
#pragma once

#include "cpu/microkernel.h"
#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

constexpr Index kProductRows = 128;
constexpr Index kProductColumns = kBlockVectors * kLanes<double>;

STEIN_INLINE double* entry_of(const Strided& matrix, Index item, Index row, Index column) {
  return as<double>(matrix.data) + item * matrix.item_step + row * matrix.row_step +
         column * matrix.column_step;
}

// One block of the product, of at most kVectors vectors' width.
template <int kVectors>
__attribute__((noinline)) void product_block(const ProductJob& job, Index item, Range rows,
                                             Range columns) {
  using V = Pack<double, kVectors>;
  const Index height = rows.end - rows.begin, width = columns.end - columns.begin;
  alignas(64) double panel[kLongestDepth][V::kSize];
  V totals[kProductRows];
  for (Index first = 0; first < job.depth; first += kLongestDepth) {
    const Index depth = lesser(kLongestDepth, job.depth - first);
    for (Index k = 0; k < depth; ++k) {
      const double* from = entry_of(job.b, item, first + k, columns.begin);
      if (width == V::kSize && job.b.column_step == 1) {
        V::load(from).store(panel[k]);
      } else {
        V(0).store(panel[k]);
        for (Index j = 0; j < width; ++j) panel[k][j] = from[j * job.b.column_step];
      }
    }
    for_each_row_block(height, [&](Index row, auto count) {
      V sums[count.value];
      multiply<count.value, double>(entry_of(job.a, item, rows.begin + row, first), job.a.row_step,
                                    job.a.column_step, &panel[0][0], V::kSize, depth, sums);
      STEIN_UNROLL
      for (int r = 0; r < count.value; ++r)
        totals[row + r] = first ? totals[row + r] + sums[r] : sums[r];
    });
  }
  for (Index row = 0; row < height; ++row) {
    std::memcpy(entry_of(job.out, item, rows.begin + row, columns.begin), &totals[row],
                width * sizeof(double));
  }
}

inline void product_block(const ProductJob& job, Index item, Range rows, Range columns) {
  with_count<kBlockVectors>(
      ceil_div(columns.end - columns.begin, kLanes<double>),
      [&](auto vectors) { product_block<vectors.value>(job, item, rows, columns); });
}

inline void product(const ProductJob& job, const Context& context) {
  const Index down = ceil_div(job.n, kProductRows), across = ceil_div(job.m, kProductColumns);
  for_each_task(job.batch * down * across, context, [&](Index task, int) {
    const Index row = task / across % down * kProductRows, column = task % across * kProductColumns;
    product_block(job, task / (down * across), {row, lesser(row + kProductRows, job.n)},
                  {column, lesser(column + kProductColumns, job.m)});
  });
}

}  // namespace stein::STEIN_TARGET
