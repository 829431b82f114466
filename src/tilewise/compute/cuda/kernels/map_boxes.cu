// A map over any boxes, in the output's order. A team of threads takes ITEMS packs of WIDTH
// elements a lane from one box; its job is the box and its number among that box's teams.
#include "boxes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) map_boxes(PARAMETERS) {
  const Count team =
      Count(blockIdx.x) * (THREADS >> table.shift_x) + (threadIdx.x >> table.shift_x);
  if (team >= table.job_count) return;
  const Index* job = table.jobs + 2 * int64(team);
  const Box& box = table.box(WORDS ? 0 : job[0]);
  const Count lanes = 1 << table.shift_x, size = box.size_x;
  const Count first = ((WORDS ? team : job[1]) * ITEMS * lanes + (threadIdx.x & lanes - 1)) * WIDTH;

  Offsets at[ITEMS];
  Count index[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) at[i] = box.start, index[i] = first + i * lanes * WIDTH;
  advance(at, index, box.axes(), table.rank_x);

  Values<WIDTH> values[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (first + i * lanes * WIDTH < size) {
      load_inputs(values[i], pointers, [&](int k) { return at[i].of[k]; });
    }
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (first + i * lanes * WIDTH < size) store_results(values[i], scalars, pointers, at[i].of[0]);
  }
}
