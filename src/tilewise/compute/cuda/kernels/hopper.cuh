// Hopper's barriers, bulk tensor copies and warpgroup products. Shared addresses are 32-bit.
#pragma once
#include "types.cuh"

struct alignas(64) TensorMap { uint64 opaque[16]; };

DEVICE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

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

// Shows this thread's shared-memory writes to the copy engine.
DEVICE void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
DEVICE void pin(float (&sums)[64]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int N> DEVICE void pin(uint32 (&words)[N]) {
#pragma unroll
  for (uint32& word : words) asm volatile("" : "+r"(word)::"memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define ALL_SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
#define INSTRUCTION(TYPE) \
  " wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE " {" \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
#define PRODUCT(TYPE) \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0;" INSTRUCTION(TYPE) \
               "%64, %65, p, 1, 1, %66, %67; }" \
               : ALL_SUMS : "l"(a), "l"(b), "n"(int(TURN_A)), "n"(int(TURN_B)))

// Starts sums[64 × 128] += a[64 × 16] b[16 × 128] in a warpgroup. Thread t holds, in sums[4 j + i],
// row 16 (t / 32) + t % 32 / 4 + 8 (i / 2) and column 8 j + 2 (t % 4) + i % 2.
// TURN_A and TURN_B say that the lines of that matrix do not run along k.
template <class T, bool TURN_A, bool TURN_B>
DEVICE void multiply_add(float (&sums)[64], uint64 a, uint64 b) {
  if constexpr (is_same<T, bfloat16>) PRODUCT("bf16");
  else PRODUCT("f16");
}

// The same in bfloat16 with `a` in registers, where each warp holds 16 rows as it does for
// `tensor_multiply_halves`. Unless it `adds`, the old sums are dropped.
DEVICE void multiply_add(float (&sums)[64], const uint32 (&a)[4], uint64 b, bool adds) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %69, 0;" INSTRUCTION("bf16")
               "{%64, %65, %66, %67}, %68, p, 1, 1, 0; }"
               : ALL_SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(uint32(adds)));
}

#undef PRODUCT
#undef INSTRUCTION
#undef ALL_SUMS
#undef SUMS_16
#undef SUMS_4
