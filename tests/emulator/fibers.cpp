#include "fibers.h"

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

namespace emulator {
namespace {

constexpr int kMostThreads = 512, kStackBytes = 256 << 10, kCopyBytes = 16;

struct Meeting {
  int arrived = 0;
  long round = 0;
};

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Fiber {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  bool done = true;
  const Meeting* waits_for = nullptr;
  long waits_in_round = 0;
  std::vector<Copy> copies;
  int committed = 0;

  bool can_run() const { return !done && !(waits_for && waits_for->round == waits_in_round); }
};

struct Warp {
  Meeting meeting;
  void* operands[32];
};

Fiber fibers[kMostThreads];
Warp warps[kMostThreads / 32];
Meeting barriers[16];
void* scheduler[5];
[[maybe_unused]] const void* scheduler_stack;
[[maybe_unused]] std::size_t scheduler_stack_bytes;
const std::function<void()>* kernel;
int current, block_threads;
std::int64_t block;
char* shared;
Hardware card;

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

// The compiler's own jumps: swapcontext makes a system call at every switch.
__attribute__((noinline, no_sanitize("address"))) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline, no_sanitize("address"))) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield() {
  [[maybe_unused]] void* saved;
  __sanitizer_start_switch_fiber(&saved, scheduler_stack, scheduler_stack_bytes);
  switch_to(fibers[current].resume, scheduler);
  __sanitizer_finish_switch_fiber(saved, &scheduler_stack, &scheduler_stack_bytes);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  for (;;) {
    (*kernel)();
    fibers[current].done = true;
    yield();
  }
}

__attribute__((noinline, no_sanitize("address"))) void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
  Fiber& fiber = fibers[current = thread];
  const bool is_new = !fiber.stack;
  if (is_new) fiber.stack.reset(new char[kStackBytes]);
  [[maybe_unused]] void* saved;
  __sanitizer_start_switch_fiber(&saved, fiber.stack.get(), kStackBytes);
  is_new ? start(fiber) : switch_to(scheduler, fiber.resume);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

// True for the last to arrive, who does not wait.
bool arrive(Meeting& meeting, int count) {
  if (++meeting.arrived == count) return true;
  fibers[current].waits_for = &meeting;
  fibers[current].waits_in_round = meeting.round;
  yield();
  fibers[current].waits_for = nullptr;
  return false;
}

void release(Meeting& meeting) {
  meeting.arrived = 0;
  ++meeting.round;
}

void run_block(bool reversed) {
  const auto nth = [&](int i) { return reversed ? block_threads - 1 - i : i; };
  for (int i = 0; i < block_threads; ++i) fibers[i].done = false;
  // Always the first warp that can move, so that it gets as far ahead as the barriers let it.
  for (int first = 0; first < block_threads;) {
    bool moved = false;
    for (int i = first; i < first + 32; ++i) {
      if (fibers[nth(i)].can_run()) moved = true, resume(nth(i));
    }
    first = moved ? 0 : first + 32;
  }
  for (int i = 0; i < block_threads; ++i) {
    if (!fibers[i].done) throw std::runtime_error("emulator: the block's threads are deadlocked");
    if (!fibers[i].copies.empty()) throw std::runtime_error("emulator: a copy was never awaited");
  }
}

}  // namespace

void run_grid(std::int64_t blocks, int threads, int shared_bytes,
              const std::function<void()>& body) {
  static std::mutex one_grid;
  const std::lock_guard<std::mutex> lock(one_grid);
  if (blocks < 1 || threads % 32 || threads > kMostThreads ||
      shared_bytes > shared_memory_limit()) {
    throw std::runtime_error("emulator: invalid launch");
  }
  const bool reversed = setting("EMULATOR_REVERSED", 0);
  card = {setting("EMULATOR_HOPPER", 0) != 0, setting("EMULATOR_ERRORS", 0)};
  std::vector<char> memory(shared_bytes);
  kernel = &body, block_threads = threads, shared = memory.data();
  for (std::int64_t i = 0; i < blocks; ++i) {
    block = reversed ? blocks - 1 - i : i;
    if (shared_bytes) std::memset(shared, 0xff, shared_bytes);
    run_block(reversed);
  }
}

int shared_memory_limit() { return setting("EMULATOR_SHARED_KB", 227) << 10; }
const Hardware& hardware() { return card; }
int thread_index() { return current; }
std::int64_t block_index() { return block; }
char* shared_memory() { return shared; }

void team_barrier(int id, int threads) {
  if (arrive(barriers[id], threads)) release(barriers[id]);
}

void block_barrier() { team_barrier(0, block_threads); }

// Until the copy lands, its destination holds neither the old bytes nor the new.
void copy_async(void* to, const void* from) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) %
      kCopyBytes) {
    std::abort();
  }
  std::memset(to, 0xff, kCopyBytes);
  fibers[current].copies.push_back({to, from, fibers[current].committed});
}

void commit_copies() { ++fibers[current].committed; }

void wait_for_copies(int pending) {
  std::vector<Copy>& copies = fibers[current].copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < fibers[current].committed - pending; ++copy) {
    std::memcpy(copy->to, copy->from, kCopyBytes);
  }
  copies.erase(copies.begin(), copy);
}

void* const* gather_warp(void* mine) {
  Warp& warp = warps[current / 32];
  warp.operands[current % 32] = mine;
  return arrive(warp.meeting, 32) ? warp.operands : nullptr;
}

void release_warp() { release(warps[current / 32].meeting); }

}  // namespace emulator
