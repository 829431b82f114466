// One stage of an operand in shared memory, ROWS x BK, and the copies that fill it.
#pragma once
#include "contract_ptx.cuh"
#include "contract_terms.cuh"

// The first WORKERS threads multiply. They copy too, unless four more warps do that for them.
constexpr int WORKERS = BM / WM * (BN / WN) * 32;
constexpr int COPIERS = HELPED ? 128 : WORKERS, THREADS = WORKERS + (HELPED ? COPIERS : 0);
constexpr int FIRST_COPIER = THREADS - COPIERS;
constexpr int WIDE = TENSOR ? 16 / sizeof(T) : 1;  // elements in the widest copy

// How an operand is read: neighbouring threads go along its rows or along k, and copy single
// elements or 16 bytes.
constexpr int ALONG_ROWS = 1, WIDE_COPIES = 2;

// A stage is made of 4 x 4 squares, so that a warp reads a fragment without bank conflicts whether
// the squares are transposed or not. Their lines rotate from square to square, which spreads the
// copies over the banks too. A cursor gives the places of (r + R, k + K) for constant multiples of
// four R and K as one of four registers plus a constant.
template <int ROWS> struct Cursor {
  uint32 at[4];

  DEVICE Cursor(uint32 r, uint32 k, bool transposed) {
    const uint32 square = k / 4 * (ROWS / 4) + r / 4, within = (transposed ? r : k) % 4;
#pragma unroll
    for (int turn = 0; turn < 4; turn++) {
      const uint32 line = ((transposed ? k : r) + r / 4 + k / 4 + turn) % 4;
      const uint32 place = TENSOR && sizeof(T) == 16 ? within ^ (line & 2) : within;
      at[turn] = (16 * square + 4 * line + place) * sizeof(T);
    }
  }

  DEVICE void pin() {
#pragma unroll
    for (int turn = 0; turn < 4; turn++) at[turn] = pinned(at[turn]);
  }

  DEVICE T* operator()(T* stage, int R, int K) const {
    char* moved = reinterpret_cast<char*>(stage) + at[(R / 4 + K / 4) % 4];
    return reinterpret_cast<T*>(moved) + 16 * (K / 4 * (ROWS / 4) + R / 4);
  }
};

// Element (r, k) lies at `source.column(k) + source.row(r)`. A column past the end of the sum is
// null and reads as zeros. A row past the end repeats a valid one: its results are never stored.
template <int ROWS, bool BY_ROWS, int VEC, bool KEEP, class Source>
DEVICE void copy_stage(T* stage, const Source& source, uint32 thread) {
  constexpr int LINE = least(32, 128 / (VEC * sizeof(T)));
  constexpr int WANTED = BY_ROWS ? least(most(LINE, COPIERS / BK), ceil_pow2(ROWS) / VEC) : BK / VEC;
  constexpr int LANES = least(WANTED, COPIERS / 4);
  constexpr int DR = BY_ROWS ? LANES * VEC : COPIERS / LANES, NR = ceil_div(ROWS, DR);
  constexpr int DK = BY_ROWS ? COPIERS / LANES : LANES * VEC, NK = ceil_div(BK, DK);
  static_assert(DR % 4 == 0 && DK % 4 == 0 && (DK > BK || BK % DK == 0));
  const uint32 along = thread % LANES * VEC, across = thread / LANES;
  const uint32 r = BY_ROWS ? along : across, k = BY_ROWS ? across : along;
  if (DK > BK && k >= BK) return;

  const Cursor<ROWS> cursor(r, k, TENSOR && BY_ROWS);
  const char* columns[NK];
#pragma unroll
  for (int j = 0; j < NK; j++) columns[j] = source.column(k + j * DK);
  constexpr int BATCH = 8;  // look-ups that are in flight together
#pragma unroll
  for (int first = 0; first < NR; first += BATCH) {
    int64 rows[BATCH];
#pragma unroll
    for (int i = first; i < least(NR, first + BATCH); i++) {
      const bool ragged = (i + 1) * DR > ROWS;
      rows[i - first] = source.row(ragged ? least(r + i * DR, ROWS - 1) : r + i * DR, BY_ROWS ? VEC : 1);
    }
#pragma unroll
    for (int i = first; i < least(NR, first + BATCH); i++) {
      if ((i + 1) * DR > ROWS && r + i * DR >= ROWS) continue;
#pragma unroll
      for (int j = 0; j < NK; j++) {
        copy_async<VEC * sizeof(T), KEEP>(cursor(stage, i * DR, j * DK),
                                          columns[j] + rows[i - first], !columns[j]);
      }
    }
  }
}

template <int ROWS, bool KEEP, class Source>
DEVICE void fill_stage(T* stage, const Source& source, int mode, bool fixed) {
  const uint32 thread = (fixed ? threadIdx.x : fresh_thread_index()) % COPIERS;
  if (WIDE > 1 && mode & WIDE_COPIES) {
    if (mode & ALONG_ROWS) copy_stage<ROWS, true, WIDE, KEEP>(stage, source, thread);
    else copy_stage<ROWS, false, WIDE, KEEP>(stage, source, thread);
  } else {
    if (mode & ALONG_ROWS) copy_stage<ROWS, true, 1, KEEP>(stage, source, thread);
    else copy_stage<ROWS, false, 1, KEEP>(stage, source, thread);
  }
}
