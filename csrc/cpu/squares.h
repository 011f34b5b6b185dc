// Between rows in memory and points in the vector lanes, a square of values at a time.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace stein::STEIN_TARGET {

template <class T>
using Square = Vector<T>[kLanes<T>];

// Within each span of lanes, units of the first or the second halves of a and b in turn.
template <class T, int kSpan, int kUnit, int kHalf, int... kLane>
STEIN_INLINE Vector<T> interleave(Vector<T> a, Vector<T> b, std::integer_sequence<int, kLane...>) {
#define STEIN_PICK                                                                     \
  (kLane % kSpan / kUnit % 2 * kLanes<T> + kLane / kSpan * kSpan + kHalf * kSpan / 2 + \
   kLane % kSpan / kUnit / 2 * kUnit + kLane % kUnit)
#ifdef __clang__
  return __builtin_shufflevector(a, b, STEIN_PICK...);
#else
  return __builtin_shuffle(a, b, Vector<Bits<T>>{STEIN_PICK...});
#endif
#undef STEIN_PICK
}

// Transposes the units of each span, among vectors that are kUnit apart.
template <class T, int kSpan, int kUnit>
STEIN_INLINE void transpose_units(Square<T>& square) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>{};
  STEIN_UNROLL
  for (int round = 1; round < kSpan / kUnit; round *= 2) {
    Square<T> next;
    STEIN_UNROLL
    for (int e = 0; e < kLanes<T>; ++e) {
      const int place = e % kSpan / kUnit, from = e - (place - place / 2) * kUnit;
      const Vector<T> a = square[from], b = square[from + kSpan / 2];
      next[e] = place % 2 ? interleave<T, kSpan, kUnit, 1>(a, b, kAll)
                          : interleave<T, kSpan, kUnit, 0>(a, b, kAll);
    }
    STEIN_UNROLL
    for (int e = 0; e < kLanes<T>; ++e) square[e] = next[e];
  }
}

// First within 16 bytes, where shuffles are cheapest.
template <class T>
STEIN_INLINE void transpose(Square<T>& square) {
  constexpr int kSide = 16 / sizeof(T);
  transpose_units<T, kSide, 1>(square);
  if constexpr (kSide < kLanes<T>) transpose_units<T, kLanes<T>, kSide>(square);
}

// `count` values as a vector of T, with zeros after them.
template <class T, class From>
STEIN_INLINE Vector<T> load_as(const From* from, Index count = kLanes<T>) {
  typename VectorOf<From, kLanes<T> * sizeof(From)>::Type values{};
  if (count >= kLanes<T>) {
    std::memcpy(&values, from, sizeof(values));
  } else {
    STEIN_UNROLL
    for (int e = 0; e < kLanes<T> - 1; ++e) {
      if (e >= count) break;
      values[e] = from[e];
    }
  }
  return __builtin_convertvector(values, Vector<T>);
}

template <class T, class To>
STEIN_INLINE void store_some(To* to, Vector<T> vector, Index count = kLanes<T>) {
  using Values = typename VectorOf<To, kLanes<T> * sizeof(To)>::Type;
  const Values values = __builtin_convertvector(vector, Values);
  if (count >= kLanes<T>) {
    std::memcpy(to, &values, sizeof(values));
  } else {
    STEIN_UNROLL
    for (int e = 0; e < kLanes<T> - 1; ++e) {
      if (e >= count) break;
      to[e] = values[e];
    }
  }
}

template <class From>
struct Matrix {
  const From* data;
  Index rows, columns;

  // Writes a vector for each of the columns, of the rows from `first`. The last row fills spare
  // lanes. Up to a square's worth of vectors past the end are left undefined.
  template <class T>
  __attribute__((noinline)) void to_lanes(Index first, Range range, Vector<T>* out) const {
    constexpr int kSide = kLanes<T>, kAhead = 256 / sizeof(From);
    const From* lines[kSide];
    STEIN_UNROLL
    for (int e = 0; e < kSide; ++e) lines[e] = data + lesser(first + e, rows - 1) * columns;
    const Index readable = data + rows * columns - lines[kSide - 1];
    for (Index k = range.begin; k < range.end; k += kSide, out += kSide) {
      Square<T> square;
      if (k + kSide <= readable) {
        STEIN_UNROLL
        for (int e = 0; e < kSide; ++e) {
          square[e] = load_as<T>(lines[e] + k);
          __builtin_prefetch(as<const From>(Address(lines[e] + k) + kAhead * sizeof(From)));
        }
      } else {
        for (int e = 0; e < kSide; ++e) out[e] = load_as<T>(lines[e] + k, columns - k);
        STEIN_UNROLL
        for (int e = 0; e < kSide; ++e) square[e] = out[e];
      }
      transpose<T>(square);
      STEIN_UNROLL
      for (int e = 0; e < kSide; ++e) out[e] = square[e];
    }
  }
};

}  // namespace stein::STEIN_TARGET
