// The operations of a program, under the names that its instructions have.
#pragma once
#include "types.cuh"

namespace op {
template <class T> constexpr bool is_integer = !is_float<T> && !is_complex<T>;

// Integers go through uint64, where overflow is defined to wrap round.
template <class T> DEVICE T add(T x, T y) {
  if constexpr (is_integer<T>) return T(uint64(x) + uint64(y));
  else return x + y;
}
template <class T> DEVICE T sub(T x, T y) {
  if constexpr (is_integer<T>) return T(uint64(x) - uint64(y));
  else return x - y;
}
template <class T> DEVICE T mul(T x, T y) {
  if constexpr (is_integer<T>) return T(uint64(x) * uint64(y));
  else return x * y;
}
template <class T> DEVICE T div(T x, T y) { return x / y; }
template <class T> DEVICE T neg(T x) {
  if constexpr (is_integer<T>) return T(0 - uint64(x));
  else return -x;
}
template <class T> DEVICE T conj(T x) { return ::conj(x); }
template <class T> DEVICE auto abs(T x) {
  if constexpr (is_complex<T>) return ::hypot(x.re, x.im);
  else if constexpr (is_float<T>) return fabs(x);
  else if constexpr (T(-1) < T(0)) return x < 0 ? neg(x) : x;
  else return x;
}
template <class T> DEVICE auto abs2(T x) {
  if constexpr (is_complex<T>) return x.re * x.re + x.im * x.im;
  else return mul(x, x);
}

template <class R> DEVICE R real(Complex<R> x) { return x.re; }
template <class R> DEVICE R imag(Complex<R> x) { return x.im; }
template <class R> DEVICE Complex<R> complex(R re, R im) { return {re, im}; }
template <class T> DEVICE T where(bool condition, T x, T y) { return condition ? x : y; }

template <class T> DEVICE bool equal(T x, T y) { return x == y; }
template <class T> DEVICE bool less(T x, T y) { return x < y; }
template <class T> DEVICE bool less_equal(T x, T y) { return x <= y; }

template <class T> DEVICE T bitwise_and(T x, T y) { return x & y; }
template <class T> DEVICE T bitwise_or(T x, T y) { return x | y; }
template <class T> DEVICE T bitwise_xor(T x, T y) { return x ^ y; }
template <class T> DEVICE T bitwise_left_shift(T x, T y) { return T(uint64(x) << y); }
template <class T> DEVICE T bitwise_right_shift(T x, T y) { return x >> y; }
template <class T> DEVICE T quotient(T x, T y) { return x / y; }

#define UNARY(name)                                         \
  template <class T> DEVICE T name(T x) {                   \
    if constexpr (is_same<T, float>) return ::name##f(x);   \
    else return ::name(x);                                  \
  }
#define BINARY(name)                                        \
  template <class T> DEVICE T name(T x, T y) {              \
    if constexpr (is_same<T, float>) return ::name##f(x, y); \
    else return ::name(x, y);                               \
  }
UNARY(sqrt) UNARY(cbrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(copysign) BINARY(nextafter)
#undef UNARY
#undef BINARY

template <class T> DEVICE T pow(T x, T y) {
  if constexpr (is_same<T, float>) return ::powf(x, y);
  else if constexpr (is_same<T, double>) return ::pow(x, y);
  else {
    T result = 1;
    for (; y > 0; y >>= 1, x = mul(x, x))
      if (y & 1) result = mul(result, x);
    return result;
  }
}
}  // namespace op
