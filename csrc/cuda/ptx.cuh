// Every instruction and runtime call that only a GPU has, behind small wrappers.
// The tests swap this one header for an emulator, and run the rest of csrc/cuda unchanged.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/basics.h"

// A shared kernel keeps to the registers that let so many blocks share a multiprocessor.
#define STEIN_SHARED_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define STEIN_KERNEL(threads) STEIN_SHARED_KERNEL(threads, 1)
#define STEIN_OUT_OF_LINE __device__ __noinline__
#define STEIN_CONSTANT const __grid_constant__

namespace stein::STEIN_TARGET {

STEIN_KERNEL_INLINE int thread_index() { return threadIdx.x; }
STEIN_KERNEL_INLINE Index block_index() { return blockIdx.x; }

STEIN_KERNEL_INLINE char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

STEIN_KERNEL_INLINE void block_barrier() { __syncthreads(); }

// Waits for the `threads` threads that name barrier `id`. Barrier 0 is the block's.
STEIN_KERNEL_INLINE void team_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <class T>
STEIN_KERNEL_INLINE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

STEIN_KERNEL_INLINE bool any_lane(bool value) { return __any_sync(0xffffffff, value); }

// Of memory that this kernel does not write, so the load may move ahead of any store.
template <class T>
STEIN_KERNEL_INLINE T load_constant(const T* from) {
  return __ldg(from);
}

// An address made from an integer could be in any memory, which costs each load a look-up.
template <class T>
STEIN_KERNEL_INLINE T* in_global_memory(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

template <class Fragment>
STEIN_KERNEL_INLINE Fragment load_fragment(const void* from) {
  const uint4 bits = __ldg(static_cast<const uint4*>(from));
  return {{bits.x, bits.y, bits.z, bits.w}};
}

// Adds without waiting for the load. Only one thread uses each address, so the order is fixed.
STEIN_KERNEL_INLINE void add_to_own(double* address, double value) { atomicAdd(address, value); }

// Tells the compiler that all lanes hold this value, so that it can use the warp's scalar unit.
STEIN_KERNEL_INLINE int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

// If `wanted`, starts a copy of 16 bytes from global to shared memory.
STEIN_KERNEL_INLINE void copy_async(void* to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(to));
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          address),
      "l"(from), "r"(int(wanted))
      : "memory");
#else
  if (wanted) *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

STEIN_KERNEL_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's committed groups of copies but the latest kPending.
template <int kPending>
STEIN_KERNEL_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Two halves in a register, `first` in the low bits.
STEIN_KERNEL_INLINE std::uint32_t pack_halves(float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  return *reinterpret_cast<const std::uint32_t*>(&pair);
}

STEIN_KERNEL_INLINE float round_to_half(float value) {
  return __half2float(__float2half_rn(value));
}

STEIN_KERNEL_INLINE float unpack_half(std::uint32_t pair, int which) {
  const __half2 halves = *reinterpret_cast<const __half2*>(&pair);
  return which ? __high2float(halves) : __low2float(halves);
}

// c += a b for a warp: m16n8k16, half operands.
STEIN_KERNEL_INLINE void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                             std::uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  STEIN_UNROLL
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}

// c += a b for a warp: m16n8k4, double operands.
STEIN_KERNEL_INLINE void mma(double (&c)[4], const double (&a)[2], double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#elif __CUDA_ARCH__ >= 800
  STEIN_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[2 * half]), "+d"(c[2 * half + 1])
        : "d"(a[half]), "d"(b));
  }
#else
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int k = 0; k < 4; ++k) {
    STEIN_UNROLL
    for (int e = 0; e < 4; ++e) {
      c[e] += __shfl_sync(0xffffffff, a[e / 2], lane / 4 * 4 + k) *
              __shfl_sync(0xffffffff, b, (lane % 4 * 2 + e % 2) * 4 + k);
    }
  }
#endif
}

// The special-function unit, with denormals flushed to zero. Each is within about 2 ulp, but for
// the logarithm, whose error on (0.5, 2) is 2^-22 however small its value.
#define STEIN_APPROXIMATE(name, instruction)                            \
  STEIN_KERNEL_INLINE float name(float x) {                             \
    float result;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                                      \
  }
STEIN_APPROXIMATE(fast_exp2, "ex2")
STEIN_APPROXIMATE(fast_log2, "lg2")
STEIN_APPROXIMATE(fast_reciprocal, "rcp")
STEIN_APPROXIMATE(fast_rsqrt, "rsqrt")
STEIN_APPROXIMATE(fast_sqrt, "sqrt")
#undef STEIN_APPROXIMATE

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later, sound launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The most shared memory that a block may ask for.
inline int shared_memory_limit(const Context& context) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device));
  return bytes;
}

inline void fill_with_zeros(Address address, Index bytes, const Context& context) {
  check(cudaSetDevice(context.device));
  check(cudaMemsetAsync(as<void>(address), 0, bytes, as<CUstream_st>(context.stream)));
}

// Python makes the tensor's device current around every call, and restores the previous one.
template <class Arguments>
void launch(void (*kernel)(Arguments), Index blocks, int threads, int shared_bytes,
            const Context& context, const Arguments& arguments) {
  if (blocks > INT32_MAX) throw std::runtime_error("a CUDA launch has too many blocks");
  check(cudaSetDevice(context.device));
  // Past what every card grants, always the limit: another thread may be about to launch the same
  // kernel with more.
  if (shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_memory_limit(context)));
  }
  kernel<<<unsigned(blocks), threads, shared_bytes, as<CUstream_st>(context.stream)>>>(arguments);
  check(cudaGetLastError());
}

}  // namespace stein::STEIN_TARGET
