// Reduces each run of a matrix's rows; with PRODUCT, multiplies a CSR matrix by a dense one.
// Macros: RESULT, INDEX, THREADS, COMBINE, PRODUCT.
//
// A team takes one run, with 2^across_bits neighbouring threads over the columns of the result and
// 2^along_bits such lines over the run. So the order of a sum depends on those two numbers alone.

// There is no formula; of program.cuh, only the arithmetic is used.
#define OPERANDS 1
#define INPUTS(F)
#define SCALARS(F)
#define STEPS return {};
#define ALIGNED 0
#include "combine.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_rows(Result* out, const INDEX* starts, const INDEX* columns, const Result* values,
                const Result* dense, int64 runs, int64 width, int across_bits, int along_bits) {
  const int across = 1 << across_bits, along = 1 << along_bits, bits = across_bits + along_bits;
  const int lane = threadIdx.x >> across_bits & (along - 1), teams = THREADS >> bits;
  const int64 strips = (width + across - 1) >> across_bits;
  for (int64 first = int64(blockIdx.x) * teams; first < runs * strips;
       first += int64(gridDim.x) * teams) {
    const int64 team = first + (threadIdx.x >> bits), run = strips == 1 ? team : team / strips;
    const int64 column = (team - run * strips) * across + (threadIdx.x & (across - 1));
    const bool exists = run < runs && column < width;
    Result total = identity();
    if (exists) {
      const int64 end = starts[run + 1];
#pragma unroll 4
      for (int64 p = int64(starts[run]) + lane; p < end; p += along) {
        if constexpr (PRODUCT) {
          total = combine(total, op::mul(values[p], dense[columns[p] * width + column]));
        } else {
          total = combine(total, values[p * width + column]);
        }
      }
    }
    total = combine_lanes(total, along, across);
    if (exists && lane == 0) out[run * width + column] = total;
  }
}
