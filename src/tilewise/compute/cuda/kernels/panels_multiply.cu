// Multiplies operands that lie as panels.cuh says. Mirrors panel_jobs.py.
//
// A block stays and takes tile after tile. One warp copies into a ring of stages, eight warps
// multiply and lay their sums on a sheet, and the other warps write that along C's own order.
#include "panels_write.cuh"

constexpr int THREADS = WORKERS + WRITERS + 32, MOST_EDGE = 256;
constexpr int AHEAD = 16;  // stretches that are brought into L2 early

// A tile of C. The blocks take the jobs in turn, and each ends with one that has no steps.
struct alignas(16) Job {
  uint16 rows, columns;
  uint32 steps, stretch;  // its first
  uint32 phase;
  int64 start;      // in C
  uint32 sides[2];  // where the offsets of its rows and of its columns are listed
};

// Part of a tile's sum, whose steps lie evenly in the copies of A and B. Those of a block follow
// each other, and end with one that has no steps. A tile's odd step comes first, in its own stage.
struct alignas(16) Stretch {
  uint32 places[2], apart[2], bytes[2];
  uint32 steps, later;  // its own, and the tile's after it
};

struct Shape {
  const Job* jobs;
  const Stretch* stretches;
  const int32* offsets;
  Room room;
  Writing writing;
};

// Calls visit(job, next) for each of the block's jobs, which are looked up well before. If the
// compiler knew their place to be uniform, it would wait for them at once.
template <class Visit> DEVICE void for_each_job(const Shape& shape, Visit visit) {
  const Job* own = shape.jobs + pinned(blockIdx.x);
#pragma unroll 1
  for (Job job = *own, next = *(own += gridDim.x); job.steps;) {
    const Job later = *(own += gridDim.x);
    visit(job, next);
    job = next, next = later;
  }
}

// The whole warp runs this, so that its values are known to be uniform, as the copy engine needs.
DEVICE void copy(const Shape& shape, Barriers& barriers, char* memory, const uint4* panels) {
  const Room& room = shape.room;
  const Stretch* own = shape.stretches + shape.jobs[blockIdx.x].stretch;
  Stretch now = *own;
  Turn ring;
  uint32 held = 0, bytes = 0;  // steps in the stage that is being filled, and their bytes
  wait_for_previous_kernel();
#pragma unroll 1
  for (Stretch next; now.steps; now = next) {
    next = *++own;
    prefetch_into_l2(own + AHEAD);
#pragma unroll 1
    for (uint32 left = now.steps; left > 0; left--) {
      Barrier& filled = barriers.filled[ring.stage];
      if (!held) barriers.emptied[ring.stage].wait(ring.parity ^ 1);
      char* to = memory + (ring.stage * STAGE_STEPS + held++) * room.step;
      bytes += now.bytes[0] + now.bytes[1];
      const bool is_last = (left - 1 + now.later) % STAGE_STEPS == 0;
      if (is_elected()) {
        copy_bulk(to, panels + now.places[0], now.bytes[0], filled);
        copy_bulk(to + room.b_start, panels + now.places[1], now.bytes[1], filled);
        if (is_last) filled.arrive_expecting(bytes);
      }
      now.places[0] += now.apart[0], now.places[1] += now.apart[1];
      if (is_last) held = bytes = 0, ring.advance(room.stages);
    }
  }
}

DEVICE void write(const Shape& shape, Barriers& barriers, const char* sheet, Stored* c) {
  __shared__ int32 tables[2][2][MOST_EDGE];  // for every other tile, and for each side
  const uint32 own = threadIdx.x - WORKERS;
  int32 ahead[3];  // of a row and of two columns
  auto look_up = [&](const Job& job) {
    if (own < job.rows) ahead[0] = shape.offsets[job.sides[0] + own];
    if (own < job.columns) ahead[1] = shape.offsets[job.sides[1] + own];
    if (own + WRITERS < job.columns) ahead[2] = shape.offsets[job.sides[1] + own + WRITERS];
  };
  look_up(shape.jobs[blockIdx.x]);
  Turn turn, table;
  for_each_job(shape, [&](Job job, Job next) {
    auto& offsets = tables[table.stage];
    offsets[0][own] = ahead[0], offsets[1][own] = ahead[1];
    if (own + WRITERS < MOST_EDGE) offsets[1][own + WRITERS] = ahead[2];
    look_up(next);
    auto side = [&](uint32 across) {
      return Side{offsets[across], across ? job.columns : job.rows, shape.room.steps[across]};
    };
    const Sheet laid{sheet, side(shape.writing.fast), side(!shape.writing.fast), int(job.phase)};
    meet<1, WRITERS>();
    barriers.laid.wait(turn.parity);
    write_sheet(shape.writing, laid, summed_once(c + job.start));
    barriers.written.arrive();
    turn.advance(1), table.advance(2);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    panels_multiply(Stored* c, const uint4* panels, Out alpha,
                    const __grid_constant__ Shape shape) {
  extern __shared__ char dynamic[];
  __shared__ Barriers all_barriers;
  Barriers& barriers = *settled(&all_barriers);
  char* memory = settled(dynamic + -shared_address(dynamic) % 1024);  // as the swizzle needs
  if (threadIdx.x < MOST_STAGES) {
    barriers.filled[threadIdx.x].reset(1), barriers.emptied[threadIdx.x].reset(READERS);
  }
  if (threadIdx.x == 0) barriers.laid.reset(WORKERS), barriers.written.reset(WRITERS);
  fence_for_copies();
  __syncthreads();
  release_next_kernel();

  // C is touched only after the first copies, so only their warp waits for the kernel before.
  if (threadIdx.x < WORKERS) {
    set_register_count<176, true>();
    Worker worker{shape.room, barriers, memory, alpha};
    for_each_job(shape, [&](Job job, Job) {
      multiply_tile(worker, uniform(job.rows), uniform(job.columns), uniform(job.steps));
    });
  } else {
    set_register_count<80, false>();
    if (uniform(threadIdx.x / 32) == THREADS / 32 - 1) copy(shape, barriers, memory, panels);
    else write(shape, barriers, memory + shape.room.sheet, c);
  }
}
