// A warp's sums on the tensor cores: ZI matrices of 8 MI rows and 8 NI columns.
// Element (row, term) of a stage lies at the sum of their offsets, so any order of axes will do.
//
// A fragment has 16 rows. In a complex type those are the real and the imaginary parts of 8.
#pragma once
#include "box_tables.cuh"
#include "contract_ptx.cuh"

constexpr int SEATS = 8 * (MI + NI);             // of each matrix: its rows, then its columns
constexpr int LANE_TERMS = is_half<T> ? 4 : 1;   // in a round; four lanes take different ones
constexpr int EIGHTS = is_complex<T> ? 1 : 2;    // of rows in a fragment
constexpr int FRAGMENTS = MI / EIGHTS;
using Stored = STORED;
using Part = Either<is_half<T>, float, double>;
using Sum = Either<is_complex<T>, complex128, Part>;
using Round = Pack<Term, LANE_TERMS>;

template <class S = Stored, class From> DEVICE S rounded(From x) {
  if constexpr (is_same<S, bfloat16>) return {uint16(to_bfloat16_pair(x, 0))};
  else return cast<S>(x);
}

// In integers, which leaves the float64 units alone.
DEVICE double with_sign_flipped(double x, uint32 bit) {
  return __hiloint2double(__double2hiint(x) ^ bit, __double2loint(x));
}

struct Warp {
  char* memory;
  const Seat* seats;
  const uint32 g, t, zero, flags;
  uint32 rows[ZI][MI], columns[ZI][NI];
  Part sums[ZI][FRAGMENTS][NI][4];

  DEVICE Warp(char* memory, const Shape& shape)
      : memory(memory), seats(reinterpret_cast<Seat*>(memory) + threadIdx.x / 32 * ZI * SEATS),
        g(threadIdx.x % 32 / 4), t(threadIdx.x % 4), zero(shape.zero), flags(shape.flags) {
#pragma unroll
    for (int z = 0; z < ZI; z++) {
#pragma unroll
      for (int r = 0; r < MI; r++) rows[z][r] = seats[z * SEATS + 8 * r + g].operand;
#pragma unroll
      for (int n = 0; n < NI; n++) columns[z][n] = seats[z * SEATS + 8 * (MI + n) + g].operand;
    }
  }

  DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < ZI * FRAGMENTS * NI * 4; i++) (&sums[0][0][0][0])[i] = 0;
  }

  // A term that only pads a round has so large an offset that it reads the zeros.
  template <class As = T> DEVICE As read(uint32 line, uint32 term) const {
    return *reinterpret_cast<const As*>(memory + min(line + term, zero));
  }

  // Adds N terms of each lane, in one instruction for each fragment of each matrix.
  template <int N, class E = T> DEVICE void add(const Term (&k)[N]) {
#pragma unroll
    for (int z = 0; z < ZI; z++) {
      if constexpr (is_half<E>) add_halves<E>(z, k);
      else if constexpr (is_complex<E>) add_complex<Sum>(z, k[0]);
      else add_real<Sum>(z, k);
    }
  }

  template <class S, int N> DEVICE void add_real(int z, const Term (&k)[N]) {
    S b[NI][N];
#pragma unroll
    for (int i = 0; i < N * NI; i++) b[i / N][i % N] = cast<S>(read(columns[z][i / N], k[i % N].b));
#pragma unroll
    for (int m = 0; m < FRAGMENTS; m++) {
      S a[2 * N];
#pragma unroll
      for (int i = 0; i < 2 * N; i++) a[i] = cast<S>(read(rows[z][2 * m + i % 2], k[i / 2].a));
#pragma unroll
      for (int n = 0; n < NI; n++) tensor_multiply(sums[z][m][n], a, b[n]);
    }
  }

  // The parts of b are two terms. conj(a) b = conj(a conj(b)), and a conj(b) = a b.re - i a b.im.
  template <class S> DEVICE void add_complex(int z, Term k) {
    const uint32 conj_b = (flags ^ flags >> 1) << 31;
    S b[NI];
#pragma unroll
    for (int n = 0; n < NI; n++) b[n] = cast<S>(read(columns[z][n], k.b));
#pragma unroll
    for (int m = 0; m < FRAGMENTS; m++) {
      const S a = cast<S>(read(rows[z][m], k.a));
      const double parts[4] = {a.re, a.im, with_sign_flipped(a.im, conj_b ^ 1u << 31),
                               with_sign_flipped(a.re, conj_b)};
#pragma unroll
      for (int n = 0; n < NI; n++) tensor_multiply(sums[z][m][n], parts, {b[n].re, b[n].im});
    }
  }

  template <class E> DEVICE void add_halves(int z, const Term (&k)[4]) {
    auto two = [&](uint32 line, uint32 first, uint32 second) {
      return __byte_perm(read<uint16>(line, first), read<uint16>(line, second), 0x5410);
    };
    uint32 b[NI][2];
#pragma unroll
    for (int i = 0; i < 2 * NI; i++) {
      b[i / 2][i % 2] = two(columns[z][i / 2], k[i % 2 * 2].b, k[i % 2 * 2 + 1].b);
    }
#pragma unroll
    for (int m = 0; m < FRAGMENTS; m++) {
      uint32 a[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        a[i] = two(rows[z][2 * m + i % 2], k[i / 2 * 2].a, k[i / 2 * 2 + 1].a);
      }
#pragma unroll
      for (int n = 0; n < NI; n++) tensor_multiply_halves<E>(sums[z][m][n], a, b[n]);
    }
  }

  // Adds a stage whose operands start at `start`. Its table of terms has a round to spare.
  DEVICE void add_stage(Term start, Terms terms) {
    constexpr int SIZE = ZI * FRAGMENTS * NI, TOGETHER = SIZE <= 4 ? 2 : 1;
    const Round* table = reinterpret_cast<const Round*>(memory + terms.table) + t;
    Round next = *table;
    auto take = [&] {
      Round now = next;
      next = *(table += 4);
#pragma unroll
      for (int i = 0; i < LANE_TERMS; i++) now.at[i].a += start.a, now.at[i].b += start.b;
      return now;
    };
    // Real rounds go two at a time, which takes fewer instructions and so is faster.
    constexpr bool PAIRS = !is_half<T> && !is_complex<T>;
#pragma unroll TOGETHER
    for (uint32 left = terms.rounds >> PAIRS; left > 0; left--) {
      if constexpr (PAIRS) add<2>({take().at[0], take().at[0]});
      else add(take().at);
    }
    if (PAIRS && terms.rounds % 2) add(take().at);
  }

  template <class S = Sum> DEVICE S sum(int z, int row, int column) const {
    const Part(&four)[4] = sums[z][row / EIGHTS][column / 2];
    if constexpr (is_complex<S>) return {four[column % 2], four[2 + column % 2]};
    else return four[row % 2 * 2 + column % 2];
  }

  template <class S = Sum> DEVICE void scale(Out alpha) {
    const complex128 by = cast<complex128>(alpha);
    if (by.re == 1 && by.im == 0 && !(flags & CONJ_A)) return;
#pragma unroll
    for (int i = 0; i < ZI * FRAGMENTS * NI * 4; i++) {
      Part* part = &sums[0][0][0][0] + i;
      if constexpr (!is_complex<S>) *part *= cast<Part>(alpha);
      else if (i % 4 < 2) {
        const S x = times(factor<S>(S{part[0], part[2]}, flags & CONJ_A), by);
        part[0] = x.re, part[2] = x.im;
      }
    }
  }

  // Empty seats have offsets beyond shared memory.
  DEVICE void fill_sheet(uint32 sheet) const {
#pragma unroll
    for (int z = 0; z < ZI; z++) {
      uint32 lines[MI], places[2 * NI];
#pragma unroll
      for (int r = 0; r < MI; r++) lines[r] = sheet + seats[z * SEATS + 8 * r + g].sheet;
#pragma unroll
      for (int c = 0; c < 2 * NI; c++) {
        places[c] = seats[z * SEATS + 8 * (MI + c / 2) + 2 * t + c % 2].sheet;
      }
#pragma unroll
      for (int c = 0; c < 2 * NI; c++) {
        if (NI == 1 && !__any_sync(~0u, places[c] < zero)) continue;
#pragma unroll
        for (int r = 0; r < MI; r++) {
          const uint32 at = lines[r] + places[c];
          const Stored value = rounded(sum(z, r, c));
          if (at < zero) *reinterpret_cast<Stored*>(memory + at) = value;
        }
      }
    }
  }
};
