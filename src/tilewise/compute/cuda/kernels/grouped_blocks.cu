// Sums of products of matrices of any shapes: each block runs one job through its list of pairs.
#include "contract_block.cuh"
#include "grouped_feed.cuh"
#include "grouped_store.cuh"

// A block starts with a chain of look-ups. Those of later blocks are brought into L2 for them.
DEVICE void prepare_later_jobs(const Work& work) {
  constexpr uint32 LATER = 64 * RESIDENT;
  if (blockIdx.x + 2 * LATER >= gridDim.x) return;
  prefetch_into_l2(work.jobs + blockIdx.x + 2 * LATER);
  const Job& job = work.jobs[blockIdx.x + LATER];
  const int output = job.output, pair = job.pair;
  prefetch_into_l2(work.pair_a + pair), prefetch_into_l2(work.pair_b + pair);
  prefetch_into_l2(work.c + output), prefetch_into_l2(&work.c[output].columns);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_blocks(const __grid_constant__ Work work, Out alpha, int a_mode, int b_mode) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Panels panels;
  __shared__ Place place;
  release_next_kernel();

  const Job job = work.jobs[blockIdx.x];
  if (threadIdx.x == WORKERS - 1) prepare_later_jobs(work);
  const Place mine = place_of(work, job);
  Feed feed{work, panels, blockIdx.x, a_mode, b_mode, mine.rows, mine.columns,
            uint32(job.skipped) * BK};
  feed.look_ahead();
  if (threadIdx.x == 0) place = mine;
  run_block(feed, job.steps, memory, work.flags,
            [&](const Warp& warp) { store_fragments(warp, place, alpha, work.flags); });
  end_in_order();
}
