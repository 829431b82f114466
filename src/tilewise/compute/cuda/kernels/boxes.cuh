// Strided boxes, whose axes form two groups, X and Y, each numbered by one flat index.
// Extents and ranks are data, so one compiled kernel serves every shape.
//
//   INDEX    int32 or int64; COUNT is its unsigned twin
//   WORDS    if not 0 there is one box, which comes as a parameter with room for this many indices
//   GUARDS   columns after the operands' that are negative inside a box whose axes were padded
#pragma once
#include "program.cuh"

using Index = INDEX;
using Count = COUNT;
constexpr int COLUMNS = OPERANDS + GUARDS;

struct Offsets { Index of[COLUMNS]; };

struct Axis {
  Count extent;
  Offsets strides;
};

// Followed in memory by its X axes and then its Y axes, each group fastest first.
struct Box {
  Count size_x, size_y;
  Offsets start;
  DEVICE const Axis* axes() const { return reinterpret_cast<const Axis*>(this + 1); }
};

struct Table {
  const Index* boxes;
  const Index* jobs;  // with many boxes, a row for each team of threads
  int64 job_count;
  int64 part_length;
  int rank_x, rank_y;
  int shift_x, shift_y;  // a team has 2^shift lanes along each group
  Index only_box[WORDS ? WORDS : 1];

  DEVICE const Box& box(Index number) const {
    const int words = 2 + COLUMNS + (rank_x + rank_y) * (1 + COLUMNS);
    return *reinterpret_cast<const Box*>(WORDS ? only_box : boxes + int64(number) * words);
  }
};

#define PARAMETERS \
  const __grid_constant__ Table table, const Pointers pointers, const Scalars scalars

DEVICE Count ceil_div(Count x, Count y) { return (x + y - 1) / y; }

DEVICE void step(Offsets& at, const Offsets& strides, Count times) {
#pragma unroll
  for (int column = 0; column < COLUMNS; ++column) at.of[column] += times * strides.of[column];
}

// Moves each `at` on to the element with its flat index, which is used up. Taking several at once
// shares the loads of each axis, and the reciprocal behind the divisions.
template <int N>
DEVICE void advance(Offsets (&at)[N], Count (&index)[N], const Axis* axes, int rank) {
  if (rank == 0) return;
#pragma unroll 1
  for (; rank > 1; --rank) {
    const Axis axis = *axes++;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Count rest = index[i] / axis.extent;
      step(at[i], axis.strides, index[i] - rest * axis.extent);
      index[i] = rest;
    }
  }
  const Offsets strides = axes->strides;
#pragma unroll
  for (int i = 0; i < N; ++i) step(at[i], strides, index[i]);
}

DEVICE Offsets advanced(Offsets from, Count index, const Axis* axes, int rank) {
  Offsets at[1] = {from};
  Count indices[1] = {index};
  advance(at, indices, axes, rank);
  return at[0];
}
