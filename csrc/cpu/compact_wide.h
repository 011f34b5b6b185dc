// A compact problem of few points in many dimensions. All its pairs' coefficients are held at once.
// Its features never are: a thread makes those of a slab of columns in its cache, once for the
// products and once more for the sums, which go straight to the result.
#pragma once

#include "cpu/compact_coefficients.h"
#include "cpu/compact_differences.h"
#include "cpu/compact_features.h"
#include "cpu/compact_metric.h"
#include "cpu/compact_results.h"

namespace stein::STEIN_TARGET {

template <class T>
class WideCompact {
  static constexpr Index kSide = kLanes<T>;

 public:
  static bool serves(const CompactJob& job) {
    return job.d >= 256 && job.n + job.m <= kMostWidePoints && job.d >= job.n + job.m;
  }

  WideCompact(const CompactJob& job, int threads, Arena& arena)
      : chunks_(chunks_for(job)),
        points_(job, chunks_, arena),
        threads_(threads),
        slab_(std::clamp<Index>(12288 / points_.padded / 64 * 64, 128, 512)),
        first_(points_.first_result / kSide),
        strips_(ceil_div(points_.vectors - first_, kBlockVectors)),
        height_(round_up(job.n, CompactPoints<T>::kPanel)),
        centres_(arena.take<T>(
            greater(threads * slab_, job.metric == Metric::dense ? job.d + kSide : 0))),
        untrusted_(arena.take<LaneBits>(points_.vectors * height_)),
        features_(
            Lines<T>::take(arena, recipe().features, points_.padded / kSide, slab_ + 1, threads)),
        sums_(Lines<T>::take(arena, recipe().sums, kBlockVectors, slab_ + 1, threads)),
        tiles_(Lines<T>::take(arena, recipe().tiles() + (chunks_ - 1) * recipe().products,
                              points_.vectors - first_, height_)) {
    tiles_.first_vector = first_;
  }

  void run(Phases& phases) const {
    const CompactJob& job = points_.job;
    const double pairs = double(job.n) * double(points_.end - points_.first_result);
    const double filling = 32.0 * points_.padded;  // for each column
    phases.require([&] {
      if (!points_.start(chunks_)) return false;
      if (job.metric == Metric::dense) find_centre(points_, {0, job.d}, centres_);
      return true;
    });
    if (job.metric == Metric::dense) precondition_points(points_, centres_, phases);

    // Where the columns alone make too few tasks, teams share out the strips, at no cost in bits.
    Index teams = lesser(strips_, ceil_div(threads_, chunks_));
    phases.run(
        chunks_ * teams, (pairs * recipe().products / 2 / teams + filling) * job.d / chunks_,
        [&](Index task, int thread) { multiply_chunk(task / teams, task % teams, teams, thread); });
    phases.require([&] { return judge_sample(points_, chunks_); });
    clear_untrusted_sums(points_, phases);
    const Index owners = points_.vectors - first_;
    phases.run(owners, (32.0 + 8 * chunks_) * pairs / owners,
               [&](Index task, int) { find_vector(points_.vectors - 1 - task); });
    phases.require([&] { return beats_the_tiles(points_, count_all_untrusted()); });
    phases.run(
        owners, 1 + (points_.findings->is_spread ? 8.0 * kSide * job.n * job.d : 0),
        [&](Index task, int) {
          if (points_.findings->is_spread)
            add_untrusted(points_, first_ + task, {0, job.n},
                          untrusted_ + (first_ + task) * height_);
        },
        true);
    phases.require([&] { return write_value(points_); });
    if (!recipe().sums) return;

    const Index slabs = round_up(ceil_div(job.d, slab_), 2);
    teams = lesser(strips_, ceil_div(threads_, slabs));
    phases.run(
        slabs * teams, (pairs * recipe().coefficients / teams + 2 * filling) * job.d / slabs,
        [&](Index task, int thread) {
          if (!gather_slab(part_of({0, job.d}, task / teams, slabs), task % teams, teams, thread))
            phases.fail();
        });
    if (job.metric == Metric::dense && recipe().sums > 1) add_preconditioned_part(points_, phases);
  }

 private:
  // Each has tiles of its own, so their number is bounded by the columns for each point.
  static Index chunks_for(const CompactJob& job) {
    Index chunks = 1;
    while (chunks < 32 && 2 * chunks * greater<Index>(job.n + job.m, 128) <= job.d) chunks *= 2;
    return chunks;
  }
  static Range part_of(Range columns, Index index, Index parts) {
    const Index vectors = ceil_div(columns.end - columns.begin, kSide);
    return {columns.begin + vectors * index / parts * kSide,
            lesser(columns.end, columns.begin + vectors * (index + 1) / parts * kSide)};
  }
  const Recipe& recipe() const { return points_.recipe; }
  Range strip(Index index) const {
    const Index first = first_ + index * kBlockVectors;
    return {first, lesser(first + kBlockVectors, points_.vectors)};
  }
  Lines<T> tiles_of(Index chunk) const {
    return chunk ? tiles_.moved(recipe().tiles() + (chunk - 1) * recipe().products, first_, 0)
                 : tiles_;
  }

  Lines<T> fill(Range columns, int thread, double* moments) const {
    const Lines<T> features = features_.moved(thread * recipe().features, 0, columns.begin);
    T* centre = centres_ + thread * slab_;
    if (points_.job.metric != Metric::dense) find_centre(points_, columns, centre);
    for (Index vector = 0; vector < points_.padded / kSide; ++vector) {
      fill_features(points_, vector, columns, centre, features, moments);
    }
    return features;
  }

  void multiply_chunk(Index chunk, Index team, Index teams, int thread) const {
    const Range all = part_of({0, points_.d}, chunk, chunks_);
    const Index slabs = ceil_div(all.end - all.begin, slab_);
    double* moments = points_.moments + chunk * kMoments * points_.padded;
    for (Index slab = 0; slab < slabs; ++slab) {
      const Range columns = part_of(all, slab, slabs);
      const Lines<T> features = fill(columns, thread, team ? nullptr : moments);
      for (Index index = team; index < strips_; index += teams) {
        multiply_pairs(recipe().products, features, columns, strip(index), {0, points_.job.n},
                       tiles_of(chunk), slab > 0);
      }
    }
  }

  void find_vector(Index vector) const {
    const Index n = points_.job.n, height = lesser(round_up(n, kSide), (vector + 1) * kSide);
    for (Index chunk = 1; chunk < chunks_; ++chunk) {
      for (int f = 0; f < recipe().products; ++f) {
        Vector<T>*to = tiles_.at(f, vector, 0), *from = tiles_of(chunk).at(f, vector, 0);
        for (Index j = 0; j < height; ++j) to[j] += from[j];
      }
    }
    for (Index first = 0; first < height; first += kPassSources) {
      const Range sources{first, lesser(first + kPassSources, n)};
      find_coefficients(points_, tiles_, vector, sources, untrusted_ + vector * height_ + first);
      if (!points_.job.at) mirror(recipe().coefficients, tiles_, vector, sources, tiles_);
    }
  }

  Index count_all_untrusted() const {
    Index count = 0;
    for (Index vector = first_; points_.findings->is_spread && vector < points_.vectors; ++vector)
      count += count_untrusted<T>(vector, {0, points_.job.n}, untrusted_ + vector * height_);
    return count;
  }

  bool gather_slab(Range columns, Index team, Index teams, int thread) const {
    const Lines<T> features = fill(columns, thread, nullptr);
    bool is_finite = true;
    for (Index index = team; index < strips_; index += teams) {
      const Range owners = strip(index);
      const Lines<T> sums = sums_.moved(thread * recipe().sums, owners.begin, columns.begin);
      std::fill_n(sums.data, recipe().sums * sums.layer_step, Vector<T>{});
      gather(points_, tiles_, owners, {0, points_.job.n}, features, columns, sums);
      for (Index vector = owners.begin; vector < owners.end; ++vector) {
        is_finite &= write_vectors(points_, vector, features, columns, sums);
      }
    }
    return is_finite;
  }

  Index chunks_;  // of the columns
  CompactPoints<T> points_;
  Index threads_, slab_;
  Index first_, strips_;  // the first vector of owners, and their strips
  Index height_;
  T* centres_;
  LaneBits* untrusted_;
  Lines<T> features_, sums_;  // each thread's
  Lines<T> tiles_;            // and after them, the products of each further chunk
};

}  // namespace stein::STEIN_TARGET
