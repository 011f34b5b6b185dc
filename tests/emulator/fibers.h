// A GPU's threads as fibers, scheduled to expose races: one warp runs as far ahead as it can,
// asynchronous copies land as late as they may, and unwritten shared memory reads as NaN.
#pragma once

#include <cstdint>
#include <functional>

namespace emulator {

// EMULATOR_REVERSED=1 runs blocks, warps and lanes in descending order.
void run_grid(std::int64_t blocks, int threads, int shared_bytes,
              const std::function<void()>& body);

// EMULATOR_SHARED_KB, by default an H100's 227.
int shared_memory_limit();

// As of the running grid's start.
struct Hardware {
  bool is_hopper;       // EMULATOR_HOPPER=1, or else the tensor cores of Turing to Ada
  int error_direction;  // EMULATOR_ERRORS: the special functions err up (1), down (-1) or both ways
};
const Hardware& hardware();

int thread_index();
std::int64_t block_index();
char* shared_memory();

void block_barrier();
void team_barrier(int id, int threads);

void copy_async(void* to, const void* from);
void commit_copies();
void wait_for_copies(int pending);

// Returns every lane's `mine` to the last lane to arrive, which must then call release_warp.
// The other lanes wait for that, and get null.
void* const* gather_warp(void* mine);
void release_warp();

// A warp-wide instruction: `act` runs once, on all 32 lanes' operands.
template <class Lane, class Act>
void with_warp(Lane& mine, Act act) {
  if (void* const* all = gather_warp(&mine)) {
    Lane* lanes[32];
    for (int i = 0; i < 32; ++i) lanes[i] = static_cast<Lane*>(all[i]);
    act(lanes);
    release_warp();
  }
}

}  // namespace emulator
