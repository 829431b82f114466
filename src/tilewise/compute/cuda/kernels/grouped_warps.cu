// Sums of products of small matrices. Each warp runs one job, and reads its fragments straight from
// global memory: there is no barrier, and only the fragments inside a tile cost anything.
// Macros: those of contract_block.cuh, for a block of one warp; LOADS (doubles in flight).
#include "grouped_store.cuh"

constexpr int MOST_WARPS = 4, PARTS = Warp::PARTS;

// The part of a pair that belongs to the job.
struct alignas(16) Pair {
  const T *a, *b;
  int a_row, a_term, b_row, b_term;  // strides
  int terms;
};

// Adds a pair to the first M x N fragments.
template <int M, int N>
DEVICE void add_pair(Warp& warp, const Pair pair, int rows, int columns) {
  // Rounds of four terms whose loads are in flight together.
  constexpr int AT_ONCE = most(1, least(4, LOADS * 8 / sizeof(T) / (2 * M + N)));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const T *a = pair.a + (g * pair.a_row + t * pair.a_term);
  const T *b = pair.b + (g * pair.b_row + t * pair.b_term);
#pragma unroll 1
  for (int left = pair.terms; left > 0; left -= 4 * AT_ONCE) {
    Warp::Stored<2> x[AT_ONCE][M];
    Warp::Stored<1> y[AT_ONCE][N];
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++, a += 4 * pair.a_term, b += 4 * pair.b_term) {
      const bool counts = 4 * k + t < left;
#pragma unroll
      for (int r = 0; r < 2 * M; r++) {
        const bool exists = counts && (r < 2 * M - 2 || 8 * r + g < rows);
        x[k][r / 2].at[r % 2] = exists ? a[8 * r * pair.a_row] : T{};
      }
#pragma unroll
      for (int n = 0; n < N; n++) {
        y[k][n].at[0] = counts && (n < N - 1 || 8 * n + g < columns) ? b[8 * n * pair.b_row] : T{};
      }
    }
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++) {
      if (k > 0 && 4 * k >= left) break;
#pragma unroll
      for (int i = 0; i < M * N; i++) {
        warp.add(i / N, i % N, Warp::widened(x[k][i / N], warp.conj_a), Warp::widened(y[k][i % N]));
      }
    }
  }
}

template <int M, int N>
DEVICE void add_pairs(Warp& warp, const Pair* pairs, int count, int rows, int columns) {
  if constexpr (M > 1) {
    if (rows <= 16 * (M - 1)) return add_pairs<M - 1, N>(warp, pairs, count, rows, columns);
  }
  if constexpr (N > 1) {
    if (columns <= 8 * (N - 1)) return add_pairs<M, N - 1>(warp, pairs, count, rows, columns);
  }
#pragma unroll 1
  for (int i = 0; i < count; i++) add_pair<M, N>(warp, pairs[i], rows, columns);
}

DEVICE Pair look_up(const Work& work, const Job& job, int pair) {
  const Stack a = work.a[work.pair_a[pair]], b = work.b[work.pair_b[pair]];
  const int first = pair == job.pair ? job.skipped * BK : 0;
  const int end = pair == job.end - 1 ? min(int64(job.steps) * BK, a.columns) : a.columns;
  auto start = [&](const Stack& x, int row) {
    return x.offset + job.batch * x.batch_stride + row * x.row_stride + first * x.column_stride;
  };
  return {work.a_data + start(a, job.top), work.b_data + start(b, job.left), int(a.row_stride),
          int(a.column_stride), int(b.row_stride), int(b.column_stride), end - first};
}

struct Own {
  Pair pairs[32];
  Place place;
};

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, RESIDENT / MOST_WARPS)
    grouped_warps(const __grid_constant__ Work work, Out alpha, uint32 jobs) {
  extern __shared__ __align__(16) char memory[];
  release_next_kernel();
  const uint32 number = uniform((blockIdx.x * uint64(blockDim.x) + threadIdx.x) / 32);
  Own& own = reinterpret_cast<Own*>(memory)[uniform(threadIdx.x / 32)];
  if (number < jobs) {
    const Job job = work.jobs[number];
    Warp warp(Lane(), 0, 0, work.flags);
    for (int first = job.pair; first < job.end; first += 32) {
      const int lane = threadIdx.x % 32, count = min(job.end - first, 32);
      const Place place = place_of(work, job);
      const Pair pair = look_up(work, job, first + min(lane, count - 1));
      __syncwarp();
      own.pairs[lane] = pair;
      if (lane == 0) own.place = place;
      __syncwarp();
      add_pairs<MI, NI>(warp, own.pairs, count, place.rows, place.columns);
    }
    store_fragments(warp, own.place, alpha, work.flags);
  }
  end_in_order();
}
