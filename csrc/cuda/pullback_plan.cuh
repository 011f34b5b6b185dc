// What the two ways to the witness and the gradients share: by products, and by differences.
#pragma once

#include "common/pullback.h"
#include "cuda/entry_points.h"
#include "cuda/fragments.cuh"

namespace stein::STEIN_TARGET {

// Blocks that share an owner take different splits of the sources, and add to different copies of
// its sums. A split is whole tiles of kWarpSources. The products want an even number of splits,
// since their teams may take the tiles of two by turns.
struct PullPlan {
  Index tiles, groups;  // of the job's sources and owners
  Index splits, split_tiles;
  Index copy_size;  // doubles: [row][owner]
  // Null, or bytes [item][group][tile], set where the products left a tile to the differences.
  Address untrusted;

  STEIN_INLINE Index flag_stride() const { return round_up(tiles, 16); }
  STEIN_INLINE char* flags(Index item, Index group) const {
    return as<char>(untrusted) + (item * groups + group) * flag_stride();
  }
  STEIN_INLINE Range tiles_of(Index split) const {
    return {split * split_tiles, lesser(tiles, (split + 1) * split_tiles)};
  }
};

// Both add to the copies at the start of job.scratch. The products, in float32 alone, need `bytes`
// of their own at `memory`, which they only return if that is null.
Index pull_by_products(const Problem&, const Job&, const PullPlan&, Address memory, const Context&);
void pull_by_differences(const Problem&, const Job&, const PullPlan&, const Context&);

// How many blocks the products need for one split of one item.
Index product_blocks(const Problem&, const Job&, const Context&);

}  // namespace stein::STEIN_TARGET
