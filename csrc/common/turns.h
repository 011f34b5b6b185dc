// The cosine and sine of an angle in whole turns, which needs no further reduction than a rounding.
#pragma once

#include "common/basics.h"

namespace stein::STEIN_TARGET {

template <class V>
struct Wave {
  V cosine, sine;
};

template <class V, class... Coefficients>
STEIN_KERNEL_INLINE V horner(const V& x, double highest, Coefficients... lower) {
  V sum(highest);
  ((sum = sum * x + V(lower)), ...);
  return sum;
}

// To 1e-6 / 2e-15. The fits are of (cos 2 pi f - 1) / f^2 and sin(2 pi f) / f, in f^2 <= 1/4.
template <class T, class V>
STEIN_KERNEL_INLINE Wave<V> wave_of(const V& turns) {
  const V f = turns - Math<V>::nearest_whole(turns), z = f * f;
  if constexpr (sizeof(T) == 4) {
    return {horner(z, 6.712217295014423, -26.099592378975633, 60.20279909882588, -85.45438081860416,
                   64.93934197226112, -19.739208621554102, 1.0),
            f * horner(z, -12.468818618387557, 41.3413653854803, -76.61414030094792,
                       81.59991361943376, -41.34158830218002, 6.283184911827347)};
  } else {
    return {
        horner(z, -0.0002926907162357336, 0.0037621259897157072, -0.036376945864310145,
               0.2820047458896873, -1.7143905479617194, 7.903536357327615, -26.426256782625916,
               60.24464137185329, -85.45681720669336, 64.9393940226683, -19.739208802178716, 1.0),
        f * horner(z, 0.0010156363080426269, -0.011964299447466884, 0.10420677657784852,
                   -0.7181176612406465, 3.8199519658163408, -15.094642523739662, 42.058693942058134,
                   -76.70585975297274, 81.60524927607364, -41.34170224039975, 6.283185307179586)};
  }
}

}  // namespace stein::STEIN_TARGET
