// Runs independent tasks on torch's OpenMP threads. It calls torch's runtime by address: a
// compiler's own -fopenmp would link a second one, and Apple's Clang has none.
#pragma once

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
void for_each_task(Index count, const Context& context, Task task) {
  const bool alone = count <= 1 || context.threads == 1;
  const Index chunk = alone ? count : 1 + count / (256 * context.threads);
  alignas(64) Index next = 0;
  auto work = [&] {
    const FlushToZero flush;
    const int thread = alone ? 0 : reinterpret_cast<int (*)()>(context.thread_number)();
    for (Index first; (first = __atomic_fetch_add(&next, chunk, __ATOMIC_RELAXED)) < count;) {
      const Index end = first + chunk < count ? first + chunk : count;
      for (Index index = first; index < end; ++index) task(index, thread);
    }
  };
  if (alone) return work();
  using Body = void (*)(void*);
  const Body body = [](void* shared) { (*static_cast<decltype(work)*>(shared))(); };
  reinterpret_cast<void (*)(Body, void*, unsigned, unsigned)>(context.parallel)(body, &work,
                                                                                context.threads, 0);
}

}  // namespace stein::STEIN_TARGET
