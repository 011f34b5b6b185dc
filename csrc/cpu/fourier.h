// Sums of rows' values times their waves. A strip of frequencies lies in the vector lanes, and the
// waves of a block of rows stay in L1 between the two products.
#pragma once

#include "common/turns.h"
#include "cpu/microkernel.h"
#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

constexpr Index kWaveRows = 64;  // which are summed in T
constexpr int kWaveColumns = 4;

template <class T>
struct FourierTask {
  using V = Pack<T, kBlockVectors>;
  using Total = Widened<T, kBlockVectors>;
  static_assert(kFrequencyAlignment % V::kSize == 0);

  const FourierJob& job;
  const T* frequencies;  // the strip's
  double* sums;          // likewise, in this range's (2, columns, count)
  V waves[2][kWaveRows];

  // The angles wait in the cosines' place, since the registers cannot hold the polynomials too.
  STEIN_FLATTEN void find_waves(Index first, Index rows) {
    const T* x = as<const T>(job.x) + first * job.d;
    const Index piece = piece_of(job.d);
    for (Index k = 0; k < job.d; k += piece) {
      for_each_row_block(rows, [&](Index row, auto block) {
        V turns[block.value];
        multiply(x + row * job.d + k, job.d, 1, frequencies + k * job.count, job.count,
                 lesser(piece, job.d - k), turns);
        STEIN_UNROLL
        for (int r = 0; r < block.value; ++r) {
          waves[0][row + r] = k ? waves[0][row + r] + turns[r] : turns[r];
        }
      });
    }
    for (Index row = 0; row < rows; ++row) {
      const Wave<V> wave = wave_of<T>(waves[0][row]);
      waves[0][row] = wave.cosine;
      waves[1][row] = wave.sine;
    }
  }

  template <int kColumns>
  __attribute__((noinline)) STEIN_FLATTEN void add(Index first, Index rows, Index column) {
    for (int half = 0; half < 2; ++half) {
      V parts[kColumns];
      multiply(as<const T>(job.values) + first * job.columns + column, 1, job.columns,
               reinterpret_cast<const T*>(waves[half]), V::kSize, rows, parts);
      STEIN_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        double* to = sums + (half * job.columns + column + c) * job.count;
        (Total::load(to) + widen(parts[c])).store(to);
      }
    }
  }

  void run(Range range) {
    for (Index line = 0; line < 2 * job.columns; ++line) Total(0).store(sums + line * job.count);
    for (Index first = range.begin; first < range.end; first += kWaveRows) {
      const Index rows = lesser(kWaveRows, range.end - first);
      find_waves(first, rows);
      // One column alone could not keep the multipliers busy, so the last five go as 3 and 2.
      for (Index column = 0, width; column < job.columns; column += width) {
        const Index left = job.columns - column;
        width = left == kWaveColumns + 1 ? 3 : lesser<Index>(left, kWaveColumns);
        if (width == 4) add<4>(first, rows, column);
        if (width == 3) add<3>(first, rows, column);
        if (width == 2) add<2>(first, rows, column);
        if (width == 1) add<1>(first, rows, column);
      }
    }
  }
};

template <class T>
void fourier_sums(const FourierJob& job, const Context& context) {
  constexpr Index kWidth = FourierTask<T>::V::kSize;
  const Index ranges = ceil_div(job.n, kFourierRows), strips = job.count / kWidth;
  const Index size = 2 * job.columns * job.count;
  double *parts = as<double>(job.scratch), *out = as<double>(job.out);
  for_each_task(ranges * strips, context, [&](Index index, int) {
    const Index range = index / strips, lane = index % strips * kWidth;
    FourierTask<T> task{job, as<const T>(job.frequencies) + lane, parts + range * size + lane, {}};
    task.run({range * kFourierRows, lesser(job.n, (range + 1) * kFourierRows)});
  });
  for_each_task(2 * job.columns, context, [&](Index line, int) {
    using Doubles = Pack<double, 1>;
    for (Index at = line * job.count; at < (line + 1) * job.count; at += Doubles::kSize) {
      Doubles sum = Doubles::load(out + at);
      for (Index range = 0; range < ranges; ++range) {
        sum = sum + Doubles::load(parts + range * size + at);
      }
      sum.store(out + at);
    }
  });
}

}  // namespace stein::STEIN_TARGET
