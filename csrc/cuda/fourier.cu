// Sums of rows' values times their waves. A thread has one frequency, and keeps the waves of a few
// rows in registers between the two products. The rows reach all threads through shared memory.
#include "common/turns.h"
#include "cuda/entry_points.h"
#include "cuda/math.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kThreads = 2 * kFrequencyAlignment;
constexpr int kSlab = 32;  // columns staged at once
constexpr int kPad = 4;    // keeps transposing stores off one bank, and rows aligned

template <class T>
constexpr int kRows = 128 / sizeof(T);
template <class T>
using Slab = T[kSlab][kRows<T> + kPad];

// to[k][i] = from[i * line + k] inside the limits, else 0.
template <class T>
STEIN_KERNEL_INLINE void stage(Slab<T>& to, const T* from, Index line, int width, Index rows) {
  block_barrier();
  for (int e = thread_index(); e < width * kRows<T>; e += kThreads) {
    const int k = e % width, i = e / width;
    to[k][i] = i < rows ? from[i * line + k] : T(0);
  }
  block_barrier();
}

template <class T>
STEIN_KERNEL(kThreads)
void fourier_kernel(STEIN_CONSTANT FourierJob job) {
  auto& slab = *reinterpret_cast<Slab<T>*>(shared_memory());
  const Index groups = ceil_div(job.count, kThreads), range = block_index() / groups;
  const Index own = block_index() % groups * kThreads + thread_index();
  const bool is_real = own < job.count;
  const T* frequency = as<const T>(job.frequencies) + (is_real ? own : 0);
  double* sums = as<double>(job.scratch) + range * 2 * job.columns * job.count + own;
  const Index begin = range * kFourierRows, end = lesser(job.n, begin + kFourierRows);
  for (Index first = begin; first < end; first += kRows<T>) {
    T cosines[kRows<T>] = {}, sines[kRows<T>];
    for (Index start = 0; start < job.d; start += kSlab) {
      const int width = int(lesser<Index>(kSlab, job.d - start));
      stage<T>(slab, as<const T>(job.x) + first * job.d + start, job.d, width, end - first);
      for (int k = 0; k < width; ++k) {
        const T rate = load_constant(frequency + (start + k) * job.count);
        STEIN_UNROLL
        for (int i = 0; i < kRows<T>; ++i) cosines[i] += rate * slab[k][i];
      }
    }
    STEIN_UNROLL
    for (int i = 0; i < kRows<T>; ++i) {
      const Wave<T> wave = wave_of<T>(cosines[i]);
      cosines[i] = wave.cosine;
      sines[i] = wave.sine;
    }
    for (Index start = 0; start < job.columns; start += kSlab) {
      const int width = int(lesser<Index>(kSlab, job.columns - start));
      stage<T>(slab, as<const T>(job.values) + first * job.columns + start, job.columns, width,
               end - first);
      for (int k = 0; k < width && is_real; ++k) {
        double *cosine = sums + (start + k) * job.count, *sine = cosine + job.columns * job.count;
        const double before[] = {first > begin ? *cosine : 0, first > begin ? *sine : 0};
        T parts[2] = {};
        STEIN_UNROLL
        for (int i = 0; i < kRows<T>; ++i) {
          parts[0] += cosines[i] * slab[k][i];
          parts[1] += sines[i] * slab[k][i];
        }
        *cosine = before[0] + parts[0];
        *sine = before[1] + parts[1];
      }
    }
  }
}

STEIN_KERNEL(kThreads)
void collect_kernel(STEIN_CONSTANT FourierJob job) {
  const Index size = 2 * job.columns * job.count, at = block_index() * kThreads + thread_index();
  if (at >= size) return;
  double sum = as<double>(job.out)[at];
  for (Index range = 0; range * kFourierRows < job.n; ++range) {
    sum += as<const double>(job.scratch)[range * size + at];
  }
  as<double>(job.out)[at] = sum;
}

}  // namespace

void fourier_sums(const FourierJob& job, const Context& context) {
  with_precision(job.is_double, [&](auto real) {
    using T = decltype(real);
    launch(fourier_kernel<T>, ceil_div(job.n, kFourierRows) * ceil_div(job.count, kThreads),
           kThreads, sizeof(Slab<T>), context, job);
  });
  launch(collect_kernel, ceil_div(2 * job.columns * job.count, kThreads), kThreads, 0, context,
         job);
}

}  // namespace stein::STEIN_TARGET
