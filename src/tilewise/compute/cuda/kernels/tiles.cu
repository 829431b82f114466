// A map, or with COMBINE a reduction to one value a block, over tiles of TILE_X × TILE_Y elements.
//
// X holds the output's fastest axes and Y those of the staged inputs, so any permutation is a
// matrix transposition. An offset is the sum of a term for x and a term for y: a block decodes
// TILE_X + TILE_Y indices, whatever the rank. Packs are WIDTH long in X and WIDTH_Y in Y.
//
// Writing part of a 32-byte sector is slow. Where rows of the output do not start on sectors, tiles
// overlap by SKEW elements, one sector, and each row is cut where its own sectors meet.
#include "boxes.cuh"
#ifdef COMBINE
#include "combine.cuh"
#endif

constexpr int PACKS_X = TILE_X / WIDTH, PACKS_Y = TILE_Y / WIDTH_Y;
constexpr int ITEMS_X = PACKS_X * TILE_Y / THREADS, ITEMS_Y = PACKS_Y * TILE_X / THREADS;
constexpr int STEP_X = TILE_X - SKEW;
constexpr Index OUTSIDE = Index(Count(1) << (8 * sizeof(Index) - 1));

// Stored so that neighbouring packs, along either axis, fall in different banks.
template <class T> struct Stage {
  T cells[TILE_Y][TILE_X + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
  DEVICE T& operator()(uint32 x, uint32 y) {
    return cells[y % WIDTH_Y * PACKS_Y + y / WIDTH_Y][x % WIDTH * PACKS_X + x / WIDTH];
  }
};

// Past the edge of the box the output's term is OUTSIDE, and an input's repeats one from within,
// so that loads need no test.
struct Terms {
  Index x[OPERANDS][TILE_X], y[OPERANDS][TILE_Y];
  DEVICE bool inside(int i, int j) const { return (x[0][i] != OUTSIDE) & (y[0][j] != OUTSIDE); }
  DEVICE Index offset(int operand, int i, int j) const { return x[operand][i] + y[operand][j]; }
};

DEVICE void decode_tile(Terms& terms, const Table& table) {
  const Index* job = table.jobs + 2 * int64(blockIdx.x);
  const Box& box = table.box(WORDS ? 0 : job[0]);
  const uint32 tile = WORDS ? blockIdx.x : job[1], tiles_x = ceil_div(box.size_x + SKEW, STEP_X);
  for (int entry = threadIdx.x; entry < TILE_X + TILE_Y; entry += THREADS) {
    const bool on_x = entry < TILE_X;
    const int place = on_x ? entry : entry - TILE_X;
    const Count first = on_x ? Count(tile % tiles_x) * STEP_X : Count(tile / tiles_x) * TILE_Y;
    const Count size = on_x ? box.size_x : box.size_y, index = first + place - (on_x ? SKEW : 0);
    bool inside = index < size;
    const Offsets origin = on_x ? Offsets{} : box.start;
    Offsets at =
        advanced(origin, inside ? index : min(first, size - 1),
                 box.axes() + (on_x ? 0 : table.rank_x), on_x ? table.rank_x : table.rank_y);
#pragma unroll
    for (int guard = OPERANDS; guard < COLUMNS; ++guard) {
      if (!on_x && at.of[guard] >= 0) inside = false, at = origin;
    }
    if (!inside) at.of[0] = OUTSIDE;
#pragma unroll
    for (int k = 0; k < OPERANDS; ++k) (on_x ? terms.x[k] : terms.y[k])[place] = at.of[k];
  }
}

// Calls visit(item, pack, line) for this thread's share of lines that have PACKS packs each.
template <int PACKS, int ITEMS, class Visit> DEVICE void for_each_pack(Visit visit) {
  const uint32 pack = threadIdx.x % PACKS, line = threadIdx.x / PACKS;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    visit(item, pack + item * THREADS % PACKS, line + item * THREADS / PACKS);
  }
}

// Calls visit(item, x, y), with neighbouring threads along Y.
template <class Visit> DEVICE void along_y(Visit visit) {
  for_each_pack<PACKS_Y, ITEMS_Y>(
      [&](int item, uint32 pack, uint32 x) { visit(item, x, pack * WIDTH_Y); });
}

// Calls visit(item, x, y, inside), with neighbouring threads along X.
template <class Visit>
DEVICE void along_x(const Terms& terms, const Pointers& pointers, Visit visit) {
  for_each_pack<PACKS_X, ITEMS_X>([&](int item, uint32 pack, uint32 y) {
    uint32 x = pack * WIDTH;
    bool used = true;
    if constexpr (SKEW > 0) {
      used = x < STEP_X;
      x = min(x, uint32(STEP_X - 1)) + SKEW - misalignment<SKEW>(pointers, terms.y[0][y]);
    }
    visit(item, x, y, used & terms.inside(x, y));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS) tiles(PARAMETERS) {
  __shared__ Terms terms;
  decode_tile(terms, table);
  __syncthreads();

  // Every load is under way before the first is waited for.
  Values<WIDTH_Y> turned[ITEMS_Y];
  Values<WIDTH> values[ITEMS_X];
  along_y([&](int item, uint32 x, uint32 y) {
    load_inputs<true>(turned[item], pointers, [&](int k) { return terms.offset(k, x, y); });
  });
  along_x(terms, pointers, [&](int item, uint32 x, uint32 y, bool) {
    load_inputs(values[item], pointers, [&](int k) { return terms.offset(k, x, y); });
  });

#define TURN(operand, T, access)                                                             \
  if constexpr (access == STAGED) {                                                          \
    __shared__ Stage<T> stage;                                                               \
    along_y([&](int item, uint32 x, uint32 y) {                                              \
      for (int i = 0; i < WIDTH_Y; ++i) stage(x, y + i) = turned[item].input##operand.at[i]; \
    });                                                                                      \
    __syncthreads();                                                                         \
    along_x(terms, pointers, [&](int item, uint32 x, uint32 y, bool) {                       \
      for (int i = 0; i < WIDTH; ++i) values[item].input##operand.at[i] = stage(x + i, y);   \
    });                                                                                      \
  }
  INPUTS(TURN)

#ifdef COMBINE
  release_next_kernel();
  Result total = identity();
  along_x(terms, pointers, [&](int item, uint32, uint32, bool inside) {
    if (!inside) return;
    for (int i = 0; i < WIDTH; ++i) total = combine(total, evaluate(values[item], scalars, i));
  });
  total = combine_lanes(total, THREADS, 1);
  if (threadIdx.x == 0) static_cast<Result*>(pointers.to[0])[blockIdx.x] = total;
#else
  along_x(terms, pointers, [&](int item, uint32 x, uint32 y, bool inside) {
    if (inside) store_results(values[item], scalars, pointers, terms.offset(0, x, y));
  });
#endif
}
