// A warp's WM x WN share of a block's sums: on the float64 tensor cores, or in plain arithmetic.
#pragma once
#include "contract_stage.cuh"

constexpr int MI = WM / 16, NI = WN / 8;  // fragments of 16 x 8
static_assert((WM % LINE == 0 || LINE % WM == 0) && (WN % LINE == 0 || LINE % WN == 0 || WN == BN));

// Both kinds of warp keep their sums as `tensor_multiply` does.
struct Lane {
  uint32 top, left, g, t;

  DEVICE Lane() {
    // At the edges only the first share has work: blocks give it to different schedulers.
    const uint32 warp = (threadIdx.x / 32 + blockIdx.x * 0x9e3779b9 / 0x10000000) % (WORKERS / 32);
    top = warp % (BM / WM) * WM, left = warp / (BM / WM) * WN;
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

  DEVICE Warp(Lane lane, int a_mode, int b_mode)
      : at_a(lane.top + lane.g, lane.t, a_mode & ALONG_ROWS),
        at_b(lane.left + lane.g, lane.t, b_mode & ALONG_ROWS) {
    at_a.at = pinned(at_a.at), at_b.at = pinned(at_b.at);
  }

  template <class V, int N> DEVICE static void split(V x, double (&parts)[PARTS][N], int i) {
    if constexpr (is_complex<V>) parts[0][i] = x.re, parts[PARTS - 1][i] = x.im;
    else parts[0][i] = x;
  }

  // Adds terms k to k + 7. A RAGGED warp leaves out fragments beyond `rows` x `columns`.
  template <bool RAGGED>
  DEVICE void multiply(char* memory, uint32 stage, int k, uint32 flags, int rows, int columns) {
    double a[MI][PARTS][4], b[NI][PARTS][2];
#pragma unroll
    for (int n = 0; n < NI; n++) {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        split(factor<T>(*at_b(memory, stage + A_ELEMENTS, 8 * n, k + 4 * i), flags & CONJ_B), b[n], i);
      }
    }
#pragma unroll
    for (int m = 0; m < MI; m++) {
      if (RAGGED && m > 0 && 16 * m >= rows) break;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const T x = *at_a(memory, stage, 16 * m + i % 2 * 8, k + i / 2 * 4);
        split(factor<T>(x, flags & CONJ_A), a[m], i);
      }
      const double(&re)[4] = a[m][0], (&im)[4] = a[m][PARTS - 1];
      const double minus_im[4] = {-im[0], -im[1], -im[2], -im[3]};
#pragma unroll
      for (int n = 0; n < NI; n++) {
        if (RAGGED && n > 0 && 8 * n >= columns) break;
        tensor_multiply(sums[m][n][0], re, b[n][0]);
        if constexpr (PARTS == 2) {
          tensor_multiply(sums[m][n][PARTS - 1], re, b[n][PARTS - 1]);
          tensor_multiply(sums[m][n][0], minus_im, b[n][PARTS - 1]);
          tensor_multiply(sums[m][n][PARTS - 1], im, b[n][0]);
        }
      }
    }
  }

  template <class S = Sum> DEVICE S sum(int m, int n, int i) const {
    if constexpr (is_complex<S>) return {sums[m][n][0][i], sums[m][n][PARTS - 1][i]};
    else return sums[m][n][0][i];
  }
};

#else

struct Warp {
  using Four = Pack<T, 4>;
  Register sums[MI][NI][4] = {};
  const Cursor at_a, at_b[2];

  DEVICE Warp(Lane lane, int, int)
      : at_a(lane.top + lane.g, 0, false),
        at_b{{lane.left + 2 * lane.t, 0, false}, {lane.left + 2 * lane.t + 1, 0, false}} {}

  DEVICE static void read(const T* from, bool conjugated, Register (&to)[4]) {
    const Four four = *reinterpret_cast<const Four*>(from);
#pragma unroll
    for (int j = 0; j < 4; j++) to[j] = factor<Register>(four.at[j], conjugated);
  }

  template <bool>
  DEVICE void multiply(char* memory, uint32 stage, int first, uint32 flags, int, int) {
#pragma unroll
    for (int k = first; k < first + 8; k += 4) {
      Register a[2 * MI][4], b[4];
#pragma unroll
      for (int r = 0; r < 2 * MI; r++) read(at_a(memory, stage, 8 * r, k), flags & CONJ_A, a[r]);
#pragma unroll
      for (int c = 0; c < 2 * NI; c++) {
        read(at_b[c % 2](memory, stage + A_ELEMENTS, c / 2 * 8, k), flags & CONJ_B, b);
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
