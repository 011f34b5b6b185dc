// What code shared by the CPU targets and CUDA is written with.
#pragma once

#include "common/backend.h"

#ifdef __CUDACC__
#define STEIN_INLINE __host__ __device__ __forceinline__
#define STEIN_KERNEL_INLINE __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__)  // instrumented, the inlined kernels take minutes to compile
#define STEIN_INLINE inline
#define STEIN_KERNEL_INLINE inline
#define STEIN_FLATTEN
#else
#define STEIN_INLINE inline __attribute__((always_inline))
#define STEIN_KERNEL_INLINE STEIN_INLINE
#define STEIN_FLATTEN __attribute__((flatten))
#endif

#if defined(__CUDA_ARCH__) || (defined(__clang__) && !defined(__CUDACC__))
#define STEIN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__) || defined(STEIN_EMULATED) || defined(__SANITIZE_ADDRESS__)
#define STEIN_UNROLL
#else
#define STEIN_UNROLL _Pragma("GCC unroll 16")
#endif

// For loops whose bodies are long already: unrolling them costs registers and build time.
#ifdef __CUDA_ARCH__
#define STEIN_KEEP_ROLLED _Pragma("unroll 1")
#else
#define STEIN_KEEP_ROLLED
#endif

// The build names one namespace per target, so the linker never mixes instruction sets.
namespace stein::STEIN_TARGET {

// Arithmetic on V, a scalar or a pack of lanes. Each backend specialises it.
template <class V>
struct Math;

template <class T>
STEIN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
STEIN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

STEIN_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
STEIN_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T>
STEIN_INLINE T* as(Address address) {
  return reinterpret_cast<T*>(address);
}

STEIN_INLINE const Points& points_of(const Problem& problem, Side side) {
  return side == Side::owners ? problem.owners : problem.sources;
}

// The job's sources that can pair with these owners, from the start of a tile.
STEIN_INLINE Range sources_for(const Job& job, Index first_owner, Index owners, int tile) {
  if (!job.triangle) return job.sources;
  return {greater(job.sources.begin, (first_owner - job.lags.end + 1) / tile * tile),
          lesser(job.sources.end, first_owner + owners - job.lags.begin)};
}

// Which of the blocks `among` holds the point.
STEIN_INLINE Index block_of(const Index* ends, Range among, Index point) {
  while (among.end - among.begin > 1) {
    const Index middle = (among.begin + among.end) / 2;
    among = point < ends[middle - 1] ? Range{among.begin, middle} : Range{middle, among.end};
  }
  return among.begin;
}

// The item's entries of Job::factor, or null.
template <class T>
STEIN_INLINE const T* factors_of(const Problem& problem, const Job& job, Index item) {
  return job.factor ? as<const T>(job.factor) + item * round_up(problem.owners.n, kOwnerAlignment)
                    : nullptr;
}

// Tiles work at unit bandwidth: on x / length and s * length.
STEIN_INLINE double length_of(const Problem& problem, Index item) {
  return as<const double>(problem.bandwidth)[item] * problem.stretch;
}

// The factor from a unit-bandwidth value to u.
STEIN_INLINE double amplitude_of(const Problem& problem, Index item) {
  const double length = length_of(problem, item);
  return problem.is_base ? problem.gain : problem.gain / (length * length);
}

template <class Visitor>
auto with_precision(bool is_double, Visitor visit) {
  return is_double ? visit(double{}) : visit(float{});
}

}  // namespace stein::STEIN_TARGET
