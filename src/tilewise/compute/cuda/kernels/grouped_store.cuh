// A warp's sums go from its registers straight to a matrix, with no barrier.
#pragma once
#include "contract_warp.cuh"
#include "grouped_tables.cuh"

// A job's piece of its output; strides in elements.
struct alignas(16) Place {
  Out* start;
  int64 row_stride, column_stride;
  uint16 rows, columns;
  bool is_part;
};

// The edge of the blocks that cover so many rows or columns, as evenly as fragments allow.
template <int MOST, int FRAGMENT> DEVICE int even_edge(uint32 size) {
  const uint32 blocks = (size + MOST - 1) / MOST;
  return ((size + blocks - 1) / blocks + FRAGMENT - 1) / FRAGMENT * FRAGMENT;
}

DEVICE Place place_of(const Work& work, const Job& job) {
  const Stack c = work.c[job.output];
  const bool is_part = job.output >= work.outputs;
  Out* start = reinterpret_cast<Out*>(is_part ? work.workspace : work.out) + c.offset +
               job.batch * c.batch_stride + job.top * c.row_stride + job.left * c.column_stride;
  const int rows = min(int(c.rows) - job.top, even_edge<BM, 16>(c.rows));
  const int columns = min(int(c.columns) - job.left, even_edge<BN, 8>(c.columns));
  return {start, c.row_stride, c.column_stride, uint16(rows), uint16(columns), is_part};
}

// A lane holds neighbouring columns, which it stores N at a time.
template <int N, bool ADD, class Sums>
DEVICE void store_runs(const Sums& warp, const Place& place, Out alpha) {
  using Run = Pack<Out, N>;
  constexpr int RUNS = 2 * NI / N;
  const Lane lane;
  const int top = lane.top + lane.g, left = lane.left + 2 * lane.t;
  const int rows = place.rows - top, columns = place.columns - left;
  const int64 across = N == 2 ? 1 : place.column_stride;
  Out* row = place.start + top * place.row_stride + left * across;
#pragma unroll
  for (int r = 0; r < 2 * MI; row += (r++ % 2 ? ROW_STEP - 8 : 8) * place.row_stride) {
    if (r / 2 * ROW_STEP + r % 2 * 8 >= rows) break;
    auto column = [](int j) { return j * N / 2 * COLUMN_STEP + j * N % 2; };
    auto at = [&](int j) { return reinterpret_cast<Run*>(row + column(j) * across); };
    Run old[RUNS] = {};
#pragma unroll
    for (int j = 0; ADD && j < RUNS; j++) {
      if (column(j) < columns) old[j] = *at(j);
    }
#pragma unroll
    for (int j = 0; j < RUNS; j++) {
      Run run;
#pragma unroll
      for (int i = 0; i < N; i++) {
        run.at[i] = scaled(warp.sum(r / 2, j * N / 2, r % 2 * 2 + j * N % 2 + i), alpha);
        if (ADD) run.at[i] = plus(old[j].at[i], run.at[i]);
      }
      if (column(j) < columns) store_streaming(at(j), run);
    }
  }
}

template <class Sums>
DEVICE void store_fragments(const Sums& warp, const Place place, Out alpha, uint32 flags) {
  const bool adds = flags & ACCUMULATE && !place.is_part;
  if (place.is_part) alpha = cast<Out>(1);
  if constexpr (sizeof(Out) <= 8) {
    if (place.column_stride == 1 && (place.row_stride | place.columns) % 2 == 0 &&
        uint64(place.start) % (2 * sizeof(Out)) == 0) {
      return adds ? store_runs<2, true>(warp, place, alpha)
                  : store_runs<2, false>(warp, place, alpha);
    }
  }
  adds ? store_runs<1, true>(warp, place, alpha) : store_runs<1, false>(warp, place, alpha);
}
