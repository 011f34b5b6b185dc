// Quadratic forms in signs, stored as bits.
#include "cuda/forms.cuh"

namespace stein::STEIN_TARGET {
namespace {

struct SignGroup {
  static constexpr int kDrawBytes = kWordRows / 8;

  std::uint32_t bits;
  int shift;  // of this lane's first point

  STEIN_KERNEL_INLINE static const char* address(const char* words, Index stride, Index group,
                                                 int) {
    return words + group / 2 * stride * kDrawBytes + group % 2 * 2;
  }
  STEIN_KERNEL_INLINE static SignGroup load(const char* from, int t) {
    return {*reinterpret_cast<const std::uint16_t*>(from), 2 * t};
  }
  STEIN_KERNEL_INLINE std::uint32_t halves(int half) const {
    constexpr std::uint32_t kOnes = 0x3c003c00, kSigns = 0x80008000;
    // One multiplication moves two neighbouring bits to bits 15 and 31.
    return kOnes | ((bits >> (shift + 8 * half) & 3) * 0x40008000u & kSigns);
  }
  STEIN_KERNEL_INLINE float times(float value, int half, int which) const {
    return bit_cast<float>(bit_cast<std::uint32_t>(value) ^ sign(half, which));
  }
  STEIN_KERNEL_INLINE double times(double value, int half, int which) const {
    return bit_cast<double>(bit_cast<std::uint64_t>(value) ^ std::uint64_t(sign(half, which))
                                                                 << 32);
  }
  STEIN_KERNEL_INLINE std::uint32_t sign(int half, int which) const {
    return bits << (31 - 8 * half - which - shift) & 0x80000000u;
  }
};

template <class T, int kRows>
using SignForms = Forms<SignGroup, T, kRows>;

}  // namespace

Index sign_forms(const Problem& problem, const Job& job, const Context& context) {
  return run_tiles<SignForms>(problem, job, context);
}

}  // namespace stein::STEIN_TARGET
