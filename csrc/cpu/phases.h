// A routine that hands control back every few tens of milliseconds, so that Ctrl-C is seen. Each
// turn goes through the same list of phases, and skips what the earlier turns have done.
#pragma once

#include <chrono>

#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

// Hands out the parts of a job's scratch memory.
struct Arena {
  Address base;
  Index bytes = 0;

  template <class Part>
  Part* take(Index count) {
    Part* part = as<Part>(base + bytes);
    bytes += round_up(count * Index(sizeof(Part)), 64);
    return part;
  }
};

class Phases {
 public:
  struct Place {
    int phase;
    Index task;
    bool has_failed;
  };

  Phases(Place& place, bool is_first_turn, const Context& context)
      : place_(place), context_(context), start_(std::chrono::steady_clock::now()) {
    if (is_first_turn) place = {};
  }

  // Calls task(index, thread), taking the indices in order. `work` is a task's multiply-adds.
  template <class Task>
  void run(Index count, double work, Task task, bool is_serial = false) {
    constexpr double kLeastShared = 4e5;  // below this, waking the threads costs more than it saves
    constexpr double kBetweenLooks = 3e8;  // at the clock, for each thread
    Context context = context_;
    if (is_serial || count * work < kLeastShared) context.threads = 1;
    const int phase = phases_++;
    while (phase == place_.phase && !is_over_ && !place_.has_failed) {
      const Index first = place_.task;
      const Index size = lesser(count - first, context.threads * Index(1 + kBetweenLooks / work));
      for_each_task(size, context, [&](Index index, int thread) { task(first + index, thread); });
      if ((place_.task += size) == count) ++place_.phase, place_.task = 0;
      is_over_ = size * work > kLeastShared && std::chrono::steady_clock::now() - start_ > kTurn;
    }
    total_ += count * work;
    done_ += work * (phase < place_.phase ? count : phase == place_.phase ? place_.task : 0);
  }

  // A short phase. The routine declines unless it returns true.
  template <class Step>
  void require(Step step) {
    run(1, 1, [&](Index, int) {
      if (!step()) fail();
    });
  }

  void fail() { __atomic_store_n(&place_.has_failed, true, __ATOMIC_RELAXED); }

  // For Backend::compact to return.
  Index outcome() const {
    if (place_.has_failed) return kDeclined;
    return place_.phase == phases_ ? kDone : 1 + Index((kCompactSteps - 1) * done_ / total_);
  }

 private:
  static constexpr std::chrono::milliseconds kTurn{50};

  Place& place_;
  const Context& context_;
  std::chrono::steady_clock::time_point start_;
  int phases_ = 0;
  bool is_over_ = false;
  double done_ = 0, total_ = 0;
};

}  // namespace stein::STEIN_TARGET
