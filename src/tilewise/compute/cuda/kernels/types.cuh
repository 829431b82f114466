// The element types, under NumPy's names and with NumPy's arithmetic. Needs no toolkit header.
#pragma once

#define DEVICE __device__ __forceinline__

// With PORTABLE the kernels use no PTX and assume no width of a warp, so HIP compiles them too.
#ifndef PORTABLE
#define PORTABLE 0
#endif
#if PORTABLE
#define PTX_ARCH 0
#elif !defined(PTX_ARCH)  // a card can also run the instructions of an older one
#define PTX_ARCH __CUDA_ARCH__
#endif

#ifdef __HIP__
#undef __grid_constant__
#define __grid_constant__
// HIP's second bound counts waves on a SIMD unit, not blocks on a multiprocessor.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#endif

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

// The 16-bit floats are for storage: `cast` them to compute.
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

template <class R> struct alignas(2 * sizeof(R)) Complex { R re, im; };
using complex64 = Complex<float>;
using complex128 = Complex<double>;

// N elements that move in one access of at most 16 bytes, or in several of 16.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_complex = is_same<T, complex64> || is_same<T, complex128>;
template <class T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;

template <class R> DEVICE Complex<R> operator-(Complex<R> x) { return {-x.re, -x.im}; }
template <class R> DEVICE Complex<R> operator+(Complex<R> x, Complex<R> y) {
  return {x.re + y.re, x.im + y.im};
}
template <class R> DEVICE Complex<R> operator-(Complex<R> x, Complex<R> y) {
  return {x.re - y.re, x.im - y.im};
}
template <class R> DEVICE Complex<R> operator*(Complex<R> x, Complex<R> y) {
  return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}
// Smith's division, which does not square the divisor and so does not overflow early.
template <class R> DEVICE Complex<R> operator/(Complex<R> x, Complex<R> y) {
  if (y.re == 0 && y.im == 0) return {x.re / R(0), x.im / R(0)};
  if (fabs(y.re) >= fabs(y.im)) {
    const R ratio = y.im / y.re, scale = 1 / (y.re + y.im * ratio);
    return {(x.re + x.im * ratio) * scale, (x.im - x.re * ratio) * scale};
  }
  const R ratio = y.re / y.im, scale = 1 / (y.im + y.re * ratio);
  return {(x.re * ratio + x.im) * scale, (x.im * ratio - x.re) * scale};
}

template <class T> DEVICE T conj(T x) {
  if constexpr (is_complex<T>) x.im = -x.im;
  return x;
}

// An inexact float is made odd, so that rounding it again cannot mistake it for a tie.
DEVICE float rounded_to_odd(double x) {
  const float near = x;
  const uint32 truncated = __float_as_uint(near) - (fabs(near) > fabs(x));
  return __uint_as_float(truncated | (near != x));
}

DEVICE float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
// Round to nearest, ties to even; in integers, since cards before Ampere lack the instruction.
DEVICE bfloat16 to_bfloat16(float x) {
  const uint32 bits = __float_as_uint(x);
  return {uint16(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
DEVICE bfloat16 to_bfloat16(double x) { return to_bfloat16(rounded_to_odd(x)); }

#if PORTABLE
constexpr uint32 REBIAS = (127 - 15) << 23;  // from float16's exponent to float32's

DEVICE float widen(float16 x) {
  const uint32 size = x.bits & 0x7fff;
  const uint32 wide = size < 0x400 ? __float_as_uint(size * 0x1p-24f)
                                   : (size << 13) + (size < 0x7c00 ? REBIAS : 2 * REBIAS);
  return __uint_as_float(wide | uint32(x.bits >> 15) << 31);
}
DEVICE float16 to_float16(float x) {
  const float size = fabs(x);
  const uint32 bits = __float_as_uint(size);
  uint32 narrow = (bits - REBIAS + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of a float beside 0.5 is that of a subnormal float16.
  if (size < 0x1p-14f) narrow = __float_as_uint(size + 0.5f) - __float_as_uint(0.5f);
  if (!(size < 65520.0f)) narrow = x != x ? 0x7e00 : 0x7c00;
  return {uint16(narrow | __float_as_uint(x) >> 31 << 15)};
}
DEVICE float16 to_float16(double x) { return to_float16(rounded_to_odd(x)); }
#else
DEVICE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE float16 to_float16(float x) {
  float16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}
DEVICE float16 to_float16(double x) {
  float16 narrow;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(narrow.bits) : "d"(x));
  return narrow;
}
#endif

// NumPy's `astype`.
template <class To, class From> DEVICE To cast(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_half<From>) return cast<To>(widen(x));
  else if constexpr (is_complex<From> && is_same<To, bool>) return x.re != 0 || x.im != 0;
  else if constexpr (is_complex<From> && is_complex<To>) {
    return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
  } else if constexpr (is_complex<From>) return cast<To>(x.re);
  else if constexpr (is_complex<To>) return {decltype(To::re)(x), 0};
  else if constexpr (is_same<To, float16> && is_same<From, double>) return to_float16(x);
  else if constexpr (is_same<To, float16>) return to_float16(float(x));
  else if constexpr (is_same<To, bfloat16> && is_same<From, double>) return to_bfloat16(x);
  else if constexpr (is_same<To, bfloat16>) return to_bfloat16(float(x));
  // The card saturates where NumPy wraps round, so narrow integers are reached through wide ones.
  else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
    return sizeof(To) == 8 && x > 0 ? To(uint64(x)) : To(int64(x));
  } else return To(x);
}

// Returns once the kernel ahead in the stream has ended and its writes are visible.
DEVICE void wait_for_previous_kernel() {
#if PTX_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel, if it was launched `early`, be set up while this one runs.
DEVICE void release_next_kernel() {
#if PTX_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
