// A compact problem's products with a dense preconditioner. They are in float64, since one that is
// badly conditioned magnifies their errors.
#pragma once

#include "cpu/compact_points.h"
#include "cpu/product.h"

namespace stein::STEIN_TARGET {

// to = from b, for rows of d. `depths(columns)` bounds the rows of b that are not zero there. Then
// calls finish(rows, columns) on each block.
template <class Depths, class Finish>
void multiply_rows(Phases& phases, const double* from, Strided b, double* to, Index n, Index d,
                   Depths depths, Finish finish) {
  const Index across = ceil_div(d, kProductColumns);
  const double work = 2.0 * lesser(n, kProductRows) * kProductColumns * d;
  phases.run(ceil_div(n, kProductRows) * across, work, [=](Index task, int) {
    const Index row = task / across * kProductRows, column = task % across * kProductColumns;
    const Range rows{row, lesser(row + kProductRows, n)};
    const Range columns{column, lesser(column + kProductColumns, d)}, depth = depths(columns);
    Strided part = b;
    part.data = Address(entry_of(b, 0, depth.begin, 0));
    product_block({1,
                   n,
                   depth.end - depth.begin,
                   d,
                   {Address(from + depth.begin), 0, d, 1},
                   part,
                   {Address(to), 0, d, 1}},
                  0, rows, columns);
    finish(rows, columns);
  });
}

// Fills the whitened points and their images. The whitener is lower triangular.
template <class T>
void precondition_points(const CompactPoints<T>& points, const T* centre, Phases& phases) {
  const Index n = points.padded, d = points.d;
  const Address whitener = points.job.whitener;
  const double inverse = 1 / points.job.length;
  phases.run(n, 16.0 * d, [&](Index i, int) {
    const T* x = points.point(i);
    for (Index k = 0; k < d; ++k) points.centred[i * d + k] = (double(x[k]) - centre[k]) * inverse;
  });
  const auto nothing = [](Range, Range) {};
  multiply_rows(
      phases, points.centred, {whitener, 0, 1, d}, points.whitened, n, d,
      [](Range columns) { return Range{0, columns.end}; }, nothing);
  multiply_rows(
      phases, points.whitened, {whitener, 0, d, 1}, points.images, n, d,
      [d](Range columns) { return Range{columns.begin, d}; }, nothing);
}

// Completes the gradient in the points.
template <class T>
void add_preconditioned_part(const CompactPoints<T>& points, Phases& phases) {
  const Index d = points.d;
  multiply_rows(
      phases, points.centred, {points.job.precision, 0, d, 1}, points.whitened, points.end, d,
      [d](Range) { return Range{0, d}; },
      [&](Range rows, Range columns) {
        bool is_finite = true;
        for (Index i = rows.begin; i < rows.end; ++i) {
          for (Index e = i * d + columns.begin; e < i * d + columns.end; ++e) {
            is_finite &= std::isfinite(as<T>(points.job.out)[e] +=
                                       T(points.findings->to_x * points.whitened[e]));
          }
        }
        if (!is_finite) phases.fail();
      });
}

}  // namespace stein::STEIN_TARGET
