// Running values and positions of extremes along the middle axis of a packed array of three axes.
// Macros: SOURCE, RESULT, COMBINE, THREADS, ITEMS, FINDS, SKIPS_NAN.
//
// A team of threads takes one strip of the last axis and one part of the middle one.
#include "operations.cuh"

using Source = SOURCE;
using Result = RESULT;
enum Combiner { SUM, PROD, MIN, MAX };

struct Lines { int64 outer, length, inner, part_length, parts, strips, shift_x, shift_y; };

struct Seat {
  int x, y, lanes_x, lanes_y;
  int64 start, count;  // of the thread's part of its line; `count` is 0 if it has no line
  int64 part, first;   // the part's number, and its first element in the array
  int64 slot;          // the part's place in an array that has one element for each part

  DEVICE Seat(const Lines& lines) {
    const int shift = lines.shift_x + lines.shift_y;
    lanes_x = 1 << lines.shift_x, lanes_y = 1 << lines.shift_y;
    x = threadIdx.x & lanes_x - 1, y = threadIdx.x >> lines.shift_x & lanes_y - 1;
    const int64 team = int64(blockIdx.x) * (THREADS >> shift) + (threadIdx.x >> shift);
    const int64 run = team / lines.strips, outer = run / lines.parts;
    const int64 column = (team - run * lines.strips) * lanes_x + x;
    part = run - outer * lines.parts, start = part * lines.part_length;
    const bool has_line = outer < lines.outer && column < lines.inner;
    count = has_line ? min(lines.part_length, lines.length - start) : 0;
    first = (outer * lines.length + start) * lines.inner + column;
    slot = run * lines.inner + column;
  }
};

template <class T> DEVICE T combine(T x, T y) {
  return COMBINE == SUM ? op::add(x, y) : op::mul(x, y);
}

// Without `out` it writes each part's total to `totals`. With it, `totals` has their running values.
// No identity is used, since that would turn -0.0 into 0.0, and a complex infinity into NaN.
extern "C" __global__ void __launch_bounds__(THREADS)
    scan(Result* out, Result* totals, const Source* source, const Lines lines) {
  __shared__ Result tile[THREADS * (ITEMS + 1)], sums[2][THREADS];
  const Seat seat(lines);
  const int lanes_x = seat.lanes_x, lanes_y = seat.lanes_y, self = threadIdx.x;
  const int head = self - seat.y * lanes_x, span = lanes_y * ITEMS;
  // Neighbours load neighbouring elements, and then each works on ITEMS in a row.
  const auto turned = [&](int n) -> Result& {
    return tile[(head + n / ITEMS * lanes_x) * (ITEMS + 1) + n % ITEMS];
  };
  Result* own = tile + self * (ITEMS + 1);
  bool has_carry = out && seat.part && seat.count;
  Result carry = has_carry ? totals[seat.slot - lines.inner] : Result{};
  for (int64 done = 0; done < lines.part_length; done += span) {
    const int left = min(seat.count - done, int64(span));
    const int64 first = seat.first + done * lines.inner;
    Result values[ITEMS];
#pragma unroll
    for (int i = 0, n = seat.y; i < ITEMS; ++i, n += lanes_y)
      values[i] = n < left ? cast<Result>(source[first + n * lines.inner]) : Result{};
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) turned(seat.y + i * lanes_y) = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) values[i] = i ? combine(values[i - 1], own[i]) : own[0];
    int side = 0;
    Result sum = sums[0][self] = values[ITEMS - 1];
    __syncthreads();
    for (int distance = 1; distance < lanes_y; distance *= 2) {
      if (seat.y >= distance) sum = combine(sums[side][self - distance * lanes_x], sum);
      sums[side ^= 1][self] = sum;
      __syncthreads();
    }
    Result before = seat.y ? sums[side][self - lanes_x] : carry;
    if (seat.y && has_carry) before = combine(carry, before);
    const Result whole = sums[side][head + (lanes_y - 1) * lanes_x];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      own[i] = seat.y || has_carry ? combine(before, values[i]) : values[i];
    carry = has_carry ? combine(carry, whole) : whole, has_carry = true;
    __syncthreads();
    if (out) {
#pragma unroll
      for (int i = 0, n = seat.y; i < ITEMS; ++i, n += lanes_y)
        if (n < left) out[first + n * lines.inner] = turned(n);
    } else if (left > 0 && done + left == seat.count && !seat.y) {
      totals[seat.slot] = turned(left - 1);
    }
    __syncthreads();
  }
}

#if FINDS
struct Best { Result value; int64 position; };  // a position of -1 stands for none

// As in NumPy, a NaN that is skipped counts as the worst infinity.
DEVICE Result key(Result x) {
  if constexpr (SKIPS_NAN && is_float<Result>)
    return x == x ? x : __uint_as_float(COMBINE == MIN ? 0x7f800000 : 0xff800000);
  else return x;
}

DEVICE bool beats(Result x, Result y) {
  x = key(x), y = key(y);
  return (COMBINE == MIN ? x < y : x > y) || (x != x && y == y);
}

// With SKIPS_NAN, the value is NaN only if all that were seen are.
DEVICE Best better(Best a, Best b) {
  if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
  const bool swaps = a.position < b.position ? beats(b.value, a.value) : !beats(a.value, b.value);
  const Best won = swaps ? b : a, lost = swaps ? a : b;
  return {SKIPS_NAN && won.value != won.value ? lost.value : won.value, won.position};
}

// The first extreme of each part. `given`, if any, has the positions of the source's elements.
// Without `values` the positions are final, and that of a line of skipped NaN is -1.
extern "C" __global__ void __launch_bounds__(THREADS)
    find(int64* positions, Result* values, const Source* source, const int64* given,
         const Lines lines) {
  __shared__ Best found[THREADS];
  const Seat seat(lines);
  const int self = threadIdx.x;
  Best best = {Result{}, -1};
  for (int64 done = seat.y; done < seat.count; done += ITEMS * seat.lanes_y) {
    const int left = min(seat.count - done, int64(ITEMS * seat.lanes_y));
    const Source* first = source + seat.first + done * lines.inner;
    Result loaded[ITEMS];
#pragma unroll
    for (int i = 0, n = 0; i < ITEMS; ++i, n += seat.lanes_y)
      loaded[i] = cast<Result>(first[n < left ? n * lines.inner : 0]);
    Best near = {loaded[0], done};
#pragma unroll
    for (int i = 1; i < ITEMS; ++i) {
      if (beats(loaded[i], near.value)) near = {loaded[i], done + i * seat.lanes_y};
      else if (SKIPS_NAN && near.value != near.value) near.value = loaded[i];
    }
    best = better(best, near);
  }
  for (int distance = seat.lanes_y / 2; distance; distance /= 2) {
    found[self] = best;
    __syncthreads();
    if (seat.y < distance) best = better(best, found[self + distance * seat.lanes_x]);
    __syncthreads();
  }
  if (seat.y || !seat.count) return;
  const int64 position =
      given ? given[seat.first + best.position * lines.inner] : seat.start + best.position;
  positions[seat.slot] = SKIPS_NAN && !values && best.value != best.value ? -1 : position;
  if (values) values[seat.slot] = best.value;
}
#endif
