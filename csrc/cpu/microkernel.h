// The register-blocked product under every CPU kernel.
#pragma once

#include "cpu/math.h"

namespace stein::STEIN_TARGET {

// The accumulators take three quarters of the registers; SSE2 needs more spare ones.
constexpr int kBlockRows = kVectorBytes == 64 ? 8 : 4;
#if defined(__SSE2__) && !defined(__AVX2__)
constexpr int kBlockVectors = 2;
#else
constexpr int kBlockVectors = 3;
#endif

// Longer products are summed in pieces: the vectors then stay in L1, and the error stops growing.
constexpr Index kLongestDepth = kVectorBytes == 64 ? 128 : 256;

// sums[r] = sum over k < depth of scalars[r * row_step + k * scalar_step] * vectors[k *
// vector_step]
template <int kRows, class T, int N>
STEIN_INLINE void multiply(const T* scalars, Index row_step, Index scalar_step,
                           const T* const (&vectors)[N], Index vector_step, Index depth,
                           Pack<T, N> (&sums)[kRows]) {
  using V = Pack<T, N>;
  STEIN_UNROLL
  for (int r = 0; r < kRows; ++r) sums[r] = V(0);
  if (depth < 1) __builtin_unreachable();
  for (Index k = 0; k < depth; ++k) {
    const V right =
        V::generate([&](int i) { return load_vector<Vector<T>>(vectors[i] + k * vector_step); });
    STEIN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r] = sums[r] + V::splat(scalars[r * row_step + k * scalar_step]) * right;
    }
  }
}

// The same, for vectors that lie side by side.
template <int kRows, class T, int N>
STEIN_INLINE void multiply(const T* scalars, Index row_step, Index scalar_step, const T* vectors,
                           Index vector_step, Index depth, Pack<T, N> (&sums)[kRows]) {
  const T* each[N];
  STEIN_UNROLL
  for (int i = 0; i < N; ++i) each[i] = vectors + i * kLanes<T>;
  multiply(scalars, row_step, scalar_step, each, vector_step, depth, sums);
}

// Covers `count` rows with calls of visit(first, rows), where rows is a compile-time constant.
template <class Visitor>
STEIN_INLINE void for_each_row_block(Index count, Visitor visit) {
  Index first = 0;
  for (; first + kBlockRows <= count; first += kBlockRows) {
    visit(first, std::integral_constant<int, kBlockRows>{});
  }
  for (; first < count; ++first) visit(first, std::integral_constant<int, 1>{});
}

// Calls visit with the count, from 1 to kMost, as a compile-time constant.
template <int kMost, class Visitor>
STEIN_INLINE void with_count(Index count, Visitor visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMost>{});
}

// The length of equal pieces of `depth`, each at most kLongestDepth.
STEIN_INLINE Index piece_of(Index depth) { return ceil_div(depth, ceil_div(depth, kLongestDepth)); }

}  // namespace stein::STEIN_TARGET
