// The sums of one tile in the eight warps that multiply, and how they are laid on the sheet.
// Macros: ELEMENT; STORED, the type of C.
#pragma once
#include "hopper.cuh"
#include "panels.cuh"

using Stored = STORED;
constexpr int WORKERS = 256, MOST_STAGES = 8;
constexpr int STAGE_STEPS = is_half<T> || is_complex<T> ? 1 : 2;

struct Barriers {
  Barrier filled[MOST_STAGES], emptied[MOST_STAGES], laid, written;
};

// Shared memory holds the stages, each step with A before B, and then the sheet. All in bytes.
struct Room {
  uint32 stages, step, b_start;
  uint32 sheet, steps[2];  // on it, from row to row and from column to column
  uint32 turned[2];
};

// What the workers know from one tile to the next.
struct Worker {
  const Room& room;
  Barriers& barriers;
  char* memory;
  const Out alpha;
  Turn ring, sheet;

  // Calls add(step, count) for each stage, with the offset of its first step and their number.
  template <class Add> DEVICE void for_each_stage(int steps, Add add) {
#pragma unroll 1
    for (; steps > 0; steps -= STAGE_STEPS, ring.advance(room.stages)) {
      barriers.filled[ring.stage].wait(ring.parity);
      add(ring.stage * STAGE_STEPS * room.step, steps);
      __syncwarp();
      if (threadIdx.x % 32 == 0) barriers.emptied[ring.stage].arrive();
    }
  }

  template <class Lay> DEVICE void with_sheet(Lay lay) {
    barriers.written.wait(sheet.parity ^ 1);
    lay(memory + room.sheet);
    barriers.laid.arrive();
    sheet.advance(1);
  }
};

#if HALVES

template <class S> DEVICE Pack<S, 2> rounded_pair(float first, float second) {
  Pack<S, 2> two{{cast<S>(first), cast<S>(second)}};
  if constexpr (is_same<S, bfloat16>) {
    const uint32 word = to_bfloat16_pair(first, second);
    memcpy(&two, &word, 4);
  }
  return two;
}

// Each warpgroup has 64 rows, and all the columns.
template <bool TURN_A, bool TURN_B, int PIECES, int COUNT>
DEVICE void add_steps(Worker& worker, float (&sums)[PIECES][COUNT], int steps, bool has_rows) {
  const uint32 start = shared_address(worker.memory), own = uniform(threadIdx.x / 128) * CELL_BYTES;
  worker.for_each_stage(steps, [&](uint32 step, int) {
    if (!has_rows) return;
    const uint64 a = matrix_descriptor(start + step + own, TURN_A * CELL_BYTES);
    const uint64 b = matrix_descriptor(start + step + worker.room.b_start, TURN_B * CELL_BYTES);
    for (auto& piece : sums) pin(piece);
    begin_products();
#pragma unroll
    for (int term = 0; term < EDGE; term += 16) {
      const int in_a = term * (TURN_A ? LINE_BYTES : 2), in_b = term * (TURN_B ? LINE_BYTES : 2);
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        const int piece = i * 2 * COUNT * LINE_BYTES;
        multiply_add<T, TURN_A, TURN_B>(sums[i], a + in_a / 16, b + (in_b + piece) / 16);
      }
    }
    commit_products();
    wait_for_products<0>();  // meanwhile the other warpgroup keeps the tensor cores busy
    for (auto& piece : sums) pin(piece);
  });
}

template <int COLUMNS = 256>
DEVICE void multiply_tile(Worker& worker, int rows, int columns, int steps) {
  if constexpr (COLUMNS > EDGE) {
    if (columns <= COLUMNS - EDGE) return multiply_tile<COLUMNS - EDGE>(worker, rows, columns, steps);
  }
  const Room& room = worker.room;
  const bool has_rows = uniform(threadIdx.x / 128) * EDGE < rows;
  // One instruction for 256 columns needs more registers than so many threads can start with.
  constexpr int PIECES = ceil_div(COLUMNS, 192);
  float sums[PIECES][COLUMNS / 2 / PIECES] = {};
  switch (room.turned[0] + 2 * room.turned[1]) {
    case 0: add_steps<false, false>(worker, sums, steps, has_rows); break;
    case 1: add_steps<true, false>(worker, sums, steps, has_rows); break;
    case 2: add_steps<false, true>(worker, sums, steps, has_rows); break;
    default: add_steps<true, true>(worker, sums, steps, has_rows);
  }
  worker.with_sheet([&](char* sheet) {
    using Two = Pack<Stored, 2>;
    const uint32 row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) {
      Two* line = reinterpret_cast<Two*>(sheet + (row + i % 2 * 8) * room.steps[0]);
      const float* two = &sums[0][0] + 2 * i;
      line[threadIdx.x % 4 + i / 2 * 4] =
          rounded_pair<Stored>(worker.alpha * two[0], worker.alpha * two[1]);
    }
  });
}

#else

// The two warps of a scheduler are dealt the fragments down the tile in turn, and the four
// schedulers those across it. In a complex type, a fragment's 16 rows are the two parts of 8.
constexpr int FRAGMENTS = 4, CELLS = is_complex<T> ? 1 : 2;  // of A in a fragment
using Sums = double[FRAGMENTS][FRAGMENTS][4];
using Sum = Either<is_complex<T>, complex128, double>;

// Where in a cell a lane finds its row's term `half` * 4 + lane % 4.
DEVICE uint32 seat(bool turned, uint32 half) {
  const uint32 row = threadIdx.x % 32 / 4, term = 4 * half + threadIdx.x % 4;
  const uint32 line = turned ? term : row, place = turned ? row : term;
  return line * LINE_BYTES + (place * sizeof(T) ^ 16 * swizzle(line));
}

template <int M, int N, class S = Sum>
DEVICE void add_step(Sums& sums, const char* const (&of_a)[2], const char* const (&of_b)[2]) {
  auto read = [](const char* own, int cell) {
    return cast<S>(*reinterpret_cast<const T*>(own + cell * CELL_BYTES));
  };
  if constexpr (is_complex<S>) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      S b[N];
#pragma unroll
      for (int n = 0; n < N; n++) b[n] = read(of_b[half], 4 * n);
#pragma unroll
      for (int m = 0; m < M; m++) {
        const S a = read(of_a[half], 2 * m);
        const double parts[4] = {a.re, a.im, with_sign_flipped(a.im, 1u << 31), a.re};
#pragma unroll
        for (int n = 0; n < N; n++) tensor_multiply(sums[m][n], parts, {b[n].re, b[n].im});
      }
    }
  } else {
    S b[N][2];
#pragma unroll
    for (int i = 0; i < 2 * N; i++) b[i / 2][i % 2] = read(of_b[i % 2], i / 2 * 4);
#pragma unroll
    for (int m = 0; m < M; m++) {
      S a[4];
#pragma unroll
      for (int i = 0; i < 4; i++) a[i] = read(of_a[i / 2], 4 * m + i % 2);
#pragma unroll
      for (int n = 0; n < N; n++) tensor_multiply(sums[m][n], a, b[n]);
    }
  }
}

// Adds all steps to the warp's first `down` x `across` fragments.
template <int M = FRAGMENTS, int N = FRAGMENTS>
DEVICE void add_steps(Worker& worker, Sums& sums, int steps, int down, int across) {
  if constexpr (M > 1) {
    if (down < M) return add_steps<M - 1, N>(worker, sums, steps, down, across);
  }
  if constexpr (N > 1) {
    if (across < N) return add_steps<M, N - 1>(worker, sums, steps, down, across);
  }
  const Room& room = worker.room;
  const char* a = worker.memory + threadIdx.x / 128 * CELLS * CELL_BYTES;
  const char* b = worker.memory + room.b_start + threadIdx.x / 32 % 4 * CELL_BYTES;
  const char *a0 = a + seat(room.turned[0], 0), *a1 = a + seat(room.turned[0], 1);
  const char *b0 = b + seat(room.turned[1], 0), *b1 = b + seat(room.turned[1], 1);
  worker.for_each_stage(steps, [&](uint32 step, int count) {
#pragma unroll
    for (int i = 0; i < STAGE_STEPS; i++, step += room.step) {
      if (i == 0 || i < count) add_step<M, N>(sums, {a0 + step, a1 + step}, {b0 + step, b1 + step});
    }
  });
}

template <class S = Sum> DEVICE S sum_of(const double (&four)[4], int i) {
  if constexpr (is_complex<S>) return {four[i], four[2 + i]};
  else return four[i];
}

DEVICE void multiply_tile(Worker& worker, int rows, int columns, int steps) {
  const int warp = uniform(threadIdx.x / 32), top = warp / 4 * 8 * CELLS, left = warp % 4 * 8;
  const int down = ceil_div(rows - top, 16 * CELLS), across = ceil_div(columns - left, 32);
  Sums sums = {};
  if (down > 0 && across > 0) add_steps(worker, sums, steps, down, across);
  else worker.for_each_stage(steps, [](uint32, int) {});
  worker.with_sheet([&](char* sheet) {
    const uint32 pitch = worker.room.steps[1], lane = threadIdx.x % 32;
    sheet += (left + lane % 4 * 2) * pitch + (top + lane / 4) * sizeof(Stored);
#pragma unroll
    for (int n = 0; n < FRAGMENTS; n++) {
#pragma unroll
      for (int m = 0; m < FRAGMENTS; m++) {
        if (m >= down || n >= across) continue;
#pragma unroll
        for (int i = 0; i < 2 * CELLS; i++) {
          Stored* column = reinterpret_cast<Stored*>(sheet + (32 * n + i % 2) * pitch);
          column[16 * CELLS * m + i / 2 * 8] = scaled(sum_of(sums[m][n], i), worker.alpha);
        }
      }
    }
  });
}

#endif
