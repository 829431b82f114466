// Grouped outputs too thin for a block's tile, element by element. A job has 2^shift blocks.
// Macros: ELEMENT; PRODUCT, without which a job adds up the parts `pair` to `end` of a split sum.
#include "grouped_tables.cuh"

constexpr int THREADS = 64, TOGETHER = 4;

extern "C" __global__ void __launch_bounds__(THREADS)
    grouped_thin(const __grid_constant__ Work work, Out alpha, int step, int shift) {
  __shared__ Total shared[THREADS];
  const Job job = work.jobs[blockIdx.x >> shift];
  const Stack c = work.c[job.output];
  // An element's threads are spread over k, and then over the pairs.
  const uint32 term_bits = job.left & 255, lane_bits = term_bits + (job.left >> 8);
  const uint32 lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const uint32 thread = (blockIdx.x & (1 << shift) - 1) * THREADS + threadIdx.x;
  const uint32 element = job.top + (thread >> lane_bits), width = c.columns;
  const uint32 n = element % width, m = element / width % uint32(c.rows);
  const uint32 batch = element / width / uint32(c.rows);
  const bool exists = batch < job.batch;

  Total sum{};
#if PRODUCT
  release_next_kernel();
  const int64 term_lanes = 1 << term_bits;
  const int pair_lanes = lanes >> term_bits;
  for (int pair = job.pair + (lane >> term_bits); exists && pair < job.end; pair += pair_lanes) {
    const Stack a = work.a[work.pair_a[pair]], b = work.b[work.pair_b[pair]];
    const T* x = work.a_data + a.offset + batch * a.batch_stride + m * a.row_stride;
    const T* y = work.b_data + b.offset + batch * b.batch_stride + n * b.row_stride;
    const int64 first = pair == job.pair ? int64(job.skipped) * step : 0;
    const int64 end = pair == job.end - 1 ? min(int64(job.steps) * step, a.columns) : a.columns;
    for (int64 k = first + (lane & (term_lanes - 1)); k < end; k += TOGETHER * term_lanes) {
      T xs[TOGETHER], ys[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; i++) {
        const int64 at = k + i * term_lanes;
        xs[i] = at < end ? x[at * a.column_stride] : T{};
        ys[i] = at < end ? y[at * b.column_stride] : T{};
      }
      sum = plus(sum, dot(xs, ys, work.flags));
    }
  }
#else
  // Parts are compact and follow each other.
  const int64 size = job.batch * c.rows * c.columns;
  const Out* parts = reinterpret_cast<Out*>(work.workspace) + work.c[job.pair].offset + element;
  wait_for_previous_kernel();
#pragma unroll 8
  for (int part = lane; exists && part < job.end - job.pair; part += lanes) {
    sum = plus(sum, cast<Total>(parts[part * size]));
  }
#endif
  sum = add_lanes(sum, shared, lane, lanes, 0);
  if (exists && lane == 0) {
    const bool is_part = job.output >= work.outputs;
    Out* to = reinterpret_cast<Out*>(is_part ? work.workspace : work.out) + c.offset +
              batch * c.batch_stride + m * c.row_stride + n * c.column_stride;
    write_sum(to, sum, is_part ? cast<Out>(1) : alpha, is_part ? 0 : work.flags);
  }
  end_in_order();
}
