// The RBM's score: both products and the tanh in one pass over blocks of points, whose hidden
// activations stay in cache. The points are broadcast straight from the caller's rows.
#pragma once

#include "cpu/microkernel.h"
#include "cpu/threads.h"

namespace stein::STEIN_TARGET {

constexpr Index kRbmBlock = 48;   // points whose activations are held at once
constexpr Index kRbmTask = 1536;  // points per task

// The weights of one RBM, times the coupling, in strips of whole vectors:
// [strip][depth][lane] for x B and for h B', then the padded biases.
template <class T>
struct PackedRbm {
  static constexpr Index kWidth = kBlockVectors * kLanes<T>;

  Index hidden, d;  // padded to vectors
  T *up, *down, *hidden_bias, *visible_bias;

  PackedRbm(const RbmJob& job, Index item)
      : hidden(round_up(job.hidden, kLanes<T>)), d(round_up(job.d, kLanes<T>)) {
    up = as<T>(job.scratch) + item * size(job);
    down = up + job.d * hidden;
    hidden_bias = down + job.hidden * d;
    visible_bias = hidden_bias + hidden;
  }

  static Index size(const RbmJob& job) {
    return (job.d + 1) * round_up(job.hidden, kLanes<T>) +
           (job.hidden + 1) * round_up(job.d, kLanes<T>);
  }

  // Strips are kBlockVectors wide, except that a last lone vector, which could not keep the
  // multipliers busy, shares with the strip before it.
  static Index strip_width(Index left) {
    return left == kWidth + kLanes<T> && kBlockVectors > 2 ? kWidth - kLanes<T>
                                                           : lesser(left, kWidth);
  }

  void fill(const RbmJob& job, Index item) const {
    const T* weight = as<const T>(job.weight) + item * job.d * job.hidden;
    const auto pack = [&](T* to, Index columns, Index column_step, Index depth, Index depth_step) {
      const Index padded = round_up(columns, kLanes<T>);
      for (Index first = 0, width; first < padded; first += width) {
        width = strip_width(padded - first);
        for (Index k = 0; k < depth; ++k) {
          for (Index j = first; j < first + width; ++j) {
            *to++ = j < columns ? T(job.coupling * weight[j * column_step + k * depth_step]) : T(0);
          }
        }
      }
    };
    pack(up, job.hidden, 1, job.d, job.hidden);
    pack(down, job.d, job.hidden, job.hidden, 1);
    std::memset(hidden_bias, 0, (hidden + d) * sizeof(T));
    std::memcpy(hidden_bias, as<const T>(job.hidden_bias) + item * job.hidden,
                job.hidden * sizeof(T));
    std::memcpy(visible_bias, as<const T>(job.visible_bias) + item * job.d, job.d * sizeof(T));
  }
};

// out[i] = bias + rows[i] weights, for `count` rows and one strip.
template <int N, class T>
__attribute__((noinline)) void affine_strip(const T* rows, Index row_step, Index count, Index depth,
                                            const T* weights, const T* bias, T* out,
                                            Index out_step) {
  using V = Pack<T, N>;
  const Index piece = piece_of(depth);
  for (Index k = 0; k < depth; k += piece) {
    for_each_row_block(count, [&](Index first, auto block) {
      V sums[block.value];
      multiply(rows + first * row_step + k, row_step, 1, weights + k * V::kSize, V::kSize,
               lesser(piece, depth - k), sums);
      STEIN_UNROLL
      for (int r = 0; r < block.value; ++r) {
        T* to = out + (first + r) * out_step;
        (V::load(k ? to : bias) + sums[r]).store(to);
      }
    });
  }
}

// The same for all `columns`, which are padded, as are the rows of `out`.
template <class T>
void affine(const T* rows, Index row_step, Index count, Index depth, const T* weights,
            const T* bias, Index columns, T* out) {
  for (Index first = 0, width; first < columns; first += width) {
    width = PackedRbm<T>::strip_width(columns - first);
    const auto strip = width == kLanes<T>       ? affine_strip<1, T>
                       : width == 2 * kLanes<T> ? affine_strip<2, T>
                                                : affine_strip<kBlockVectors, T>;
    strip(rows, row_step, count, depth, weights + first * depth, bias + first, out + first,
          columns);
  }
}

template <class T>
Index rbm_thread_values(const RbmJob& job) {
  return kRbmBlock * (round_up(job.hidden, kLanes<T>) + round_up(job.d, kLanes<T>));
}

template <class T>
STEIN_FLATTEN void rbm_block(const RbmJob& job, const PackedRbm<T>& rbm, const T* x, Index count,
                             T* scratch, T* out) {
  using Wide = Pack<T, 4>;
  using One = Pack<T, 1>;
  static_assert(kRbmBlock % 4 == 0);
  T *activations = scratch, *pull = scratch + kRbmBlock * rbm.hidden;
  const Index d = job.d;
  affine(x, d, count, d, rbm.up, rbm.hidden_bias, rbm.hidden, activations);
  for (Index i = 0; i < count * rbm.hidden; i += Wide::kSize) {
    Math<Wide>::tanh(Wide::load(activations + i)).store(activations + i);
  }
  affine(activations, rbm.hidden, count, job.hidden, rbm.down, rbm.visible_bias, rbm.d, pull);
  // A row's last vector spills into the next rows, which are written after it.
  Index i = 0;
  for (; i * d + rbm.d <= count * d; ++i) {
    for (Index k = 0; k < d; k += One::kSize) {
      (One::load(pull + i * rbm.d + k) - One::load(x + i * d + k)).store(out + i * d + k);
    }
  }
  for (; i < count; ++i) {
    for (Index k = 0; k < d; ++k) out[i * d + k] = pull[i * rbm.d + k] - x[i * d + k];
  }
}

template <class T>
void rbm_score(const RbmJob& job, const Context& context) {
  for_each_task(job.batch, context,
                [&](Index item, int) { PackedRbm<T>(job, item).fill(job, item); });
  T* scratch = as<T>(job.scratch) + job.batch * PackedRbm<T>::size(job);
  const Index shared_out = round_up(ceil_div(job.n * job.batch, 4 * context.threads), kRbmBlock);
  const Index per_task = lesser(kRbmTask, shared_out), tasks = ceil_div(job.n, per_task);
  for_each_task(job.batch * tasks, context, [&](Index task, int thread) {
    const Index item = task / tasks, begin = task % tasks * per_task;
    const Index end = lesser(job.n, begin + per_task);
    const PackedRbm<T> rbm(job, item);
    for (Index first = begin; first < end; first += kRbmBlock) {
      rbm_block(job, rbm, as<const T>(job.x) + item * job.x_step + first * job.d,
                lesser(kRbmBlock, end - first), scratch + thread * rbm_thread_values<T>(job),
                as<T>(job.out) + item * job.out_step + first * job.d);
    }
  });
}

}  // namespace stein::STEIN_TARGET
