// A warp's tile of the product form: 16 owners against 32 sources, in float32.
//
// Fragments come straight from global memory. They are stored in the order in which a warp reads
// them, and a block's warps read the same ones, so L1 serves as shared memory would, with no
// barrier and no limit on d.
#pragma once

#include "common/pullback_forms.h"
#include "cuda/pullback_plan.cuh"

namespace stein::STEIN_TARGET {

using Fragment = Operands<float>::Fragment;
constexpr int kTileEntries = kColumnTiles * 4;  // of a lane
constexpr int kColumns = 8;                     // of one result of the second product

// The features that the coefficients multiply: of even coefficients, then of odd ones.
template <class Form>
constexpr int kGathered = lesser(Form::kCoefficients, 2);

// What a tile of sources adds to its groups' terms.
struct alignas(16) SourceTile {
  float unscale[2];  // of each gathered feature
  float unfit;
};

template <class Form>
struct ProductArguments {
  Problem problem;
  Job job;
  PullPlan plan;
  Workspace<float, typename Form::Layout> owners, sources;
  Trust<float> trust;
  Slots slots;
  Index column_tiles;
  Address headers;     // SourceTile [item][tile]
  Address transposed;  // Fragment [item][tile][column tile][feature][high, low][lane]
  Address stash;       // TileOperands, as Fragment [item][group][tile][part][lane]

  STEIN_INLINE SourceTile& header(Index item, Index tile) const {
    return as<SourceTile>(headers)[item * plan.tiles + tile];
  }
  STEIN_INLINE Fragment* columns(Index item, Index tile, Index column_tile) const {
    const Index index = (item * plan.tiles + tile) * column_tiles + column_tile;
    return as<Fragment>(transposed) + index * (kGathered<Form> * 2 * kWarp);
  }
};

// A lane's coefficients as A operands, whose k runs over the sources, and its share of the totals.
// A row is the owner g or g + 8.
template <class Form>
struct alignas(16) TileOperands {
  Fragment high[Form::kCoefficients][2], low[Form::kCoefficients][2];
  float unscale[Form::kVectors][2];
  float totals[2][Form::kTotals];
};

STEIN_KERNEL_INLINE float lane_sum(float value, int last = 16) {
  STEIN_UNROLL
  for (int mask = 1; mask <= last; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

// Finds the coefficients of one group of owners, tile by tile.
template <class Form>
class CoefficientTiles {
  using Layout = typename Form::Layout;
  using Judge = TileTrust<Form, float>;
  using Header = TermsSlot<float>;
  using Values = float[kTileEntries];

 public:
  STEIN_KERNEL_INLINE CoefficientTiles(const ProductArguments<Form>& arguments, Index item,
                                       Index group)
      : a_(arguments),
        item_(item),
        group_(group),
        lane_(thread_index() % kWarp),
        owners_(a_.owners.group(item, a_.job.owners.begin / kGroup + group)) {}

  // False if the tile is left to the differences.
  STEIN_KERNEL_INLINE bool find(Index tile, TileOperands<Form>& out) const {
    const Index first_source = a_.job.sources.begin + tile * kWarpSources;
    const char* first = a_.sources.group(item_, first_source / kGroup);
    // A tile that ends within its first group takes that one twice, with weights of zero.
    const bool has_second = first_source + kGroup < a_.job.sources.end;
    const char* const sources[2] = {first, first + (has_second ? a_.sources.group_bytes : 0)};
    Values products[Layout::kProducts] = {}, weights, coefficients[Form::kCoefficients];
    multiply(sources, products);
    find_weights(first_source, weights);

    const SourceTile tile_header = *in_global_memory(&a_.header(item_, tile));
    const Header &own = header(owners_), &one = header(sources[0]), &two = header(sources[1]);
    bool untrusted = tile_header.unfit + own.unfit + one.unfit + two.unfit > 0;
    const bool is_suspect = a_.trust.suspects(own.norm, fmaxf(one.norm, two.norm));
    float margins[Form::kVectors] = {};
    STEIN_UNROLL
    for (int e = 0; e < 2 * Form::kTotals; ++e) out.totals[e % 2][e / 2] = 0;
    with_profile<true, Form::kWithOthers>(a_.problem.profile, a_.problem.beta, [&](auto phi) {
      if (is_suspect) {
        for_each_pair(sources, products, [&](int e, auto... pair) {
          untrusted |= (weights[e] != 0) & (Judge::excess(phi, a_.trust, pair...) > 0);
        });
        asm volatile("" ::: "memory");  // reloading the terms is cheaper than spilling to keep them
      }
      for_each_pair(sources, products, [&](int e, auto dots, auto owner, auto source) {
        float values[Form::kCoefficients];
        Form::coefficients(phi, dots, owner, source, weights[e], values, out.totals[row_of(e)]);
        Judge::add_margins(dots, owner, source, Judge::reach(owner), values, margins);
        STEIN_UNROLL
        for (int c = 0; c < Form::kCoefficients; ++c) coefficients[c][e] = values[c];
      });
    });
    if (is_untrusted(untrusted, margins)) {
      if (lane_ == 0) a_.plan.flags(item_, group_)[tile] = 1;
      return false;
    }
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) split(v, coefficients, tile_header, out);
    return true;
  }

 private:
  STEIN_KERNEL_INLINE static constexpr int row_of(int e) { return e % 4 / 2; }
  STEIN_KERNEL_INLINE int source_of(int e) const { return e / 4 * 8 + lane_ % 4 * 2 + e % 2; }

  STEIN_KERNEL_INLINE const Header& header(const char* group) const {
    return *in_global_memory(
        reinterpret_cast<const Header*>(group + a_.owners.group_bytes - kSlotBytes));
  }

  STEIN_KERNEL_INLINE void multiply(const char* const (&sources)[2], Values* products) const {
    // Each product's next slot, of the owners and of both groups of sources.
    const char* next[Layout::kProducts][3];
    STEIN_UNROLL
    for (int e = 0; e < 3 * Layout::kProducts; ++e) {
      next[e / 3][e % 3] = (e % 3 ? sources[e % 3 - 1] : owners_) +
                           (Index(e / 3 * a_.slots.count) * kSlotBytes + lane_ * kLaneBytes);
    }
    const auto step = [&](auto is_split) {
      STEIN_UNROLL
      for (int f = 0; f < Layout::kProducts; ++f) {
        if (!Form::uses(f)) continue;
        const auto load = [&](int group, int part) {
          return load_fragment<Fragment>(next[f][group] + part * kSlotBytes);
        };
        auto& sums = reinterpret_cast<float (&)[kColumnTiles][4]>(products[f]);
        const Fragment own = load(0, 0), high[2] = {load(1, 0), load(2, 0)};
        if constexpr (is_split.value) {
          const Fragment low[2] = {load(1, 1), load(2, 1)};
          add_split_product(own, load(0, 1), high, low, sums);
        } else {
          add_product<float>(own, high, sums);
        }
        STEIN_UNROLL
        for (int group = 0; group < 3; ++group) next[f][group] += (1 + is_split.value) * kSlotBytes;
      }
    };
    int slot = 0;
    STEIN_KEEP_ROLLED
    for (; slot < a_.slots.split; slot += 2) step(std::true_type{});
    STEIN_KEEP_ROLLED
    for (; slot < a_.slots.count; ++slot) step(std::false_type{});
  }

  STEIN_KERNEL_INLINE void find_weights(Index first_source, Values& weights) const {
    const Job& job = a_.job;
    const Index first_owner = job.owners.begin + group_ * kGroup, lead = first_owner - first_source;
    const int owners = int(lesser<Index>(job.owners.end - first_owner, kGroup));
    const int sources = int(lesser<Index>(job.sources.end - first_source, kWarpSources));
    const bool has_diagonal = job.pull.off_diagonal && lead >= 0 && lead < kWarpSources;
    STEIN_UNROLL
    for (int e = 0; e < kTileEntries; ++e) weights[e] = 1;
    if (job.operand) {
      const Index line = job.pull.dense ? a_.problem.owners.n : 1;
      const float* given =
          as<const float>(job.operand) + (item_ * a_.problem.sources.n + first_source) * line;
      STEIN_UNROLL
      for (int e = 0; e < kTileEntries; ++e) {
        const Index owner = first_owner + lesser(lane_ / 4 + 8 * row_of(e), owners - 1);
        weights[e] = load_constant(given + lesser(source_of(e), sources - 1) * line +
                                   (job.pull.dense ? owner : 0));
      }
    }
    if (owners == kGroup && sources == kWarpSources && !has_diagonal) return;
    const int skipped = has_diagonal ? int(lead) : kWarpSources;
    STEIN_UNROLL
    for (int e = 0; e < kTileEntries; ++e) {
      const int owner = lane_ / 4 + 8 * row_of(e), source = source_of(e);
      if ((owner >= owners) | (source >= sources) | (source - owner == skipped)) weights[e] = 0;
    }
  }

  // Calls visit(entry, products, owner's terms, source's terms).
  template <class Visitor>
  STEIN_KERNEL_INLINE void for_each_pair(const char* const (&sources)[2], const Values* products,
                                         Visitor visit) const {
    STEIN_UNROLL
    for (int e = 0; e < kTileEntries; ++e) {
      const Header &own = header(owners_), &other = header(sources[e / 8]);
      float dots[Layout::kProducts], owner[Layout::kTerms], source[Layout::kTerms];
      STEIN_UNROLL
      for (int f = 0; f < Layout::kProducts; ++f) {
        dots[f] = products[f][e] * (own.unscale[f] * other.unscale[f]);
      }
      STEIN_UNROLL
      for (int f = 0; f < Layout::kTerms; ++f) {
        owner[f] = own.terms[f][lane_ / 4 + 8 * row_of(e)];
        source[f] = other.pair(f, e / 4 % 2 * 4 + lane_ % 4).value[e % 2];
      }
      visit(e, &dots[0], &owner[0], &source[0]);
    }
  }

  STEIN_KERNEL_INLINE static bool is_untrusted(bool has_bad_pair,
                                               const float (&margins)[Form::kVectors]) {
    bool is_doubtful = has_bad_pair;
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) is_doubtful |= margins[v] < 0;
    if (!any_lane(is_doubtful)) return false;
    STEIN_UNROLL
    for (int v = 0; v < Form::kVectors; ++v) has_bad_pair |= lane_sum(margins[v]) < 0;
    return any_lane(has_bad_pair);
  }

  // The terms of one sum share their accumulators, so each row brings them to one scale.
  STEIN_KERNEL_INLINE static void split(int vector, const Values* coefficients,
                                        const SourceTile& tile, TileOperands<Form>& out) {
    const auto for_each_term = [&](auto visit) {
      STEIN_UNROLL
      for (int c = 0; c < Form::kCoefficients; ++c) {
        if (Form::vector_of(c) == vector) visit(c);
      }
    };
    float top = 0, share[Form::kCoefficients];
    for_each_term([&](int c) { top = fmaxf(top, tile.unscale[c % 2]); });
    for_each_term([&](int c) {
      share[c] = Form::kWithOthers ? tile.unscale[c % 2] * reciprocal_of_power(top) : 1;
    });
    STEIN_UNROLL
    for (int row = 0; row < 2; ++row) {
      float largest = 0;
      for_each_term([&](int c) {
        float size = 0;
        STEIN_UNROLL
        for (int e = 0; e < kTileEntries; ++e) {
          if (row_of(e) == row) size = fmaxf(size, fabsf(coefficients[c][e]));
        }
        largest = fmaxf(largest, size * share[c]);
      });
      const float scale = half_scale(lane_max(largest, 1, 2));
      out.unscale[vector][row] = top * reciprocal_of_power(scale);
      for_each_term([&](int c) {
        STEIN_UNROLL
        for (int j = 0; j < kColumnTiles; ++j) {
          const float* pair = &coefficients[c][4 * j + 2 * row];
          const int part = j % 2 * 2 + row;
          split_halves(pair[0] * (scale * share[c]), pair[1] * (scale * share[c]),
                       out.high[c][j / 2].part[part], out.low[c][j / 2].part[part]);
        }
      });
    }
  }

  const ProductArguments<Form>& a_;
  Index item_, group_;
  int lane_;
  const char* owners_;
};

// One group's sums, for kWidth tiles of columns. To free registers, each of a block's kThreads
// keeps its first kShared vectors in shared memory.
template <class Form, int kWidth, int kShared = 0, int kThreads = 0>
class ColumnSums {
  struct alignas(16) Entries {
    float value[4];
  };

 public:
  static constexpr int kSharedBytes = kShared * kWidth * kThreads * sizeof(Entries);

  STEIN_KERNEL_INLINE ColumnSums(const ProductArguments<Form>& arguments, Index item, Index group,
                                 Index split, Index first_column_tile)
      : a_(arguments),
        item_(item),
        group_(group),
        split_(split),
        first_(first_column_tile),
        count_(int(lesser<Index>(kWidth, a_.column_tiles - first_column_tile))) {}

  // take(tile, operands) fills the operands of each tile of the split, or returns false.
  template <class Take>
  STEIN_KERNEL_INLINE void run(Take take) {
    constexpr int kFlushTiles = 64;  // bounds the length of sums in float32
    const Range tiles = a_.plan.tiles_of(split_);
    STEIN_KEEP_ROLLED
    for (int begin = int(tiles.begin); begin < int(tiles.end); begin += kFlushTiles) {
      STEIN_UNROLL
      for (int e = 0; e < kWidth * Form::kVectors; ++e) sums(e % kWidth, e / kWidth) = {};
      STEIN_UNROLL
      for (int e = 0; e < 2 * Form::kTotals; ++e) totals_[e % 2][e / 2] = 0;
      const int end = lesser(begin + kFlushTiles, int(tiles.end));
      STEIN_KEEP_ROLLED
      for (int tile = begin; tile < end; ++tile) {
        TileOperands<Form> operands;
        if (take(tile, operands)) add(tile, operands);
      }
      flush();
    }
  }

 private:
  STEIN_KERNEL_INLINE Entries& sums(int column_tile, int vector) {
    if (vector >= kShared) return sums_[column_tile][vector];
    return reinterpret_cast<Entries*>(
        shared_memory())[(vector * kWidth + column_tile) * kThreads + thread_index()];
  }

  STEIN_KERNEL_INLINE void add(int tile, const TileOperands<Form>& operands) {
    const Fragment* columns = a_.columns(item_, tile, first_) + thread_index() % kWarp;
    STEIN_UNROLL
    for (int e = 0; e < 2 * Form::kTotals; ++e)
      totals_[e % 2][e / 2] += operands.totals[e % 2][e / 2];
    // In twos where the registers allow, so that each chain of dependent mma has others beside it.
    constexpr int kAtOnce = Form::kCoefficients > 2 ? 1 : 2;
    STEIN_UNROLL
    for (int j = 0; j < kWidth; j += kAtOnce) {
      if (j + kAtOnce <= count_) {
        multiply<kAtOnce>(j, columns, operands);
      } else if (j < count_) {
        multiply<1>(j, columns, operands);
      }
    }
  }

  // As in add_split_product, each step starts from zero, with the small parts first.
  template <int kCount>
  STEIN_KERNEL_INLINE void multiply(int first, const Fragment* columns,
                                    const TileOperands<Form>& operands) {
    constexpr int kParts = 2 * kGathered<Form>;
    Fragment features[kCount][kParts];
    STEIN_UNROLL
    for (int e = 0; e < kCount * kParts; ++e) {
      features[e / kParts][e % kParts] =
          load_fragment<Fragment>(columns + (first * kParts + e) * kWarp);
    }
    float step[kCount][Form::kVectors][4] = {};
    STEIN_UNROLL
    for (int e = 0; e < 3 * 2 * Form::kCoefficients * kCount; ++e) {
      const int j = e % kCount, c = e / kCount % Form::kCoefficients;
      const int half = e / kCount / Form::kCoefficients % 2;
      const int part = e / kCount / Form::kCoefficients / 2;
      Operands<float>::multiply(step[j][Form::vector_of(c)],
                                part == 1 ? operands.low[c][half] : operands.high[c][half],
                                features[j][c % 2 * 2 + (part == 0)], half);
    }
    STEIN_UNROLL
    for (int e = 0; e < kCount * Form::kVectors; ++e) {
      const int j = e / Form::kVectors, v = e % Form::kVectors;
      Entries entries = sums(first + j, v);
      STEIN_UNROLL
      for (int i = 0; i < 4; ++i) entries.value[i] += step[j][v][i] * operands.unscale[v][i / 2];
      sums(first + j, v) = entries;
    }
  }

  STEIN_KERNEL_INLINE void flush() {
    const Problem& problem = a_.problem;
    // Through a shuffle, or the compiler would keep every address below in a register throughout.
    const int lane = shuffle_xor(thread_index() % kWarp, 0);
    const Index owners = a_.job.owners.end - a_.job.owners.begin, d = problem.d;
    const float* centre = as<const float>(problem.centre) + item_ * d;
    const double inverse_length = 1 / length_of(problem, item_);
    STEIN_UNROLL
    for (int e = 0; e < 2 * Form::kTotals; ++e) {
      totals_[e % 2][e / 2] = lane_sum(totals_[e % 2][e / 2], 2);
    }
    STEIN_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Index owner = group_ * kGroup + lane / 4 + 8 * row;
      if (owner >= owners) continue;
      double* out = as<double>(a_.job.scratch) +
                    (item_ * a_.plan.splits + split_) * a_.plan.copy_size + owner;
      const double* point = a_.owners.exact(item_).point(a_.job.owners.begin + owner);
      STEIN_UNROLL
      for (int e = 0; e < 2 * kWidth; ++e) {
        const Index k = (first_ + e / 2) * kColumns + lane % 4 * 2 + e % 2;
        if (k >= d) continue;
        const auto own = unit_coordinate<double, Form::Layout::kPreconditioned>(point, k, centre[k],
                                                                                inverse_length);
        float parts[Form::kVectors], vectors[Form::kVectors];
        STEIN_UNROLL
        for (int v = 0; v < Form::kVectors; ++v) parts[v] = sums(e / 2, v).value[2 * row + e % 2];
        Form::vectors(float(own.p), parts, totals_[row], vectors);
        STEIN_UNROLL
        for (int v = 0; v < Form::kVectors; ++v) add_to_own(out + (v * d + k) * owners, vectors[v]);
      }
      STEIN_UNROLL
      for (int i = 0; i < Form::Pull::kScalars; ++i) {
        if (first_ > 0 || lane % 4) continue;
        add_to_own(out + (Form::kVectors * d + i) * owners, Form::scalar(i, totals_[row]));
      }
    }
  }

  const ProductArguments<Form>& a_;
  Index item_, group_, split_, first_;
  int count_;
  Entries sums_[kWidth][Form::kVectors];
  float totals_[2][Form::kTotals];
};

}  // namespace stein::STEIN_TARGET
