// The energy of a slice of (T) from its products; layout.py explains the tables.
// A block takes one triple and one cube of 8 x 8 x 8, and a thread one (a, b, c) in all its orders.

typedef long long Long;

// Place n of the orders 012, 120, 201, 021, 102 and 210.
__device__ constexpr int place(int order, int n) { return (order < 3 ? order + n : order - n) % 3; }

// The order s with s[p[n]] = r[n].
__device__ constexpr int quotient(int r, int p) {
    return (r < 3) == (p < 3) ? (r + 6 - p) % 3 : 3 + (r + p) % 3;
}

// Odd strides keep transposed accesses in different banks.
__device__ constexpr int stride(int axis) { return axis == 0 ? 73 : axis == 1 ? 9 : 1; }

struct Source {
    const double* start;
    int step_a, step_b, step_c;
};

template <int ORDERS, int R>
__device__ __forceinline__ void load(double* x, const Source* sources, const int* lengths, const int* at) {
    bool inside = at[0] < lengths[place(R, 0)] && at[1] < lengths[place(R, 1)] && at[2] < lengths[place(R, 2)];
#pragma unroll
    for (int p = 0; p < ORDERS; p++) {
        Source source = sources[R * 6 + p];
        Long offset = at[0] * source.step_a + at[1] * source.step_b + (Long)at[2] * source.step_c;
        x[p] = inside && source.start ? source.start[offset] : 0.0;
    }
}

template <int ORDERS, int R, int P = 0>
__device__ __forceinline__ void add(double* w, const double* x, const float* signs) {
    if constexpr (P < ORDERS) {
        constexpr int s = quotient(R, P);
        double value = ORDERS == 6 ? x[P] : x[P] * signs[R * 6 + P];
        w[s * 584] = R ? w[s * 584] + value : value;
        add<ORDERS, R, P + 1>(w, x, signs);
    }
}

// Threads read along the lines of X, and turn what they read in shared memory. The next order's
// loads are under way meanwhile.
template <int ORDERS, int R>
__device__ __forceinline__ void gather(double* w, const double* x, const Source* sources, const float* signs,
                                       const int* lengths, const int* at) {
    double next[ORDERS];
    if constexpr (R + 1 < ORDERS) load<ORDERS, R + 1>(next, sources, lengths, at);
    int turned = at[0] * stride(place(R, 0)) + at[1] * stride(place(R, 1)) + at[2] * stride(place(R, 2));
    add<ORDERS, R>(w + turned, x, signs);
    __syncthreads();
    if constexpr (R + 1 < ORDERS) gather<ORDERS, R + 1>(w, next, sources, signs, lengths, at);
}

// The sum of (W + U) Z D over the orders of one (a, b, c).
template <int ORDERS>
__device__ __forceinline__ double weighted(const double* w, const double* pairs, const double* singles,
                                           const Long* ijk, const int* abc, int o, int v, int terms) {
    double z[ORDERS], sums[2] = {0, 0}, total = 0;
#pragma unroll
    for (int s = 0; s < ORDERS; s++) sums[s / 3] += w[s * 584];
#pragma unroll
    for (int s = 0; s < ORDERS; s++) {
        z[s] = ORDERS == 6 ? 3 * w[s * 584] + sums[s / 3] - 2 * sums[1 - s / 3] : sums[0];
        total += w[s * 584] * z[s];
    }
    for (int term = 0; term < terms; term++) {
        const double *pair = pairs + (Long)term * o * o * v * v, *single = singles + term * o * v;
#pragma unroll
        for (int s = 0; s < ORDERS; s++) {
            // The triple is turned in the place of (a, b, c), so that threads read along rows.
            int back = quotient(0, s), a = abc[0], b = abc[1], c = abc[2];
            int i = ijk[place(back, 0)], j = ijk[place(back, 1)], k = ijk[place(back, 2)];
            double u = pair[(Long)((i * o + j) * v + a) * v + b] * single[k * v + c];
            u += pair[(Long)((i * o + k) * v + a) * v + c] * single[j * v + b];
            u += pair[(Long)((j * o + k) * v + b) * v + c] * single[i * v + a];
            total += u * z[s];
        }
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(512, 2)
energies(const double* __restrict__ products, Long first, const Long* __restrict__ box_pairs,
         const Long* __restrict__ lines, const Long* __restrict__ boxes, const Long* __restrict__ cubes,
         const Long* __restrict__ triples, const double* __restrict__ pairs, const double* __restrict__ singles,
         const double* __restrict__ orbital_energies, double* sums, Long o, Long v, Long blocks, Long box_count,
         Long edge, Long slot_size, Long orders, Long terms, Long most_cubes) {
    __shared__ double w[6 * 584], parts[16];
    __shared__ Source sources[36];
    __shared__ float signs[36];
    const Long* ijk = triples + 5 * (first + blockIdx.y);
    if (blockIdx.x >= ijk[4]) return;
    const Long* cube = cubes + 3 * (ijk[3] + blockIdx.x);
    const int thread = threadIdx.x, at[3] = {thread / 64, thread / 8 % 8, thread % 8};

    if (thread < 36) {
        int r = thread / 6, p = thread % 6;
        Long i = ijk[place(p, 0)], j = ijk[place(p, 1)], k = ijk[place(p, 2)];
        const Long* c = boxes + 4 * cube[place(r, 2)];
        const Long* pair = box_pairs + 5 * ((i * box_count + cube[place(r, 0)]) * box_count + cube[place(r, 1)]);
        const Long* line = lines + 2 * ((j * o + k) * blocks + c[0]);
        int tile = (int)i / (int)edge;
        int slot = tile == (int)ijk[0] / (int)edge ? 0 : tile == (int)ijk[1] / (int)edge ? 1 : 2;
        const double* start = products + slot * slot_size + pair[0] + (line[0] + c[1]) * pair[3];
        signs[thread] = pair[4] * line[1];
        sources[thread] = {pair[4] * line[1] ? start : nullptr, (int)pair[1], (int)pair[2], (int)pair[3]};
    }
    int lengths[3];
#pragma unroll
    for (int n = 0; n < 3; n++) lengths[n] = boxes[4 * cube[n] + 3];
    __syncthreads();

    double x[6];
    const int in_x[3] = {at[1], at[2], at[0]};  // b is its fastest index, and c its slowest
    if (orders == 6) {
        load<6, 0>(x, sources, lengths, in_x);
        gather<6, 0>(w, x, sources, signs, lengths, in_x);
    } else {
        load<3, 0>(x, sources, lengths, in_x);
        gather<3, 0>(w, x, sources, signs, lengths, in_x);
    }

    double total = 0;
    if (at[0] < lengths[0] && at[1] < lengths[1] && at[2] < lengths[2]) {
        int abc[3];
        double gap = 0;
#pragma unroll
        for (int n = 0; n < 3; n++) {
            abc[n] = boxes[4 * cube[n] + 2] + at[n];
            gap += orbital_energies[ijk[n]] - orbital_energies[o + abc[n]];
        }
        const double* own = w + at[0] * stride(0) + at[1] * stride(1) + at[2];
        total = orders == 6 ? weighted<6>(own, pairs, singles, ijk, abc, o, v, terms)
                            : weighted<3>(own, pairs, singles, ijk, abc, o, v, terms);
        total /= gap;
    }
    for (int distance = 16; distance; distance /= 2) total += __shfl_down_sync(~0u, total, distance);
    if (thread % 32 == 0) parts[thread / 32] = total;
    __syncthreads();
    if (thread == 0) {
        for (int warp = 1; warp < 16; warp++) total += parts[warp];
        int repeats = cube[0] == cube[2] ? 6 : cube[0] == cube[1] || cube[1] == cube[2] ? 2 : 1;
        int weight = orders == 6 && ijk[0] > ijk[1] && ijk[1] > ijk[2] ? 2 : 1;
        sums[blockIdx.y * most_cubes + blockIdx.x] += weight * total / repeats;
    }
}
