// A block's BM x BN share of a product: a pipeline of STAGES stages of BK terms.
// Macros: ELEMENT; BM, BN, BK (block); WM, WN (warp); STAGES; RESIDENT (blocks on a
// multiprocessor); HELPED (whether four warps only copy); TENSOR (float64 tensor cores).
#pragma once
#include "contract_warp.cuh"

DEVICE uint32 after(uint32 stage) { return stage + 1 == STAGES ? 0 : stage + 1; }

// `feed.fill(memory, stage)` starts the copies of the next BK terms, and returns how many count.
// One barrier opens each step: its stage is then full, and the one before it is free.
template <class Feed> struct Pipeline {
  Feed& feed;
  char* memory;
  uint32* terms;  // in each stage
  const int steps;
  uint32 filled = 0, used = 0;

  // A copier's part of a step. Negative steps fill every stage, so step 0 has none to refill.
  DEVICE void copy(int step) {
    if (step >= 0) {
      if (step == 0) wait_for_copy_groups<STAGES - 1>();
      else wait_for_copy_groups<STAGES - 2>();
      meet<0, THREADS>();
      if (step == 0) return;
    }
    if (step + STAGES - (step > 0) < steps) {
      terms[filled] = feed.fill(memory, filled * STAGE);
      filled = after(filled);
    }
    close_copy_group();
  }

  template <bool RAGGED> DEVICE void multiply(Warp& warp, int rows, int columns) {
    const uint32 stage = used * STAGE, count = terms[used];
    used = after(used);
#pragma unroll
    for (int k = 0; k < BK; k += 8) {
      if (k == 0 || k < count) warp.multiply<RAGGED>(memory, stage, k, rows, columns);
    }
  }

  // A warp has `rows` x `columns` of its share inside the result.
  DEVICE void work(Warp& warp, int rows, int columns) {
    const bool whole = !TENSOR || (rows > WM - 16 && columns > WN - 8);
#pragma unroll 1
    for (int step = HELPED ? 0 : -STAGES; step < steps; step++) {
      if (HELPED) meet<0, THREADS>();
      else copy(step);
      if (step < 0 || rows <= 0 || columns <= 0) continue;
      if (whole) multiply<false>(warp, rows, columns);
      else multiply<true>(warp, rows, columns);
    }
  }
};

// The whole of a block's work, once its tables are written. `memory` holds the stages, and
// `store(warp)` writes a warp's sums.
template <class Feed, class Store>
DEVICE void run_block(Feed& feed, int steps, char* memory, uint32 flags, Store store) {
  __shared__ uint32 terms[STAGES];
  Pipeline<Feed> pipeline{feed, memory, terms, steps};
  __syncthreads();
  if (HELPED && threadIdx.x >= WORKERS) {
    if constexpr (HELPED) give_registers();
#pragma unroll 1
    for (int step = -STAGES; step < steps; step++) pipeline.copy(step);
  } else {
    if constexpr (HELPED) take_registers();
    const Lane lane;
    Warp warp(lane, feed.a_mode, feed.b_mode, flags);
    pipeline.work(warp, uniform(feed.rows - lane.top), uniform(feed.columns - lane.left));
    store(warp);
  }
}
