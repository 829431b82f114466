// A strided contraction in boxes: ranges of every index, chosen so that each tensor has long
// contiguous runs in them. All boxes have one shape, so the host lists their runs beforehand.
//
// A block stays on its multiprocessor and takes box after box. Four warps copy the operands' runs
// into a ring of stages, where they keep their order and their alignment. The workers multiply, and
// lay the sums out on a sheet in the order of C. The others write the sheet's runs.
// Macros: ELEMENT; STORED, the type of C; MI, NI, ZI (a warp's sums); WORKERS, WRITERS (threads).
#include "box_moves.cuh"

constexpr int COPIERS = 128, THREADS = WORKERS + COPIERS + WRITERS;
constexpr int FEW = 56;  // registers of a thread that does not multiply
constexpr int REGISTERS = 65536 / THREADS / 8 * 8 * THREADS;
constexpr int MANY = (REGISTERS - FEW * (THREADS - WORKERS)) / WORKERS / 8 * 8;

struct alignas(16) Header {
  Term start;
  uint32 terms;
  uint16 rounds, shift;  // that of the job's sheet
};

struct Shared {
  Barrier filled[MOST_STAGES], emptied[MOST_STAGES], laid[MOST_SHEETS], written[MOST_SHEETS];
  Header headers[MOST_STAGES];
};

struct Job {
  uint32 box, part, first, end;  // the last two are steps

  DEVICE Job(const Shape& shape, uint32 number) : part(number) {
    box = shape.boxes.take_digit(part);
    first = part * shape.part_steps.value, end = min(first + shape.part_steps.value, shape.steps);
  }

  DEVICE uint32 box_in(const uint32* order) const { return order ? order[box] : box; }
};

DEVICE void multiply(const Shape& shape, Shared& shared, char* memory, Out alpha) {
  Warp warp(memory, shape);
  Turn ring, sheet;
  for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
    const Job job(shape, number);
    warp.clear();
    uint32 shift;
#pragma unroll 1
    for (uint32 left = job.end - job.first; left > 0; left--, ring.advance(shape.stages)) {
      shared.filled[ring.stage].wait(ring.parity);
      const Header header = shared.headers[ring.stage];
      warp.add_stage(header.start, {header.terms, header.rounds});
      shift = header.shift;
      fence_for_copies();
      shared.emptied[ring.stage].arrive();
    }
    warp.scale(alpha);
    if (shape.shares) meet_some(32 * shape.warps);
    shared.written[sheet.stage].wait(sheet.parity ^ 1);
    warp.fill_sheet(shape.sheet_start + sheet.stage * shape.sheet_bytes + BULK_STORES * shift);
    if (shape.shares || (BULK_STORES && shape.c.bulk)) fence_for_copies();
    shared.laid[sheet.stage].arrive();
    sheet.advance(shape.sheets);
  }
}

DEVICE Stored* box_of(const Shape& shape, Stored* c, Corner corner, const Job& job) {
  return c + uint32(shape.c.origin + corner.offsets[2]) + uint64(job.part) * shape.part_elements;
}

DEVICE void copy(const Shape& shape, Shared& shared, char* memory, Stored* c, const T* a,
                 const T* b, const uint32* order) {
  const Share of_a(shape.a, threadIdx.x - WORKERS), of_b(shape.b, threadIdx.x - WORKERS);
  Corner corners;
  uint32 done = 0, known = -32;  // of this block's steps, as if all parts were equally long
  Turn ring, sheet;
  for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
    const Job job(shape, number);
    if (shape.shares) shared.written[0].wait(sheet.parity ^ 1);
    for (uint32 now = done; now < done + job.end - job.first; now++, ring.advance(shape.stages)) {
      if (now - known >= 32) {
        uint32 turn = (known = now) + threadIdx.x % 32;
        const uint32 step = shape.part_steps.take_digit(turn);
        const Job later(shape, blockIdx.x + turn * gridDim.x);
        corners = corner_of(shape, memory, later.box_in(order), later.first + step);
      }
      const Corner corner = of_lane(corners, now - known);
      const uint32 stage = shape.table_bytes + ring.stage * shape.stage_bytes;
      Barrier& filled = shared.filled[ring.stage];
      shared.emptied[ring.stage].wait(ring.parity ^ 1);
      const Term start{
          copy_runs(memory, stage, a, corner.offsets[0], shape.a, of_a, filled),
          copy_runs(memory, stage + shape.b_start, b, corner.offsets[1], shape.b, of_b, filled)};
      filled.arrive_after_copies();
      if (threadIdx.x == WORKERS) {
        const Terms terms = shape.terms[corner.flags % 4];
        const uint16 shift = sheet_shift(shape, box_of(shape, c, corner, job));
        shared.headers[ring.stage] = {start, terms.table, uint16(terms.rounds), shift};
        filled.arrive();
      }
    }
    done += shape.part_steps.value, sheet.advance(1);
  }
  wait_for_all_copies();
}

DEVICE void write(const Shape& shape, Shared& shared, const char* memory, Stored* c,
                  const uint32* order) {
  const Share share(shape.c, threadIdx.x - WORKERS - COPIERS);
  Turn ring;
  Corner corners;
  for (uint32 number = blockIdx.x, done = 0; number < shape.jobs; number += gridDim.x, done++) {
    if (done % 32 == 0) {
      const Job later(shape, number + threadIdx.x % 32 * gridDim.x);
      corners = corner_of(shape, memory, later.box_in(order), 0);
    }
    const Corner corner = of_lane(corners, done % 32);
    Stored* box = box_of(shape, c, corner, Job(shape, number));
    shared.laid[ring.stage].wait(ring.parity);
    const uint32 sheet = shape.sheet_start + ring.stage * shape.sheet_bytes;
    write_box(shape, memory, sheet, box, corner.flags, share);
    shared.written[ring.stage].arrive();
    ring.advance(shape.sheets);
  }
}

// If `wanted` is not null, the kernel does nothing unless an earlier one has set that word.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    contract_box(Stored* c, const T* a, const T* b, const uint4* tables, const uint32* order,
                 const uint32* wanted, Out alpha, const __grid_constant__ Shape shape) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Shared shared;
  for (uint32 i = threadIdx.x; i < shape.table_bytes / 16; i += THREADS) {
    reinterpret_cast<uint4*>(memory)[i] = tables[i];
  }
  if (threadIdx.x < MOST_STAGES) {
    shared.filled[threadIdx.x].reset(COPIERS + 1);
    shared.emptied[threadIdx.x].reset(32 * shape.warps);
  }
  if (threadIdx.x < MOST_SHEETS) {
    shared.laid[threadIdx.x].reset(32 * shape.warps);
    shared.written[threadIdx.x].reset(WRITERS);
  }
  if (threadIdx.x == 0) *reinterpret_cast<uint4*>(memory + shape.zero) = {};
  fence_for_copies();
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  if (wanted && !*wanted) return;

  if (threadIdx.x < WORKERS) {
    set_register_count<MANY, true>();
    if (threadIdx.x / 32 < shape.warps) multiply(shape, shared, memory, alpha);
  } else {
    set_register_count<FEW, false>();
    if (threadIdx.x < WORKERS + COPIERS) copy(shape, shared, memory, c, a, b, order);
    else write(shape, shared, memory, c, order);
  }
}
