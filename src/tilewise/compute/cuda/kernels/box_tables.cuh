// What the box kernel is told of a contraction. Mirrors box_tables.py.
// Offsets in global memory count elements from a tensor's lowest; those in shared memory, bytes.
#pragma once
#include "contract_index.cuh"

constexpr int MOST_STAGES = 8, MOST_SHEETS = 2;
constexpr uint32 FLAG_SHIFT = 19, PAST_END = 1 << 10, OVERLAPS = 1 << 11, PADDING = 1 << 12;

// An index that is cut into several boxes. The last box steps back to end with the index.
struct alignas(16) Cut {
  Divisor below, count;  // its digit is number / below % count
  uint32 edge, last;     // a box starts at min(digit * edge, last)
  uint32 flag;           // raised in the last box, if that overlaps the one before
  uint32 summed;         // whether the number is that of a step, not of a box of the result
  uint32 strides[4];
};

// A contiguous stretch of a tensor's box, or a segment of a long one of C. `shared` starts with 13
// flags: a thread leaves its piece out if it has raised one of them too.
struct alignas(8) Run { uint32 global, shared; };

// A team of threads takes `together` runs at a time, and each of `lanes` threads a piece of one.
struct Runs {
  uint32 table, end;  // in shared memory
  uint32 lanes, together;
  uint32 bulk;        // if not 0, the copy engine takes whole runs for so many warps
  uint32 origin;      // of the first box's lowest element
  uint32 last;        // the offset of a run's last element in bytes, and for C in pieces its lane
  uint32 careful;     // boxes from this offset on reach into the tensor's last 16 bytes
  uint32 elements;    // from the tensor's lowest to its highest
};

// A row or column of a warp's sums: where it lies in its operand's stage, and in the sheet.
struct alignas(8) Seat { uint32 operand, sheet; };
struct alignas(8) Term { uint32 a, b; };
struct Terms { uint32 table, rounds; };

struct Shape {
  Runs a, b, c;
  Terms terms[4];  // by the flags of the summed indices: those that no earlier step had
  Divisor boxes;   // of the result; beyond them, the number counts the parts of the sum
  Divisor part_steps;
  uint32 jobs, steps;
  uint32 cuts_start, cuts;  // their table in shared memory
  uint32 part_elements;
  uint32 warps, flags;
  uint32 wide;                   // whether C is written 16 bytes at a time
  uint32 run_flag, overlapping;  // under this flag, so many lanes (or bytes) raise OVERLAPS
  uint32 table_bytes, stages, stage_bytes, b_start;
  uint32 sheet_start, sheets, sheet_bytes, shares;  // whether the sheet lies over the stages
  uint32 zero;                                      // the end of shared memory, which holds zeros
};

struct Corner { uint32 offsets[3], flags; };

DEVICE Corner corner_of(const Shape& shape, const char* memory, uint32 box, uint32 step) {
  const Cut* cuts = reinterpret_cast<const Cut*>(memory + shape.cuts_start);
  Corner corner{};
#pragma unroll 1
  for (const Cut* cut = cuts; cut < cuts + shape.cuts; cut++) {
    uint32 number = cut->summed ? step : box;
    cut->below.take_digit(number);
    const uint32 wanted = cut->count.take_digit(number) * cut->edge, start = min(wanted, cut->last);
#pragma unroll
    for (int i = 0; i < 3; i++) corner.offsets[i] += start * cut->strides[i];
    corner.flags |= wanted > start ? cut->flag : 0;
  }
  return corner;
}

// A warp works out 32 corners at a time, one in each lane.
DEVICE Corner of_lane(Corner corner, uint32 lane) {
#pragma unroll
  for (uint32& offset : corner.offsets) offset = __shfl_sync(~0u, offset, lane);
  corner.flags = __shfl_sync(~0u, corner.flags, lane);
  return corner;
}

// A thread's share of a table of runs, which lists two for each member of the team in turn.
struct Share {
  uint32 lane, first;

  DEVICE Share(const Runs& runs, uint32 thread) : lane(thread % runs.lanes) {
    // A warp starts its bulk copies one by one, so they are spread over the warps.
    const uint32 member = runs.bulk ? thread % 32 * runs.bulk + thread / 32 : thread / runs.lanes;
    first = member < runs.together ? runs.table + member * 2 * sizeof(Run) : runs.end;
  }

  // Calls visit(batch) for N runs at a time. Each batch is looked up during the one before.
  template <int N, class Visit>
  DEVICE void for_each(const char* memory, const Runs& runs, Visit visit) const {
    using Two = Pack<Run, 2>;
    const uint32 step = runs.together * sizeof(Two);
    Run next[N];
    auto look_up = [&](uint32 at) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const Two two = *reinterpret_cast<const Two*>(memory + at + i / 2 * step);
        next[i] = two.at[0], next[i + 1] = two.at[1];
      }
    };
    if (first == runs.end) return;
    look_up(first);
#pragma unroll 1
    for (uint32 at = first; at < runs.end;) {
      Run batch[N];
#pragma unroll
      for (int i = 0; i < N; i++) batch[i] = next[i];
      at += N / 2 * step;
      look_up(at < runs.end ? at : first);
      visit(batch);
    }
  }
};
