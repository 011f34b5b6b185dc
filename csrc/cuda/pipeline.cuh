// Streams slots from global to shared memory, one or two stages ahead of the products.
#pragma once

#include "cuda/geometry.cuh"

namespace stein::STEIN_TARGET {

// What a warp reads during one stage: slot s of its group i is at [i * step + s * kSlotBytes].
struct Stage {
  const char* owners;
  int owner_step;
  const char* sources;
  int source_step;

  STEIN_KERNEL_INLINE void skip(int slots) {
    owners += slots * kSlotBytes;
    sources += slots * kSlotBytes;
  }
};

// Two or three stages, taken in turn. start(index) begins the next copies, if any, into a stage.
class Ring {
 public:
  template <class Start>
  STEIN_KERNEL_INLINE static void open(int stages, Start start) {
    STEIN_KEEP_ROLLED
    for (int stage = 0; stage < stages - 1; ++stage) {
      start(stage);
      commit_copies();  // even if empty: wait_for_copies counts groups
    }
  }

  // Waits for the next stage, and returns its index. It is valid until the next call.
  template <class Start>
  STEIN_KERNEL_INLINE int turn(int stages, int barrier, int threads, Start start) {
    stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
    // Past this, everyone's copies have landed, and nobody still reads the previous stage.
    team_barrier(barrier, threads);
    start(reading_ == 0 ? stages - 1 : reading_ - 1);
    commit_copies();
    const int index = reading_;
    reading_ = reading_ == stages - 1 ? 0 : reading_ + 1;
    return index;
  }

 private:
  int reading_ = 0;
};

template <class T, class Layout, class Work>
class Pipeline {
  using G = Geometry<T, Layout, Work>;
  // Two warps share the copying of each group, slot by slot in turn.
  static_assert(kTeams == 2 && kTeamWarps == 4);

 public:
  STEIN_KERNEL_INLINE Pipeline(const G& geometry, const Place& place, Index first_source, int tiles)
      : g_(geometry), place_(place), tiles_left_(tiles) {
    sources_ = g_.sources.group(place.item, first_source / kGroup + copied_group()) +
               place.team_warp / 2 * kSlotBytes + place.lane * kLaneBytes;
    if (g_.resident) {
      const int slots = int(g_.owners.group_bytes / kSlotBytes);
      STEIN_KEEP_ROLLED
      for (int slot = 0; slot < slots; slot += kLongestChunk) {
        copy_owners(resident_owners() + slot * kSlotBytes, int(g_.owners.group_bytes), slot,
                    lesser(kLongestChunk, slots - slot));
      }
      commit_copies();
      wait_for_copies<0>();
      block_barrier();
    }
    if constexpr (Work::kHasTail) {
      const Index tile = place.item * g_.tiles() * kTeams +
                         (first_source - g_.job.sources.begin) / kWarpSources + place.team;
      tail_ = as<const char>(g_.tail) + (tile * g_.tail_slots + place.team_warp) * kSlotBytes +
              place.lane * kLaneBytes;
    }
    Ring::open(g_.stages, [&](int index) { start_copy(index); });
  }

  // Waits for the next stage, which begins at `slot` of its group. It is valid until the next call.
  STEIN_KERNEL_INLINE Stage advance(int slot) {
    const int index = ring_.turn(g_.stages, g_.resident ? 1 + place_.team : 0,
                                 g_.resident ? kTeamWarps * kWarp : kBlockThreads,
                                 [&](int next) { start_copy(next); });
    const char* stage = shared_memory() + index * g_.stage_bytes;

    const int step = g_.resident ? int(g_.owners.group_bytes) : g_.stage_group_bytes;
    const char* owners = g_.resident ? resident_owners() + slot * kSlotBytes
                                     : stage + G::kSourceGroups * g_.stage_group_bytes;
    return {owners + place_.team_warp * G::kRows * step, step,
            stage + place_.team * 2 * g_.stage_group_bytes, g_.stage_group_bytes};
  }

 private:
  STEIN_KERNEL_INLINE int copied_group() const { return place_.team * 2 + place_.team_warp % 2; }

  STEIN_KERNEL_INLINE char* resident_owners() const {
    return shared_memory() + g_.stages * g_.stage_bytes;
  }

  // This lane's part of the even slots below `count`.
  template <int kLast = kLongestChunk>
  STEIN_KERNEL_INLINE void copy_even_slots(char* to, const char* from, int count) const {
    to += place_.lane * kLaneBytes;
    STEIN_UNROLL
    for (int slot = 0; slot <= kLast; slot += 2) {
      copy_async(to + slot * kSlotBytes, from + slot * kSlotBytes, slot < count);
    }
  }

  template <int kLast = kLongestChunk>
  STEIN_KERNEL_INLINE void copy_owners(char* to, int step, int slot, int count) const {
    const char* from = g_.owners.group(place_.item, place_.first_owner / kGroup) +
                       Index(slot + place_.team) * kSlotBytes + place_.lane * kLaneBytes;
    to += place_.team_warp * G::kRows * step + place_.team * kSlotBytes;
    STEIN_UNROLL
    for (int row = 0; row < G::kRows; ++row) {
      copy_even_slots<kLast>(to + row * step, from + row * g_.owners.group_bytes,
                             count - place_.team);
    }
  }

  STEIN_KERNEL_INLINE void start_copy(int index) {
    if (tiles_left_ <= 0) return;
    char* stage = shared_memory() + index * g_.stage_bytes;
    if (Work::kHasTail && slot_ < 0) return copy_tail(stage);
    const int length = lesser(g_.chunk, span_end_ - slot_), odd = place_.team_warp / 2;
    const bool ends_tile = slot_ + length == (G::kLastProduct + 1) * g_.slots.count;
    const int count = length + (G::kUsesAll && ends_tile);
    char* sources = stage + copied_group() * g_.stage_group_bytes + odd * kSlotBytes;
    char* owners = stage + G::kSourceGroups * g_.stage_group_bytes;
    copy_even_slots(sources, sources_ + Index(slot_) * kSlotBytes, count - odd);
    if (!g_.resident) copy_owners(owners, g_.stage_group_bytes, slot_, count);
    if (!G::kUsesAll && ends_tile) {  // the terms then lie further on
      const int terms = Layout::kProducts * g_.slots.count;
      copy_even_slots<0>(sources + length * kSlotBytes, sources_ + Index(terms) * kSlotBytes,
                         1 - odd);
      if (!g_.resident)
        copy_owners<0>(owners + length * kSlotBytes, g_.stage_group_bytes, terms, 1);
    }
    slot_ += length;
    if (slot_ == span_end_) {
      if constexpr (G::kLastProduct > 0 && !Work::uses(1)) slot_ += g_.span;
      span_end_ = slot_ + g_.span;
    }
    if (ends_tile) {
      slot_ = Work::kHasTail ? -g_.tail_slots : 0;
      span_end_ = g_.span;
      sources_ += G::kSourceGroups * g_.sources.group_bytes;
      if (!Work::kHasTail) --tiles_left_;
    }
  }

  STEIN_KERNEL_INLINE void copy_tail(char* stage) {
    const int count = lesser(g_.tail_step, -slot_);
    char* to = stage + place_.team * 2 * g_.stage_group_bytes + place_.team_warp * kSlotBytes +
               place_.lane * kLaneBytes;
    STEIN_UNROLL
    for (int slot = 0; slot < 2 * kTailUnit; slot += kTeamWarps) {
      copy_async(to + slot * kSlotBytes, tail_ + slot * kSlotBytes,
                 slot + place_.team_warp < count);
    }
    slot_ += count;
    tail_ += (count + (slot_ ? 0 : g_.tail_slots)) * kSlotBytes;  // past the other team's
    if (!slot_) --tiles_left_;
  }

  const G& g_;
  const Place& place_;
  Ring ring_;
  const char *sources_, *tail_ = nullptr;
  int tiles_left_, span_end_ = g_.span;
  int slot_ = 0;  // the next to copy. In the tail, it counts up to 0
};

}  // namespace stein::STEIN_TARGET
