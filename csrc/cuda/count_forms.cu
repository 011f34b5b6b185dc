// Quadratic forms in small integers, stored as bytes.
#include "cuda/forms.cuh"

namespace stein::STEIN_TARGET {
namespace {

struct CountGroup {
  static constexpr int kDrawBytes = kWordRows;

  std::uint16_t pairs[2];

  STEIN_KERNEL_INLINE static const char* address(const char* words, Index stride, Index group,
                                                 int t) {
    return words + group / 2 * stride * kDrawBytes + group % 2 * kGroup + 2 * t;
  }
  STEIN_KERNEL_INLINE static CountGroup load(const char* from, int) {
    const auto* pairs = reinterpret_cast<const std::uint16_t*>(from);
    return {{pairs[0], pairs[4]}};
  }
  STEIN_KERNEL_INLINE std::uint32_t halves(int half) const {
    return pack_halves(count(half, 0), count(half, 1));
  }
  template <class T>
  STEIN_KERNEL_INLINE T times(T value, int half, int which) const {
    return value * count(half, which);
  }
  // Through the mantissa of 2^23, since the conversion instruction runs at an eighth of the rate.
  STEIN_KERNEL_INLINE float count(int half, int which) const {
    const std::uint32_t byte = pairs[half] >> 8 * which & 0xff;
    return bit_cast<float>(byte ^ 0x4b000080u) - (0x1p23f + 128);
  }
};

template <class T, int kRows>
using CountForms = Forms<CountGroup, T, kRows>;

}  // namespace

Index count_forms(const Problem& problem, const Job& job, const Context& context) {
  return run_tiles<CountForms>(problem, job, context);
}

}  // namespace stein::STEIN_TARGET
