// The bootstrap's quadratic forms w'Uw. Each draw gathers U w over the strip in `sums`, the
// thread's scratch; the owners' multipliers are applied once per kFlushSources sources.
#pragma once

#include "cpu/tile.h"

namespace stein::STEIN_TARGET {

// Bounds the length of sums in the working precision.
constexpr Index kFlushSources = 2048;

// Signs need no multiplications. A few sources have only a few signed sums, so these are tabulated
// once per tile; a draw then costs one load and one addition per table, not one per source.
// The widths add up to a word, and are as wide as keeps the tables in L1.
constexpr int kTableWidths[] = {5, 5, 5, 5, 6, 6};
constexpr int kTables = sizeof(kTableWidths) / sizeof(int);
constexpr int kTableVectors = kVectorBytes == 64 ? 1 : kBlockVectors;

constexpr int first_bit(int table) {
  return table ? first_bit(table - 1) + kTableWidths[table - 1] : 0;
}
constexpr int first_entry(int table) {
  return table ? first_entry(table - 1) + (1 << kTableWidths[table - 1]) : 0;
}
static_assert(first_bit(kTables) == kWordRows);

template <class T>
class SignTables {
 public:
  using Entry = Pack<T, kTableVectors>;

  // u[j * Strip::kSize] is the tile's source j.
  STEIN_INLINE explicit SignTables(const T* u) { fill<0>(u); }

  template <int kTable = 0>
  STEIN_INLINE Entry add_signed_sum(Entry sum, std::uint32_t signs) const {
    // A rotation and a mask give the entry's offset in bytes.
    constexpr int kShift = __builtin_ctz(kVectorBytes), kTurn = (first_bit(kTable) - kShift) & 31;
    constexpr int kFirstEntry = first_entry(kTable);
    const std::uint32_t turned = signs >> kTurn | signs << (-kTurn & 31);
    const std::size_t offset =
        (turned & ((1u << kTableWidths[kTable]) - 1) << kShift) * std::size_t(kTableVectors);
    sum = sum + *reinterpret_cast<const Entry*>(
                    reinterpret_cast<const char*>(entries_ + kFirstEntry) + offset);
    if constexpr (kTable + 1 == kTables)
      return sum;
    else
      return add_signed_sum<kTable + 1>(sum, signs);
  }

 private:
  template <int kTable>
  STEIN_INLINE void fill(const T* u) {
    constexpr int kFirstEntry = first_entry(kTable), kFirstBit = first_bit(kTable);
    constexpr int kLow = 3, kHigh = kTableWidths[kTable] - kLow;
    Entry low[1 << kLow], high[1 << kHigh];
    signed_sums<kLow>(u + kFirstBit * Strip<T>::kSize, low);
    signed_sums<kHigh>(u + (kFirstBit + kLow) * Strip<T>::kSize, high);
    for (int h = 0; h < 1 << kHigh; ++h) {
      STEIN_UNROLL
      for (int l = 0; l < 1 << kLow; ++l)
        entries_[kFirstEntry + (h << kLow) + l] = high[h] + low[l];
    }
    if constexpr (kTable + 1 < kTables) fill<kTable + 1>(u);
  }

  template <int kWidth>
  STEIN_INLINE static void signed_sums(const T* u, Entry* sums) {
    sums[0] = Entry::load(u);
    sums[1] = -sums[0];
    STEIN_UNROLL
    for (int bit = 1; bit < kWidth; ++bit) {
      const Entry value = Entry::load(u + bit * Strip<T>::kSize);
      STEIN_UNROLL
      for (int i = 0; i < 1 << bit; ++i) {
        sums[i + (1 << bit)] = sums[i] - value;
        sums[i] = sums[i] + value;
      }
    }
  }

  alignas(64) Entry entries_[first_entry(kTables)];
};

// Other tiles, times their two points' factors.
template <class T>
class FactoredTiles {
 public:
  FactoredTiles(const Task& task, const Tiles<T>& tiles)
      : tiles_(tiles),
        factors_(factors_of<T>(task.problem, task.job, task.item)),
        first_owner_(task.first_owner) {}

  STEIN_INLINE void compute(Index first_source, Strip<T>* u) const {
    tiles_.compute(first_source, u);
    if (!factors_) return;
    const Strip<T> owners = Strip<T>::load(factors_ + first_owner_);
    for (int j = 0; j < kTileSources; ++j)
      u[j] = u[j] * (owners * Strip<T>::splat(factors_[first_source + j]));
  }

 private:
  const Tiles<T>& tiles_;
  const T* factors_;
  Index first_owner_;
};

// Calls flush() after each kFlushSources sources, and at the end; gather(first, count, u) between.
template <class T, class Gather, class Flush>
STEIN_INLINE void gather_and_flush(const Task& task, const Tiles<T>& tiles, Strip<T>* sums,
                                   Gather gather, Flush flush) {
  for (Index first = task.sources.begin; first < task.sources.end; first += kFlushSources) {
    std::memset(static_cast<void*>(sums), 0, task.job.columns * sizeof(Strip<T>));
    Task part = task;
    part.sources = {first, lesser(first + kFlushSources, task.sources.end)};
    for_each_slab(part, FactoredTiles<T>(task, tiles), gather);
    flush();
  }
}

// The word of multipliers that holds an owner. Past the last one, u is 0 and any word will do.
STEIN_INLINE Index word_of(const Task& task, Index owner) {
  return lesser(owner, task.problem.owners.n - 1) / kWordRows;
}

template <class T>
__attribute__((noinline)) void sign_forms(const Task& task, const Tiles<T>& tiles, Strip<T>* sums,
                                          double* forms) {
  using Entry = typename SignTables<T>::Entry;
  constexpr int kPasses = kBlockVectors / kTableVectors;
  const Index draws = task.job.columns, stride = task.job.stride;
  const auto* words = as<const std::uint32_t>(task.job.operand);
  Entry* gathered = reinterpret_cast<Entry*>(sums);  // [pass][draw]

  const auto gather = [&](Index first, Index count, const T* u) {
    for (Index j = 0; j < count; j += kWordRows) {
      const std::uint32_t* signs = words + (first + j) / kWordRows * stride;
      for (int pass = 0; pass < kPasses; ++pass) {
        const SignTables<T> tables(u + j * Strip<T>::kSize + pass * Entry::kSize);
        Entry* __restrict totals = gathered + pass * draws;
        for (Index draw = 0; draw < draws; ++draw) {
          totals[draw] = tables.add_signed_sum(totals[draw], signs[draw]);
        }
      }
    }
  };
  const auto flush = [&] {
    const std::uint32_t* signs[kBlockVectors];
    Vector<Bits<T>> bits[kBlockVectors];
    for (int i = 0; i < kBlockVectors; ++i) {
      const Index owner = task.first_owner + i * kLanes<T>;
      signs[i] = words + word_of(task, owner) * stride;
      for (int l = 0; l < kLanes<T>; ++l) bits[i][l] = Bits<T>(1) << (owner + l) % kWordRows;
    }
    for (Index draw = 0; draw < draws; ++draw) {
      forms[draw] += sum_of_lanes(Strip<T>::generate([&](int i) {
        const Vector<T> sum = gathered[i / kTableVectors * draws + draw].part[i % kTableVectors];
        return (bits[i] & Bits<T>(signs[i][draw])) == 0 ? sum : -sum;
      }));
    }
  };
  gather_and_flush(task, tiles, sums, gather, flush);
}

template <class T>
STEIN_INLINE Vector<T> load_counts(const std::int8_t* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_cvtepi32_ps(0xffff,
                                    _mm512_maskz_cvtepi8_epi32(0xffff, load_vector<__m128i>(from)));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, load_vector<Index>(from))));
  }
#endif
  using Bytes = typename VectorOf<std::int8_t, kLanes<T>>::Type;
  using Integers = typename VectorOf<std::int32_t, 4 * kLanes<T>>::Type;
  return __builtin_convertvector(__builtin_convertvector(load_vector<Bytes>(from), Integers),
                                 Vector<T>);
}

template <class T>
__attribute__((noinline)) void count_forms(const Task& task, const Tiles<T>& tiles, Strip<T>* sums,
                                           double* forms) {
  const Index draws = task.job.columns;
  const auto counts = [&](Index word, Index draw) {
    return as<const std::int8_t>(task.job.operand) + (word * task.job.stride + draw) * kWordRows;
  };
  const auto gather = [&](Index first, Index count, const T* u) {
    for_each_row_block(draws, [&](Index draw, auto rows) {
      Vector<T> multipliers[rows.value][kSlabSources / kLanes<T>];
      for (int j = 0; j < count; j += kWordRows) {
        const std::int8_t* word = counts((first + j) / kWordRows, draw);
        for (int r = 0; r < rows.value; ++r) {
          STEIN_UNROLL
          for (int l = 0; l < kWordRows; l += kLanes<T>) {
            multipliers[r][(j + l) / kLanes<T>] = load_counts<T>(word + r * kWordRows + l);
          }
        }
      }
      Strip<T> slab[rows.value];
      multiply(reinterpret_cast<const T*>(multipliers), kSlabSources, 1, u, Strip<T>::kSize, count,
               slab);
      STEIN_UNROLL
      for (int r = 0; r < rows.value; ++r) sums[draw + r] = sums[draw + r] + slab[r];
    });
  };
  const auto flush = [&] {
    for (Index draw = 0; draw < draws; ++draw) {
      forms[draw] += sum_of_lanes(sums[draw] * Strip<T>::generate([&](int i) {
                                    const Index owner = task.first_owner + i * kLanes<T>;
                                    return load_counts<T>(counts(word_of(task, owner), draw) +
                                                          owner % kWordRows);
                                  }));
    }
  };
  gather_and_flush(task, tiles, sums, gather, flush);
}

}  // namespace stein::STEIN_TARGET
