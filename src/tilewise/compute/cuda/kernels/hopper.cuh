// Hopper's barriers, bulk tensor copies and warpgroup products. Shared addresses are 32-bit.
#pragma once
#include "contract_ptx.cuh"

struct alignas(64) TensorMap { uint64 opaque[16]; };

DEVICE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The compiler would otherwise work out a shared address anew, slowly, at every use.
template <class V> DEVICE V* settled(V* shared) {
  return static_cast<V*>(__cvta_shared_to_generic(uniform(pinned(shared_address(shared)))));
}

// A phase ends when all arrivals, and all the bytes that they announced, have come.
struct Barrier {
  uint64 state;

  DEVICE void reset(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once this thread's `copy_async`s so far have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  DEVICE void expect(uint32 bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  DEVICE void wait(uint32 parity) {
    uint32 ended;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
    } while (!ended);
  }
};

// A place in a ring of buffers, and the parity of the phase in which their barriers are.
struct Turn {
  uint32 stage = 0, parity = 0;
  DEVICE void advance(uint32 stages, uint32 by = 1) {
    stage += by;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }
};

// Orders this thread's use of shared memory before the copy engine's. Reads need that too: a
// barrier's arrival can overtake one that is queued behind stores, and so can the next copy.
DEVICE void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of a warp whose lanes all ask.
DEVICE bool is_elected() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Copies a multiple of 16 bytes between addresses that are such multiples too.
DEVICE void copy_bulk(void* to, const void* from, uint32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// The same from shared memory, which stays in use until `wait_for_bulk_stores`.
DEVICE void store_bulk(void* to, const void* from, uint32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

DEVICE void wait_for_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box of a rank-5 tensor that starts at the given coordinates; outside it reads zeros.
DEVICE void copy_box(uint32 to, const TensorMap& map, Barrier& done, int x0, int x1, int x2, int x3,
                     int x4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(shared_address(&done)), "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4)
      : "memory");
}

// A matrix in shared memory, as 128-byte swizzled lines. Groups of eight lines lie 1024 bytes
// apart; where lines run along m or n, the next 64 of those lie `panel_bytes` further on.
DEVICE uint64 matrix_descriptor(uint32 address, uint32 panel_bytes) {
  return uint64(address >> 4 & 0x3fff) | uint64(panel_bytes >> 4) << 16 | uint64(1024 >> 4) << 32 |
         1ull << 62;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of `sums` across a wait.
template <int N> DEVICE void pin(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int N> DEVICE void pin(uint32 (&words)[N]) {
#pragma unroll
  for (uint32& word : words) asm volatile("" : "+r"(word)::"memory");
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_64 SIXTEEN(0), SIXTEEN(16)
#define SUMS_128 SUMS_64, SIXTEEN(32), SIXTEEN(48)
#define SUMS_192 SUMS_128, SIXTEEN(64), SIXTEEN(80)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" \
  #t "8, %" #t "9, "
#define THIRTY TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define NINETY SIXTY TEN(6) TEN(7) TEN(8)
#define NAMES_64 THIRTY "%30, %31}, "
#define NAMES_128 SIXTY "%60, %61, %62, %63}, "
#define NAMES_192 NINETY "%90, %91, %92, %93, %94, %95}, "
#define INSTRUCTION(N, TYPE) \
  " wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N
#define PRODUCT(N, TYPE, OPERANDS) \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0;" INSTRUCTION(N, TYPE) OPERANDS "; }" \
               : SUMS_##N : "l"(a), "l"(b), "n"(int(TURN_A)), "n"(int(TURN_B)))
#define OF_WIDTH(N, OPERANDS) \
  if constexpr (2 * COUNT == N && is_same<T, bfloat16>) PRODUCT(N, "bf16", OPERANDS); \
  else if constexpr (2 * COUNT == N) PRODUCT(N, "f16", OPERANDS)

// Starts sums[64 × N] += a[64 × 16] b[16 × N] in a warpgroup, for N = 2 COUNT. Thread t holds, in
// sums[4 j + i], row 16 (t / 32) + t % 32 / 4 + 8 (i / 2) and column 8 j + 2 (t % 4) + i % 2.
// TURN_A and TURN_B say that the lines of that matrix do not run along k.
template <class T, bool TURN_A, bool TURN_B, int COUNT>
DEVICE void multiply_add(float (&sums)[COUNT], uint64 a, uint64 b) {
  static_assert(COUNT % 32 == 0 && COUNT <= 96);
  OF_WIDTH(64, "%32, %33, p, 1, 1, %34, %35");
  OF_WIDTH(128, "%64, %65, p, 1, 1, %66, %67");
  OF_WIDTH(192, "%96, %97, p, 1, 1, %98, %99");
}

// The same in bfloat16 with `a` in registers, where each warp holds 16 rows as it does for
// `tensor_multiply_halves`. Unless it `adds`, the old sums are dropped.
DEVICE void multiply_add(float (&sums)[64], const uint32 (&a)[4], uint64 b, bool adds) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %69, 0;" INSTRUCTION(128, "bf16")
               "{%64, %65, %66, %67}, %68, p, 1, 1, 0; }"
               : SUMS_128
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(uint32(adds)));
}
