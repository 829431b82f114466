// A block's BM x BN share of a product: the pipeline of stages, and the stores at its end.
// Macros: ELEMENT; BM, BN, BK (block); WM, WN (warp); STAGES; RESIDENT (blocks on a multiprocessor);
// TENSOR (whether to use the float64 tensor cores).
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
  bool aligned;     // whether the runs along that side start and end with a sector
};

// The rank of row or column `x` among EDGE when neighbours in C are brought together.
template <int EDGE> DEVICE uint32 regroup(uint32 x, uint32 shift) {
  return (x & ((1 << shift) - 1)) * (EDGE >> shift) + (x >> shift);
}

// `feed.fill(memory, stage)` starts the copies of the next BK terms, and returns how many of them count.
template <class Feed> struct Pipeline {
  Feed& feed;
  char* memory;
  uint32* terms;  // in each stage
  const int steps;
  int filled = 0, used = 0;

  DEVICE static void advance(int& stage) { stage = stage + 1 == STAGES ? 0 : stage + 1; }

  // Steps before the first fill every stage, and those after it refill the one that was used last.
  DEVICE void refill(int step) {
    if (step == 0) return;
    if (step + STAGES - (step > 0) < steps) {
      terms[filled] = feed.fill(memory, filled * STAGE);
      advance(filled);
    }
    close_copy_group();
  }

  DEVICE void arrive(int step) {
    if (step == 0) wait_for_copy_groups<STAGES - 1>();
    else wait_for_copy_groups<STAGES - 2>();
    meet<0, THREADS>();
  }

  template <bool RAGGED> DEVICE void multiply(Warp& warp, uint32 flags, int rows, int columns) {
    const uint32 stage = used * STAGE, count = terms[used];
    advance(used);
#pragma unroll
    for (int k = 0; k < BK; k += 8) {
      if (k == 0 || k < count) warp.multiply<RAGGED>(memory, stage, k, flags, rows, columns);
    }
  }
};

template <int FAST> constexpr int SHEET_PITCH = (FAST + FAST / 16 + 1) / 4 * 4 + 2;

// Memory is slow to take a sector in two stores. With OVERLAP a warp's stores overlap by almost a
// sector, and each takes the sectors that start in its own window.
template <bool BY_ROWS, bool OVERLAP>
DEVICE void write_sheet(const Out* sheet, const Target& target, const Storing& how) {
  constexpr int FAST = BY_ROWS ? BM : BN, SLOW = BY_ROWS ? BN : BM, PITCH = SHEET_PITCH<FAST>;
  constexpr int LANES = least(32, ceil_pow2(FAST)), IN_SECTOR = 32 / sizeof(Out);
  constexpr int WINDOW = OVERLAP ? LANES - IN_SECTOR : LANES;
  constexpr int RUNS = ceil_div(FAST, WINDOW), LINES = WORKERS / LANES;
  constexpr int IN_FLIGHT = (THREADS * RESIDENT > 512 ? 64 : 128) / most(sizeof(Out), 8);
  constexpr int BATCH = least(ceil_div(SLOW, LINES), most(1, IN_FLIGHT / most(RUNS, 2)));
  const uint32 along = threadIdx.x % LANES;
  const int64* fast_offsets = BY_ROWS ? target.rows : target.columns;
  const int64* slow_offsets = BY_ROWS ? target.columns : target.rows;
  char* runs[RUNS];
  uint32 places[RUNS];
#pragma unroll
  for (int j = 0; j < RUNS; j++) {
    const uint32 fast = along + j * WINDOW;
    const int64 offset = fast < FAST ? fast_offsets[fast] : MISSING;
    runs[j] = offset == MISSING ? nullptr : how.c + offset;
    places[j] = fast < FAST ? fast + fast / 16 : 0;
  }
#pragma unroll 1
  for (uint32 first = threadIdx.x / LANES; first < SLOW; first += BATCH * LINES) {
    int64 offsets[BATCH];
    Out values[BATCH][RUNS];
    auto each = [&](auto action) {
#pragma unroll
      for (int n = 0; n < BATCH * RUNS; n++) {
        const int i = n / RUNS, j = n % RUNS;
        char* to = runs[j] + offsets[i];
        const int start = along * sizeof(Out) - uint32(uint64(to)) % 32;
        const bool mine = !OVERLAP || (start < int(WINDOW * sizeof(Out)) && (j == 0 || start >= 0));
        if (offsets[i] != MISSING && runs[j] && mine) action(reinterpret_cast<Out*>(to), i, j);
      }
    };
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const bool inside = SLOW % (BATCH * LINES) == 0 || first + i * LINES < SLOW;
      const uint32 slow = inside ? first + i * LINES : 0;
      offsets[i] = inside ? slow_offsets[slow] : MISSING;
#pragma unroll
      for (int j = 0; j < RUNS; j++) values[i][j] = sheet[slow * PITCH + places[j]];
    }
    if (how.flags & ACCUMULATE) {
      Out old[BATCH][RUNS];
      each([&](Out* to, int i, int j) { old[i][j] = *to; });
      each([&](Out* to, int i, int j) { store_streaming(to, plus(old[i][j], values[i][j])); });
    } else {
      each([&](Out* to, int i, int j) { store_streaming(to, values[i][j]); });
    }
  }
}

// The sums pass through shared memory, so that a warp writes along C's contiguous axis.
template <bool BY_ROWS>
DEVICE void store_sums(const Warp& warp, Out* sheet, const Target& target, const Storing& how) {
  constexpr int FAST = BY_ROWS ? BM : BN, PITCH = SHEET_PITCH<FAST>;
  const Lane lane;
#pragma unroll
  for (int i = 0; i < MI * NI * 4; i++) {
    const int m = i / 4 / NI, n = i / 4 % NI;
    const uint32 r = lane.top + lane.g + 16 * m + i % 4 / 2 * 8;
    const uint32 c = lane.left + 2 * lane.t + 8 * n + i % 2;
    const uint32 fast = regroup<FAST>(BY_ROWS ? r : c, how.shift);
    sheet[(BY_ROWS ? c : r) * PITCH + fast + fast / 16] = scaled(warp.sum(m, n, i % 4), how.alpha);
  }
  meet<1, WORKERS>();
  constexpr bool MAY_OVERLAP = TENSOR && FAST > 32;
  if (MAY_OVERLAP && !how.aligned) write_sheet<BY_ROWS, MAY_OVERLAP>(sheet, target, how);
  else write_sheet<BY_ROWS, false>(sheet, target, how);
}

// The whole of a block's work, once its tables are written. Warps beyond `rows` x `columns` have
// nothing to multiply. `memory` holds the stages, and then the sums.
template <class Feed>
DEVICE void run_block(Feed& feed, int steps, char* memory, const Target& target,
                      const Storing& how) {
  __shared__ uint32 terms[STAGES];
  Pipeline<Feed> pipeline{feed, memory, terms, steps};
  __syncthreads();
  // Copiers hand the registers that they do not need to the workers.
  constexpr int SHARE = least(65536 / RESIDENT / THREADS / 8 * 8, 248), FEW = 56;
  constexpr int MANY = least((SHARE * THREADS - FEW * COPIERS) / WORKERS / 8 * 8, 248);
  if (HELPED && threadIdx.x >= WORKERS) {
    if constexpr (HELPED) set_register_count<FEW, false>();
#pragma unroll 1
    for (int step = -STAGES; step < steps; step++) {
      if (step >= 0) pipeline.arrive(step);
      pipeline.refill(step);
    }
  } else {
    if constexpr (HELPED) set_register_count<MANY, true>();
    const Lane lane;
    const int rows = uniform(feed.rows - lane.top), columns = uniform(feed.columns - lane.left);
    const bool whole = !(TENSOR && RAG) || (rows > WM - 16 && columns > WN - 8);
    Warp warp(lane, feed.a_mode, feed.b_mode);
#pragma unroll 1
    for (int step = HELPED ? 0 : -STAGES; step < steps; step++) {
      if (HELPED) meet<0, THREADS>();
      else {
        if (step >= 0) pipeline.arrive(step);
        pipeline.refill(step);
      }
      if (step < 0 || rows <= 0 || columns <= 0) continue;
      if (whole) pipeline.template multiply<false>(warp, how.flags, rows, columns);
      else pipeline.template multiply<true>(warp, how.flags, rows, columns);
    }
    meet<1, WORKERS>();
    if (how.along_rows) store_sums<true>(warp, reinterpret_cast<Out*>(memory), target, how);
    else store_sums<false>(warp, reinterpret_cast<Out*>(memory), target, how);
  }
}
