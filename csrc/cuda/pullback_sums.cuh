// The second product of the product form: a tile's coefficients times the sources' features.
#pragma once

#include "cuda/pullback_tile.cuh"

namespace stein::STEIN_TARGET {

// The sums of a warp's kRows groups, for kWidth tiles of columns. To free registers, each thread
// keeps its first kShared vectors in shared memory.
template <class Form, int kRows, int kWidth, int kShared = 0>
class ColumnSums {
  static_assert(kRows == 1 || kShared == 0);
  static constexpr int kParts = kColumnSlots<Form>;
  using Coefficients = TileOperands<Form>[kRows];
  struct alignas(16) Entries {
    float value[4];
  };

 public:
  static int shared_bytes(Index column_tiles) {
    return int(kShared * column_tiles * kBlockThreads * sizeof(Entries));
  }

  STEIN_KERNEL_INLINE ColumnSums(const ProductArguments<Form>& arguments, Index item, Index group,
                                 Index copy, Index first_column_tile, int shared_offset = 0)
      : a_(arguments),
        item_(item),
        group_(group),
        copy_(copy),
        first_(first_column_tile),
        count_(int(lesser<Index>(kWidth, a_.column_tiles - first_column_tile))),
        shared_offset_(shared_offset) {}

  STEIN_KERNEL_INLINE int slots() const { return count_ * kParts; }

  // take(index) calls `add`, for each of so many tiles.
  template <class Take>
  STEIN_KERNEL_INLINE void run(int tiles, Take take) {
    constexpr int kFlushTiles = 64;  // bounds the length of sums in float32
    STEIN_KEEP_ROLLED
    for (int begin = 0; begin < tiles; begin += kFlushTiles) {
      STEIN_UNROLL
      for (int e = 0; e < kRows * kWidth * Form::kVectors; ++e) {
        const int j = e / kRows % kWidth, vector = e / kRows / kWidth;
        if (vector >= kShared || j < count_) sums(e % kRows, j, vector) = {};
      }
      STEIN_UNROLL
      for (int e = 0; e < kRows * 2 * Form::kTotals; ++e)
        totals_[e % kRows][e / kRows % 2][e / kRows / 2] = 0;
      const int end = lesser(begin + kFlushTiles, tiles);
      STEIN_KEEP_ROLLED
      for (int tile = begin; tile < end; ++tile) take(tile);
      STEIN_UNROLL
      for (int row = 0; row < kRows; ++row) flush(row);
    }
  }

  // unit(i) gives the i-th kTailUnit slots of the features, in shared memory. It is called whether
  // or not the tile counts, since it may wait for the other warps.
  template <class Unit>
  STEIN_KERNEL_INLINE void add(bool counts, const Coefficients& operands, Unit unit) {
    STEIN_UNROLL
    for (int e = 0; e < kRows * 2 * Form::kTotals; ++e) {
      const int row = e % kRows, half = e / kRows % 2, total = e / kRows / 2;
      if (counts) totals_[row][half][total] += operands[row].totals[half][total];
    }
    // In twos where the registers allow, so that each chain of dependent mma has others beside it.
    constexpr int kAtOnce = Form::kCoefficients > 2 || kRows > 1 ? 1 : 2,
                  kUnitTiles = kTailUnit / kParts;
    const Fragment* columns = nullptr;
    STEIN_UNROLL
    for (int j = 0; j < kWidth; j += kAtOnce) {
      if (j >= count_) break;
      if (j % kUnitTiles == 0)
        columns = reinterpret_cast<const Fragment*>(unit(j / kUnitTiles)) + thread_index() % kWarp;
      if (!counts) continue;
      if (j + kAtOnce <= count_) {
        multiply<kAtOnce>(j, columns + j % kUnitTiles * kParts * kWarp, operands);
      } else {
        multiply<1>(j, columns + j % kUnitTiles * kParts * kWarp, operands);
      }
    }
  }

 private:
  STEIN_KERNEL_INLINE Entries& sums(int row, int column_tile, int vector) {
    if (vector >= kShared) return sums_[row][column_tile][vector];
    return reinterpret_cast<Entries*>(
        shared_memory() +
        shared_offset_)[(column_tile * kShared + vector) * kBlockThreads + thread_index()];
  }

  // As in add_split_product, each step starts from zero, with the small parts first.
  template <int kCount>
  STEIN_KERNEL_INLINE void multiply(int first, const Fragment* columns,
                                    const Coefficients& operands) {
    constexpr int kChains = kCount * kRows;
    Fragment features[kCount][kParts];
    STEIN_UNROLL
    for (int e = 0; e < kCount * kParts; ++e) features[e / kParts][e % kParts] = columns[e * kWarp];
    float step[kChains][Form::kVectors][4] = {};
    STEIN_UNROLL
    for (int e = 0; e < 3 * 2 * Form::kCoefficients * kChains; ++e) {
      const int chain = e % kChains, c = e / kChains % Form::kCoefficients;
      const int half = e / kChains / Form::kCoefficients % 2;
      const int part = e / kChains / Form::kCoefficients / 2;
      const TileOperands<Form>& own = operands[chain % kRows];
      Operands<float>::multiply(step[chain][Form::vector_of(c)],
                                part == 1 ? own.low[c][half] : own.high[c][half],
                                features[chain / kRows][c % 2 * 2 + (part == 0)], half);
    }
    STEIN_UNROLL
    for (int e = 0; e < kChains * Form::kVectors; ++e) {
      const int chain = e / Form::kVectors, v = e % Form::kVectors, row = chain % kRows;
      Entries entries = sums(row, first + chain / kRows, v);
      STEIN_UNROLL
      for (int i = 0; i < 4; ++i)
        entries.value[i] += step[chain][v][i] * operands[row].unscale[v][i / 2];
      sums(row, first + chain / kRows, v) = entries;
    }
  }

  STEIN_KERNEL_INLINE void flush(int group) {
    auto& totals = totals_[group];
    const Problem& problem = a_.problem;
    // Through a shuffle, or the compiler would keep every address below in a register throughout.
    const int lane = shuffle_xor(thread_index() % kWarp, 0);
    const Index owners = a_.job.owners.end - a_.job.owners.begin, d = problem.d;
    const float* centre = as<const float>(problem.centre) + item_ * d;
    const double inverse_length = 1 / length_of(problem, item_);
    STEIN_UNROLL
    for (int e = 0; e < 2 * Form::kTotals; ++e) {
      totals[e % 2][e / 2] = lane_sum(totals[e % 2][e / 2], 2);
    }
    STEIN_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Index owner = (group_ + group) * kGroup + lane / 4 + 8 * row;
      if (owner >= owners) continue;
      double* out =
          as<double>(a_.job.scratch) + (item_ * a_.plan.splits + copy_) * a_.plan.copy_size + owner;
      const double* point = a_.owners.exact(item_).point(a_.job.owners.begin + owner);
      STEIN_UNROLL
      for (int e = 0; e < 2 * kWidth; ++e) {
        const Index k = (first_ + e / 2) * kColumns + lane % 4 * 2 + e % 2;
        if (k >= d) continue;
        const auto own = unit_coordinate<double, Form::Layout::kPreconditioned>(point, k, centre[k],
                                                                                inverse_length);
        float parts[Form::kVectors], vectors[Form::kVectors];
        STEIN_UNROLL
        for (int v = 0; v < Form::kVectors; ++v)
          parts[v] = sums(group, e / 2, v).value[2 * row + e % 2];
        Form::vectors(float(own.p), parts, totals[row], vectors);
        STEIN_UNROLL
        for (int v = 0; v < Form::kVectors; ++v) add_to_own(out + (v * d + k) * owners, vectors[v]);
      }
      STEIN_UNROLL
      for (int i = 0; i < Form::Pull::kScalars; ++i) {
        if (first_ > 0 || lane % 4) continue;
        add_to_own(out + (Form::kVectors * d + i) * owners, Form::scalar(i, totals[row]));
      }
    }
  }

  const ProductArguments<Form>& a_;
  Index item_, group_, copy_, first_;
  int count_, shared_offset_;
  Entries sums_[kRows][kWidth][Form::kVectors];
  float totals_[kRows][2][Form::kTotals];
};

}  // namespace stein::STEIN_TARGET
