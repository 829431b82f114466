// QR, SVD and Hermitian eigenvectors of many small matrices of any sizes, one to a block.
// A matrix lies in shared memory by columns, and a group of 16 threads works on one or two of them.

typedef REAL real;
constexpr int LANES = 16, MOST_SWEEPS = 100;
constexpr real EPS = sizeof(real) == 8 ? 0x1p-52 : 0x1p-23;
// Matrices are scaled to a size near 1. A squared norm under this is nothing, and may underflow.
constexpr real NOTHING = EPS * EPS * EPS * EPS;

#if COMPLEX
struct T {
  real re, im;
  T() = default;
  __device__ T(real re, real im = 0) : re(re), im(im) {}
};
__device__ T operator+(T a, T b) { return T(a.re + b.re, a.im + b.im); }
__device__ T operator-(T a, T b) { return T(a.re - b.re, a.im - b.im); }
__device__ T operator*(T a, T b) { return T(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }
__device__ T operator*(T a, real b) { return T(a.re * b, a.im * b); }
__device__ T conjugate(T a) { return T(a.re, -a.im); }
__device__ real real_part(T a) { return a.re; }
__device__ real imaginary_part(T a) { return a.im; }
__device__ real squared(T a) { return a.re * a.re + a.im * a.im; }
__device__ real magnitude(T a) { return hypot(a.re, a.im); }
#else
typedef real T;
__device__ T conjugate(T a) { return a; }
__device__ real real_part(T a) { return a; }
__device__ real imaginary_part(T) { return 0; }
__device__ real squared(T a) { return a * a; }
__device__ real magnitude(T a) { return fabs(a); }
#endif

// A stack of equal matrices, whose blocks start at `first`. Strides are in bytes. The results are
// row-major, end to end.
struct Stack { long long first, source, strides[3], height, width, left, values, right; };

#define LANE int(threadIdx.x % LANES)
#define FOR_LANES(i, start, stop) for (int i = (start) + LANE; i < (stop); i += LANES)
#define FOR_GROUPS(i, start, stop) \
  for (int i = (start) + threadIdx.x / LANES; i < (stop); i += blockDim.x / LANES)
#define FOR_THREADS(i, start, stop) for (int i = (start) + threadIdx.x; i < (stop); i += blockDim.x)

__device__ real across(real x, int distance) {
  return __shfl_xor_sync(0xffffu << (threadIdx.x & LANES), x, distance);
}

__device__ real group_sum(real x) {
  for (int distance = LANES / 2; distance; distance /= 2) x += across(x, distance);
  return x;
}

__device__ real group_max(real x) {
  for (int distance = LANES / 2; distance; distance /= 2) x = fmax(x, across(x, distance));
  return x;
}

#if COMPLEX
__device__ T group_sum(T x) { return T(group_sum(x.re), group_sum(x.im)); }
#endif

__device__ real squared_norm(const T* x, int start, int stop) {
  real sum = 0;
  FOR_LANES(i, start, stop) sum += squared(x[i]);
  return group_sum(sum);
}

__device__ T inner(const T* x, const T* y, int start, int stop) {
  T sum = 0;
  FOR_LANES(i, start, stop) sum = sum + conjugate(x[i]) * y[i];
  return group_sum(sum);
}

__device__ int place_of_largest(const real* x, int start, int stop) {
  int best = start;
  for (int i = start + 1; i < stop; i++) best = x[i] > x[best] ? i : best;
  return best;
}

// Where each key stands once they fall.
__device__ void rank_falling(const real* keys, int n, int* places) {
  FOR_THREADS(j, 0, n) {
    int place = 0;
    for (int i = 0; i < n; i++) place += keys[i] > keys[j] || (keys[i] == keys[j] && i < j);
    places[j] = place;
  }
  __syncthreads();
}

// The power of two that takes a size to about 1, as far as the type has one.
__device__ real scale_for(real size) {
  const int limit = sizeof(real) == 8 ? 1022 : 126;
  return size > 0 ? ldexp(real(1), -max(-limit, min(limit, ilogb(size)))) : 1;
}

// This block's matrix, and its share of shared memory: `_shared_bytes` in _batches.py must agree.
struct Block {
  Stack stack;
  long long number;  // in the stack
  int m, n;
  T *a, *square, *tau;
  real* sizes;
  int *order, *places;

  __device__ Block(const Stack* stacks, int count, bool has_square) {
    extern __shared__ double shared[];
    int low = 0, high = count - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (stacks[middle].first <= blockIdx.x) low = middle; else high = middle - 1;
    }
    stack = stacks[low], number = blockIdx.x - stack.first, m = stack.height, n = stack.width;
    a = (T*)shared, square = a + m * n, tau = square + (has_square ? n * n : 0);
    sizes = (real*)(tau + n), order = (int*)(sizes + n), places = order + n;
    FOR_THREADS(e, 0, m * n) a[e % n * m + e / n] = given(e / n, e % n);
    __syncthreads();
    FOR_GROUPS(j, 0, n) {
      real size = 0;
      FOR_LANES(i, 0, m) size = fmax(size, magnitude(a[j * m + i]));
      size = group_max(size);
      if (!LANE) sizes[j] = size;
    }
    __syncthreads();
  }

  __device__ T given(int i, int j) const {
    const long long* strides = stack.strides;
    return *(const T*)(stack.source + number * strides[0] + i * strides[1] + j * strides[2]);
  }

  __device__ real scale_whole() {
    const real scale = scale_for(sizes[place_of_largest(sizes, 0, n)]);
    FOR_THREADS(e, 0, m * n) a[e] = a[e] * scale;
    __syncthreads();
    return scale;
  }

  // Brings the column with the longest remainder to place j.
  __device__ void pivot(int j) {
    FOR_GROUPS(c, j, n) {
      const real length = squared_norm(a + c * m, j, m);
      if (!LANE) sizes[c] = length;
    }
    __syncthreads();
    const int best = place_of_largest(sizes, j, n);
    FOR_THREADS(i, 0, m) {
      const T kept = a[j * m + i];
      a[j * m + i] = a[best * m + i], a[best * m + i] = kept;
    }
    if (!threadIdx.x) {
      const int kept = order[j];
      order[j] = order[best], order[best] = kept;
    }
    __syncthreads();
  }

  // Householder's reflections, with LAPACK's signs. R ends up above, and their vectors below.
  __device__ void triangulate(bool pivots) {
    for (int j = 0; j < min(m, n); j++) {
      if (pivots) pivot(j);
      T* x = a + j * m;
      const T head = x[j];
      const real tail = squared_norm(x, j + 1, m), whole = tail + squared(head);
      const bool reflects = whole > NOTHING && (tail > 0 || imaginary_part(head) != 0);
      const real beta = reflects ? -copysign(sqrt(whole), real_part(head)) : real_part(head);
      const T gap = head - T(beta);
      const T weight = reflects ? gap * (-1 / beta) : T(0);
      const T scale = reflects ? conjugate(gap) * (1 / squared(gap)) : T(0);
      FOR_GROUPS(c, j + 1, n) {
        T* y = a + c * m;
        const T along = group_sum(LANE ? T(0) : y[j]) + conjugate(scale) * inner(x, y, j + 1, m);
        const T step = conjugate(weight) * along;
        FOR_LANES(i, j + 1, m) y[i] = y[i] - x[i] * (scale * step);
        if (!LANE) y[j] = y[j] - step;
      }
      __syncthreads();
      FOR_THREADS(i, j + 1, m) x[i] = x[i] * scale;
      if (!threadIdx.x) x[j] = T(beta), tau[j] = weight;
    }
    __syncthreads();
  }

  // Replaces the reflections by the first columns of their product.
  __device__ void form_basis() {
    __syncthreads();
    for (int j = min(m, n) - 1; j >= 0; j--) {
      T* x = a + j * m;
      FOR_GROUPS(c, j + 1, min(m, n)) {
        T* y = a + c * m;
        const T step = tau[j] * inner(x, y, j + 1, m);
        FOR_LANES(i, j + 1, m) y[i] = y[i] - x[i] * step;
        if (!LANE) y[j] = T(0) - step;
      }
      __syncthreads();
      FOR_THREADS(i, j, m) x[i] = T(i == j) - tau[j] * (i == j ? T(1) : x[i]);
      __syncthreads();
    }
  }

  // One-sided Jacobi: rotates the n columns of `work`, each of n elements, until they are
  // orthogonal, and with them those of `follower`, each of `length`. Pairs meet in a round robin.
  __device__ bool orthogonalise(T* work, T* follower, int length) {
    const int players = n + n % 2;
    const real tolerance = EPS * fmax(real(2), sqrt(real(n)) / 2);
    for (int sweep = 0; sweep < MOST_SWEEPS; sweep++) {
      int rotated = 0;
      for (int round = 0; round < players - 1; round++) {
        FOR_GROUPS(pair, n % 2, players / 2) {
          const int one = pair ? (round + pair) % (players - 1) : players - 1;
          const int other = (round + players - 1 - pair) % (players - 1);
          T *x = work + one * n, *y = work + other * n;
          real xx = 0, yy = 0;
          T xy = 0;
          FOR_LANES(i, 0, n) {
            xx += squared(x[i]), yy += squared(y[i]), xy = xy + conjugate(x[i]) * y[i];
          }
          xx = group_sum(xx), yy = group_sum(yy), xy = group_sum(xy);
          const real overlap = magnitude(xy);
          if (fmin(xx, yy) < NOTHING || overlap <= tolerance * sqrt(xx) * sqrt(yy)) continue;
          const real half = (yy - xx) / 2;
          const real tangent = copysign(overlap / (fabs(half) + hypot(half, overlap)), half);
          const real cosine = 1 / sqrt(1 + tangent * tangent);
          const T sine = xy * (cosine * tangent / overlap);
          // As 1 − cosine, since the cosine of a small angle rounds to 1 and would stretch columns.
          const real shrink = squared(sine) / (1 + cosine);
          rotate(x, y, n, shrink, sine);
          rotate(follower + one * length, follower + other * length, length, shrink, sine);
          rotated = 1;
        }
        __syncthreads();
      }
      if (!__syncthreads_or(rotated)) return true;
    }
    return false;
  }

  __device__ static void rotate(T* x, T* y, int length, real shrink, T sine) {
    FOR_LANES(i, 0, length) {
      const T p = x[i], q = y[i];
      x[i] = p - (p * shrink + conjugate(sine) * q), y[i] = q + (sine * p - q * shrink);
    }
  }

  // Scales the columns of a square matrix to length 1, or clears them; `sizes` gets their lengths.
  __device__ void normalise(T* work) {
    FOR_GROUPS(j, 0, n) {
      const real whole = squared_norm(work + j * n, 0, n), length = sqrt(whole);
      FOR_LANES(i, 0, n) work[j * n + i] = work[j * n + i] * (whole < NOTHING ? 0 : 1 / length);
      if (!LANE) sizes[j] = whole < NOTHING ? 0 : length;
    }
    __syncthreads();
  }

  // Fills the cleared column j from the unit vector that the other columns span least.
  __device__ void complete(T* work, int j) {
    real* spanned = (real*)tau;
    T* x = work + j * n;
    FOR_THREADS(i, 0, n) {
      spanned[i] = 0;
      for (int c = 0; c < n; c++) spanned[i] -= squared(work[c * n + i]);
    }
    __syncthreads();
    if (!threadIdx.x) x[place_of_largest(spanned, 0, n)] = 1;
    __syncthreads();
    for (int pass = 0; pass < 2; pass++) {
      FOR_GROUPS(c, 0, n) {
        const T along = inner(work + c * n, x, 0, n);
        if (!LANE) tau[c] = c == j ? T(0) : along;
      }
      __syncthreads();
      FOR_THREADS(i, 0, n) {
        T rest = x[i];
        for (int c = 0; c < n; c++) rest = rest - work[c * n + i] * tau[c];
        x[i] = rest;
      }
      __syncthreads();
    }
    const real scale = 1 / sqrt(squared_norm(x, 0, n));
    __syncthreads();
    FOR_THREADS(i, 0, n) x[i] = x[i] * scale;
    __syncthreads();
  }
};

#define KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(768) \
  name(const Stack* stacks, int count, int* failed)

KERNEL(qr) {
  Block b(stacks, count, false);
  const int m = b.m, n = b.n, k = min(m, n);
  FOR_THREADS(e, 0, m * n) b.a[e] = b.a[e] * scale_for(b.sizes[e / m]);
  __syncthreads();
  b.triangulate(false);
  T *q = (T*)b.stack.left + b.number * m * k, *r = (T*)b.stack.right + b.number * k * n;
  FOR_THREADS(e, 0, k * n) {
    const int i = e / n, j = e % n;
    r[e] = i <= j ? b.a[j * m + i] * (1 / scale_for(b.sizes[j])) : T(0);
  }
  b.form_basis();
  FOR_THREADS(e, 0, m * k) q[e] = b.a[e % k * m + e / k];
}

// For m ≥ n. After A·P = Q·R with pivots, rotations J need few sweeps to make Rᴴ·J = W·Σ, however
// the values fall. Then A = (Q·J)·Σ·(P·W)ᴴ.
KERNEL(svd) {
  Block b(stacks, count, true);
  const int m = b.m, n = b.n;
  const real scale = b.scale_whole();
  FOR_THREADS(j, 0, n) b.order[j] = j;
  b.triangulate(true);
  FOR_THREADS(e, 0, n * n) b.square[e] = e / n <= e % n ? conjugate(b.a[e % n * m + e / n]) : T(0);
  b.form_basis();
  if (!b.orthogonalise(b.square, b.a, m)) *failed = 1;
  b.normalise(b.square);
  for (int j = 0; j < n; j++) {
    if (b.sizes[j] == 0) b.complete(b.square, j);
  }
  rank_falling(b.sizes, n, b.places);
  T *u = (T*)b.stack.left + b.number * m * n, *vh = (T*)b.stack.right + b.number * n * n;
  FOR_THREADS(j, 0, n) ((real*)b.stack.values)[b.number * n + b.places[j]] = b.sizes[j] / scale;
  FOR_THREADS(e, 0, m * n) u[e / n * n + b.places[e % n]] = b.a[e % n * m + e / n];
  FOR_THREADS(e, 0, n * n) vh[b.places[e / n] * n + b.order[e % n]] = conjugate(b.square[e]);
}

// A shift makes the matrix positive, so that its left singular vectors are its eigenvectors.
KERNEL(eigh) {
  Block b(stacks, count, false);
  const int n = b.n;
  const real scale = b.scale_whole();
  real* squares = (real*)b.tau;
  FOR_GROUPS(j, 0, n) {
    real sum = 0;
    FOR_LANES(i, 0, n) sum += magnitude(b.a[j * n + i]);
    sum = group_sum(sum);
    const real whole = squared_norm(b.a + j * n, 0, n);
    if (!LANE) b.sizes[j] = sum, squares[j] = whole;
  }
  __syncthreads();
  real total = 0;
  for (int j = 0; j < n; j++) total += squares[j];
  const real bound = fmin(sqrt(total), b.sizes[place_of_largest(b.sizes, 0, n)]);
  FOR_THREADS(j, 0, n) b.a[j * n + j] = b.a[j * n + j] + T(bound > 0 ? bound * real(1.25) : 1);
  __syncthreads();
  if (!b.orthogonalise(b.a, b.a, 0)) *failed = 1;
  b.normalise(b.a);
  // Rayleigh's quotients are free of the shift's rounding. They are negated, to rank them.
  FOR_GROUPS(j, 0, n) {
    const T* v = b.a + j * n;
    real sum = 0;
    FOR_LANES(c, 0, n) {
      T row = 0;
      for (int i = 0; i < n; i++) row = row + conjugate(v[i]) * (b.given(i, c) * scale);
      sum -= real_part(row * v[c]);
    }
    sum = group_sum(sum);
    if (!LANE) b.sizes[j] = sum;
  }
  __syncthreads();
  rank_falling(b.sizes, n, b.places);
  T* vectors = (T*)b.stack.left + b.number * n * n;
  FOR_THREADS(j, 0, n) ((real*)b.stack.values)[b.number * n + b.places[j]] = 0 - b.sizes[j] / scale;
  FOR_THREADS(e, 0, n * n) vectors[e / n * n + b.places[e % n]] = b.a[e % n * n + e / n];
}
