// Math<V> for packs. Each function states its range and its relative error in float32 / float64.
#pragma once

#include <limits>

#include "cpu/simd.h"

namespace stein::STEIN_TARGET {

// Polynomial fits, highest power first: of (2^f - 1) / f for |f| <= 1/2, and of log2(m) / z in
// z^2, where z = (m - 1) / (m + 1) and m lies within a factor of sqrt(2) of 1.
template <class T>
struct Fits;

template <>
struct Fits<float> {
  static constexpr double kExp2[] = {1.326472726650257e-3, 9.671512768459234e-3,
                                     5.550733744272873e-2, 0.2402224208338842, 0.6931469775978858};
  static constexpr double kLog2[] = {0.43171958185991416, 0.5767151167610645, 0.9617988394126488,
                                     2.8853900798025895};
};

template <>
struct Fits<double> {
  static constexpr double kExp2[] = {
      7.070977866508138e-9,  1.0205905413765595e-7, 1.3215451633221434e-6, 1.5252672924850737e-5,
      1.5403530424776529e-4, 1.3333558200794592e-3, 9.618129107618665e-3,  5.550410866465167e-2,
      0.24022650695910075,   0.6931471805599462};
  static constexpr double kLog2[] = {0.24291815437461847, 0.26144408195618823, 0.3206163931685336,
                                     0.4121984019791472,  0.5770780172467521,  0.9617966939243336,
                                     2.885390081777927};
};

template <class T, int N>
struct Math<Pack<T, N>> {
  using V = Pack<T, N>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr double kLog2E = 1.4426950408889634;
  static constexpr double kExpFloor = -kBias / kLog2E;  // exp is 0 below this

  STEIN_INLINE static V load(const T* from) { return V::load(from); }
  STEIN_INLINE static void store(T* to, const V& value) { value.store(to); }

  STEIN_INLINE static V if_greater(const V& a, const V& b, const V& yes, const V& no) {
    return V::generate([&](int i) { return a.part[i] > b.part[i] ? yes.part[i] : no.part[i]; });
  }

  // Spelt out on x86: against a constant, compilers emit a compare and a blend.
  STEIN_INLINE static V max(const V& a, const V& b) {
#if defined(__AVX512F__)
    return V::generate([&](int i) {
      if constexpr (kSingle)
        return _mm512_maskz_max_ps(0xffff, a.part[i], b.part[i]);
      else
        return _mm512_maskz_max_pd(0xff, a.part[i], b.part[i]);
    });
#elif defined(__AVX2__)
    return V::generate([&](int i) {
      if constexpr (kSingle)
        return _mm256_max_ps(a.part[i], b.part[i]);
      else
        return _mm256_max_pd(a.part[i], b.part[i]);
    });
#elif defined(__SSE2__)
    return V::generate([&](int i) {
      if constexpr (kSingle)
        return _mm_max_ps(a.part[i], b.part[i]);
      else
        return _mm_max_pd(a.part[i], b.part[i]);
    });
#else
    return if_greater(a, b, a, b);
#endif
  }

  STEIN_INLINE static V abs(const V& x) {
    return x.with_bits([](auto bits) { return bits & ~kSignBit; });
  }

  template <int kBits>
  STEIN_INLINE static V leading_bits(const V& x) {
    return x.with_bits([](auto bits) { return bits & ~Bits<T>(0) << (kMantissa + 1 - kBits); });
  }

  STEIN_INLINE static V nearest_whole(const V& x) {
#if defined(__AVX512F__)
    return V::generate([&](int i) {
      if constexpr (kSingle)
        return _mm512_maskz_roundscale_ps(0xffff, x.part[i], _MM_FROUND_NO_EXC);
      else
        return _mm512_maskz_roundscale_pd(0xff, x.part[i], _MM_FROUND_NO_EXC);
    });
#elif defined(__AVX2__)
    return V::generate([&](int i) {
      if constexpr (kSingle)
        return _mm256_round_ps(x.part[i], _MM_FROUND_NO_EXC);
      else
        return _mm256_round_pd(x.part[i], _MM_FROUND_NO_EXC);
    });
#else
    return if_greater(abs(x), V(kRounder / 3), x, (x + V(kRounder)) - V(kRounder));
#endif
  }

  STEIN_INLINE static V reciprocal(const V& x) { return V(1) / x; }

  STEIN_INLINE static V sqrt(const V& x) {
    return V::generate([&](int i) {
#if defined(__AVX512F__)
      if constexpr (kSingle)
        return _mm512_maskz_sqrt_ps(0xffff, x.part[i]);
      else
        return _mm512_maskz_sqrt_pd(0xff, x.part[i]);
#elif defined(__AVX2__)
      if constexpr (kSingle)
        return _mm256_sqrt_ps(x.part[i]);
      else
        return _mm256_sqrt_pd(x.part[i]);
#elif defined(__SSE2__)
      if constexpr (kSingle)
        return _mm_sqrt_ps(x.part[i]);
      else
        return _mm_sqrt_pd(x.part[i]);
#elif defined(__aarch64__)
      if constexpr (kSingle)
        return vsqrtq_f32(x.part[i]);
      else
        return vsqrtq_f64(x.part[i]);
#else
      Vector<T> root;
      for (int lane = 0; lane < kLanes<T>; ++lane) root[lane] = __builtin_sqrt(x.part[i][lane]);
      return root;
#endif
    });
  }

  // x >= 0; 4%, by halving the exponent.
  STEIN_INLINE static V rough_sqrt(const V& x) {
    return x.with_bits(
        [](auto bits) { return (bits >> 1) + (Bits<T>(128 * kBias - 9) << (kMantissa - 8)); });
  }

  // x > 0; 3e-7 / 3e-16.
  STEIN_INLINE static V rsqrt(const V& x) {
#if defined(__AVX512F__)
    const V estimate = V::generate([&](int i) {
      if constexpr (kSingle)
        return _mm512_maskz_rsqrt14_ps(0xffff, x.part[i]);
      else
        return _mm512_maskz_rsqrt14_pd(0xff, x.part[i]);
    });
    return kSingle ? refine_rsqrt(x, estimate) : refine_rsqrt(x, refine_rsqrt(x, estimate));
#elif defined(__AVX2__)
    if constexpr (kSingle) {
      return refine_rsqrt(x, V::generate([&](int i) { return _mm256_rsqrt_ps(x.part[i]); }));
    }
#endif
    return V(1) / sqrt(x);
  }

  // x < 80; 2e-7 / 1e-15, plus the rounding of x. No denormal is ever formed on the way to 0.
  STEIN_INLINE static V exp(const V& x) {
    const auto [power, fraction] = reduce(max(x, V(kExpFloor)), V(kLog2E));
    return power * (V(1) + fraction * polynomial(Fits<T>::kExp2, fraction));
  }

  // The same for |x| < 80, with fewer multiplications.
  STEIN_INLINE static V moderate_exp(const V& x) {
    using Integers = Vector<Bits<T>>;
    const V rounded = x * V(kLog2E) + V(kRounder),
            fraction = x * V(kLog2E) + (V(kRounder) - rounded);
    const V rest = V(1) + fraction * polynomial(Fits<T>::kExp2, fraction);
    return V::generate([&](int i) {
      return Vector<T>(Integers(rest.part[i]) + (Integers(rounded.part[i]) << kMantissa));
    });
  }

  // x >= 1/2 and y < 0; (2 + |y log2 x|) roundings.
  STEIN_INLINE static V pow(const V& x, const V& y) { return exp(y * V(1 / kLog2E) * log2(x)); }

  // Any x, small ones too; 8e-7 / 3e-15.
  STEIN_INLINE static V tanh(const V& x) {
    const V negative = x.with_bits([](auto bits) { return bits | kSignBit; });
    const auto [power, fraction] = reduce(max(V(kExpFloor / 2), negative), V(2 * kLog2E));
    const V less_one = power * (fraction * polynomial(Fits<T>::kExp2, fraction)) + (power - V(1));
    const V size = less_one / (V(-2) - less_one);
    return V::generate([&](int i) {
      using Integers = Vector<Bits<T>>;
      return Vector<T>(Integers(size.part[i]) ^ (Integers(x.part[i]) & kSignBit));
    });
  }

 private:
  static constexpr Bits<T> kSignBit = Bits<T>(1) << (8 * sizeof(T) - 1);
  // Adding this rounds to an integer, which the low bits of the sum then hold.
  static constexpr double kRounder = 1.5 * double(Bits<T>(1) << kMantissa);

  struct Reduced {
    V power, fraction;
  };

  // 2^(x scale) = power 2^fraction.
  STEIN_INLINE static Reduced reduce(const V& x, const V& scale) {
    const V rounded = x * scale + V(kRounder + kBias);
    return {rounded.with_bits([](auto bits) { return bits << kMantissa; }),
            x * scale + (V(kRounder + kBias) - rounded)};
  }

  template <int kCount>
  STEIN_INLINE static V polynomial(const double (&coefficients)[kCount], const V& x) {
    V sum(coefficients[0]);
    STEIN_UNROLL
    for (int i = 1; i < kCount; ++i) sum = sum * x + V(coefficients[i]);
    return sum;
  }

  STEIN_INLINE static V log2(const V& x) {
    using Integers = Vector<Bits<T>>;
    const V exponent_bits =
        (x * V(1.4142135623730951)).with_bits([](auto bits) { return bits >> kMantissa; });
    const V exponent = exponent_bits.with_bits([](auto bits) {
      return bits | Integers(V(kRounder).part[0]);
    }) - V(kRounder + kBias);
    const V mantissa = V::generate([&](int i) {
      return Vector<T>(Integers(x.part[i]) -
                       ((Integers(exponent_bits.part[i]) - kBias) << kMantissa));
    });
    const V z = (mantissa - V(1)) / (mantissa + V(1));
    return exponent + z * polynomial(Fits<T>::kLog2, z * z);
  }

  STEIN_INLINE static V refine_rsqrt(const V& x, const V& y) {
    return y + (V(0.5) * y) * (V(1) - (x * y) * y);
  }
};

}  // namespace stein::STEIN_TARGET
