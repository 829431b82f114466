// Lays both operands out for pieces_gemm.cu, each block one step of one tile. Macro: ELEMENT.
#include "pieces.cuh"

constexpr int PITCH = DEPTH + 1;

struct Shared {
  float tile[EDGE * PITCH];
  const char* rows[EDGE];  // null past the edge
  int64 terms[TERMS];
  bool exist[TERMS];
};

// Beyond this range a product of pieces might overflow, or lose bits as it underflows.
DEVICE bool is_fit(float x) { return x == 0 || (fabs(x) >= 0x1p-60f && fabs(x) <= 0x1p48f); }

template <int LINES, bool ALONG_ROWS> DEVICE bool read_tile(Shared& shared, bool conjugated) {
  constexpr int COUNT = LINES * TERMS / WORKERS, BATCH = 16 / PARTS;
  auto row = [](int i) { return ALONG_ROWS ? i % LINES : i / TERMS; };
  auto term = [](int i) { return ALONG_ROWS ? i / LINES : i % TERMS; };
  bool fit = true;
#pragma unroll 1
  for (int first = 0; first < COUNT; first += BATCH) {
    T values[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
      const uint32 i = (first + j) * WORKERS + threadIdx.x;
      const char* line = shared.rows[row(i)];
      const bool exists = line && shared.exist[term(i)];
      values[j] = exists ? *reinterpret_cast<const T*>(line + shared.terms[term(i)]) : T{};
    }
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
      const uint32 i = (first + j) * WORKERS + threadIdx.x;
      const complex64 x = factor<complex64>(values[j], conjugated);
      float* to = shared.tile + row(i) * PITCH + term(i) * PARTS;
      to[PARTS - 1] = x.im, to[0] = x.re;
      fit &= is_fit(x.re) & is_fit(x.im);
    }
  }
  return fit;
}

DEVICE void write_a(const float* tile, float4* to) {
  const uint32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const float* own = tile + (16 / PARTS * warp + g) * PITCH + 2 * t;
  constexpr int APART = PARTS == 2 ? 8 : 8 * PITCH;
#pragma unroll
  for (int i = 0; i < A_QUADS; i++, own += 8 * PARTS) {
    to[i * WORKERS + threadIdx.x] = {own[0], own[1], own[APART], own[APART + 1]};
  }
}

DEVICE void write_b(const float* tile, uint4* to) {
#pragma unroll
  for (uint32 i = threadIdx.x; i < PANEL_BYTES / 16; i += WORKERS) {
    const float* own = tile + i / 8 * PITCH + (i ^ i / 8) % 8 * 8;
    uint32 x[4][3];
#pragma unroll
    for (int j = 0; j < 4; j++) split(own[2 * j], own[2 * j + 1], x[j]);
#pragma unroll
    for (int p = 0; p < 3; p++) to[p * PANEL_BYTES / 16 + i] = {x[0][p], x[1][p], x[2][p], x[3][p]};
  }
}

template <int SLOT>
DEVICE void pack(const Shape& shape, Shared& shared, const char* tensor, uint32 number,
                 Workspace space) {
  constexpr int LINES = SLOT ? EDGE : ROWS;
  const Divisor tiles = SLOT ? shape.across : shape.down;
  // Blocks that share lines of the tensor run together.
  uint32 batch = shape.batch_first ? shape.batches.take_digit(number) : 0, tile, step;
  if (shape.along_rows[SLOT]) {
    tile = tiles.take_digit(number), step = shape.steps.take_digit(number);
  } else step = shape.steps.take_digit(number), tile = tiles.take_digit(number);
  batch += number;

  if (threadIdx.x < LINES) {
    const Position at = locate(shape.axes, SLOT ? shape.n : shape.m, tile * LINES + threadIdx.x);
    const int64 matrix = locate(shape.axes, shape.batch, batch).offsets[SLOT];
    shared.rows[threadIdx.x] = at.exists ? tensor + matrix + at.offsets[SLOT] : nullptr;
  } else if (const uint32 term = WORKERS - 1 - threadIdx.x; term < TERMS) {
    const Position at = locate(shape.axes, shape.k, step * TERMS + term);
    shared.terms[term] = at.offsets[SLOT], shared.exist[term] = at.exists;
  }
  __syncthreads();
  const bool conjugated = shape.flags & (SLOT ? CONJ_B : CONJ_A);
  const bool fit = shape.along_rows[SLOT] ? read_tile<LINES, true>(shared, conjugated)
                                          : read_tile<LINES, false>(shared, conjugated);
  if (!fit) atomicOr(space.unfit, 1);
  __syncthreads();
  const uint64 place = (uint64(batch) * tiles.value + tile) * shape.steps.value + step;
  if (SLOT) write_b(shared.tile, reinterpret_cast<uint4*>(space.b + place * B_BYTES));
  else write_a(shared.tile, reinterpret_cast<float4*>(space.a + place * A_BYTES));
}

extern "C" __global__ void __launch_bounds__(WORKERS, 4)
    pieces_pack(const char* a, const char* b, Workspace space,
                const __grid_constant__ Shape shape) {
  __shared__ Shared shared;
  const uint32 of_a = shape.batches.value * shape.down.value * shape.steps.value;
  release_next_kernel();
  if (blockIdx.x < of_a) pack<0>(shape, shared, a, blockIdx.x, space);
  else pack<1>(shape, shared, b, blockIdx.x - of_a, space);
}
