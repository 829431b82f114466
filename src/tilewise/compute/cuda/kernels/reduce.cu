// A reduction over the Y axes of a run of boxes, keeping the X axes, in a fixed order.
//
// A team of threads takes one strip of X and one part of the run. With ACROSS, neighbouring threads
// and the WIDTH elements of a pack lie along X; otherwise along Y. FLAT says that Y has one axis.
#include "boxes.cuh"
#include "combine.cuh"

constexpr int WIDTH_X = ACROSS ? WIDTH : 1, WIDTH_Y = ACROSS ? 1 : WIDTH;

struct Job {
  Index box;           // where the part starts
  Count skip, length;  // of the part, in elements of Y
  Count strip;
  Index shift;         // of the part's results in the output
};

DEVICE Job find_job(const Table& table, Count team) {
  if (!WORDS) return reinterpret_cast<const Job*>(table.jobs)[team];
  const Box& box = table.box(0);
  const Count strips = ceil_div(box.size_x, WIDTH_X << table.shift_x), part = team / strips;
  const Count length = table.part_length, skip = part * length;
  return {0, skip, min(length, box.size_y - skip), team % strips, Index(part * box.size_x)};
}

// Takes in the packs at y, y + stride, ... of one row of a box, N at a time while N lie below
// `stop`.
template <int N>
DEVICE void sweep(Result (&totals)[WIDTH], const Offsets& row, const Axis* axes, int rank, Count& y,
                  Count stride, Count stop, const Pointers& pointers, const Scalars& scalars) {
#pragma unroll 1
  for (; y + (N - 1) * stride < stop; y += N * stride) {
    Offsets at[N];
    Count index[N];
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] = row, index[i] = y + i * stride;
    advance(at, index, axes, FLAT ? 1 : rank);
    Values<WIDTH> values[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      load_inputs(values[i], pointers, [&](int k) { return at[i].of[k]; });
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 0; j < WIDTH; ++j)
        totals[j] = combine(totals[j], evaluate(values[i], scalars, j));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce(PARAMETERS) {
  const int lanes_x = 1 << table.shift_x, lanes_y = 1 << table.shift_y;
  const int lane_x = threadIdx.x >> (ACROSS ? 0 : table.shift_y) & lanes_x - 1;
  const int lane_y = threadIdx.x >> (ACROSS ? table.shift_x : 0) & lanes_y - 1;
  const int shift = table.shift_x + table.shift_y;
  const Count team = Count(blockIdx.x) * (THREADS >> shift) + (threadIdx.x >> shift);
  release_next_kernel();
  wait_for_previous_kernel();

  Result totals[WIDTH];
#pragma unroll
  for (Result& total : totals) total = identity();
  Result* out = nullptr;
  Index out_stride = 0;
  if (team < table.job_count) {
    Job job = find_job(table, team);
    const Count x = (job.strip * lanes_x + lane_x) * WIDTH_X;
    if (x < table.box(job.box).size_x) {
      do {
        const Box& box = table.box(job.box++);
        const Offsets row = advanced(box.start, x, box.axes(), table.rank_x);
        const Count stop = min(box.size_y, job.skip + job.length);
        const Axis* axes = box.axes() + table.rank_x;
        const Count stride = lanes_y * WIDTH_Y;
        Count y = job.skip + lane_y * WIDTH_Y;
        sweep<ITEMS>(totals, row, axes, table.rank_y, y, stride, stop, pointers, scalars);
        sweep<1>(totals, row, axes, table.rank_y, y, stride, stop, pointers, scalars);
        job.length -= stop - job.skip;
        job.skip = 0;
        out = static_cast<Result*>(pointers.to[0]) + row.of[0] + job.shift;
        out_stride = box.axes()->strides.of[0];
      } while (!WORDS && job.length);
    }
  }

#pragma unroll
  for (int j = WIDTH_X; j < WIDTH; ++j) totals[0] = combine(totals[0], totals[j]);
#pragma unroll
  for (int j = 0; j < WIDTH_X; ++j) {
    const Result total = combine_lanes(totals[j], lanes_y, ACROSS ? lanes_x : 1);
    if (out && lane_y == 0) out[j * out_stride] = total;
  }
}
