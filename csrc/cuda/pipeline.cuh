// Streams slots from global to shared memory, kStages - 1 stages ahead of the products.
#pragma once

#include "cuda/geometry.cuh"

namespace stein::STEIN_TARGET {

// What a warp reads during one stage: slot s of its group i is at [i * step + s * kSlotBytes].
struct Stage {
  const char* owners;
  int owner_step;
  const char* sources;
  int source_step;
};

template <class T, class Layout>
class Pipeline {
  using G = Geometry<T, Layout>;

 public:
  STEIN_KERNEL_INLINE Pipeline(const G& geometry, const Place& place, Index first_source, int tiles)
      : g_(geometry), place_(place), tiles_left_(tiles) {
    // Two warps of a team copy each of its groups, slot by slot in turn.
    source_group_ = first_source / kGroup + place.team * 2 + place.team_warp % 2;
    if (g_.resident) {
      copy_owners(resident_owners(), int(g_.owners.group_bytes), 0,
                  int(g_.owners.group_bytes / kSlotBytes));
      commit_copies();
      wait_for_copies<0>();
      block_barrier();
    }
    for (int stage = 0; stage < kStages - 1; ++stage) start_copy(stage);
  }

  // Waits for the next stage, which begins at `slot` of its group. It is valid until the next call.
  STEIN_KERNEL_INLINE Stage advance(int slot) {
    wait_for_copies<kStages - 2>();
    // Past this, everyone's copies have landed, and nobody still reads the previous stage.
    if (g_.resident) {
      team_barrier(1 + place_.team, kTeamWarps * kWarp);
    } else {
      block_barrier();
    }
    start_copy(reading_ == 0 ? kStages - 1 : reading_ - 1);
    const char* stage = shared_memory() + reading_ * g_.stage_bytes;
    reading_ = reading_ == kStages - 1 ? 0 : reading_ + 1;

    const int step = g_.resident ? int(g_.owners.group_bytes) : g_.stage_group_bytes;
    const char* owners = g_.resident ? resident_owners() + slot * kSlotBytes
                                     : stage + G::kSourceGroups * g_.stage_group_bytes;
    return {owners + place_.team_warp * G::kRows * step, step,
            stage + place_.team * 2 * g_.stage_group_bytes, g_.stage_group_bytes};
  }

 private:
  STEIN_KERNEL_INLINE char* resident_owners() const {
    return shared_memory() + kStages * g_.stage_bytes;
  }

  // Copies every other slot, from slot `first` of `count`.
  STEIN_KERNEL_INLINE void copy_slots(char* to, const char* from, int first, int count) const {
    const int end = count * kSlotBytes;
    STEIN_KEEP_ROLLED
    for (int at = first * kSlotBytes + place_.lane * kLaneBytes; at < end; at += 2 * kSlotBytes) {
      copy_async(to + at, from + at);
    }
  }

  // The two warps with the same owners share the work.
  STEIN_KERNEL_INLINE void copy_owners(char* to, int step, int slot, int count) const {
    static_assert(kTeams == 2);
    STEIN_KEEP_ROLLED
    for (int row = 0; row < G::kRows; ++row) {
      const char* from = g_.owners.group(place_.item, place_.first_owner / kGroup + row);
      copy_slots(to + (place_.team_warp * G::kRows + row) * step, from + Index(slot) * kSlotBytes,
                 place_.team, count);
    }
  }

  STEIN_KERNEL_INLINE void start_copy(int index) {
    static_assert(kTeamWarps == 4);
    if (tiles_left_ > 0) {
      const int length = lesser(g_.chunk, product_end_ - slot_);
      const bool ends_tile = slot_ + length == Layout::kProducts * g_.slots.count;
      char* stage = shared_memory() + index * g_.stage_bytes;
      copy_slots(stage + (place_.team * 2 + place_.team_warp % 2) * g_.stage_group_bytes,
                 g_.sources.group(place_.item, source_group_) + Index(slot_) * kSlotBytes,
                 place_.team_warp / 2, length + ends_tile);
      if (!g_.resident) {
        copy_owners(stage + G::kSourceGroups * g_.stage_group_bytes, g_.stage_group_bytes, slot_,
                    length + ends_tile);
      }
      slot_ += length;
      if (slot_ == product_end_) product_end_ += g_.slots.count;
      if (ends_tile) {
        slot_ = 0;
        product_end_ = g_.slots.count;
        source_group_ += G::kSourceGroups;
        --tiles_left_;
      }
    }
    commit_copies();  // even if empty: wait_for_copies counts groups
  }

  const G& g_;
  const Place& place_;
  int tiles_left_;
  Index source_group_;
  int slot_ = 0, product_end_ = g_.slots.count, reading_ = 0;
};

}  // namespace stein::STEIN_TARGET
