// A fused formula, and the loads and stores around it. Operand 0 is the output.
//
//   OPERANDS     1 + the number of inputs
//   INPUTS(F)    F(operand, type, Access) for each input
//   SCALARS(F)   F(number, type) for each scalar
//   STEPS        statements that end in `return`, reading INPUT(operand) and SCALAR(number)
//   RESULT       the formula's type
//   ALIGNED      whether addresses allow whole packs to move at once
#pragma once
#include "operations.cuh"

using Result = RESULT;

enum Access {
  PACKED,  // consecutive elements
  SPREAD,  // one element for the whole pack
  STAGED,  // read along another axis, and turned in shared memory
};

struct Pointers { void* to[OPERANDS]; };

// By how many elements an offset in the output lies past an address that is a multiple of N
// elements.
template <int N> DEVICE uint32 misalignment(const Pointers& pointers, uint32 offset) {
  return (uint32(uint64(pointers.to[0]) / sizeof(Result)) + offset) % N;
}

struct Scalars {
#define FIELD(number, T) alignas(16) T scalar##number;
  SCALARS(FIELD)
#undef FIELD
};

// N elements of every input.
template <int N> struct Values {
#define FIELD(operand, T, access) Pack<T, N> input##operand;
  INPUTS(FIELD)
#undef FIELD
};

template <int BYTES> struct Word;
template <> struct Word<2> { using Type = uint16; };
template <> struct Word<4> { using Type = uint32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

template <class T, int N> DEVICE void load(Pack<T, N>& pack, const T* from) {
  if constexpr (N > 1 && ALIGNED) {
    const auto word = *reinterpret_cast<const typename Word<sizeof(pack)>::Type*>(from);
    memcpy(&pack, &word, sizeof(pack));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = from[i];
  }
}

template <class T, int N> DEVICE void store(T* to, const Pack<T, N>& pack) {
  if constexpr (N > 1 && ALIGNED) {
    typename Word<sizeof(pack)>::Type word;
    memcpy(&word, &pack, sizeof(pack));
    *reinterpret_cast<decltype(word)*>(to) = word;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = pack.at[i];
  }
}

template <Access ACCESS, class T, int N> DEVICE void load_as(Pack<T, N>& pack, const T* from) {
  if constexpr (ACCESS == SPREAD) {
    const T value = *from;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = value;
  } else {
    load(pack, from);
  }
}

// Loads the staged inputs, or else the others, from the offsets `at(operand)`.
template <bool STAGED_ONES = false, int N, class At>
DEVICE void load_inputs(Values<N>& values, const Pointers& pointers, At at) {
#define LOAD(operand, T, access)                   \
  if constexpr ((access == STAGED) == STAGED_ONES) \
    load_as<access>(values.input##operand,         \
                    static_cast<const T*>(pointers.to[operand]) + at(operand));
  INPUTS(LOAD)
#undef LOAD
}

template <int N> DEVICE Result evaluate(const Values<N>& values, const Scalars& scalars, int i) {
#define INPUT(operand) values.input##operand.at[i]
#define SCALAR(number) scalars.scalar##number
  STEPS
#undef INPUT
#undef SCALAR
}

template <int N, class Offset>
DEVICE void store_results(const Values<N>& values, const Scalars& scalars, const Pointers& pointers,
                          Offset at) {
  Pack<Result, N> results;
#pragma unroll
  for (int i = 0; i < N; ++i) results.at[i] = evaluate(values, scalars, i);
  store(static_cast<Result*>(pointers.to[0]) + at, results);
}
