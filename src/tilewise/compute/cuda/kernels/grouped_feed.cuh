// Copies a job's pairs of tiles into the stages, one step after another.
#pragma once
#include "contract_stage.cuh"
#include "grouped_tables.cuh"

constexpr int CHUNK = 16;  // pairs that are looked up together, a step before they are needed

// The block's rows of one matrix; strides in bytes.
struct alignas(16) Panel {
  const char* start;
  int64 row_stride, column_stride;
  uint32 depth, mode;
};

using Panels = Panel[2 * CHUNK][2];

struct Source {
  const char* start;
  int64 row_stride, column_stride;
  uint32 rows, terms;

  DEVICE Source(const char* start, int64 row_stride, int64 column_stride, uint32 rows, uint32 terms)
      : start(start), row_stride(row_stride), column_stride(column_stride), rows(rows),
        terms(terms) {}
  DEVICE Source(const Panel& panel, uint32 done, uint32 rows, uint32 terms)
      : Source(panel.start + done * panel.column_stride, panel.row_stride, panel.column_stride,
               rows, terms) {}
  DEVICE int64 row(uint32 r, int R) const { return r * row_stride + R * row_stride; }
  DEVICE const char* column(uint32 k, int K) const {
    return k + K < terms ? start + k * column_stride + K * column_stride : nullptr;
  }
};

// `rows` of a tile, from `start` on, get the widest copies that they allow.
DEVICE uint32 copy_mode(const Stack& stack, const T* start, uint32 rows, uint32 along_rows) {
  const int64 along = along_rows ? stack.row_stride : stack.column_stride;
  const int64 across = along_rows ? stack.column_stride : stack.row_stride;
  const uint32 run = along_rows ? rows : uint32(stack.columns);
  const bool wide = along == 1 && (across | run) % WIDE == 0 && uint64(start) % 16 == 0;
  return along_rows | (wide ? WIDE_COPIES : 0);
}

struct Feed {
  const Work& work;
  Panels& panels;
  const uint32 number;  // of the job
  const int a_mode, b_mode;  // ALONG_ROWS or not
  const uint32 rows, columns;
  uint32 done;      // terms of the present pair
  uint32 pair = 0;  // counted from the job's first

  DEVICE void look_ahead() {
    const uint32 thread = threadIdx.x - FIRST_COPIER;
    if (thread >= 2 * CHUNK) return;
    const Job job = work.jobs[number];
    const uint32 ahead = pair + thread / 2, side = thread % 2;
    if (job.pair + ahead >= job.end) return;
    const int* pairs = side ? work.pair_b : work.pair_a;
    const Stack stack = (side ? work.b : work.a)[pairs[job.pair + ahead]];
    const T* start = (side ? work.b_data : work.a_data) + stack.offset +
                     job.batch * stack.batch_stride +
                     (side ? job.left : job.top) * stack.row_stride;
    const uint32 mode = copy_mode(stack, start, side ? columns : rows, side ? b_mode : a_mode);
    constexpr int64 SIZE = sizeof(T);
    panels[ahead % (2 * CHUNK)][side] = {
        reinterpret_cast<const char*>(start), stack.row_stride * SIZE, stack.column_stride * SIZE,
        uint32(stack.columns), mode};
  }

  DEVICE uint32 fill(char* memory, uint32 stage) {
    const Panel of_a = panels[pair % (2 * CHUNK)][0], of_b = panels[pair % (2 * CHUNK)][1];
    const uint32 left = of_a.depth - done, terms = min(left, uint32(BK));
    fill_stage<BM>(memory, stage, Source(of_a, done, rows, terms), of_a.mode);
    fill_stage<BN>(memory, stage + A_ELEMENTS, Source(of_b, done, columns, terms), of_b.mode);
    done += BK;
    if (left <= BK) {
      done = 0;
      if (++pair % CHUNK == 0) look_ahead();
    }
    return terms;
  }
};
