// Grouped products whose blocks stay, and take job after job. The copiers run ahead across the
// ends of jobs, and each warp stores its sums when it is done, so the tensor cores never drain.
// Macros: those of contract_block.cuh.
#define DEALT
#include "grouped_feed.cuh"
#include "grouped_ring.cuh"
#include "grouped_store.cuh"

struct Note {
  Place place;
  uint32 terms;  // none when the jobs have run out
  bool ends_job;
};

// A job starts with a chain of look-ups. While the first warp of copiers follows that of its own
// job, the second brings a later job's into L2.
DEVICE void prepare_later_job(const Work& work, uint32 number, uint32 jobs) {
  const uint32 lane = threadIdx.x - FIRST_COPIER - 32;
  if (lane >= 32 || number + gridDim.x >= jobs) return;
  if (lane == 0) prefetch_into_l2(work.jobs + number + gridDim.x);
  const Job job = work.jobs[number];
  const int pair = job.pair + lane / 2;
  const Stack* stack = work.c + job.output;
  if (lane < 30 && pair < job.end) {
    stack = lane % 2 ? work.b + work.pair_b[pair] : work.a + work.pair_a[pair];
  }
  prefetch_into_l2(stack), prefetch_into_l2(&stack->columns);
}

// `taken` counts the jobs after the blocks' first ones. Who gets which changes no result.
DEVICE void copy_jobs(const Work& work, Ring<Note>& ring, char* memory, int a_mode, int b_mode,
                      uint32 jobs, uint32* taken) {
  __shared__ Panels panels;
  __shared__ Place place;
  __shared__ uint32 next;
  const bool leads = threadIdx.x == THREADS - 1;
  Turn turn;
  for (uint32 number = blockIdx.x; number < jobs;) {
    uint32 ticket = jobs;
    if (leads && gridDim.x < jobs) ticket = gridDim.x + atomicAdd(taken, 1);
    const Job job = work.jobs[number];
    const Place mine = place_of(work, job);
    if (leads) place = mine;
    Feed feed{work, panels, number, a_mode, b_mode, mine.rows, mine.columns,
              uint32(job.skipped) * BK};
    feed.look_ahead();
    if (leads) next = ticket;
    prepare_later_job(work, number + gridDim.x / 2, jobs);
#pragma unroll 1
    for (int steps = job.steps; steps > 0; steps--, turn.advance(STAGES)) {
      meet<1, COPIERS>();
      ring.empty[turn.stage].wait(turn.parity ^ 1);
      const uint32 terms = feed.fill(memory, turn.stage * STAGE);
      ring.full[turn.stage].arrive_after_copies();
      if (leads) {
        ring.notes[turn.stage] = {place, terms, steps == 1};
        ring.full[turn.stage].arrive();
      }
    }
    number = next;
    meet<1, COPIERS>();
  }
  ring.empty[turn.stage].wait(turn.parity ^ 1);
  if (leads) {
    ring.notes[turn.stage].terms = 0;
    ring.full[turn.stage].arrive();
  }
  ring.full[turn.stage].arrive_after_copies();
  close_copy_group();
  wait_for_copy_groups<0>();
}

// Adds a stage to as many fragments as reach into `rows` x `columns`.
template <bool RAGGED, int M = MI, int N = NI>
DEVICE void multiply(Warp& warp, char* memory, uint32 stage, int terms, int rows, int columns) {
  if constexpr (RAGGED && M > 1) {
    if (rows <= (M - 1) * ROW_STEP) {
      return multiply<true, M - 1, N>(warp, memory, stage, terms, rows, columns);
    }
  }
  if constexpr (RAGGED && N > 1) {
    if (columns <= (N - 1) * COLUMN_STEP) {
      return multiply<true, M, N - 1>(warp, memory, stage, terms, rows, columns);
    }
  }
#pragma unroll
  for (int k = 0; k < BK; k += 8) {
    if (RAGGED && k > 0 && k >= terms) break;
    warp.multiply<false, M, N>(memory, stage * STAGE, k, rows, columns);
  }
}

DEVICE void multiply_jobs(Ring<Note>& ring, char* memory, int a_mode, int b_mode, Out alpha,
                          uint32 flags) {
  const Lane lane;
  Turn turn;
  while (true) {
    ring.full[turn.stage].wait(turn.parity);
    if (ring.notes[turn.stage].terms == 0) return;
    const int rows = uniform(ring.notes[turn.stage].place.rows - lane.top);
    const int columns = uniform(ring.notes[turn.stage].place.columns - lane.left);
    const bool whole = rows > (MI - 1) * ROW_STEP && columns > (NI - 1) * COLUMN_STEP;
    Warp warp(lane, a_mode, b_mode, flags);
    auto release = [&] {
      ring.empty[turn.stage].arrive();
      turn.advance(STAGES);
    };
#pragma unroll 1
    while (true) {
      const int terms = ring.notes[turn.stage].terms;
      const bool ends_job = ring.notes[turn.stage].ends_job;
      if (whole && terms > BK - 8) {
        multiply<false>(warp, memory, turn.stage, terms, rows, columns);
      } else if (rows > 0 && columns > 0) {
        multiply<true>(warp, memory, turn.stage, terms, rows, columns);
      }
      if (ends_job) break;
      release();
      ring.full[turn.stage].wait(turn.parity);
    }
    const Place place = ring.notes[turn.stage].place;
    release();
    store_fragments(warp, place, alpha, flags);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_stream(const __grid_constant__ Work work, Out alpha, int a_mode, int b_mode,
                   uint32 jobs, uint32* taken) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Ring<Note> ring;
  release_next_kernel();
  ring.open(COPIERS + 1, WORKERS);
  if (threadIdx.x >= WORKERS) {
    give_registers();
    copy_jobs(work, ring, memory, a_mode, b_mode, jobs, taken);
  } else {
    take_registers();
    multiply_jobs(ring, memory, a_mode, b_mode, alpha, work.flags);
  }
  end_in_order();
}
