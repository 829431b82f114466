// The operator of a reduction, COMBINE, and its fixed tree across the threads of a block.
#pragma once
#include "program.cuh"

enum Combiner { SUM, PROD, MIN, MAX };

template <class T = Result> DEVICE T identity() {
  if constexpr (COMBINE == SUM || COMBINE == PROD) return cast<T>(int(COMBINE == PROD));
  else if constexpr (is_float<T>) return __uint_as_float(COMBINE == MIN ? 0x7f800000 : 0xff800000);
  else {
    constexpr uint64 lowest = T(-1) < T(0) ? ~0ull << (8 * sizeof(T) - 1) : 0;
    return T(COMBINE == MIN ? ~lowest : lowest);
  }
}

template <class T> DEVICE T combine(T x, T y) {
  if constexpr (COMBINE == SUM) return op::add(x, y);
  else if constexpr (COMBINE == PROD) return op::mul(x, y);
  else if constexpr (COMBINE == MIN) return x < y || x != x ? x : y;
  else return x > y || x != x ? x : y;
}

// Threads this near each other exchange values in registers.
constexpr int SHUFFLED = PORTABLE ? 1 : 32;

#if !PORTABLE
template <class T> DEVICE T shuffle_down(T value, int distance) {
  uint32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32& word : words) word = __shfl_down_sync(~0u, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
}
#endif

// Combines the values of `lanes` threads that lie `spacing` apart; the first of them gets the
// result. Both numbers are powers of two, and the whole block must call.
DEVICE Result combine_lanes(Result value, int lanes, int spacing) {
  __shared__ Result shared[THREADS];
  int distance = lanes * spacing / 2;
  for (; distance >= spacing && distance >= SHUFFLED; distance /= 2) {
    shared[threadIdx.x] = value;
    __syncthreads();
    value = combine(value, shared[threadIdx.x ^ distance]);
    __syncthreads();
  }
#if !PORTABLE
  for (; distance >= spacing; distance /= 2) value = combine(value, shuffle_down(value, distance));
#endif
  return value;
}
