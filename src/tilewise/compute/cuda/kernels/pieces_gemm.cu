// Multiplies what pieces_pack.cu has laid out, unless that found an unfit element. Macro: ELEMENT.
//
// A block stays and takes tile after tile. One thread copies, and two warpgroups take turns on the
// tensor cores. Those truncate as they add, so each step is summed apart, smallest products first,
// and then added to the total with proper rounding.
#include "hopper.cuh"
#include "pieces.cuh"

constexpr int A_STAGES = 2, B_STAGES = 3, THREADS = WORKERS + 128, BAND = 12;
constexpr int64 MISSING = -0x7fffffffffffffff - 1;

struct Shared {
  Barrier a_filled[A_STAGES], a_emptied[A_STAGES], b_filled[B_STAGES], b_emptied[B_STAGES], turn[2];
  int64 columns[2][2][EDGE];  // in C; for each warpgroup, and for every other tile
};

// Tiles go down a band of columns, so that those that run together share operands in L2.
struct Tile {
  uint32 batch, row, column;

  DEVICE Tile(const Shape& shape, uint32 number) {
    const uint32 down = shape.down.value, across = shape.across.value;
    batch = number / (down * across), number %= down * across;
    const uint32 left = number / (BAND * down) * BAND, width = min(across - left, BAND);
    number %= BAND * down;
    row = number / width, column = left + number % width;
  }
};

DEVICE void copy(const Shape& shape, Shared& shared, char* memory, Workspace space, uint32 tiles) {
  const uint64 steps = shape.steps.value;
  Turn a, b;
  for (uint32 number = blockIdx.x; number < tiles; number += gridDim.x) {
    const Tile tile(shape, number);
    const char* of_a = space.a + (tile.batch * shape.down.value + tile.row) * steps * A_BYTES;
    const char* of_b = space.b + (tile.batch * shape.across.value + tile.column) * steps * B_BYTES;
    for (uint64 step = 0; step < steps; step++, a.advance(A_STAGES), b.advance(B_STAGES)) {
      shared.b_emptied[b.stage].wait(b.parity ^ 1);
      shared.b_filled[b.stage].arrive_expecting(B_BYTES);
      char* panels = memory + b.stage * B_BYTES;
      copy_bulk(panels, of_b + step * B_BYTES, B_BYTES, shared.b_filled[b.stage]);
      shared.a_emptied[a.stage].wait(a.parity ^ 1);
      shared.a_filled[a.stage].arrive_expecting(A_BYTES);
      char* to = memory + B_STAGES * B_BYTES + a.stage * A_BYTES;
      copy_bulk(to, of_a + step * A_BYTES, A_BYTES, shared.a_filled[a.stage]);
    }
  }
}

// A thread's share of a step of A, by piece and by sixteen terms.
DEVICE void split_a(const float4* quads, uint32 (&a)[3][4][4]) {
#pragma unroll
  for (int i = 0; i < A_QUADS; i++) {
    const float4 quad = quads[i * WORKERS + threadIdx.x];
    uint32 x[2][3];
    split(quad.x, quad.y, x[0]), split(quad.z, quad.w, x[1]);
#pragma unroll
    for (int j = 0; j < 6; j++) {
      const int piece = j / 2, half = j % 2;
      if (PARTS == 1) a[piece][i / 2][i % 2 * 2 + half] = x[half][piece];
      else {
        a[piece][i % 4][2 * half] = x[half][piece] ^ 0x80000000;
        a[piece][i % 4][2 * half + 1] = __byte_perm(x[half][piece], 0, 0x1032);
      }
    }
  }
}

template <class E = T> DEVICE E element(const float (&sums)[64], int row, int column) {
  const int at = column / 2 * 4 + column % 2;
  if constexpr (is_complex<E>) return {sums[at], sums[at + 2]};
  else return sums[at + 2 * row];
}

DEVICE void store(const Shape& shape, Tile tile, int64* columns, const float (&sums)[64], char* c,
                  T alpha) {
  const Position own = locate(shape.axes, shape.n, tile.column * EDGE + threadIdx.x % 128);
  columns[threadIdx.x % 128] = own.exists ? own.offsets[2] : MISSING;
  Position rows[2 / PARTS];
  const uint32 top = tile.row * ROWS + threadIdx.x / 32 * (16 / PARTS) + threadIdx.x % 32 / 4;
  locate(shape.axes, shape.m, top, 8, rows);
  c += locate(shape.axes, shape.batch, tile.batch).offsets[2];
  if (threadIdx.x < 128) meet<1, 128>();
  else meet<2, 128>();
  columns += threadIdx.x % 4 * 2;
#pragma unroll
  for (int j = 0; j < 32; j += 2) {
    const int64 at[2] = {columns[4 * j], columns[4 * j + 1]};
#pragma unroll
    for (int r = 0; r < 2 / PARTS; r++) {
      if (!rows[r].exists) continue;
      char* row = c + rows[r].offsets[2];
      using Two = Pack<T, 2>;
      Two two = {{scaled(element(sums, r, j), alpha), scaled(element(sums, r, j + 1), alpha)}};
      if (at[0] + sizeof(T) == at[1] && (uint64(row) + at[0]) % sizeof(Two) == 0) {
        Two* to = reinterpret_cast<Two*>(row + at[0]);
        if (shape.flags & ACCUMULATE) {
          const Two old = *to;
          two = {{old.at[0] + two.at[0], old.at[1] + two.at[1]}};
        }
        store_whole(to, two);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if (at[i] == MISSING) continue;
        T* to = reinterpret_cast<T*>(row + at[i]);
        *to = shape.flags & ACCUMULATE ? *to + two.at[i] : two.at[i];
      }
    }
  }
}

DEVICE void multiply(const Shape& shape, Shared& shared, char* memory, char* c, T alpha,
                     uint32 tiles) {
  const uint32 group = threadIdx.x / 128;
  Turn a, b, turn, table;
  for (uint32 number = blockIdx.x; number < tiles; number += gridDim.x, table.advance(2)) {
    float total[64] = {}, sums[64] = {};
#pragma unroll 1
    for (uint32 left = shape.steps.value; left > 0; left--) {
      uint32 pieces[3][4][4];
      shared.a_filled[a.stage].wait(a.parity);
      split_a(reinterpret_cast<float4*>(memory + B_STAGES * B_BYTES + a.stage * A_BYTES), pieces);
#pragma unroll
      for (int i = 0; i < 12; i++) pin(pieces[i / 4][i % 4]);
      fence_for_copies();
      shared.a_emptied[a.stage].arrive();
      shared.b_filled[b.stage].wait(b.parity);
      shared.turn[group].wait(turn.parity ^ !group);

      const uint32 start = uniform(shared_address(memory) + b.stage * B_BYTES);
      const uint64 panels = matrix_descriptor(start, 0);
      constexpr int OF_A[] = {2, 0, 1, 1, 0, 0}, OF_B[] = {0, 2, 1, 0, 1, 0};
      pin(sums);
      begin_products();
#pragma unroll
      for (int i = 0; i < 24; i++) {
        const uint64 slice = panels + (OF_B[i / 4] * PANEL_BYTES + i % 4 * 32) / 16;
        multiply_add(sums, pieces[OF_A[i / 4]][i % 4], slice, i > 0);
      }
      commit_products();
      shared.turn[!group].arrive();
      wait_for_products<0>();
      pin(sums);
#pragma unroll
      for (int i = 0; i < 12; i++) pin(pieces[i / 4][i % 4]);
      shared.b_emptied[b.stage].arrive();
#pragma unroll
      for (int i = 0; i < 64; i++) total[i] += sums[i];
      a.advance(A_STAGES), b.advance(B_STAGES), turn.advance(1);
    }
    store(shape, Tile(shape, number), shared.columns[group][table.stage], total, c, alpha);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    pieces_gemm(char* c, Workspace space, T alpha, const __grid_constant__ Shape shape) {
  extern __shared__ char dynamic[];
  __shared__ Shared shared;
  char* memory = dynamic + -shared_address(dynamic) % 1024;  // as the swizzle needs
  if (threadIdx.x < B_STAGES) {
    shared.b_filled[threadIdx.x].reset(1), shared.b_emptied[threadIdx.x].reset(WORKERS);
  }
  if (threadIdx.x < A_STAGES) {
    shared.a_filled[threadIdx.x].reset(1), shared.a_emptied[threadIdx.x].reset(WORKERS);
  }
  if (threadIdx.x < 2) shared.turn[threadIdx.x].reset(WORKERS / 2);
  fence_for_copies();
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  if (*space.unfit) return;

  const uint32 tiles = shape.batches.value * shape.down.value * shape.across.value;
  if (threadIdx.x < WORKERS) {
    set_register_count<232, true>();
    multiply(shape, shared, memory, c, alpha, tiles);
  } else {
    set_register_count<40, false>();
    if (threadIdx.x == WORKERS) copy(shape, shared, memory, space, tiles);
  }
}
