// The boundary between Python and the kernels: plain structs of addresses and sizes.
// Torch owns all memory, and stein_ext/_backends/native.py has checked every shape.
#pragma once

#include <cstdint>

namespace stein {

using Index = std::int64_t;
using Address = std::uintptr_t;

// Each profile's name, and its object in common/profiles.h, which may use `beta`.
#define STEIN_PROFILES(ENTRY)      \
  ENTRY(rbf, Rbf{})                \
  ENTRY(imq_half, ImqHalf{{-0.5}}) \
  ENTRY(imq, Imq{beta})            \
  ENTRY(matern52, Matern52{})

#define STEIN_ENUMERATOR(name, ...) name,
enum class Profile { STEIN_PROFILES(STEIN_ENUMERATOR) };
#undef STEIN_ENUMERATOR

enum class Metric { identity, diagonal, dense };

// A tile pairs owners, each of which collects its own result, with the sources summed over.
enum class Side { owners, sources };

// What becomes of the tiles. T is the working precision; sums are added to `out`.
enum class Consumer {
  row_sums,     // operand: T (batch, sources) or null       out: double (batch, owners)
  block_sums,   // operand: T (batch, n) or null             out: double (batch, blocks, blocks)
  matvec,       // operand: T (batch, sources, stride)       out: double (batch, owners, stride)
  gram,         //                                           out: T (batch, sources, owners)
  terms,        //                                           out: T (batch, 5, sources, owners)
  sign_forms,   // operand: uint32 (words, stride), 1 is -1  out: double (batch, stride)
  count_forms,  // operand: int8 (words, stride, kWordRows)  out: double (batch, stride)
  // common/pullback.h lists the rows of these two. With features, they take the product form.
  witness,   // operand: as PullOptions says             out: double (batch, d, owners)
  pullback,  // operand: as PullOptions says             out: double (batch, rows, owners)
  // It uses no features. `sources` are the steps to take, from 1. `out` is the objective, padded
  // with infinities.
  thinning  // operand: Index (batch, columns), filled   out: double (batch, stride)
};

// Bootstrap multipliers are stored by words of this many consecutive rows.
constexpr int kWordRows = 32;

// A multiple of every engine's tile, so that tiles do not depend on how the work is cut.
constexpr Index kOwnerAlignment = 768;
constexpr Index kSourceAlignment = 64;

struct Points {
  Index n;
  Address x;          // T (batch, n, d)
  Address score;      // T (batch, n, d)
  Address diagonal;   // double (batch, n) or null: receives u(x, x)
  Address workspace;  // Backend::workspace_bytes, filled by Backend::prepare
};

// The kernel is gain * profile(r), r = (x - y)' precision (x - y) / (stretch * bandwidth)^2.
struct Problem {
  Index batch;
  Index d;
  bool is_double;
  bool with_features;  // or else the workspace is the exact copy alone
  bool any_profile;    // RBF too takes the layout of the others, which alone gives h du/dh
  bool is_base;        // k in place of u: for row_sums and matvec, without a metric
  Profile profile;
  double beta;
  double gain;
  double stretch;
  Address bandwidth;  // double (batch)
  Address centre;     // T (batch, d), filled by preparing the first owners
  Metric metric;
  Address precision;  // double (d) or (d, d), with trace d
  Address whitener;   // the same shape: whitener' whitener = precision
  Points owners;
  Points sources;
};

struct Range {
  Index begin;
  Index end;
};

// u is the inner product of the functions s k(x, .) + grad k(x, .) of its two points. Without one
// of the two gradients, it is a product with the witness.
struct PullOptions {
  bool dense;  // the weights are T (batch, sources, owners), not T (batch, sources) or null
  bool off_diagonal;
  bool owner_gradient;
  bool source_gradient;
};

// Consecutive points of a square problem. No block is empty.
struct Blocks {
  Index count;
  Address ends;           // Index (count), of which the last is n
  Range owners, sources;  // the blocks that the job's owners and sources lie in
};

struct Job {
  Consumer consumer;
  bool triangle;  // only the pairs whose owner - source is among the lags, which begin at 1 or more
  Range lags;     // without a triangle, they must end past the last owner
  PullOptions pull;
  Range owners;
  Range sources;
  Index columns;  // of the operand, at most `stride`
  Index stride;
  Address operand;
  Address out;
  Address scratch;  // Backend::scratch_bytes
  // Null, or (batch, n) with n padded to kOwnerAlignment: u is multiplied by its two points'
  // entries. Only the forms, which take it as T, and thinning, which takes it as double, read it.
  Address factor;
  Blocks blocks;
};

// out = b - x + coupling * tanh(coupling * x B + c) B'. A step of 0 shares an array in the batch.
struct RbmJob {
  Index batch;
  Index n;
  Index d;
  Index hidden;
  bool is_double;
  double coupling;
  Address x;  // T (n, d), every x_step elements
  Index x_step;
  Address weight;        // T (batch, d, hidden)
  Address visible_bias;  // T (batch, d)
  Address hidden_bias;   // T (batch, hidden)
  Address out;           // T (n, d), every out_step elements
  Index out_step;
  Address scratch;  // Backend::rbm_scratch_bytes
};

// A task sums so many rows, and the tasks' sums are added in order.
constexpr Index kFourierRows = 2048;
constexpr int kFrequencyAlignment = 48;

// Adds the sums of values[i] cos(2 pi f'x[i]) to `out`, and then those with sines.
struct FourierJob {
  Index n;
  Index d;
  Index columns;
  Index count;  // of the frequencies f: a multiple of kFrequencyAlignment
  bool is_double;
  Address x;            // T (n, d)
  Address values;       // T (n, columns)
  Address frequencies;  // T (d, count)
  Address out;          // double (2, columns, count)
  Address scratch;      // as much again, for each kFourierRows
};

constexpr int kDistancePadding = 32;

struct DistanceJob {
  Index batch;
  Index n;
  Index d;
  bool is_double;
  Address columns;  // double (batch, d, n), then kDistancePadding more
  Address out;      // T (batch, n (n - 1) / 2): the squared distances
};

// Backend::sift returns how many values lie in [low, high].
struct SiftJob {
  Index count;
  bool is_double;
  double low, high;  // rounded to T
  Address values;    // T (count)
  Address places;    // Index (count): first come the places of those in the bracket, in order
  Address below;     // Index: how many lie below it
};

struct Strided {
  Address data;  // double
  Index item_step, row_step, column_step;
};

// out = a b. Each entry is summed in one order, whatever its row and the number of threads.
struct ProductJob {
  Index batch;
  Index n;
  Index depth;
  Index m;
  Strided a;    // (batch, n, depth)
  Strided b;    // (batch, depth, m)
  Strided out;  // (batch, n, m), with a column_step of 1
};

// The last three are for a CPU. `scores` is the gradient in those alone.
enum class Goal { value, gradient, witness, distances, scores, gram, matvec };
enum class Statistic { u, v, root };

// The most rows, or else columns, of the matrix of the goals gram and matvec.
constexpr Index kFewRows = 32;
// The most points that a CPU takes by slabs of their columns.
constexpr Index kMostWidePoints = 1536;

// A problem from its inputs to its result.
struct CompactJob {
  Goal goal;
  Statistic statistic;  // u also leaves a point's own term out of the witness
  Index n;
  Index d;
  bool is_double;
  Profile profile;
  double beta;
  double gain;
  double length;    // stretch * bandwidth
  double upstream;  // of the gradient
  Address x;        // T (n, d)
  Address score;    // T (n, d)
  Address at;       // T (m, d): the witness's points, or null for `x`; or the matrix's columns
  Index m;
  Address weights;  // on a CPU, double (n) or null. The witness takes them only with `at`
  Address value;    // on a CPU, T (1) or null: the gradient's pass leaves the statistic here
  // T, for each goal: (1); (2, n, d), in the points and the scores; that of its points; the squares
  // of the distances over j < i, in the order of j; (n, d); (n, m); or (n, columns).
  Address out;
  Address scratch;  // Backend::compact_bytes, kept from one call to the next

  // For a CPU. The matrix's metric is not dense, and the distances have none.
  Metric metric;
  Address precision, whitener;  // as in Problem
  Address at_score;             // T (m, d)
  Address operand;              // T (m, columns)
  Index columns;

  // The rest is for a GPU, whose arrays lead with a batch, and whose host reads none of them. The
  // scratch memory's first T is left a NaN if a result is not finite, and else 0.
  Index batch;
  Address bandwidths;  // double (batch) or null: each multiplies `length`
  Address upstreams;   // T (batch), in place of `upstream`
};

// Backend::compact returns how many of so many steps it has taken, or else one of the other two.
constexpr Index kCompactSteps = 1000, kDone = -1, kDeclined = -2;

// Where to run: `threads` on the CPU; `device` and `stream` on a GPU.
struct Context {
  int threads;
  Address parallel;       // GOMP_parallel and omp_get_thread_num in torch's OpenMP runtime;
  Address thread_number;  // one thread needs neither
  int device;
  Address stream;
};

struct Backend {
  const char* name;
  Index (*workspace_bytes)(const Problem&, Side);
  void (*prepare)(const Problem&, Side, Range, const Context&);
  Index (*scratch_bytes)(const Problem&, const Job&, const Context&);
  void (*run)(const Problem&, const Job&, const Context&);
  Index (*rbm_scratch_bytes)(const RbmJob&, const Context&);
  void (*rbm_score)(const RbmJob&, const Context&);
  void (*fourier_sums)(const FourierJob&, const Context&);
  void (*distances)(const DistanceJob&, const Context&);  // null on a GPU
  Index (*sift)(const SiftJob&);                          // null on a GPU
  void (*product)(const ProductJob&, const Context&);     // null on a GPU
  Index (*compact_bytes)(const CompactJob&, const Context&);
  // Works for some tens of milliseconds. `step` is 0, and then what it last returned.
  Index (*compact)(const CompactJob&, Index step, const Context&);
  bool sides_share_workspace;
};

}  // namespace stein
