// From a flat index over a group of axes to byte offsets in A, B and C. Mirrors indexing.py.
#pragma once
#include "types.cuh"

struct Divisor {
  uint32 value, reciprocal;  // ⌊(2³² - 1) / value⌋

  // Returns x % value, and leaves x / value in x.
  DEVICE uint32 take_digit(uint32& x) const {
    const uint32 guess = __umulhi(x, reciprocal), rest = x - guess * value;
    x = guess + (rest >= value);
    return rest >= value ? rest - value : rest;
  }
};

// Up to two indices of a group are each cut into two axes, which may pad them. A position exists if
// their values, which are weighted sums of its digits, are under their extents.
struct Axis {
  Divisor extent;
  uint32 weights[2];
  int64 strides[3];
};

struct Group {
  uint32 first, last;  // its axes, fastest first; there is always one
  uint32 size, limits[2];
};

constexpr int MAX_AXES = 48;

struct Position {
  int64 offsets[3];
  bool exists;
};

template <int N>
DEVICE void locate(const Axis* axes, Group group, uint32 first, uint32 step, Position (&to)[N]) {
  uint32 rest[N], values[N][2] = {};
#pragma unroll
  for (int i = 0; i < N; i++) {
    rest[i] = first + i * step;
    to[i] = {{0, 0, 0}, rest[i] < group.size};
  }
  auto advance = [&](const Axis& axis, int i, uint32 digit) {
#pragma unroll
    for (int j = 0; j < 2; j++) values[i][j] += digit * axis.weights[j];
#pragma unroll
    for (int j = 0; j < 3; j++) to[i].offsets[j] += digit * axis.strides[j];
  };
#pragma unroll 1
  for (uint32 a = group.first; a < group.last; a++) {
#pragma unroll
    for (int i = 0; i < N; i++) advance(axes[a], i, axes[a].extent.take_digit(rest[i]));
  }
#pragma unroll
  for (int i = 0; i < N; i++) {
    advance(axes[group.last], i, rest[i]);
    to[i].exists &= values[i][0] < group.limits[0] && values[i][1] < group.limits[1];
  }
}

DEVICE Position locate(const Axis* axes, Group group, uint32 index) {
  Position position[1];
  locate(axes, group, index, 0, position);
  return position[0];
}
