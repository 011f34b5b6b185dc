// Math<V> for one GPU thread.
#pragma once

#include <cmath>
#include <cstring>

#include "cuda/ptx.cuh"

namespace stein::STEIN_TARGET {

template <class To, class From>
STEIN_KERNEL_INLINE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

template <class T>
struct ScalarMath {
  STEIN_KERNEL_INLINE static T load(const T* from) { return *from; }
  STEIN_KERNEL_INLINE static void store(T* to, T value) { *to = value; }
  STEIN_KERNEL_INLINE static T if_greater(T a, T b, T yes, T no) { return a > b ? yes : no; }
};

template <>
struct Math<float> : ScalarMath<float> {
  static constexpr float kExpFloor = -88;  // exp is 0 below this

  STEIN_KERNEL_INLINE static float abs(float x) { return fabsf(x); }
  STEIN_KERNEL_INLINE static float max(float a, float b) { return fmaxf(a, b); }
  STEIN_KERNEL_INLINE static float exp(float x) { return fast_exp2(x * 1.44269504088896f); }
  STEIN_KERNEL_INLINE static float pow(float x, float y) { return fast_exp2(y * fast_log2(x)); }
  STEIN_KERNEL_INLINE static float reciprocal(float x) { return fast_reciprocal(x); }
  STEIN_KERNEL_INLINE static float rsqrt(float x) { return fast_rsqrt(x); }
  STEIN_KERNEL_INLINE static float sqrt(float x) { return fast_sqrt(x); }
  STEIN_KERNEL_INLINE static float rough_sqrt(float x) { return fast_sqrt(x); }
  STEIN_KERNEL_INLINE static float nearest_whole(float x) { return rintf(x); }
  STEIN_KERNEL_INLINE static float tanh(float x) { return tanhf(x); }
};

template <>
struct Math<double> : ScalarMath<double> {
  static constexpr double kExpFloor = -746;

  STEIN_KERNEL_INLINE static double abs(double x) { return fabs(x); }
  STEIN_KERNEL_INLINE static double max(double a, double b) { return fmax(a, b); }
  STEIN_KERNEL_INLINE static double exp(double x) { return ::exp(x); }
  STEIN_KERNEL_INLINE static double pow(double x, double y) { return ::exp(y * ::log(x)); }
  STEIN_KERNEL_INLINE static double reciprocal(double x) { return 1 / x; }
  STEIN_KERNEL_INLINE static double rsqrt(double x) { return ::rsqrt(x); }
  STEIN_KERNEL_INLINE static double sqrt(double x) { return ::sqrt(x); }
  STEIN_KERNEL_INLINE static double nearest_whole(double x) { return ::rint(x); }
  STEIN_KERNEL_INLINE static double tanh(double x) { return ::tanh(x); }
  template <int kBits>
  STEIN_KERNEL_INLINE static double leading_bits(double x) {
    return bit_cast<double>(bit_cast<std::uint64_t>(x) >> (53 - kBits) << (53 - kBits));
  }
};

// The largest of the values in lanes that differ only in the bits `first` to `last`.
template <class T>
STEIN_KERNEL_INLINE T lane_max(T value, int first = 1, int last = 16) {
  STEIN_UNROLL
  for (int mask = first; mask <= last; mask *= 2) value = greater(value, shuffle_xor(value, mask));
  return value;
}

// The power of two that brings `largest` into [2^14, 2^15), the top of half's range.
// It stays within 2^-114 and 2^100, so that it and its reciprocal are ordinary floats.
STEIN_KERNEL_INLINE float half_scale(float largest) {
  const int exponent = 14 - (int(bit_cast<std::uint32_t>(largest) >> 23) - 127);
  return bit_cast<float>(std::uint32_t(lesser(greater(exponent, -114), 100) + 127) << 23);
}

STEIN_KERNEL_INLINE float reciprocal_of_power(float power_of_two) {
  return bit_cast<float>((254u << 23) - bit_cast<std::uint32_t>(power_of_two));
}

// Two values as high + low, each a pair of halves.
STEIN_KERNEL_INLINE void split_halves(float first, float second, std::uint32_t& high,
                                      std::uint32_t& low) {
  high = pack_halves(first, second);
  low = pack_halves(first - unpack_half(high, 0), second - unpack_half(high, 1));
}

}  // namespace stein::STEIN_TARGET
