// Lays out both operands of a dense contraction. Mirrors panel_layout.py.
#include "contract_index.cuh"
#include "panels_pack.cuh"

struct Operand {
  Group x, y;           // the offsets are those in the tensor, the matrix's number and the line's
  Divisor near, spans;  // the digits of a job: along Y, along X, and then along Y again
  Divisor blanks;       // lines of zeros that end each turned matrix; in Y they come last
  uint32 jobs, lines, terms;
  Cells cells;
  uint32 matrix_places, conjugated;
};

struct Shape {
  Operand operands[2];
  Axis axes[MAX_AXES];
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    panels_pack(uint4* panels, const T* a, const T* b, const __grid_constant__ Shape shape) {
  __shared__ Scratch scratches[WARPS];
  release_next_kernel();
  const uint32 lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  Scratch& scratch = scratches[warp];
  uint32 job = blockIdx.x * WARPS + warp;
  const bool of_b = job >= shape.operands[0].jobs;
  job -= of_b * shape.operands[0].jobs;
  const Operand& operand = shape.operands[of_b];
  const uint32 near = operand.near.take_digit(job), x = operand.spans.take_digit(job) * SPAN;
  const uint32 top = (job * operand.near.value + near) * 32;
  if (top >= operand.lines) return;

  for (uint32 i = lane; i < SPAN; i += 32) {
    const Position at = locate(shape.axes, operand.x, x + i);
    scratch.offset(i) = at.exists * at.offsets[0];
  }
  const Position at = locate(shape.axes, operand.y, top + lane);
  uint32 matrix = at.offsets[1], line = at.offsets[2];
  if (!at.exists) {
    matrix = top + lane - operand.y.size;
    line = operand.terms + operand.blanks.take_digit(matrix);
  }
  Cells cells = operand.cells;
  cells.start += matrix * operand.matrix_places;
  const int count = operand.x.size - x;
  const int32 own = at.exists * at.offsets[0];
  read_span(scratch, of_b ? b : a, own, at.exists * count, operand.conjugated);
  write_lines(scratch, panels, cells, x, count, line, operand.lines - top);
}
