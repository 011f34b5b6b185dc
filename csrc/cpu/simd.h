// Pack<T, N>: N vector registers that act as one value. Each operation is issued for all N before
// the next begins, which hides latency without leaning on the processor's reordering.
#pragma once

#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/basics.h"

namespace stein::STEIN_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class T>
using Vector = typename VectorOf<T, kVectorBytes>::Type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

template <class V, class T>
STEIN_INLINE V load_vector(const T* from) {
  V vector;
  std::memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class T, int N>
struct Pack {
  static constexpr int kSize = N * kLanes<T>;

  Vector<T> part[N];

  Pack() = default;
  STEIN_INLINE explicit Pack(double value) { *this = splat(T(value)); }

  template <class Make>
  STEIN_INLINE static Pack generate(Make make) {
    Pack result;
    STEIN_UNROLL
    for (int i = 0; i < N; ++i) result.part[i] = make(i);
    return result;
  }
  STEIN_INLINE static Pack of(Vector<T> each) {
    return generate([&](int) { return each; });
  }
  STEIN_INLINE static Pack splat(T value) { return of(value - Vector<T>{}); }
  STEIN_INLINE static Pack load(const T* from) {
    return generate([&](int i) { return load_vector<Vector<T>>(from + i * kLanes<T>); });
  }
  STEIN_INLINE void store(T* to) const {
    STEIN_UNROLL
    for (int i = 0; i < N; ++i) {
      const Vector<T> vector = part[i];
      std::memcpy(to + i * kLanes<T>, &vector, kVectorBytes);
    }
  }

#define STEIN_PACK_OPERATOR(op)                                        \
  STEIN_INLINE friend Pack operator op(const Pack& a, const Pack& b) { \
    return generate([&](int i) { return a.part[i] op b.part[i]; });    \
  }
  STEIN_PACK_OPERATOR(+)
  STEIN_PACK_OPERATOR(-)
  STEIN_PACK_OPERATOR(*)
  STEIN_PACK_OPERATOR(/)
#undef STEIN_PACK_OPERATOR
  STEIN_INLINE Pack operator-() const {
    return generate([&](int i) { return -part[i]; });
  }

  // Applies an integer function to each lane's bits.
  template <class Change>
  STEIN_INLINE Pack with_bits(Change change) const {
    return generate([&](int i) { return Vector<T>(change(Vector<Bits<T>>(part[i]))); });
  }

  STEIN_INLINE Vector<T> sum_of_parts() const {
    Vector<T> sum = part[0];
    STEIN_UNROLL
    for (int i = 1; i < N; ++i) sum += part[i];
    return sum;
  }
};

// The same lanes in float64.
template <class T, int N>
using Widened = Pack<double, N * 8 / sizeof(T)>;

template <class T, int N>
STEIN_INLINE Widened<T, N> widen(const Pack<T, N>& pack) {
  if constexpr (sizeof(T) == 8) {
    return pack;
  } else {
    using Twice = typename VectorOf<double, 2 * kVectorBytes>::Type;
    Widened<T, N> result;
    STEIN_UNROLL
    for (int i = 0; i < N; ++i) {
      const Twice wide = __builtin_convertvector(pack.part[i], Twice);
      std::memcpy(&result.part[2 * i], &wide, sizeof(wide));
    }
    return result;
  }
}

// Stores float64 lanes as T.
template <class T, int N>
STEIN_INLINE void store_as(T* to, const Pack<double, N>& pack) {
  using Narrow = typename VectorOf<T, kLanes<double> * sizeof(T)>::Type;
  STEIN_UNROLL
  for (int i = 0; i < N; ++i) {
    const Narrow narrow = __builtin_convertvector(pack.part[i], Narrow);
    std::memcpy(to + i * kLanes<double>, &narrow, sizeof(narrow));
  }
}

template <class T, int N>
STEIN_INLINE double sum_of_lanes(const Pack<T, N>& pack) {
  const Vector<double> sum = widen(Pack<T, 1>::of(pack.sum_of_parts())).sum_of_parts();
  double total = sum[0];
  STEIN_UNROLL
  for (int lane = 1; lane < kLanes<double>; ++lane) total += sum[lane];
  return total;
}

// A bit for each lane of a comparison's result.
template <class Mask>
STEIN_INLINE unsigned lane_bits(Mask mask) {
  constexpr int kCount = kVectorBytes / sizeof(mask[0]);
#if defined(__AVX512F__)
  return kCount == 16 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return kCount == 8 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#elif defined(__SSE2__)
  return kCount == 4 ? _mm_movemask_ps(__m128(mask)) : _mm_movemask_pd(__m128d(mask));
#else
  unsigned bits = 0;
  STEIN_UNROLL
  for (int lane = 0; lane < kCount; ++lane) bits |= mask[lane] & (1 << lane);
  return bits;
#endif
}

template <class T, int N>
STEIN_INLINE bool any_positive(const Pack<T, N>& pack) {
  auto mask = pack.part[0] > 0;
  STEIN_UNROLL
  for (int i = 1; i < N; ++i) mask |= pack.part[i] > 0;
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#else
  const auto words = Vector<std::uint64_t>(mask);
  return words[0] | words[1];
#endif
}

}  // namespace stein::STEIN_TARGET
