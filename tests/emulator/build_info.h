#define STEIN_WITH_CPU 0
#define STEIN_WITH_X86 0
#define STEIN_WITH_CUDA 1
#define STEIN_CUDA_BUILD "the emulator"
