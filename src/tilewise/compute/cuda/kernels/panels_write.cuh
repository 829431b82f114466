// How the sums of a tile go from the sheet to a C of any strides.
#pragma once
#include "contract_index.cuh"
#include "panels_sums.cuh"

constexpr int WRITERS = 224, SECTOR = 32 / sizeof(Stored);

// The side along which C has its nearest neighbours is the fast one, and has runs of `period`.
struct Writing {
  uint32 fast, period, wide, flags;
  // Unless `together` is 0, a warp takes `head` pieces of the fast side by so many positions of the
  // other, which continues the runs if they are short.
  uint32 together;
  Divisor head;
};

// A tile's positions along one side: their offsets in C, and their distance on the sheet.
struct Side {
  const int32* offsets;
  uint32 size, step;
};

struct Sheet {
  const char* start;
  Side fast, slow;
  int phase;  // of the fast side's first position in its period

  template <class Piece> DEVICE Piece at(uint32 offset) const {
    return *reinterpret_cast<const Piece*>(start + offset);
  }
};

// Writes N elements at a time. A lane keeps a few positions of the slow side while it goes along
// the fast one. Those beyond the edge repeat its first, so that they need no test.
template <int N, bool ADD>
DEVICE void write_pieces(const Writing& how, const Sheet& sheet, Stored* c) {
  using Piece = Pack<Stored, N>;
  constexpr int DOWN = least(5, (ADD ? 32 : 48) / sizeof(Piece));
  constexpr int ALONG = sizeof(Piece) <= 4 && !ADD ? 2 : 1;
  const Side fast = sheet.fast, slow = sheet.slow;
  uint32 top = threadIdx.x % 32;
  const int lane = how.head.take_digit(top), apart = N * how.head.value;
  if (top >= how.together) return;
  top += (threadIdx.x - WORKERS) / 32 * DOWN * how.together;
#pragma unroll 1
  for (; top < slow.size; top += WRITERS / 32 * DOWN * how.together) {
    uint32 offsets[DOWN], lines[DOWN];
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
      const uint32 y = top + i * how.together < slow.size ? top + i * how.together : top;
      offsets[i] = slow.offsets[y], lines[i] = y * slow.step;
    }
#pragma unroll 1
    for (int first = N * lane - sheet.phase; first < int(fast.size); first += ALONG * apart) {
      Piece values[ALONG][DOWN];
      uint32 starts[ALONG] = {};
      auto exists = [&](int j) { return uint32(first + j * apart) < fast.size; };
      auto to = [&](int j, int i) {
        return reinterpret_cast<Piece*>(c + int32(starts[j] + offsets[i]));
      };
#pragma unroll
      for (int j = 0; j < ALONG; j++) {
        const uint32 x = exists(j) ? first + j * apart : 0;
        starts[j] = fast.offsets[x];
#pragma unroll
        for (int i = 0; i < DOWN; i++) values[j][i] = sheet.at<Piece>(lines[i] + x * fast.step);
      }
#pragma unroll
      for (int j = 0; j < ALONG; j++) {
        if (!exists(j)) continue;
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
          if constexpr (ADD) values[j][i].at[0] = to(j, i)->at[0] + values[j][i].at[0];
        }
#pragma unroll
        for (int i = 0; i < DOWN; i++) store_whole(to(j, i), values[j][i]);
      }
    }
  }
}

// For long runs that are contiguous on the sheet too. Writing part of a sector is slow, so the
// lanes start each run with its sector. What they read beside a run is dropped.
template <bool ADD> DEVICE void write_runs(const Writing& how, const Sheet& sheet, Stored* c) {
  constexpr int DOWN = 2, ALONG = sizeof(Stored) == 2 ? 5 : sizeof(Stored) == 16 ? 2 : 4;
  constexpr int WARPS = WRITERS / 32;
  const Side fast = sheet.fast, slow = sheet.slow;
#pragma unroll 1
  for (uint32 start = 0, end = how.period - sheet.phase; start < fast.size;
       start = end, end += how.period) {
    const int length = min(end, fast.size) - start, first = fast.offsets[start];
#pragma unroll 1
    for (uint32 top = (threadIdx.x - WORKERS) / 32; top < slow.size; top += DOWN * WARPS) {
      Stored* to[DOWN];
      const Stored* from[DOWN];
      int x[DOWN];
#pragma unroll
      for (int i = 0; i < DOWN; i++) {
        const uint32 y = min(top + i * WARPS, slow.size - 1);
        Stored* run = c + (first + slow.offsets[y]);
        x[i] = threadIdx.x % 32 - uint32(uint64(run)) / sizeof(Stored) % SECTOR;
        from[i] = reinterpret_cast<const Stored*>(sheet.start + y * slow.step) + start + x[i];
        to[i] = summed_once(run + x[i]);
        if (top + i * WARPS >= slow.size) x[i] = length;
      }
#pragma unroll 1
      while (min(x[0], x[DOWN - 1]) < length) {
        Stored values[DOWN][ALONG];
        auto exists = [&](int i, int j) { return uint32(x[i] + 32 * j) < length; };
#pragma unroll
        for (int n = 0; n < DOWN * ALONG; n++) {
          const int i = n / ALONG, j = n % ALONG;
          values[i][j] = from[i][32 * j];
          if constexpr (ADD) {
            if (exists(i, j)) values[i][j] = plus(to[i][32 * j], values[i][j]);
          }
        }
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
#pragma unroll
          for (int j = 0; j < ALONG; j++) {
            if (exists(i, j)) store_streaming(to[i] + 32 * j, values[i][j]);
          }
          x[i] += 32 * ALONG, from[i] += 32 * ALONG, to[i] += 32 * ALONG;
        }
      }
    }
  }
}

DEVICE void write_sheet(const Writing& how, const Sheet& sheet, Stored* c) {
  constexpr bool CAN_ADD = !is_half<Stored>;
  const bool adds = CAN_ADD && how.flags & ACCUMULATE;
  const bool is_wide = !CAN_ADD && how.wide && uint64(c) % 16 == 0;
  if (!how.together) adds ? write_runs<CAN_ADD>(how, sheet, c) : write_runs<false>(how, sheet, c);
  else if (adds) write_pieces<1, CAN_ADD>(how, sheet, c);
  else if (is_wide) write_pieces<SECTOR / 2, false>(how, sheet, c);
  else write_pieces<1, false>(how, sheet, c);
}
