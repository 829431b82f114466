// What the header of this name does, in plain C++. Copies and products end at once.
#pragma once
#include "contract_ptx.cuh"

inline uint32 shared_address(const void* at) { return (const char*)at - shared_memory; }

template <class V> V* settled(V* shared) { return shared; }

struct Barrier {
  int arrivals, missing, bytes, phase;

  void settle() {
    moved = true;
    if (!missing && !bytes) missing = arrivals, phase ^= 1;
  }
  void reset(int count) { *this = {count, count}; }
  void arrive() { missing--, settle(); }
  void arrive_after_copies() { arrive(); }
  void expect(int count) { bytes += count; }
  void arrive_expecting(int count) { bytes += count, arrive(); }
  void wait(uint32 parity) { wait_until([&] { return phase != parity; }); }
};

struct Turn {
  uint32 stage = 0, parity = 0;
  void advance(uint32 stages, uint32 by = 1) {
    stage += by;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }
};

inline void copy_bulk(void* to, const void* from, uint32 bytes, Barrier& done) {
  if ((uint64(to) | uint64(from) | bytes) % 16) __builtin_trap();
  memcpy(to, from, bytes);
  done.bytes -= bytes, done.settle();
}

inline void store_bulk(void* to, const void* from, uint32 bytes) {
  if ((uint64(to) | uint64(from) | bytes) % 16) __builtin_trap();
  memcpy(to, from, bytes);
}

inline bool is_elected() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline void wait_for_bulk_stores() {}
inline void fence_for_copies() {}
inline void begin_products() {}
inline void commit_products() {}
template <int PENDING> void wait_for_products() {}
template <class V> void pin(V&) {}
inline uint64 matrix_descriptor(uint32 address, uint32) { return address / 16; }

// A turned matrix has its next 64 rows 64 lines further on.
template <class Half, bool TURNED> float element_of(uint64 matrix, int row, int term) {
  const uint32 at = 16 * matrix + (TURNED ? 128 * (row / 64 * 64 + term) + row % 64 * 2
                                          : 128 * row + 2 * term);
  return widen(*reinterpret_cast<Half*>(shared_memory + (at ^ (at >> 3 & 0x70))));
}

template <class Half, bool TURN_A, bool TURN_B, int COUNT>
void multiply_add(float (&sums)[COUNT], uint64 a, uint64 b) {
  const int top = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, left = threadIdx.x % 4 * 2;
  for (int i = 0; i < COUNT; i++) {
    for (int k = 0; k < 16; k++) {
      sums[i] += element_of<Half, TURN_A>(a, top + i % 4 / 2 * 8, k) *
                 element_of<Half, TURN_B>(b, i / 4 * 8 + left + i % 2, k);
    }
  }
}

inline void multiply_add(float (&sums)[64], const uint32 (&a)[4], uint64 b, bool adds) {
  const Pack<uint32, 4>* all = of_lanes(Pack<uint32, 4>{{a[0], a[1], a[2], a[3]}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 64; i++) {
    if (!adds) sums[i] = 0;
    for (int k = 0; k < 8; k++) {
      const uint32 at = 16 * b + 128 * (i / 4 * 8 + 2 * t + i % 2) + 4 * k;
      const uint32 pair = *reinterpret_cast<uint32*>(shared_memory + (at ^ (at >> 3 & 0x70)));
      sums[i] += dot_of_pairs<bfloat16>(all[4 * g + k % 4].at[k / 4 * 2 + i % 4 / 2], pair);
    }
  }
}
