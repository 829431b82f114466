// What the header of this name does, in plain C++. Copies land at once.
#pragma once
#include "contract_terms.cuh"

template <int BYTES> void copy_async(void* to, const void* from, bool wanted, bool clear) {
  if (wanted) clear ? memset(to, 0, BYTES) : memcpy(to, from, BYTES);
}
inline void copy_16(uint32 to, uint64 from, bool wanted) {
  if (wanted && (to | from) % 16) __builtin_trap();
  if (wanted) memcpy(shared_memory + to, reinterpret_cast<char*>(from), 16);
}
inline void wait_for_all_copies() {}
inline void prefetch_into_l2(const void*) {}
inline uint32 fresh_thread_index() { return threadIdx.x; }
inline uint32 pinned(uint32 x) { return x; }
template <class V> V* summed_once(V* address) { return address; }
inline int uniform(int x) { return x; }
inline void meet_some(uint32 count) { named_meetings[1].attend(count); }
template <int NAME, int COUNT> void meet() { named_meetings[NAME].attend(COUNT); }
template <int COUNT, bool MORE> void set_register_count() {}
template <class V> void store_streaming(V* to, V x) { *to = x; }
template <class V> void store_whole(V* to, V x) { *to = x; }
inline uint32 to_bfloat16_pair(float first, float second) {
  return to_bfloat16(first).bits | to_bfloat16(second).bits << 16;
}

// Lane 4 g + t holds a[g + 8 (i % 2)][t + 4 (i / 2)] and b[t + 4 i][g].
template <class Sum, class V, int N, class Product>
void multiply_fragments(Sum (&c)[4], const V (&a)[2 * N], const V (&b)[N], Product product) {
  struct Both { V a[2 * N], b[N]; } own;
  memcpy(own.a, a, sizeof(a)), memcpy(own.b, b, sizeof(b));
  const Both* all = of_lanes(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    for (int k = 0; k < 4 * N; k++) {
      const Both &row = all[4 * g + k % 4], &column = all[8 * t + i % 2 * 4 + k % 4];
      c[i] += product(row.a[k / 4 * 2 + i / 2], column.b[k / 4]);
    }
  }
}

template <int N>
void tensor_multiply(double (&c)[4], const double (&a)[2 * N], const double (&b)[N]) {
  multiply_fragments(c, a, b, [](double x, double y) { return x * y; });
}

template <class Half> float dot_of_pairs(uint32 x, uint32 y) {
  auto half = [](uint32 bits) { return widen(Half{uint16(bits)}); };
  return half(x) * half(y) + half(x >> 16) * half(y >> 16);
}

template <class Half, class Sum>
void tensor_multiply_halves(Sum (&c)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  multiply_fragments(c, a, b, dot_of_pairs<Half>);
}
