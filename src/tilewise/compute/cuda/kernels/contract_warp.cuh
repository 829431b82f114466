// A warp's WM x WN share of a block's sums: on the float64 tensor cores, or in plain arithmetic.
#pragma once
#include "contract_stage.cuh"

constexpr int MI = WM / 16, NI = WN / 8;  // fragments of 16 x 8
static_assert((WM % LINE == 0 || LINE % WM == 0) && (WN % LINE == 0 || LINE % WN == 0 || WN == BN));

// Warps either hold neighbouring fragments, or are dealt them in turn. Then a block that reaches
// beyond an edge leaves them all about equal work.
#ifdef DEALT
constexpr int ROW_STEP = BM / MI, COLUMN_STEP = BN / NI, TOP_STEP = 16, LEFT_STEP = 8;
#else
constexpr int ROW_STEP = 16, COLUMN_STEP = 8, TOP_STEP = WM, LEFT_STEP = WN;
#endif

// Both kinds of warp keep their sums as `tensor_multiply` does.
struct Lane {
  uint32 top, left, g, t;

  DEVICE Lane() {
    // At the edges only the first share has work: blocks give it to different schedulers.
    const uint32 warp = (threadIdx.x / 32 + blockIdx.x * 0x9e3779b9 / 0x10000000) % (WORKERS / 32);
#ifdef DEALT
    // Warps that are four apart share a scheduler, so one with more work meets one with less.
    const uint32 lower = warp / (BN / WN), across = warp % (BN / WN);
    top = lower * TOP_STEP, left = (lower % 2 ? BN / WN - 1 - across : across) * LEFT_STEP;
#else
    top = warp % (BM / WM) * WM, left = warp / (BM / WM) * WN;
#endif
    g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  }
};

#if TENSOR

// Single precision is widened on its way to the tensor cores, so it is rounded only once.
struct Warp {
  static constexpr int PARTS = is_complex<T> ? 2 : 1;
  using Sum = Either<is_complex<T>, complex128, double>;
  double sums[MI][NI][PARTS][4] = {};
  Cursor at_a, at_b;
  // a conj(b) = conj(conj(a) b), so B is taken as it is.
  const bool conj_a, conj_sum;

  // A fragment as it lies in shared memory, and as the tensor cores take it.
  template <int N> struct Stored { T at[N]; };
  template <int N> struct Widened { double parts[PARTS][N]; };

  DEVICE Warp(Lane lane, int a_mode, int b_mode, uint32 flags)
      : at_a(lane.top + lane.g, lane.t, a_mode & ALONG_ROWS),
        at_b(lane.left + lane.g, lane.t, b_mode & ALONG_ROWS),
        conj_a(!(flags & CONJ_A) != !(flags & CONJ_B)), conj_sum(flags & CONJ_B) {
    at_a.at = pinned(at_a.at), at_b.at = pinned(at_b.at);
  }

  DEVICE static Stored<4> read_a(char* memory, Cursor from, int m, int k) {
    Stored<4> a;
#pragma unroll
    for (int i = 0; i < 4; i++) a.at[i] = *from(memory, ROW_STEP * m + i % 2 * 8, k + i / 2 * 4);
    return a;
  }

  DEVICE static Stored<2> read_b(char* memory, Cursor from, int n, int k) {
    return {{*from(memory, COLUMN_STEP * n, k), *from(memory, COLUMN_STEP * n, k + 4)}};
  }

  template <int N> DEVICE static Widened<N> widened(Stored<N> stored, bool conjugated = false) {
    Widened<N> wide;
#pragma unroll
    for (int i = 0; i < N; i++) {
      const complex128 x = cast<complex128>(factor<T>(stored.at[i], conjugated));
      wide.parts[PARTS - 1][i] = x.im, wide.parts[0][i] = x.re;
    }
    return wide;
  }

  template <int N> DEVICE void add(int m, int n, const Widened<2 * N>& a, const Widened<N>& b) {
    tensor_multiply(sums[m][n][0], a.parts[0], b.parts[0]);
    if constexpr (PARTS == 2) {
      const double(&im)[2 * N] = a.parts[PARTS - 1];
      double negated[N];
#pragma unroll
      for (int i = 0; i < N; i++) negated[i] = -b.parts[PARTS - 1][i];
      tensor_multiply(sums[m][n][PARTS - 1], a.parts[0], b.parts[PARTS - 1]);
      tensor_multiply(sums[m][n][0], im, negated);
      tensor_multiply(sums[m][n][PARTS - 1], im, b.parts[0]);
    }
  }

  // Adds terms k to k + 7 to M x N fragments, or if RAGGED to those within `rows` x `columns`.
  template <bool RAGGED, int M = MI, int N = NI>
  DEVICE void multiply(char* memory, uint32 stage, int k, int rows, int columns) {
    const Cursor from_a = at_a.moved(stage), from_b = at_b.moved(stage + A_ELEMENTS);
    Widened<2> b[N];
#pragma unroll
    for (int n = 0; n < N; n++) b[n] = widened(read_b(memory, from_b, n, k));
#pragma unroll
    for (int m = 0; m < M; m++) {
      if (RAGGED && m > 0 && ROW_STEP * m >= rows) break;
      const Widened<4> a = widened(read_a(memory, from_a, m, k), conj_a);
#pragma unroll
      for (int n = 0; n < N; n++) {
        if (RAGGED && n > 0 && COLUMN_STEP * n >= columns) break;
        add(m, n, a, b[n]);
      }
    }
  }

  template <class S = Sum> DEVICE S sum(int m, int n, int i) const {
    if constexpr (is_complex<S>) {
      return factor<S>(S{sums[m][n][0][i], sums[m][n][PARTS - 1][i]}, conj_sum);
    } else return sums[m][n][0][i];
  }
};

#else

struct Warp {
  using Four = Pack<T, 4>;
  Register sums[MI][NI][4] = {};
  const Cursor at_a, at_b[2];
  const uint32 flags;

  DEVICE Warp(Lane lane, int, int, uint32 flags)
      : at_a(lane.top + lane.g, 0, false),
        at_b{{lane.left + 2 * lane.t, 0, false}, {lane.left + 2 * lane.t + 1, 0, false}},
        flags(flags) {}

  DEVICE static void read(const T* from, bool conjugated, Register (&to)[4]) {
    const Four four = *reinterpret_cast<const Four*>(from);
#pragma unroll
    for (int j = 0; j < 4; j++) to[j] = factor<Register>(four.at[j], conjugated);
  }

  template <bool>
  DEVICE void multiply(char* memory, uint32 stage, int first, int, int) {
#pragma unroll
    for (int k = first; k < first + 8; k += 4) {
      Register a[2 * MI][4], b[4];
#pragma unroll
      for (int r = 0; r < 2 * MI; r++) {
        read(at_a.moved(stage)(memory, 8 * r, k), flags & CONJ_A, a[r]);
      }
#pragma unroll
      for (int c = 0; c < 2 * NI; c++) {
        read(at_b[c % 2].moved(stage + A_ELEMENTS)(memory, c / 2 * 8, k), flags & CONJ_B, b);
#pragma unroll
        for (int j = 0; j < 4; j++) {
#pragma unroll
          for (int r = 0; r < 2 * MI; r++) {
            add_product(sums[r / 2][c / 2][r % 2 * 2 + c % 2], a[r][j], b[j]);
          }
        }
      }
    }
  }

  DEVICE Register sum(int m, int n, int i) const { return sums[m][n][i]; }
};

#endif
