// Moves part of an operand to where panels.cuh says.
//
// X is the side along which the lines run, and Y has all other indices. The host turns an operand
// so that it is contiguous along Y. A warp takes 32 positions of Y by a span of 128 bytes of X:
// each lane reads the span at one position, and then the lanes write whole lines together.
#pragma once
#include "panels.cuh"

constexpr int WARPS = 8, CHUNKS = 8, SPAN = 16 * CHUNKS / sizeof(T), AT_ONCE = least(SPAN, 32);

// A matrix's copy: its first place, and those from cell to cell.
struct Cells { uint32 start, x_step, y_step; };

struct Scratch {
  uint4 chunks[32][CHUNKS];
  Pack<int32, 4> offsets[SPAN / 4];  // of the span's elements in the tensor

  DEVICE int32& offset(uint32 i) { return offsets[i / 4].at[i % 4]; }
};

// Permutes a lane's chunks, so that neither the lanes nor the lines meet in a bank.
DEVICE uint32 turn_of(uint32 lane) { return (lane * LINE_CHUNKS + lane % 8 * LINE_CHUNKS / 8) % 8; }

DEVICE uint32 in_span(uint32 element, uint32 part) {
  return (element / EDGE * PARTS + part) * EDGE + element % EDGE;
}

// Reads a lane's span, and clears all but its first `count` elements.
DEVICE void read_span(Scratch& scratch, const T* tensor, int32 own, int count, bool conjugated) {
  constexpr int WIDE = 16 / sizeof(Real);
  const uint32 lane = threadIdx.x % 32;
  __syncwarp();
  wait_for_previous_kernel();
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

// The span starts at `x`, and has `count` elements. The first `lines` lanes each give a `line`.
DEVICE void write_lines(const Scratch& scratch, uint4* panels, Cells cells, uint32 x, int count,
                        uint32 line, uint32 lines) {
  const uint32 lane = threadIdx.x % 32, chunk = lane % LINE_CHUNKS;
  const uint32 own = cells.start + line / EDGE * cells.y_step + line % EDGE * LINE_CHUNKS;
  const uint32 place = own + x / EDGE * cells.x_step + swizzle(line);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < LINE_CHUNKS; i++) {
    const uint32 y = (32 * i + lane) / LINE_CHUNKS, to = __shfl_sync(~0u, place, y) ^ chunk;
#pragma unroll
    for (int cell = 0; cell < CHUNKS / LINE_CHUNKS; cell++) {
      const uint4 words = scratch.chunks[y][(cell * LINE_CHUNKS + chunk) ^ turn_of(y)];
      const uint32 further = cell / PARTS * cells.x_step + cell % PARTS * (CELL_BYTES / 16);
      if (y < lines && cell / PARTS * EDGE < count) panels[to + further] = words;
    }
  }
}
