// The energy of a slice of (T) from its products; layout.py explains the tables.
// A block takes one triple and one cube of 8 x 8 x 8, and a thread one (a, b, c) in all its orders.

typedef long long Long;
constexpr int THREADS = 256, RESIDENT = 3;

// Place n of the orders 012, 120, 201, 021, 102 and 210.
__device__ constexpr int place(int order, int n) { return (order < 3 ? order + n : order - n) % 3; }

// The order s with s[p[n]] = r[n].
__device__ constexpr int quotient(int r, int p) {
  return (r < 3) == (p < 3) ? (r + 6 - p) % 3 : 3 + (r + p) % 3;
}

// One order of the triple and one of the cube, in the products.
struct alignas(16) Source {
  const double* start;
  int step_c;
  unsigned char step_a, step_b;
  short sign;
};

struct Shared {
  Source sources[6][6];
  const double *pairs[3][3], *singles[3];  // the factors of U, by places in the triple
  double parts[THREADS / 32];
};

// Without this, addresses that a loop reads from shared memory would be kept, and spill.
__device__ __forceinline__ void forget() { asm volatile("" ::: "memory"); }

// W in all the orders of the element `at`. A warp's elements form a small cube, so it reads whole
// sectors or halves of them whichever way round X lies, and no thread waits for another.
template <int ORDERS>
__device__ __forceinline__ void gather(double* w, const Shared& shared, const int* at) {
#pragma unroll
  for (int n = 0; n < ORDERS * ORDERS; n++) {
    const int r = n / ORDERS, p = n % ORDERS;
    const Source source = shared.sources[r][p];
    const int offset = at[place(r, 0)] * source.step_a + at[place(r, 1)] * source.step_b +
                       at[place(r, 2)] * source.step_c;
    const double x = source.sign ? __ldg(source.start + offset) : 0.0;
    w[quotient(r, p)] += ORDERS == 3 && source.sign < 0 ? -x : x;
  }
}

// The sum of (W + U) Z D over the orders of one (a, b, c).
template <int ORDERS>
__device__ __forceinline__ double weighted(const Shared& shared, const int* at, const int* abc,
                                           Long o, int v, int terms) {
  double w[ORDERS] = {}, z[ORDERS], sums[2] = {0, 0}, total = 0;
  gather<ORDERS>(w, shared, at);
#pragma unroll
  for (int s = 0; s < ORDERS; s++) sums[s / 3] += w[s];
#pragma unroll
  for (int s = 0; s < ORDERS; s++) {
    z[s] = ORDERS == 6 ? 3 * w[s] + sums[s / 3] - 2 * sums[1 - s / 3] : sums[0];
    total += w[s] * z[s];
  }
#pragma unroll 1
  for (int term = 0; term < terms; term++) {
    forget();
#pragma unroll
    for (int n = 0; n < 3; n++) {  // the place of the single
      const int first = n == 0, second = 2 - (n == 2);
      const Long pair = (term * o * o * v + abc[first]) * v + abc[second];
      const int single = term * o * v + abc[n];
#pragma unroll
      for (int s = 0; s < ORDERS; s++) {
        // The triple is turned in the place of (a, b, c).
        const int back = quotient(0, s);
        const double* pairs = shared.pairs[place(back, first)][place(back, second)];
        total += __ldg(pairs + pair) * __ldg(shared.singles[place(back, n)] + single) * z[s];
      }
    }
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    energies(const double* products, Long first, const Long* box_pairs, const Long* lines,
             const Long* boxes, const Long* cubes, const Long* triples, const double* pairs,
             const double* singles, const double* orbital_energies, double* sums, Long o, Long v,
             Long blocks, Long box_count, Long edge, Long slot_size, Long orders, Long terms,
             Long most_cubes) {
  __shared__ Shared shared;
  const Long* ijk = triples + 5 * (first + blockIdx.y);
  if (blockIdx.x >= ijk[4]) return;
  const Long* cube = cubes + 3 * (ijk[3] + blockIdx.x);
  const int thread = threadIdx.x;

  if (thread < 36) {
    const int r = thread / 6, p = thread % 6;
    const Long i = ijk[place(p, 0)], j = ijk[place(p, 1)], k = ijk[place(p, 2)];
    const Long a = cube[place(r, 0)], b = cube[place(r, 1)], *c = boxes + 4 * cube[place(r, 2)];
    const Long* pair = box_pairs + 5 * ((i * box_count + a) * box_count + b);
    const Long* line = lines + 2 * ((j * o + k) * blocks + c[0]);
    auto tile = [&](int orbital) { return orbital / int(edge); };
    const int slot = tile(i) == tile(ijk[0]) ? 0 : tile(i) == tile(ijk[1]) ? 1 : 2;
    shared.sources[r][p] = {products + slot * slot_size + pair[0] + (line[0] + c[1]) * pair[3],
                            int(pair[3]), (unsigned char)pair[1], (unsigned char)pair[2],
                            short(pair[4] * line[1])};
    if (r == 0) shared.pairs[place(p, 0)][place(p, 1)] = pairs + (i * o + j) * v * v;
    if (thread < 3) shared.singles[p] = singles + i * v;
  }
  int starts[3], lengths[3];
  double occupied = 0, total = 0;
#pragma unroll
  for (int n = 0; n < 3; n++) {
    starts[n] = boxes[4 * cube[n] + 2], lengths[n] = boxes[4 * cube[n] + 3];
    occupied += orbital_energies[ijk[n]];
  }
  __syncthreads();

#pragma unroll 1
  for (int e = thread; e < 512; e += THREADS) {
    forget();
    // 64 neighbours cover 4 x 4 x 4.
    const int at[3] = {e / 256 * 4 + e / 16 % 4, e / 128 % 2 * 4 + e / 4 % 4, e / 64 % 2 * 4 + e % 4};
    if (at[0] >= lengths[0] || at[1] >= lengths[1] || at[2] >= lengths[2]) continue;
    int abc[3];
    double gap = occupied;
#pragma unroll
    for (int n = 0; n < 3; n++) abc[n] = starts[n] + at[n], gap -= orbital_energies[o + abc[n]];
    const double sum = orders == 6 ? weighted<6>(shared, at, abc, o, v, terms)
                                   : weighted<3>(shared, at, abc, o, v, terms);
    total += sum / gap;
  }
  for (int apart = 16; apart; apart /= 2) total += __shfl_down_sync(~0u, total, apart);
  if (thread % 32 == 0) shared.parts[thread / 32] = total;
  __syncthreads();
  if (thread == 0) {
    for (int warp = 1; warp < THREADS / 32; warp++) total += shared.parts[warp];
    const int repeats = cube[0] == cube[2] ? 6 : cube[0] == cube[1] || cube[1] == cube[2] ? 2 : 1;
    const int weight = orders == 6 && ijk[0] > ijk[1] && ijk[1] > ijk[2] ? 2 : 1;
    // No other block of a launch adds here, and the thread need not wait for the old value.
    atomicAdd(sums + blockIdx.y * most_cubes + blockIdx.x, weight * total / repeats);
  }
}
