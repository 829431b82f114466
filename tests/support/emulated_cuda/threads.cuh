// CUDA's threads as fibers. Blocks run one after another, and a thread runs until it has to wait.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define PORTABLE 1
#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct { unsigned x, y, z; } static threadIdx, blockIdx, blockDim, gridDim;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
alignas(1024) static char shared_memory[256 << 10];

static jmp_buf scheduler, fibers[1024];
static bool moved;
template <class Ready> static void wait_until(Ready ready) {
  while (!ready()) {
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
  }
  moved = true;
}

struct Meeting {
  unsigned arrived, round;
  void attend(unsigned count) {
    const unsigned own = round;
    moved = true;
    if (++arrived == count) arrived = 0, round++;
    wait_until([&] { return round != own; });
  }
};
static Meeting named_meetings[16], warp_meetings[32];
static void __syncthreads() { named_meetings[0].attend(blockDim.x); }
static void __threadfence_block() {}
static void __syncwarp() { warp_meetings[threadIdx.x / 32].attend(32); }

// What all lanes of the warp have passed.
template <class V> static const V* of_lanes(V own) {
  static V values[32][2][32];
  V* all = values[threadIdx.x / 32][warp_meetings[threadIdx.x / 32].round % 2];
  all[threadIdx.x % 32] = own;
  __syncwarp();
  return all;
}
static unsigned __shfl_sync(unsigned, unsigned x, int lane) { return of_lanes(x)[lane]; }
static unsigned __reduce_add_sync(unsigned, unsigned x) {
  const unsigned* all = of_lanes(x);
  for (int lane = x = 0; lane < 32; lane++) x += all[lane];
  return x;
}
static bool __any_sync(unsigned, bool x) { return memchr(of_lanes(x), true, 32); }

template <class A, class B> static auto min(A a, B b) { return a < b ? +a : +b; }
template <class A, class B> static auto max(A a, B b) { return a < b ? +b : +a; }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static int __double2loint(double x) { return __builtin_bit_cast(uint2, x).x; }
static int __double2hiint(double x) { return __builtin_bit_cast(uint2, x).y; }
static double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, uint2{low, high});
}
static unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
static void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
static unsigned __byte_perm(unsigned x, unsigned y, unsigned picks) {
  unsigned word = 0;
  const unsigned long long bytes = 1ull * y << 32 | x;
  for (int i = 0; i < 4; i++) word |= (bytes >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
  return word;
}

template <class V> static V parameter(char**& pointers) {
  V value;
  memcpy(&value, *pointers++, sizeof(V));
  return value;
}
template <class... V> static void call(void (*kernel)(V...), char** pointers) {
  struct InOrder {
    InOrder(void (*kernel)(V...), V... values) { kernel(values...); }
  } _{kernel, parameter<V>(pointers)...};
}

// Returns whether some block got stuck.
static int run_blocks(unsigned blocks, unsigned threads, int shared_bytes, void (*body)()) {
  static char stacks[1024][64 << 10];
  static bool ended[1024];
  static void (*thread_body)();
  static unsigned running;
  thread_body = body, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(shared_memory, 255, shared_bytes + 1024);
    running = threads;
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      static ucontext_t context;
      getcontext(&context);
      context.uc_stack = {stacks[threadIdx.x], 0, sizeof(stacks[0])};
      ended[threadIdx.x] = false;
      makecontext(&context, [] {
        thread_body();
        ended[threadIdx.x] = moved = true, running--;
        _longjmp(scheduler, 1);
      }, 0);
      if (!_setjmp(scheduler)) setcontext(&context);
    }
    while (running) {
      moved = false;
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
        if (!ended[threadIdx.x] && !_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
      }
      if (!moved) return 1;
    }
  }
  return 0;
}

#define LAUNCHER(kernel) \
  extern "C" int launch(int blocks, int threads, int shared_bytes, char** given) { \
    static char** pointers; \
    pointers = given; \
    return run_blocks(blocks, threads, shared_bytes, [] { call(kernel, pointers); }); \
  }
