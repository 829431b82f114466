// The end of a long 16-bit sum: from the threads' registers, through the workspace, into C.
//
// A tile of C has 128 rows and PANELS × 128 columns. It is held, and kept in the workspace, as
// quads: four sums of one of the 256 multiplying threads.
#pragma once
#include "types.cuh"

constexpr int EDGE = 128, MULTIPLIERS = 256;
constexpr int QUADS_PER_THREAD = PANELS * 16, QUADS = QUADS_PER_THREAD * MULTIPLIERS;

struct Problem {
  int64 c_offset, c_row, c_column, c_stack;  // in elements
  int rows, columns;
  int tiles_m, tiles_n, tiles;  // `tiles` counts those of every matrix in the stack
  int parts;                    // into which each sum is cut
  int steps_inner, steps_middle, steps;
  int a_stacked, b_stacked;
  int accumulate;
};

struct Tile {
  int row, column, stack;
  DEVICE Tile(const Problem& p, int number)
      : row(number % p.tiles_m * EDGE),
        column(number / p.tiles_m % p.tiles_n * PANELS * EDGE),
        stack(number / p.tiles_m / p.tiles_n) {}
};

// With ATOMIC the sums are added to C in whatever order they come.
DEVICE void store_quad(const Problem& p, float* c, float alpha, const Tile& tile, int thread,
                       int quad, float4 sums) {
  const int column = tile.column + quad * 8 + thread % 4 * 2;
  const auto store_pair = [&](int row, float2 pair) {
    if (row >= p.rows || column >= p.columns) return;
    float* at = c + p.c_offset + tile.stack * p.c_stack + row * p.c_row + column * p.c_column;
    const auto store = [&](float* target, float value) {
      if (ATOMIC) atomicAdd(target, value);
      else *target = p.accumulate ? *target + value : value;
    };
    const bool both = column + 1 < p.columns;
    if (ATOMIC && both && p.c_column == 1 && uint64(at) % 8 == 0) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(pair.x), "f"(pair.y));
    } else {
      store(at, pair.x);
      if (both) store(at + p.c_column, pair.y);
    }
  };
  const int row = tile.row + thread / 32 * 16 + thread % 32 / 4;
  store_pair(row, {alpha * sums.x, alpha * sums.y});
  store_pair(row + 8, {alpha * sums.z, alpha * sums.w});
}

DEVICE void add(float4& total, float4 x) {
  total.x += x.x, total.y += x.y, total.z += x.z, total.w += x.w;
}

DEVICE void synchronize_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory");
}

// Announces this block's part and waits for the tile's others. No launch has used `token` before,
// so the flags need no clearing.
DEVICE void meet(uint64* flags, int part, int parts, uint64 token) {
  synchronize_multipliers();
  if (threadIdx.x == 0) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flags + part), "l"(token) : "memory");
  }
  for (int other = threadIdx.x; other < parts; other += MULTIPLIERS) {
    uint64 seen;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                   : "=l"(seen)
                   : "l"(flags + other)
                   : "memory");
    } while (seen != token);
  }
  synchronize_multipliers();
}

// The sum of every `ways`-th part of one quad, from `first` on.
DEVICE float4 add_parts(const float4* quad, int first, int ways, int parts) {
  constexpr int AT_ONCE = 24;
  float4 total = {};
  for (; first < parts; first += AT_ONCE * ways) {
    float4 loaded[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * ways < parts) loaded[i] = __ldcg(quad + (first + i * ways) * QUADS);
    }
#pragma unroll
    for (const float4& x : loaded) add(total, x);
  }
  return total;
}

// Adds up this block's share of the tile's quads. A small share is summed several ways at once.
DEVICE void finish_share(const Problem& p, float* c, float alpha, const Tile& tile,
                         const float4* tile_parts, int part) {
  __shared__ float4 totals[MULTIPLIERS];
  const int share = (QUADS / 8 + p.parts - 1) / p.parts * 8, stop = min((part + 1) * share, QUADS);
  const int width = min(share, MULTIPLIERS), ways = MULTIPLIERS / width, way = threadIdx.x / width;
  for (int first = part * share; first < stop; first += width) {
    const int index = first + threadIdx.x % width;
    const bool used = index < stop && way < ways;
    float4 total = used ? add_parts(tile_parts + index, way, ways, p.parts) : float4{};
    if (ways > 1) {  // and so there is no second round to overwrite `totals`
      totals[threadIdx.x] = total;
      synchronize_multipliers();
    }
    if (!used || way > 0) continue;
    for (int other = 1; other < ways; ++other) add(total, totals[threadIdx.x + other * width]);
    store_quad(p, c, alpha, tile, index % MULTIPLIERS, index / MULTIPLIERS, total);
  }
}
