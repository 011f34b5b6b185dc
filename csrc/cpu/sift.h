// One pass that finds the values in a bracket, and counts those below it, for a median.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/simd.h"

namespace stein::STEIN_TARGET {

template <class T>
Index sift(const SiftJob& job) {
  // A word of bits at a time: the loop over them mispredicts once, however many are set.
  constexpr Index kWord = 64;
  const Vector<T> low = Pack<T, 1>(job.low).part[0], high = Pack<T, 1>(job.high).part[0];
  Index below = 0, inside = 0;
  const auto take = [&](const T* values, Index first) {
    std::uint64_t under_low = 0, up_to_high = 0;
    STEIN_UNROLL
    for (int i = 0; i < kWord; i += kLanes<T>) {
      const auto vector = load_vector<Vector<T>>(values + i);
      under_low |= std::uint64_t(lane_bits(vector < low)) << i;
      up_to_high |= std::uint64_t(lane_bits(vector <= high)) << i;
    }
    below += __builtin_popcountll(under_low);
    for (std::uint64_t bits = up_to_high & ~under_low; bits; bits &= bits - 1)
      as<Index>(job.places)[inside++] = first + __builtin_ctzll(bits);
  };
  const T* values = as<const T>(job.values);
  const Index whole = job.count / kWord * kWord;
  for (Index first = 0; first < whole; first += kWord) take(values + first, first);
  T rest[kWord];
  std::fill(std::copy(values + whole, values + job.count, rest), rest + kWord, T(NAN));
  take(rest, whole);
  *as<Index>(job.below) = below;
  return inside;
}

}  // namespace stein::STEIN_TARGET
