// A warp's products of features, from the stages of the pipeline.
#pragma once

#include "cuda/pipeline.cuh"

namespace stein::STEIN_TARGET {

// A lane's share of its warp's tile.
template <class T, int kRows>
using Tile = T[kRows][kColumnTiles][4];

template <class T, class Layout, class Work = WholeTiles<T, Layout>>
class TileProducts {
  using G = Geometry<T, Layout, Work>;
  using Fragment = typename Operands<T>::Fragment;
  static constexpr int kRows = G::kRows;

 public:
  STEIN_KERNEL_INLINE TileProducts(const G& geometry, const Place& place, Index first_source,
                                   int tiles)
      : g_(geometry), place_(place), pipeline_(geometry, place, first_source, tiles) {}

  // Adds those of the next tile. The stage that it returns is at the terms.
  STEIN_KERNEL_INLINE Stage next(Tile<T, kRows>* products) {
    Stage stage{};
    STEIN_UNROLL
    for (int f = 0; f <= G::kLastProduct; ++f) {
      if (!Work::uses(f)) continue;
      int slot = 0;
      STEIN_KEEP_ROLLED
      do {
        const int length = lesser(g_.chunk, g_.slots.count - slot);
        if (f == 0 || g_.span == g_.slots.count) {
          stage = pipeline_.advance(f * g_.slots.count + slot);
        }
        multiply(stage, lesser(length, g_.slots.split - slot), length, products[f]);
        stage.skip(length);
        slot += length;
      } while (slot < g_.slots.count);
    }
    if (!G::kUsesAll && g_.resident) {
      stage.owners += (Layout::kProducts - 1 - G::kLastProduct) * g_.slots.count * kSlotBytes;
    }
    return stage;
  }

  // The next stage of the tile's tail.
  STEIN_KERNEL_INLINE const char* tail() { return pipeline_.advance(0).sources; }

 private:
  STEIN_KERNEL_INLINE Fragment load(const char* group, int slot) const {
    return *reinterpret_cast<const Fragment*>(group + slot * kSlotBytes + place_.lane * kLaneBytes);
  }

  STEIN_KERNEL_INLINE void multiply(const Stage& stage, int split, int length,
                                    Tile<T, kRows>& sums) const {
    int slot = 0;
    if constexpr (sizeof(T) == 4) {
      STEIN_KEEP_ROLLED
      for (; slot < split; slot += 2) multiply_split(stage, slot, sums);
    }
    STEIN_KEEP_ROLLED
    for (; slot < length; ++slot) {
      const Fragment sources[2] = {load(stage.sources, slot),
                                   load(stage.sources + stage.source_step, slot)};
      STEIN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_product(load(stage.owners + row * stage.owner_step, slot), sources, sums[row]);
      }
    }
  }

  STEIN_KERNEL_INLINE void multiply_split(const Stage& stage, int slot,
                                          Tile<T, kRows>& sums) const {
    const char* second = stage.sources + stage.source_step;
    const Fragment source_high[2] = {load(stage.sources, slot), load(second, slot)};
    const Fragment source_low[2] = {load(stage.sources, slot + 1), load(second, slot + 1)};
    STEIN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const char* owners = stage.owners + row * stage.owner_step;
      add_split_product(load(owners, slot), load(owners, slot + 1), source_high, source_low,
                        sums[row]);
    }
  }

  const G& g_;
  const Place& place_;
  Pipeline<T, Layout, Work> pipeline_;
};

}  // namespace stein::STEIN_TARGET
