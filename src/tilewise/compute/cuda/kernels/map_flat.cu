// A map over one box of rank 1: ITEMS packs of WIDTH elements a thread, loaded before any store.
#include "boxes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) map_flat(PARAMETERS) {
  const Box& box = table.box(0);
  const auto offset = [&](int operand, Count index) {
    return box.start.of[operand] + Index(index) * box.axes()->strides.of[operand];
  };
  const Count whole = box.size_x / WIDTH * WIDTH;
  // Without packs the pass starts a little early, so that each warp writes whole sectors.
  const Count shift = WIDTH > 1 ? 0 : misalignment<32>(pointers, box.start.of[0]);
  const Count first = (Count(blockIdx.x) * ITEMS * THREADS + threadIdx.x) * WIDTH - shift;

  Values<WIDTH> values[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Count index = first + i * THREADS * WIDTH;
    if (index < whole) load_inputs(values[i], pointers, [&](int k) { return offset(k, index); });
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Count index = first + i * THREADS * WIDTH;
    if (index < whole) store_results(values[i], scalars, pointers, offset(0, index));
  }

  const Count odd = whole + threadIdx.x;
  if (WIDTH > 1 && blockIdx.x == 0 && odd < box.size_x) {
    Values<1> value;
    load_inputs(value, pointers, [&](int k) { return offset(k, odd); });
    store_results(value, scalars, pointers, offset(0, odd));
  }
}
