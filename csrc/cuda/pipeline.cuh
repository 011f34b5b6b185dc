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

template <class T, class Layout>
class Pipeline {
  using G = Geometry<T, Layout>;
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
    STEIN_KEEP_ROLLED
    for (int stage = 0; stage < g_.stages - 1; ++stage) start_copy(stage);
  }

  // Waits for the next stage, which begins at `slot` of its group. It is valid until the next call.
  STEIN_KERNEL_INLINE Stage advance(int slot) {
    g_.stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
    // Past this, everyone's copies have landed, and nobody still reads the previous stage.
    team_barrier(g_.resident ? 1 + place_.team : 0,
                 g_.resident ? kTeamWarps * kWarp : kBlockThreads);
    start_copy(reading_ == 0 ? g_.stages - 1 : reading_ - 1);
    const char* stage = shared_memory() + reading_ * g_.stage_bytes;
    reading_ = reading_ == g_.stages - 1 ? 0 : reading_ + 1;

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
  STEIN_KERNEL_INLINE void copy_even_slots(char* to, const char* from, int count) const {
    to += place_.lane * kLaneBytes;
    STEIN_UNROLL
    for (int slot = 0; slot <= kLongestChunk; slot += 2) {
      copy_async(to + slot * kSlotBytes, from + slot * kSlotBytes, slot < count);
    }
  }

  STEIN_KERNEL_INLINE void copy_owners(char* to, int step, int slot, int count) const {
    const char* from = g_.owners.group(place_.item, place_.first_owner / kGroup) +
                       Index(slot + place_.team) * kSlotBytes + place_.lane * kLaneBytes;
    to += place_.team_warp * G::kRows * step + place_.team * kSlotBytes;
    STEIN_UNROLL
    for (int row = 0; row < G::kRows; ++row) {
      copy_even_slots(to + row * step, from + row * g_.owners.group_bytes, count - place_.team);
    }
  }

  STEIN_KERNEL_INLINE void start_copy(int index) {
    if (tiles_left_ > 0) {
      const int length = lesser(g_.chunk, span_end_ - slot_), odd = place_.team_warp / 2;
      const bool ends_tile = slot_ + length == Layout::kProducts * g_.slots.count;
      char* stage = shared_memory() + index * g_.stage_bytes;
      copy_even_slots(stage + copied_group() * g_.stage_group_bytes + odd * kSlotBytes,
                      sources_ + Index(slot_) * kSlotBytes, length + ends_tile - odd);
      if (!g_.resident) {
        copy_owners(stage + G::kSourceGroups * g_.stage_group_bytes, g_.stage_group_bytes, slot_,
                    length + ends_tile);
      }
      slot_ += length;
      if (slot_ == span_end_) span_end_ += g_.span;
      if (ends_tile) {
        slot_ = 0;
        span_end_ = g_.span;
        sources_ += G::kSourceGroups * g_.sources.group_bytes;
        --tiles_left_;
      }
    }
    commit_copies();  // even if empty: wait_for_copies counts groups
  }

  const G& g_;
  const Place& place_;
  const char* sources_;
  int tiles_left_, slot_ = 0, span_end_ = g_.span, reading_ = 0;
};

}  // namespace stein::STEIN_TARGET
