// U v: each tile, while it is in registers, meets every column of v.
#include "cuda/owner_sums.cuh"

namespace stein::STEIN_TARGET {
namespace {

template <class T, int kRows>
class Matvec : public OwnerSums<T, kRows> {
 public:
  using OwnerSums<T, kRows>::OwnerSums;

  STEIN_KERNEL_INLINE void take(Index first_source, const Tile<T, kRows>& u) {
    STEIN_KEEP_ROLLED
    for (Index column = 0; column < this->job_.columns; ++column) {
      T factors[kColumnTiles][2];
      this->load(first_source, column, factors);
      STEIN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        this->deposit(row, column, this->half_sum(u[row], factors));
      }
    }
  }

  STEIN_KERNEL_INLINE void finish() {}
};

}  // namespace

Index matvec(const Problem& problem, const Job& job, const Context& context) {
  return run_tiles<Matvec, true>(problem, job, context);
}

}  // namespace stein::STEIN_TARGET
