// The instructions that have no C++ spelling, and what stands in for them in portable kernels.
#pragma once
#include "contract_terms.cuh"

// If `wanted`, starts to copy BYTES into shared memory, or to clear them; then `from` is not read.
template <int BYTES>
DEVICE void copy_async(void* to, const void* from, bool wanted, bool clear) {
#if PTX_ARCH >= 800
  if constexpr (BYTES >= 4) {
    const uint32 shared = uint32(__cvta_generic_to_shared(to));
    if constexpr (BYTES == 16) {
      asm volatile("{.reg .pred w, c; setp.ne.u32 w, %2, 0; setp.ne.u32 c, %3, 0;"
                   "@w cp.async.cg.shared.global.L2::128B [%0], [%1], 16, c;}"
                   ::"r"(shared), "l"(from), "r"(uint32(wanted)), "r"(uint32(clear)));
    } else {
      asm volatile("{.reg .pred w, c; setp.ne.u32 w, %2, 0; setp.ne.u32 c, %3, 0;"
                   "@w cp.async.ca.shared.global.L2::128B [%0], [%1], %4, c;}"
                   ::"r"(shared), "l"(from), "r"(uint32(wanted)), "r"(uint32(clear)), "n"(BYTES));
    }
    return;
  }
#endif
  using Bytes = Pack<uint8, BYTES>;
  if (wanted) *static_cast<Bytes*>(to) = clear ? Bytes{} : *static_cast<const Bytes*>(from);
}

DEVICE void close_copy_group() {
#if PTX_ARCH >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int STILL_OPEN> DEVICE void wait_for_copy_groups() {
#if PTX_ARCH >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_OPEN) : "memory");
#endif
}

// Moves registers between the groups of four warps in a block.
template <int COUNT, bool MORE> DEVICE void set_register_count() {
#if PTX_ARCH >= 900
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

// c += a b for 16 x 8 by 8 x 8. With g = lane / 4 and t = lane % 4, a lane holds
// a[g + 8 (i % 2)][t + 4 (i / 2)], b[t + 4 i][g] and c[g + 8 (i / 2)][2 t + i % 2].
DEVICE void tensor_multiply(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#if PTX_ARCH >= 900
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#elif PTX_ARCH >= 800
#pragma unroll
  for (int i = 0; i < 4; i++) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
                 : "d"(a[i]), "d"(b[i / 2]));
  }
#endif
}

// The same for 16 x 4 by 4 x 8.
DEVICE void tensor_multiply(double (&c)[4], const double (&a)[2], const double (&b)[1]) {
#if PTX_ARCH >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#elif PTX_ARCH >= 800
#pragma unroll
  for (int i = 0; i < 2; i++) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[2 * i]), "+d"(c[2 * i + 1])
        : "d"(a[i]), "d"(b[0]));
  }
#endif
}

#if PORTABLE

DEVICE void prefetch_into_l2(const void*) {}
DEVICE uint32 fresh_thread_index() { return threadIdx.x; }
DEVICE int uniform(int x) { return x; }
template <class V> DEVICE void store_streaming(V* to, V x) { *to = x; }

// No portable block has threads that only copy, so all of them meet.
template <int NAME, int COUNT> DEVICE void meet() { __syncthreads(); }

#else

DEVICE void prefetch_into_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// The thread's number, hidden from the compiler: what follows from it is then worked out where it
// is used, and not kept in registers that the accumulators need.
DEVICE uint32 fresh_thread_index() {
  uint32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// A value that the compiler must keep in a register, because it cannot work it out again.
DEVICE uint32 pinned(uint32 x) { return __shfl_sync(0xffffffff, x, threadIdx.x % 32); }

// An address whose sum the compiler would else take apart, and add up again at each use.
template <class V> DEVICE V* summed_once(V* address) {
  asm("" : "+l"(address));
  return address;
}

// A value that the compiler then knows to be the same throughout the warp.
DEVICE int uniform(int x) { return __shfl_sync(0xffffffff, x, 0); }

// A barrier for the block's first COUNT threads, which may reach it at different instructions.
template <int NAME, int COUNT> DEVICE void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(NAME), "n"(COUNT) : "memory");
}

// The same for a count that is known only at run time.
DEVICE void meet_some(uint32 count) { asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory"); }

// Starts to copy 16 aligned bytes to a shared address.
DEVICE void copy_16(uint32 to, uint64 from, bool wanted) {
  asm volatile("{.reg .pred w; setp.ne.u32 w, %2, 0;"
               "@w cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}"
               ::"r"(to), "l"(from), "r"(uint32(wanted)));
}

DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// c += a b for 16 x 16 by 16 x 8 in 16-bit floats. Each word holds two terms where a double of
// `tensor_multiply` holds one.
template <class Half, class Sum>
DEVICE void tensor_multiply_halves(Sum (&c)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
#define MULTIPLY(TYPE) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 " \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<Half, bfloat16>) MULTIPLY("bf16");
  else MULTIPLY("f16");
#undef MULTIPLY
}

// Two floats rounded to bfloat16, the first in the lower half.
DEVICE uint32 to_bfloat16_pair(float first, float second) {
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

template <class V>
using Word = Either<(sizeof(V) > 4), Either<sizeof(V) == 16, int4, int2>,
                    Either<sizeof(V) == 4, int, short>>;

// A store that the compiler cannot cut up.
template <class V> DEVICE void store_whole(V* to, V x) {
  Word<V> word;
  memcpy(&word, &x, sizeof(V));
  __stwb(reinterpret_cast<Word<V>*>(to), word);
}

// A store whose line is the first to leave the cache.
template <class V> DEVICE void store_streaming(V* to, V x) {
  if constexpr (sizeof(V) >= 2) {
    Word<V> word;
    memcpy(&word, &x, sizeof(V));
    __stcs(reinterpret_cast<decltype(word)*>(to), word);
  } else *to = x;
}

#endif
