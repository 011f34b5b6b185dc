// The radial profiles phi(r), at unit bandwidth. stein_ext/_backends/profiles.py is their twin.
//
// Each gives its derivatives; twist = 2 phi''' / phi'', for the gradients; and what pair.h needs to
// judge the product form:
//   sensitivity: the relative change of u per unit of error in r, at r = 0;
//   slack(r):    how many times smaller that is at r.
#pragma once

#include "common/basics.h"

namespace stein::STEIN_TARGET {

// phi = factor * value, -2 phi' = factor * slope, -4 phi'' = factor * curvature.
// Keeping the factor apart saves multiplications, and underflow then happens once.
template <class V>
struct Derivatives {
  V factor, value, slope, curvature;
};

struct Rbf {
  template <class V>
  STEIN_KERNEL_INLINE Derivatives<V> operator()(V r) const {
    return {Math<V>::exp(V(-0.5) * r), V(1), V(1), V(-1)};
  }
  template <class V>
  STEIN_KERNEL_INLINE V slack(V r) const {
    return Math<V>::if_greater(r, V(-2 * Math<V>::kExpFloor), r, V(1));
  }
  template <class V>
  STEIN_KERNEL_INLINE V twist(V, const Derivatives<V>&) const {
    return V(-1);
  }
  STEIN_INLINE double sensitivity() const { return 0.5; }
};

// (1 + r)^beta. Python folds IMQ's c into the bandwidth and the gain.
struct Imq {
  double beta;

  template <class V>
  STEIN_KERNEL_INLINE Derivatives<V> operator()(V r) const {
    const V base = V(1) + r, inverse = Math<V>::reciprocal(base);
    const V slope = V(-2 * beta) * inverse;
    return {Math<V>::pow(base, V(beta)), V(1), slope, slope * (V(2 * beta - 2) * inverse)};
  }
  template <class V>
  STEIN_KERNEL_INLINE V slack(V r) const {
    return V(1) + r;
  }
  template <class V>
  STEIN_KERNEL_INLINE V twist(V, const Derivatives<V>& phi) const {
    return V(2 / beta - 1) * phi.slope;
  }
  STEIN_INLINE double sensitivity() const { return 1 - beta; }
};

// The default beta = -1/2, at the cost of one reciprocal square root.
struct ImqHalf : Imq {
  template <class V>
  STEIN_KERNEL_INLINE Derivatives<V> operator()(V r) const {
    const V root = Math<V>::rsqrt(V(1) + r), inverse = root * root;
    return {root, V(1), inverse, V(-3) * inverse * inverse};
  }
};

struct Matern52 {
  template <class V>
  STEIN_KERNEL_INLINE Derivatives<V> operator()(V r) const {
    const V z = distance(r), linear = V(1) + z;
    return {Math<V>::exp(-z), linear + V(5.0 / 3) * r, V(5.0 / 3) * linear, V(-25.0 / 3)};
  }
  template <class V>
  STEIN_KERNEL_INLINE V slack(V r) const {
    const V z = distance(r);
    return Math<V>::if_greater(z, V(-Math<V>::kExpFloor), r, V(1) + z);
  }
  // Infinite at 0, where it only ever multiplies a squared distance.
  template <class V>
  STEIN_KERNEL_INLINE V twist(V r, const Derivatives<V>&) const {
    return V(-5) * Math<V>::rsqrt(Math<V>::max(V(5) * r, V(1e-36)));
  }
  STEIN_INLINE double sensitivity() const { return 2.5; }

 private:
  template <class V>
  STEIN_KERNEL_INLINE static V distance(V r) {
    return Math<V>::sqrt(Math<V>::max(V(5) * r, V(0)));
  }
};

// Calls visit with the problem's profile. Kernels built for one layout leave out the others' code.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <bool kWithRbf = true, bool kWithOthers = true, class Visitor>
STEIN_INLINE void with_profile(Profile profile, [[maybe_unused]] double beta, Visitor visit) {
#define STEIN_VISIT(name, ...)                                            \
  if constexpr (Profile::name == Profile::rbf ? kWithRbf : kWithOthers) { \
    if (profile == Profile::name) return visit(__VA_ARGS__);              \
  }
  STEIN_PROFILES(STEIN_VISIT)
#undef STEIN_VISIT
  __builtin_unreachable();  // the bindings refuse any other value
}

}  // namespace stein::STEIN_TARGET
