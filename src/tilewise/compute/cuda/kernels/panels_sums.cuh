// The sums of one tile in the eight warps that multiply, and how they are laid on the sheet.
// Macros: ELEMENT; STORED, the type of C.
#pragma once
#include "hopper.cuh"
#include "panels.cuh"

using Stored = STORED;
constexpr int WORKERS = 256, MOST_STAGES = 8;
constexpr int STAGE_STEPS = is_half<T> ? 1 : 2;
// Those who give a stage back. A warp's products of halves end together, so one lane speaks for it.
constexpr int READERS = is_half<T> ? WORKERS / 32 : WORKERS;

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
  uint32 held;

  // Waits for the next stage, and returns its offset.
  DEVICE uint32 take() {
    barriers.filled[ring.stage].wait(ring.parity);
    held = ring.stage;
    ring.advance(room.stages);
    return held * STAGE_STEPS * room.step;
  }

  // Gives back the stage that was taken last.
  DEVICE void give_back() {
    is_half<T> ? __syncwarp() : fence_for_copies();
    if (!is_half<T> || threadIdx.x % 32 == 0) barriers.emptied[held].arrive();
  }

  DEVICE void skip(int steps) {
    for (; steps > 0; steps -= STAGE_STEPS) take(), give_back();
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
DEVICE void add_steps(Worker& worker, float (&sums)[PIECES][COUNT], int steps) {
  const uint32 start = shared_address(worker.memory), own = uniform(threadIdx.x / 128) * CELL_BYTES;
#pragma unroll 1
  for (; steps > 0; steps--) {
    const uint32 step = worker.take();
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
    worker.give_back();
  }
}

template <int COLUMNS = 256>
DEVICE void multiply_tile(Worker& worker, int rows, int columns, int steps) {
  if constexpr (COLUMNS > EDGE) {
    constexpr int FEWER = COLUMNS - EDGE;
    if (columns <= FEWER) return multiply_tile<FEWER>(worker, rows, columns, steps);
  }
  const Room& room = worker.room;
  // One instruction for 256 columns needs more registers than so many threads can start with.
  constexpr int PIECES = ceil_div(COLUMNS, 192);
  float sums[PIECES][COLUMNS / 2 / PIECES] = {};
  if (uniform(threadIdx.x / 128) * EDGE >= rows) worker.skip(steps);
  else if (room.turned[0] && room.turned[1]) add_steps<true, true>(worker, sums, steps);
  else if (room.turned[0]) add_steps<true, false>(worker, sums, steps);
  else if (room.turned[1]) add_steps<false, true>(worker, sums, steps);
  else add_steps<false, false>(worker, sums, steps);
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
// schedulers those across it. The cells of a complex type are multiplied as if they were real, and
// the four products of their parts are put together at the end.
constexpr int TALL = 16 / PARTS;     // rows of a fragment
constexpr int MOST_FRAGMENTS = 12;  // of a warp, which needs registers to read ahead too

// Reads a lane's share of fragments.
struct Reader {
  const char* seats[2];  // of its two terms in its first cell

  DEVICE Reader(const char* cell, bool turned) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint32 row = threadIdx.x % 32 / 4, term = 4 * i + threadIdx.x % 4;
      const uint32 line = turned ? term : row, place = turned ? row : term;
      seats[i] = cell + line * LINE_BYTES + (place * sizeof(Real) ^ 16 * swizzle(line));
    }
  }

  template <int COUNT> DEVICE void read(double (&own)[COUNT], uint32 step, int first) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int cell = first + i % (COUNT / 2);
      own[i] = *reinterpret_cast<const Real*>(seats[2 * i / COUNT] + step + cell * CELL_BYTES);
    }
  }
};

// Each fragment is read while the one before is multiplied, since the two warps of a scheduler tend
// to wait at the same time.
template <int M, int N> DEVICE void add_steps(Worker& worker, double (&sums)[M][N][4], int steps) {
  const Room& room = worker.room;
  const uint32 warp = threadIdx.x / 32;
  const Reader of_a(worker.memory + warp / 4 * 2 * CELL_BYTES, room.turned[0]);
  const Reader of_b(worker.memory + room.b_start + warp % 4 * PARTS * CELL_BYTES, room.turned[1]);
  double a[2][4], b[2][N][2];
  uint32 stage = worker.take();
  // The fragments of A in a stage are numbered through its steps.
  auto read = [&](int number) {
    const uint32 step = stage + number / M * room.step;
    of_a.read(a[number % 2], step, number % M * 4);
#pragma unroll
    for (int n = 0; n < N * (number % M == 0); n++) {
      of_b.read(b[number / M][n], step, n / PARTS * 4 * PARTS + n % PARTS);
    }
  };
  auto multiply = [&](int number) {
#pragma unroll
    for (int n = 0; n < N; n++) {
      tensor_multiply(sums[number % M][n], a[number % 2], b[number / M][n]);
    }
  };
  if (steps % 2) {
#pragma unroll
    for (int number = 0; number < M; number++) read(number), multiply(number);
    worker.give_back();
    if (steps == 1) return;
    stage = worker.take();
  }
  read(0);
#pragma unroll 1
  for (int left = steps / 2; left > 0; left--) {
#pragma unroll
    for (int number = 0; number < 2 * M - 1; number++) read(number + 1), multiply(number);
    worker.give_back();
    if (left > 1) stage = worker.take(), read(0);
    multiply(2 * M - 1);
  }
}

// The element in a lane's column `i % 2` and row `i / 2` of the fragments that start at `four`.
template <class E = T> DEVICE auto sum_of(const double (*four)[4], int i) {
  if constexpr (is_complex<E>) {
    return complex128{four[0][i] - four[1][2 + i], four[1][i] + four[0][2 + i]};
  } else return four[0][i];
}

template <int M, int N>
DEVICE void lay(const double (&sums)[M][N][4], char* sheet, Worker& worker) {
  const uint32 pitch = worker.room.steps[1], warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  sheet += (warp % 4 * 8 + lane % 4 * 2) * pitch + (warp / 4 * TALL + lane / 4) * sizeof(Stored);
#pragma unroll
  for (int n = 0; n < N; n += PARTS) {
#pragma unroll
    for (int m = 0; m < M; m++) {
#pragma unroll
      for (int i = 0; i < 4 / PARTS; i++) {
        Stored* column = reinterpret_cast<Stored*>(sheet + (32 / PARTS * n + i % 2) * pitch);
        column[2 * TALL * m + i / 2 * 8] = scaled(sum_of(sums[m] + n, i), worker.alpha);
      }
    }
  }
}

// Takes the warp's first `down` x `across` fragments, which are those that reach into the tile.
template <int M = 4, int N = 4>
DEVICE void multiply_fragments(Worker& worker, int down, int across, int steps) {
  if constexpr (M > 1 && N == 4) {
    if (down < M) return multiply_fragments<M - 1, N>(worker, down, across, steps);
  }
  if constexpr (N > PARTS) {
    if (across < N) return multiply_fragments<M, N - PARTS>(worker, down, across, steps);
  }
  if constexpr (M * N <= MOST_FRAGMENTS) {
    double sums[M][N][4] = {};
    add_steps(worker, sums, steps);
    worker.with_sheet([&](char* sheet) { lay(sums, sheet, worker); });
  }
}

DEVICE void multiply_tile(Worker& worker, int rows, int columns, int steps) {
  const int warp = uniform(threadIdx.x / 32);
  const int down = ceil_div(rows - warp / 4 * TALL, 2 * TALL);
  const int across = PARTS * ceil_div(columns - warp % 4 * 8, 32);
  if (down > 0 && across > 0) multiply_fragments(worker, down, across, steps);
  else worker.skip(steps), worker.with_sheet([](char*) {});
}

#endif
