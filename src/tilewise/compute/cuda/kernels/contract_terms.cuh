// The arithmetic that all contraction kernels share. Macro: ELEMENT, the type of A and B.
#pragma once
#include "types.cuh"

template <bool FIRST, class A, class B> struct Pick { using type = A; };
template <class A, class B> struct Pick<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Either = typename Pick<FIRST, A, B>::type;

using T = ELEMENT;
using Out = Either<is_half<T>, float, T>;
// Integers come as unsigned, so they wrap round and may be summed in a wider register.
using Register = Either<sizeof(Out) < 4, uint32, Out>;
// Single precision serves for a few terms at a time; a long sum in it would lose digits.
using Total = Either<is_complex<T>, complex128, Either<is_float<Out>, double, Register>>;

constexpr uint32 CONJ_A = 1, CONJ_B = 2, ACCUMULATE = 4;

__host__ __device__ constexpr int least(int x, int y) { return x < y ? x : y; }
__host__ __device__ constexpr int most(int x, int y) { return x < y ? y : x; }
__host__ __device__ constexpr int ceil_div(int x, int y) { return (x + y - 1) / y; }
__host__ __device__ constexpr int ceil_pow2(int x) {
  return x <= 1 ? 1 : 2 * ceil_pow2((x + 1) / 2);
}

// An element as it enters a product.
template <class Sum, class From> DEVICE Sum factor(From x, bool conjugated) {
  return cast<Sum>(conjugated ? conj(x) : x);
}

template <class Sum> DEVICE Sum plus(Sum x, Sum y) {
  if constexpr (is_same<T, bool>) return x | y;
  else return x + y;
}

template <class Sum> DEVICE void add_product(Sum& sum, Sum a, Sum b) {
  if constexpr (is_complex<Sum>) {
    sum.re = fma(-a.im, b.im, fma(a.re, b.re, sum.re));
    sum.im = fma(a.im, b.re, fma(a.re, b.im, sum.im));
  } else if constexpr (is_same<T, bool>) sum |= a & b;
  else sum += a * b;
}

template <int N> DEVICE Total dot(const T (&a)[N], const T (&b)[N], uint32 flags) {
  Register sum{};
#pragma unroll
  for (int i = 0; i < N; i++) {
    const Register left = factor<Register>(a[i], flags & CONJ_A);
    add_product(sum, left, factor<Register>(b[i], flags & CONJ_B));
  }
  return cast<Total>(sum);
}

template <class Sum> DEVICE Sum times(Sum sum, Sum by) {
  // A full complex product would turn an infinite sum into NaN.
  if constexpr (is_complex<Sum>) {
    if (by.im == 0) return {by.re * sum.re, by.re * sum.im};
  }
  return by * sum;
}

template <class Sum> DEVICE Out scaled(Sum sum, Out alpha) {
  return cast<Out>(times(sum, cast<Sum>(alpha)));
}

// Sums that are rounded to 16 bits are never added to C.
template <class Stored, class Sum>
DEVICE void write_sum(Stored* to, Sum sum, Out alpha, uint32 flags) {
  const Out value = scaled(sum, alpha);
  if constexpr (is_half<Stored>) *to = cast<Stored>(value);
  else *to = flags & ACCUMULATE ? plus(*to, value) : value;
}

// Adds the sums of `lanes` threads, `1 << shift` apart, in a fixed tree. Lane 0 gets the total.
template <class Sum> DEVICE Sum add_lanes(Sum sum, Sum* shared, int lane, int lanes, int shift) {
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) shared[threadIdx.x] = sum;
    __syncthreads();
    if (lane < half) sum = plus(sum, shared[threadIdx.x + (half << shift)]);
  }
  return sum;
}
