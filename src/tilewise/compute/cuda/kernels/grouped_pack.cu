// Lays out the matrices of a grouped contraction as panels. Mirrors panel_groups.py.
#include "panels_pack.cuh"

struct alignas(16) Matrix {
  int64 offset;
  int32 x_stride, y_stride;
  uint32 x_size, y_size, lines;  // those beyond Y hold zeros
  Cells cells;
  uint32 of_b, conjugated;
};

struct alignas(16) Job { uint32 matrix, x, top; };

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    grouped_pack(uint4* panels, const T* a, const T* b, const Matrix* matrices, const Job* jobs,
                 uint32 job_count) {
  __shared__ Scratch scratches[WARPS];
  release_next_kernel();
  const uint32 lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  if (blockIdx.x * WARPS + warp >= job_count) return;
  Scratch& scratch = scratches[warp];
  const Job job = jobs[blockIdx.x * WARPS + warp];
  const Matrix matrix = matrices[job.matrix];
  const int count = matrix.x_size - job.x;
  for (int i = lane; i < SPAN; i += 32) scratch.offset(i) = i < count ? i * matrix.x_stride : 0;
  const uint32 line = job.top + lane;
  const bool exists = line < matrix.y_size;
  const int32 own = job.x * matrix.x_stride + min(line, matrix.y_size - 1) * matrix.y_stride;
  const T* tensor = summed_once((matrix.of_b ? b : a) + matrix.offset);
  read_span(scratch, tensor, own, exists * count, matrix.conjugated);
  write_lines(scratch, panels, matrix.cells, job.x, count, line, matrix.lines - job.top);
}
