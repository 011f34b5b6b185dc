// A compact problem of many points. Their features and sums are held whole, and a step takes two
// blocks of points.
#pragma once

#include <thread>

#include "cpu/compact_coefficients.h"
#include "cpu/compact_differences.h"
#include "cpu/compact_features.h"
#include "cpu/compact_metric.h"
#include "cpu/compact_results.h"

namespace stein::STEIN_TARGET {

template <class T>
class TallCompact {
  static constexpr Index kSide = kLanes<T>;

 public:
  TallCompact(const CompactJob& job, int threads, Arena& arena)
      : points_(job, 1, arena),
        columns_{0, job.d},
        block_(block_for(points_)),
        blocks_(ceil_div(points_.end, block_)),
        centre_(arena.take<T>(job.d + kSide)),
        rounds_(arena.take<Round>(blocks_)),
        features_(Lines<T>::take(arena, recipe().features, points_.padded / kSide, job.d + 1)),
        sums_(Lines<T>::take(arena, recipe().sums, points_.vectors, job.d + 1)),
        strips_(Lines<T>::take(arena, recipe().tiles(), kBlockVectors, block_, threads)),
        squares_(Lines<T>::take(arena, recipe().tiles(), recipe().sums ? block_ / kSide : 0, block_,
                                threads)) {}

  void run(Phases& phases) const {
    const CompactJob& job = points_.job;
    phases.require([&] {
      if (!points_.start(1)) return false;
      find_centre(points_, columns_, centre_);
      std::fill_n(rounds_, blocks_, Round{});
      return true;
    });
    if (job.metric == Metric::dense) precondition_points(points_, centre_, phases);
    const auto for_each_vector = [&](Index begin, Index end, auto visit) {
      const Index size = ceil_div(256, job.d + 8);
      phases.run(ceil_div(end - begin, size), 32.0 * size * kSide * (job.d + 4),
                 [&](Index task, int) {
                   for (Index i = 0; i < size && begin + task * size + i < end; ++i)
                     visit(begin + task * size + i);
                 });
    };
    for_each_vector(0, points_.padded / kSide, [&](Index vector) {
      fill_features(points_, vector, columns_, centre_, features_, points_.moments);
      for (int sum = 0; vector < points_.vectors && sum < recipe().sums; ++sum) {
        std::fill_n(sums_.at(sum, vector, 0), job.d + 1, Vector<T>{});
      }
    });
    phases.require([&] { return judge_sample(points_, 1); });
    estimate_untrusted(phases);
    phases.require([&] { return beats_the_tiles(points_, points_.findings->untrusted); });
    clear_untrusted_sums(points_, phases);

    const double pair_work = (recipe().products + 2.0 * recipe().coefficients) * job.d + 32;
    if (recipe().sums) {
      phases.run(blocks_ * (blocks_ / 2 + 1), pair_work * block_ * lesser(block_, points_.end),
                 [&](Index index, int thread) { take_step(index, thread); });
    } else {
      const Index strips = ceil_div(points_.vectors, kBlockVectors);
      phases.run(
          strips, pair_work * kBlockVectors * kSide * points_.end / 2, [&](Index task, int thread) {
            const Range strip = strip_at((strips - 1 - task) * kBlockVectors, points_.vectors);
            for (Index first = 0; first < lesser(job.n, strip.end * kSide); first += block_) {
              find_strip(strip, {first, lesser(first + block_, job.n)},
                         strips_.moved(thread * recipe().tiles(), strip.begin, first));
            }
          });
    }

    phases.require([&] { return write_value(points_); });
    if (!recipe().sums) return;
    for_each_vector(points_.first_result / kSide, points_.vectors, [&](Index vector) {
      if (!write_vectors(points_, vector, features_, columns_, sums_)) phases.fail();
    });
    if (job.metric == Metric::dense && recipe().sums > 1) add_preconditioned_part(points_, phases);
  }

 private:
  struct alignas(64) Round {
    Index next;
  };

  // Small blocks give the threads steps enough, and large ones save trips to memory.
  static Index block_for(const CompactPoints<T>& points) {
    if (!points.recipe.sums) return kPassSources;
    return points.end <= 384 ? 48 : points.end <= 3072 || points.d > 4096 ? 96 : kPassSources;
  }
  static Range strip_at(Index vector, Index end) {
    return {vector, lesser(vector + kBlockVectors, end)};
  }
  const Recipe& recipe() const { return points_.recipe; }

  // From some cells of a vector of owners and a block of sources. The golden ratio scatters them.
  void estimate_untrusted(Phases& phases) const {
    const Index n = points_.job.n, first = points_.first_result / kSide;
    const Index owners = points_.vectors - first, blocks = ceil_div(n, block_);
    const bool is_in_doubt =
        points_.findings->is_spread && !beats_the_tiles(points_, points_.pairs());
    const Index cells = is_in_doubt ? lesser<Index>(4 + owners * blocks / 16, 512) : 0;
    const auto look = [&](Index cell, int) {
      const Index vector = first + Index(std::fmod(0.5 + 0.6180339887 * cell, 1.0) * owners);
      const Index begin = cell * blocks / cells * block_;
      const Range sources{begin, lesser(begin + block_, n)};
      if (begin >= vector * kSide) return;
      const Lines<T> tile = strips_.moved(0, vector, begin);
      LaneBits untrusted[kPassSources];
      multiply_pairs(recipe().products, features_, columns_, {vector, vector + 1}, sources, tile,
                     false);
      find_coefficients(points_, tile, vector, sources, untrusted);
      points_.totals[vector] = 0;
      points_.findings->untrusted +=
          double(count_untrusted<T>(vector, sources, untrusted)) * owners * blocks / cells;
    };
    phases.run(cells, (recipe().products * points_.d + 64.0) * kSide * block_, look, true);
  }

  void find_strip(Range strip, Range sources, const Lines<T>& tile) const {
    multiply_pairs(recipe().products, features_, columns_, strip, sources, tile, false);
    for (Index vector = strip.begin; vector < strip.end; ++vector) {
      LaneBits untrusted[kPassSources];
      find_coefficients(points_, tile, vector, sources, untrusted);
      if (points_.findings->is_spread) add_untrusted(points_, vector, sources, untrusted);
    }
  }

  // In round k, block i meets block k - i, so each has one step in a round. A step waits for both
  // its blocks to reach its round, and their sums get their terms in one order whatever the
  // threads.
  void take_step(Index index, int thread) const {
    const Index round = index / (blocks_ / 2 + 1), gap = index % (blocks_ / 2 + 1);
    if (2 * gap + round % 2 > blocks_) return;
    const Index one = ((round + 1) / 2 + gap) % blocks_, other = (round - one + blocks_) % blocks_;
    for (Index block : {one, other}) {
      while (__atomic_load_n(&rounds_[block].next, __ATOMIC_ACQUIRE) < round)
        std::this_thread::yield();
    }
    meet(greater(one, other) * block_, lesser(one, other) * block_, thread);
    for (Index block : {one, other}) {
      __atomic_store_n(&rounds_[block].next, round + 1, __ATOMIC_RELEASE);
      if (one == other) break;
    }
  }

  void meet(Index first_owner, Index first_source, int thread) const {
    const CompactJob& job = points_.job;
    const Range owners{greater(first_owner, points_.first_result),
                       lesser(first_owner + block_, points_.end)};
    const Range sources{first_source, lesser(first_source + block_, job.n)};
    if (sources.begin >= sources.end) return;
    const Index layers = thread * recipe().tiles(), end = ceil_div(owners.end, kSide);
    const Lines<T> square = squares_.moved(layers, first_source / kSide, first_owner);
    const bool is_square = first_owner == first_source && !job.at;
    for (Index first = owners.begin / kSide; first < end; first += kBlockVectors) {
      const Range strip = strip_at(first, end);
      const Lines<T> tile = is_square ? square : strips_.moved(layers, first, first_source);
      find_strip(strip, sources, tile);
      for (Index vector = strip.begin; !job.at && vector < strip.end; ++vector) {
        mirror(recipe().coefficients, tile, vector, sources, square);
      }
      if (!is_square) gather(points_, tile, strip, sources, features_, columns_, sums_);
    }
    const Index last = job.at ? 0 : ceil_div(sources.end, kSide);
    for (Index first = sources.begin / kSide; first < last; first += kBlockVectors) {
      gather(points_, square, strip_at(first, last), owners, features_, columns_, sums_);
    }
  }

  CompactPoints<T> points_;
  Range columns_;
  Index block_, blocks_;
  T* centre_;
  Round* rounds_;  // [block]
  Lines<T> features_, sums_;
  Lines<T> strips_, squares_;  // each thread's tiles
};

}  // namespace stein::STEIN_TARGET
