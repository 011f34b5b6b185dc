// Runs independent tasks on torch's OpenMP threads.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/simd.h"

namespace stein::STEIN_TARGET {

// Denormals cost a hundred cycles each, so they are flushed to zero while this lives.
class FlushToZero {
 public:
  FlushToZero() : saved_(mode()) { set_mode(saved_ | kFlushBits); }
  ~FlushToZero() { set_mode(saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
#if defined(__SSE2__)
  static constexpr std::uint64_t kFlushBits = 0x8040;
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t bits) { _mm_setcsr(unsigned(bits)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushBits = 1 << 24;
  static std::uint64_t mode() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(std::uint64_t bits) { asm volatile("msr fpcr, %0" ::"r"(bits) : "memory"); }
#else
  static constexpr std::uint64_t kFlushBits = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif
  std::uint64_t saved_;
};

// Calls task(index, thread) for each index below `count`, in any order and on any thread.
template <class Task>
void for_each_task(Index count, [[maybe_unused]] const Context& context, Task task) {
#ifdef _OPENMP
  const Index chunk = 1 + count / (256 * context.threads);
#pragma omp parallel num_threads(context.threads) if (count > 1)
  {
    const FlushToZero flush;
    const int thread = omp_get_thread_num();
#pragma omp for schedule(dynamic, chunk) nowait
    for (Index index = 0; index < count; ++index) task(index, thread);
  }
#else
  const FlushToZero flush;
  for (Index index = 0; index < count; ++index) task(index, 0);
#endif
}

}  // namespace stein::STEIN_TARGET
