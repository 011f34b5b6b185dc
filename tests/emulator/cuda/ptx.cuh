// Stands in for csrc/cuda/ptx.cuh, so that the kernels' own source runs on the host.
// The operand layouts follow the PTX manual's "Matrix Fragments" sections.
#pragma once

#include <math.h>

#include <cmath>
#include <cstring>

#include "common/basics.h"
#include "fibers.h"

#define STEIN_SHARED_KERNEL(threads, blocks)
#define STEIN_KERNEL(threads)
#define STEIN_OUT_OF_LINE inline
#define STEIN_CONSTANT const

inline double rsqrt(double x) { return 1 / std::sqrt(x); }

namespace stein::STEIN_TARGET {

using emulator::block_barrier;
using emulator::block_index;
using emulator::commit_copies;
using emulator::shared_memory;
using emulator::team_barrier;
using emulator::thread_index;

inline int uniform(int value) { return value; }

inline void copy_async(void* to, const void* from, bool wanted) {
  if (wanted) emulator::copy_async(to, from);
}

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <class T>
T shuffle_xor(T value, int mask) {
  struct Lane {
    T value, result;
    int mask;
  } mine{value, T(), mask};
  emulator::with_warp(mine, [](Lane* const* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[i ^ lanes[i]->mask]->value;
  });
  return mine.result;
}

inline bool any_lane(bool value) {
  emulator::with_warp(value, [](bool* const* lanes) {
    bool any = false;
    for (int i = 0; i < 32; ++i) any |= *lanes[i];
    for (int i = 0; i < 32; ++i) *lanes[i] = any;
  });
  return value;
}

template <class T>
T load_constant(const T* from) {
  return *from;
}

template <class T>
T* in_global_memory(T* address) {
  return address;
}

template <class Fragment>
Fragment load_fragment(const void* from) {
  return *static_cast<const Fragment*>(from);
}

inline void add_to_own(double* address, double value) { *address += value; }

inline float round_to_half(float value) {
  if (!(std::fabs(value) < 65520)) return value * INFINITY;
  const float step = std::ldexp(1.0f, greater(std::ilogb(value), -14) - 10);
  return std::nearbyint(value / step) * step;
}

// A half's bits are a float's, moved down by 13, once the exponent's bias is made to match.
inline std::uint32_t half_bits(float value) {
  const float rebiased = std::fabs(round_to_half(value)) * 0x1p-112f;
  std::uint32_t bits;
  std::memcpy(&bits, &rebiased, 4);
  return (bits >> 13 & 0x7fff) | std::uint32_t(std::signbit(value)) << 15;
}

inline double half_value(std::uint32_t pair, int which) {
  const std::uint32_t bits = pair >> 16 * which, exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? (1024 + fraction) * double(1u << exponent) * 0x1p-25
                                     : fraction * 0x1p-24;
  return bits & 0x8000 ? -size : size;
}

inline std::uint32_t pack_halves(float first, float second) {
  return half_bits(first) | half_bits(second) << 16;
}

inline float unpack_half(std::uint32_t pair, int which) { return float(half_value(pair, which)); }

// A half's value, and the exponent by which a tensor core aligns it.
struct Factor {
  double value;
  int exponent;

  Factor() = default;
  Factor(std::uint32_t pair, int which)
      : value(half_value(pair, which)),
        exponent(value == 0 ? -1000 : greater(int(pair >> (16 * which + 10) & 31), 1) - 15) {}
};

// A tensor core's c + a b. It aligns the exact products, which it does not normalise, and c to the
// largest exponent among them, cuts each to `bits` places, and cuts their sum to a float.
inline float fused_dot(float c, const Factor* a, const Factor* b, int count, int bits) {
  int top = c == 0 || !std::isfinite(c) ? -200 : std::ilogb(c);
  double exact = c;
  for (int k = 0; k < count; ++k) {
    top = greater(top, a[k].exponent + b[k].exponent);
    exact += a[k].value * b[k].value;
  }
  if (!std::isfinite(exact)) return float(exact);
  const double scale = std::ldexp(1.0, bits - top);
  auto sum = std::int64_t(c * scale);
  for (int k = 0; k < count; ++k) sum += std::int64_t(a[k].value * b[k].value * scale);
  const double value = double(sum) / scale;
  const float nearest = float(value);
  return std::fabs(nearest) > std::fabs(value) ? std::nextafter(nearest, 0.0f) : nearest;
}

inline void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  struct Lane {
    float* c;
    const std::uint32_t* a;
    std::uint32_t b[2];
  } mine{c, a, {b0, b1}};
  emulator::with_warp(mine, [](Lane* const* lanes) {
    Factor left[16][16], right[8][16];
    for (int lane = 0; lane < 32; ++lane) {
      const int g = lane >> 2, t = lane % 4;
      for (int i = 0; i < 8; ++i) {
        const int row = i < 2 || (4 <= i && i < 6) ? g : g + 8;
        left[row][t * 2 + (i & 1) + (i < 4 ? 0 : 8)] = {lanes[lane]->a[i / 2], i % 2};
      }
      for (int i = 0; i < 4; ++i) {
        right[g][t * 2 + (i & 1) + (i < 2 ? 0 : 8)] = {lanes[lane]->b[i / 2], i % 2};
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
        float& sum = lanes[lane]->c[i];
        const bool is_hopper = emulator::hardware().is_hopper;
        for (int k = 0; k < 16; k += is_hopper ? 16 : 8) {
          sum = fused_dot(sum, left[row] + k, right[column] + k, is_hopper ? 16 : 8,
                          is_hopper ? 25 : 24);
        }
      }
    }
  });
}

inline void mma(double (&c)[4], const double (&a)[2], double b) {
  struct Lane {
    double* c;
    const double* a;
    double b;
  } mine{c, a, b};
  emulator::with_warp(mine, [](Lane* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int row = lane >> 2, column = lane % 4 * 2 + (i & 1);
        for (int k = 0; k < 4; ++k) {
          lanes[lane]->c[i] += lanes[row * 4 + k]->a[i / 2] * lanes[column * 4 + k]->b;
        }
      }
    }
  });
}

// The special functions, each as far off as the PTX manual allows. The direction is a setting, or
// else follows from the argument's bits.
inline float within(float argument, double exact, double error) {
  std::uint32_t bits;
  std::memcpy(&bits, &argument, 4);
  const int direction = emulator::hardware().error_direction;
  const int sign = direction ? direction : bits * 0x9e3779b1u >> 31 ? 1 : -1;
  if (std::fabs(exact) < 0x1p-126) return 0;
  if (!std::isfinite(float(exact))) return float(exact);
  const float result = float(exact + sign * error);
  return std::fabs(result - exact) > error ? std::nextafter(result, float(exact)) : result;
}
inline double ulp(double x) { return std::isnormal(x) ? std::ldexp(1.0, std::ilogb(x) - 23) : 0; }

inline float fast_exp2(float x) {
  const double exact = std::exp2(double(x));
  return within(x, exact, 2.5 * ulp(exact));  // 2 ulp from the rounded result
}
inline float fast_log2(float x) {
  const double exact = std::log2(double(x));
  return within(x, exact, 0x1p-22 * greater(1.0, std::fabs(exact)));
}
inline float fast_reciprocal(float x) { return within(x, 1.0 / x, ulp(1.0 / x)); }
inline float fast_rsqrt(float x) {
  const double exact = rsqrt(x);
  return within(x, exact, 1.072 * 0x1p-23 * exact);  // 2^-22.9
}
inline float fast_sqrt(float x) {
  const double exact = std::sqrt(double(x));
  return within(x, exact, 0x1p-23 * exact);
}

inline int shared_memory_limit(const Context&) { return emulator::shared_memory_limit(); }

inline void fill_with_zeros(Address address, Index bytes, const Context&) {
  std::memset(as<void>(address), 0, bytes);
}

template <class Arguments>
void launch(void (*kernel)(Arguments), Index blocks, int threads, int shared_bytes, const Context&,
            const Arguments& arguments) {
  emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments); });
}

}  // namespace stein::STEIN_TARGET
