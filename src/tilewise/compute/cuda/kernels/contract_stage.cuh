// One stage of an operand in shared memory, ROWS x BK, and the copies that fill it.
#pragma once
#include "contract_ptx.cuh"
#include "contract_terms.cuh"

// The first WORKERS threads multiply. They copy too, unless four more warps do that for them.
constexpr int WORKERS = BM / WM * (BN / WN) * 32;
constexpr int COPIERS = HELPED ? 128 : WORKERS, THREADS = WORKERS + (HELPED ? COPIERS : 0);
constexpr int FIRST_COPIER = THREADS - COPIERS;
constexpr int WIDE = TENSOR ? 16 / sizeof(T) : 1;  // elements in the widest copy

// Copiers hand the registers that they do not need to the workers.
constexpr int EACH = least(65536 / RESIDENT / THREADS / 8 * 8, 248);
constexpr int FEW = is_complex<T> ? 48 : 56;
constexpr int MANY = least((EACH * THREADS - FEW * COPIERS) / WORKERS / 8 * 8, 248);
DEVICE void give_registers() { set_register_count<FEW, false>(); }
DEVICE void take_registers() { set_register_count<MANY, true>(); }

// How an operand is read: neighbouring threads go along its rows or along k, and copy single
// elements or 16 bytes.
constexpr int ALONG_ROWS = 1, WIDE_COPIES = 2;

// A stage is made of LINE x LINE squares, transposed if the operand is read along its rows. So a
// 128-byte line of global memory lands in one of shared memory; if it were scattered, the copy
// would ask L2 for each piece apart. Within a line, pieces change places so that a warp reads a
// fragment without bank conflicts.
constexpr int LINE = TENSOR ? 128 / sizeof(T) : 16, SQUARE = LINE * LINE;
constexpr int A_ELEMENTS = ceil_div(BM, LINE) * LINE * BK;
constexpr int STAGE = A_ELEMENTS + ceil_div(BN, LINE) * LINE * BK;
static_assert(BK % LINE == 0);

DEVICE uint32 square_of(uint32 r, uint32 k) {
  return (r / LINE * (BK / LINE) + k / LINE) * SQUARE * sizeof(T);
}

DEVICE uint32 within_square(uint32 r, uint32 k, bool transposed) {
  r %= LINE, k %= LINE;
  const uint32 by_rows = (k * LINE + (r ^ k % 4 * (LINE / 4))) * sizeof(T);
  return transposed ? by_rows : (r * LINE + (k ^ 4 * r % LINE)) * sizeof(T);
}

// Element (r + R, k + K) for constant R and K, whose bits under LINE are clear in r and k.
struct Cursor {
  uint32 at;
  bool transposed;

  DEVICE Cursor(uint32 r, uint32 k, bool transposed)
      : at(square_of(r, k) + within_square(r, k, transposed)), transposed(transposed) {}

  // The same place in the operand that starts at element `start`.
  DEVICE Cursor moved(uint32 start) const {
    Cursor cursor = *this;
    cursor.at += start * uint32(sizeof(T));
    return cursor;
  }

  DEVICE T* operator()(char* memory, int R, int K) const {
    return reinterpret_cast<T*>(memory + (at ^ within_square(R, K, transposed)) + square_of(R, K));
  }
};

// Element (r, k) lies at `source.column(k) + source.row(r)`. A column past the end of the sum is
// null and reads as zeros. Rows from `source.rows` on are left as they are: their results are
// never stored.
template <int ROWS, int TEAM, bool BY_ROWS, int VEC, class Source>
DEVICE void copy_stage(char* memory, uint32 start, const Source& source, uint32 thread) {
  constexpr int WANTED = least(most(LINE / VEC, TEAM / BK), ceil_pow2(ROWS) / VEC);
  constexpr int LANES = least(BY_ROWS ? WANTED : BK / VEC, TEAM);
  constexpr int DR = BY_ROWS ? LANES * VEC : TEAM / LANES, NR = ceil_div(ROWS, DR);
  constexpr int DK = BY_ROWS ? TEAM / LANES : LANES * VEC, NK = ceil_div(BK, DK);
  const uint32 along = thread % LANES * VEC, across = thread / LANES;
  const uint32 r = BY_ROWS ? along : across, k = BY_ROWS ? across : along;
  if (DK > BK && k >= BK) return;

  const Cursor cursor = Cursor(r, k, TENSOR && BY_ROWS).moved(start);
  const int rows_left = source.rows - r;
  constexpr int BATCH = TEAM == COPIERS ? 8 : 4;  // look-ups that are in flight together
#pragma unroll
  for (int j0 = 0; j0 < NK; j0 += BATCH) {
    const char* columns[BATCH];
#pragma unroll
    for (int j = j0; j < least(NK, j0 + BATCH); j++) columns[j - j0] = source.column(k, j * DK);
#pragma unroll
    for (int i0 = 0; i0 < NR; i0 += BATCH) {
      int64 rows[BATCH];
#pragma unroll
      for (int i = i0; i < least(NR, i0 + BATCH); i++) rows[i - i0] = source.row(r, i * DR);
#pragma unroll
      for (int i = i0; i < least(NR, i0 + BATCH); i++) {
#pragma unroll
        for (int j = j0; j < least(NK, j0 + BATCH); j++) {
          const char* column = columns[j - j0];
          copy_async<VEC * sizeof(T)>(cursor(memory, i * DR, j * DK),
                                      column + rows[i - i0], i * DR < rows_left, !column);
        }
      }
    }
  }
}

// TEAM threads copy the stage together.
template <int ROWS, int TEAM = COPIERS, class Source>
DEVICE void fill_stage(char* memory, uint32 start, const Source& source, int mode) {
  const uint32 thread = fresh_thread_index() % TEAM;
  if (WIDE > 1 && mode & WIDE_COPIES) {
    if (mode & ALONG_ROWS) copy_stage<ROWS, TEAM, true, WIDE>(memory, start, source, thread);
    else copy_stage<ROWS, TEAM, false, WIDE>(memory, start, source, thread);
  } else {
    if (mode & ALONG_ROWS) copy_stage<ROWS, TEAM, true, 1>(memory, start, source, thread);
    else copy_stage<ROWS, TEAM, false, 1>(memory, start, source, thread);
  }
}
