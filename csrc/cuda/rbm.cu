// The RBM's score: both products and the tanh in one pass, on multiply-add tiles. The work is
// close to memory-bound at the sizes in use, so splitting operands for the tensor cores gains
// nothing. The hidden activations never leave shared memory.
#include "cuda/entry_points.h"
#include "cuda/math.cuh"

namespace stein::STEIN_TARGET {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 64;  // hidden units, then coordinates, per pass
constexpr int kDepth = 16;  // of one staged step of a product
constexpr int kPatch = 4;   // a thread's columns; it has as many rows as fill 32 bytes
constexpr int kPad = 4;     // keeps transposing stores off one bank, and rows aligned

template <class T>
constexpr int kPatchRows = 32 / sizeof(T);
template <class T>
constexpr int kPoints = kThreads / (kWidth / kPatch) * kPatchRows<T>;

template <class T>
struct alignas(16) Staging {
  T points[kDepth][kPoints<T> + kPad];
  T weights[kDepth][kWidth + kPad];
  T activations[kWidth][kPoints<T> + kPad];
};

// to[k][i] = from[k * k_step + i * i_step] inside the limits, else 0. Threads run along whichever
// index is contiguous.
template <int kCount, bool kAlongDepth, class T>
STEIN_KERNEL_INLINE void stage(T (*to)[kCount + kPad], const T* from, Index line, Index depth,
                               Index count) {
  STEIN_UNROLL
  for (int pass = 0; pass < kDepth * kCount / kThreads; ++pass) {
    const int e = pass * kThreads + thread_index();
    const int k = kAlongDepth ? e % kDepth : e / kCount, i = kAlongDepth ? e / kDepth : e % kCount;
    to[k][i] = k < depth && i < count ? from[kAlongDepth ? i * line + k : k * line + i] : T(0);
  }
}

// Each step is summed apart, so that the rounding error grows slowly with the depth.
template <class T>
STEIN_KERNEL_INLINE void multiply(const T (*left)[kPoints<T> + kPad],
                                  const T (*right)[kWidth + kPad], int row, int column,
                                  T (&sums)[kPatchRows<T>][kPatch]) {
  T step[kPatchRows<T>][kPatch] = {};
  STEIN_UNROLL
  for (int k = 0; k < kDepth; ++k) {
    STEIN_UNROLL
    for (int e = 0; e < kPatchRows<T> * kPatch; ++e) {
      step[e / kPatch][e % kPatch] += left[k][row + e / kPatch] * right[k][column + e % kPatch];
    }
  }
  STEIN_UNROLL
  for (int e = 0; e < kPatchRows<T> * kPatch; ++e) {
    sums[e / kPatch][e % kPatch] += step[e / kPatch][e % kPatch];
  }
}

template <class T>
STEIN_KERNEL(kThreads)
void rbm_kernel(STEIN_CONSTANT RbmJob job) {
  constexpr int kRows = kPatchRows<T>;
  auto& shared = *reinterpret_cast<Staging<T>*>(shared_memory());
  const Index blocks = ceil_div(job.n, kPoints<T>), item = block_index() / blocks;
  const Index first = block_index() % blocks * kPoints<T>, points = job.n - first, d = job.d;
  const T* x = as<const T>(job.x) + item * job.x_step + first * d;
  const T* weight = as<const T>(job.weight) + item * d * job.hidden;
  const T* visible_bias = as<const T>(job.visible_bias) + item * d;
  const T* hidden_bias = as<const T>(job.hidden_bias) + item * job.hidden;
  T* out = as<T>(job.out) + item * job.out_step + first * d;
  const T coupling = T(job.coupling);
  const int row = thread_index() / (kWidth / kPatch) * kRows;
  const int column = thread_index() % (kWidth / kPatch) * kPatch;

  for (Index unit = 0; unit < job.hidden; unit += kWidth) {
    const Index units = lesser<Index>(job.hidden - unit, kWidth);
    T inputs[kRows][kPatch] = {};
    for (Index k = 0; k < d; k += kDepth) {
      block_barrier();
      stage<kPoints<T>, true>(shared.points, x + k, d, d - k, points);
      stage<kWidth, false>(shared.weights, weight + k * job.hidden + unit, job.hidden, d - k,
                           units);
      block_barrier();
      multiply<T>(shared.points, shared.weights, row, column, inputs);
    }
    STEIN_UNROLL
    for (int j = 0; j < kPatch; ++j) {
      const T bias = column + j < units ? hidden_bias[unit + column + j] : T(0);
      STEIN_UNROLL
      for (int i = 0; i < kRows; ++i) {
        shared.activations[column + j][row + i] = Math<T>::tanh(coupling * inputs[i][j] + bias);
      }
    }
    for (Index coordinate = 0; coordinate < d; coordinate += kWidth) {
      T pull[kRows][kPatch] = {};
      for (int k = 0; k < units; k += kDepth) {
        block_barrier();
        stage<kWidth, true>(shared.weights, weight + coordinate * job.hidden + unit + k, job.hidden,
                            units - k, d - coordinate);
        block_barrier();
        multiply<T>(shared.activations + k, shared.weights, row, column, pull);
      }
      STEIN_UNROLL
      for (int e = 0; e < kRows * kPatch; ++e) {
        const Index i = row + e / kPatch, k = coordinate + column + e % kPatch;
        if (i >= points || k >= d) continue;
        const T before = unit == 0 ? visible_bias[k] - x[i * d + k] : out[i * d + k];
        out[i * d + k] = before + coupling * pull[e / kPatch][e % kPatch];
      }
    }
  }
}

}  // namespace

void rbm_score(const RbmJob& job, const Context& context) {
  with_precision(job.is_double, [&](auto real) {
    using T = decltype(real);
    launch(rbm_kernel<T>, job.batch * ceil_div(job.n, kPoints<T>), kThreads, sizeof(Staging<T>),
           context, job);
  });
}

}  // namespace stein::STEIN_TARGET
