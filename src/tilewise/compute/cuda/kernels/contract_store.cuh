// The end of a block's work: its sums pass through shared memory, so that warps write along the
// side on which C is contiguous.
#pragma once
#include "contract_warp.cuh"

constexpr int64 MISSING = -0x7fffffffffffffff - 1;

// Byte offsets in C of the block's rows and columns, MISSING past the edge.
struct Target {
  int64 rows[BM], columns[BN];
};

struct Storing {
  char* c;
  Out alpha;
  uint32 flags;
  bool along_rows;  // the side along which C is contiguous
  uint32 shift;     // on that side, neighbours in C are `1 << shift` apart in the block
};

// The rank of row or column `x` among EDGE when neighbours in C are brought together.
template <int EDGE> DEVICE uint32 regroup(uint32 x, uint32 shift) {
  return (x & ((1 << shift) - 1)) * (EDGE >> shift) + (x >> shift);
}

// The sums in shared memory, padded against bank conflicts.
template <bool BY_ROWS> struct Sheet {
  static constexpr int FAST = BY_ROWS ? BM : BN, SLOW = BY_ROWS ? BN : BM;
  static constexpr int PITCH = (FAST + FAST / 16 + 2) / 4 * 4 + (BY_ROWS ? 2 : 1);
  Out* values;

  DEVICE Out& at(uint32 slow, uint32 fast) const { return values[slow * PITCH + fast + fast / 16]; }

  DEVICE void fill(const Warp& warp, const Storing& how) const {
    const Lane lane;
#pragma unroll
    for (int i = 0; i < MI * NI * 4; i++) {
      const int m = i / 4 / NI, n = i / 4 % NI;
      const uint32 r = lane.top + lane.g + 16 * m + i % 4 / 2 * 8;
      const uint32 c = lane.left + 2 * lane.t + 8 * n + i % 2;
      const Out value = scaled(warp.sum(m, n, i % 4), how.alpha);
      at(BY_ROWS ? c : r, regroup<FAST>(BY_ROWS ? r : c, how.shift)) = value;
    }
  }

  // A warp takes consecutive lines, since they may share sectors of C.
  DEVICE void write(const Target& target, const Storing& how) const {
    constexpr int LANES = least(32, ceil_pow2(FAST)), RUNS = ceil_div(FAST, LANES);
    constexpr int LINES = 32 / LANES, SHARE = ceil_div(SLOW, WORKERS / 32);
    constexpr int IN_FLIGHT = (THREADS * RESIDENT > 512 ? 64 : 128) / most(sizeof(Out), 8);
    constexpr int BATCH = least(ceil_div(SHARE, LINES), ceil_div(IN_FLIGHT, most(RUNS, 2)));
    constexpr bool EVEN = SLOW % (WORKERS / 32) == 0 && SHARE % (BATCH * LINES) == 0;
    const int64* fast_offsets = BY_ROWS ? target.rows : target.columns;
    const int64* slow_offsets = BY_ROWS ? target.columns : target.rows;
    const uint32 along = threadIdx.x % LANES, start = threadIdx.x / 32 * SHARE;
    const uint32 end = least(start + SHARE, SLOW);
    char* runs[RUNS];
#pragma unroll
    for (int j = 0; j < RUNS; j++) {
      const int64 offset = along + j * LANES < FAST ? fast_offsets[along + j * LANES] : MISSING;
      runs[j] = offset == MISSING ? nullptr : how.c + offset;
    }
#pragma unroll 1
    for (uint32 first = start + threadIdx.x % 32 / LANES; first < end; first += BATCH * LINES) {
      int64 offsets[BATCH];
      Out sums[BATCH][RUNS];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const bool inside = EVEN || first + i * LINES < end;
        const uint32 slow = inside ? first + i * LINES : 0;
        offsets[i] = inside ? slow_offsets[slow] : MISSING;
#pragma unroll
        for (int j = 0; j < RUNS; j++) {
          const uint32 fast = along + j * LANES;
          sums[i][j] = at(slow, (j + 1) * LANES > FAST ? least(fast, FAST - 1) : fast);
        }
      }
      auto each = [&](auto action) {
#pragma unroll
        for (int n = 0; n < BATCH * RUNS; n++) {
          const int i = n / RUNS, j = n % RUNS;
          if (offsets[i] == MISSING || !runs[j]) continue;
          action(reinterpret_cast<Out*>(runs[j] + offsets[i]), i, j);
        }
      };
      if (how.flags & ACCUMULATE) {
        Out old[BATCH][RUNS];
        each([&](Out* to, int i, int j) { old[i][j] = *to; });
        each([&](Out* to, int i, int j) { store_streaming(to, plus(old[i][j], sums[i][j])); });
      } else {
        each([&](Out* to, int i, int j) { store_streaming(to, sums[i][j]); });
      }
    }
  }
};

template <bool BY_ROWS>
DEVICE void store_sheet(const Warp& warp, char* memory, const Target& target, const Storing& how) {
  const Sheet<BY_ROWS> sheet{reinterpret_cast<Out*>(memory)};
  sheet.fill(warp, how);
  meet<1, WORKERS>();
  sheet.write(target, how);
}

DEVICE void store_sums(const Warp& warp, char* memory, const Target& target, const Storing& how) {
  meet<1, WORKERS>();
  if (how.along_rows) store_sheet<true>(warp, memory, target, how);
  else store_sheet<false>(warp, memory, target, how);
}
