// Lays both operands out as panels.cuh describes.
//
// X is the side along which the lines run, and Y has all other indices in the operand's own order.
// The host turns an operand so that it is contiguous along Y. A warp takes 32 positions of Y by 128
// bytes of X: each lane reads those of one position, and then lanes write whole lines together.
#include "panels.cuh"

constexpr int WARPS = 8, CHUNKS = 8, SPAN = 16 * CHUNKS / sizeof(T), AT_ONCE = least(SPAN, 32);

struct Operand {
  Group x, y;             // the offsets are those in the tensor, the matrix and the line's number
  Divisor near, spans;    // the digits of a job: along Y, along X, and then along Y again
  Divisor blanks;         // lines of zeros that end each turned matrix; in Y they come last
  uint32 jobs, lines, terms;
  uint32 start, matrix, x_step, y_step;  // places; the steps are from cell to cell
  uint32 conjugated;
};

struct Shape {
  Operand operands[2];
  Axis axes[MAX_AXES];
};

struct Scratch {
  uint4 chunks[32][CHUNKS];
  Pack<int32, 4> offsets[SPAN / 4];
};

// Permutes a lane's chunks, so that neither the lanes nor the lines meet in a bank.
DEVICE uint32 turn_of(uint32 lane) { return (lane * LINE_CHUNKS + lane % 8 * LINE_CHUNKS / 8) % 8; }

DEVICE uint32 in_span(uint32 element, uint32 part) {
  return (element / EDGE * PARTS + part) * EDGE + element % EDGE;
}

DEVICE uint32 place_of_line(const Operand& operand, uint32 matrix, uint32 line) {
  const uint32 cell = operand.start + matrix * operand.matrix + line / EDGE * operand.y_step;
  return cell + line % EDGE * LINE_CHUNKS + swizzle(line);
}

// Reads a lane's span, and clears all but its first `count` elements.
DEVICE void read_span(Scratch& scratch, const T* tensor, int32 own, int count, bool conjugated) {
  constexpr int WIDE = 16 / sizeof(Real);
  const uint32 lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = 0; first < SPAN; first += AT_ONCE) {
    T values[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i += 4) {
      const Pack<int32, 4> four = scratch.offsets[(first + i) / 4];
#pragma unroll
      for (int j = 0; j < 4; j++) values[i + j] = tensor[int32(uint32(own) + four.at[j])];
    }
    Real parts[PARTS * AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const T value = factor<T>(values[i], conjugated);
      Real own[PARTS];
      memcpy(own, &value, sizeof(T));
#pragma unroll
      for (int part = 0; part < PARTS; part++) parts[in_span(i, part)] = own[part];
    }
#pragma unroll
    for (int i = 0; i < PARTS * AT_ONCE; i += WIDE) {
      uint4 words;
      memcpy(&words, parts + i, 16);
      scratch.chunks[lane][(first + i) / WIDE ^ turn_of(lane)] = words;
    }
  }
#pragma unroll 1
  for (uint32 i = PARTS * count; i < PARTS * SPAN; i++) {
    Real* own = reinterpret_cast<Real*>(scratch.chunks[lane]);
    own[in_span(i / PARTS, i % PARTS) ^ WIDE * turn_of(lane)] = Real{};
  }
}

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
    scratch.offsets[i / 4].at[i % 4] = at.exists ? at.offsets[0] : 0;
  }
  const Position at = locate(shape.axes, operand.y, top + lane);
  uint32 matrix = at.offsets[1], line = at.offsets[2];
  if (!at.exists) {
    matrix = top + lane - operand.y.size;
    line = operand.terms + operand.blanks.take_digit(matrix);
  }
  const uint32 place = place_of_line(operand, matrix, line);
  const int count = operand.x.size - x;
  __syncwarp();
  wait_for_previous_kernel();
  read_span(scratch, of_b ? b : a, at.exists * at.offsets[0], at.exists * count, operand.conjugated);
  __syncwarp();

#pragma unroll
  for (int i = 0; i < LINE_CHUNKS; i++) {
    const uint32 y = (32 * i + lane) / LINE_CHUNKS, chunk = lane % LINE_CHUNKS;
    const uint32 to = (__shfl_sync(~0u, place, y) ^ chunk) + x / EDGE * operand.x_step;
#pragma unroll
    for (int cell = 0; cell < CHUNKS / LINE_CHUNKS; cell++) {
      const uint4 words = scratch.chunks[y][(cell * LINE_CHUNKS + chunk) ^ turn_of(y)];
      const uint32 further = cell / PARTS * operand.x_step + cell % PARTS * (CELL_BYTES / 16);
      if (top + y < operand.lines && cell / PARTS * EDGE < count) panels[to + further] = words;
    }
  }
}
