// Weighted sums over each owner's sources, kept in registers until the block ends.
#include "cuda/owner_sums.cuh"

namespace stein::STEIN_TARGET {
namespace {

template <class T, int kRows>
class RowSums : public OwnerSums<T, kRows> {
 public:
  using OwnerSums<T, kRows>::OwnerSums;

  STEIN_KERNEL_INLINE void take(Index first_source, const Tile<T, kRows>& u) {
    T weights[kColumnTiles][2] = {{1, 1}, {1, 1}, {1, 1}, {1, 1}};
    if (this->job_.operand) this->load(first_source, 0, weights);
    STEIN_UNROLL
    for (int row = 0; row < kRows; ++row) totals_[row] += this->half_sum(u[row], weights);
  }

  STEIN_KERNEL_INLINE void finish() {
    STEIN_UNROLL
    for (int row = 0; row < kRows; ++row) this->deposit(row, 0, totals_[row]);
  }

 private:
  double totals_[kRows] = {};
};

}  // namespace

Index row_sums(const Problem& problem, const Job& job, const Context& context) {
  return run_tiles<RowSums, true>(problem, job, context);
}

}  // namespace stein::STEIN_TARGET
