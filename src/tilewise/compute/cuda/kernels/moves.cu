// Joins packed arrays, and indexes one by lists. Macros: ELEMENT, THREADS.
#include "types.cuh"

// Each row of the result is that row of every part, end to end.
// `table` has the parts' addresses, and then the `count + 1` bounds of the parts in a row.
extern "C" __global__ void join(ELEMENT* out, const int64* table, int64 count, int64 elements) {
  const int64 *bounds = table + count, n = int64(blockIdx.x) * THREADS + threadIdx.x;
  if (n >= elements) return;
  const int64 row = n / bounds[count], column = n - row * bounds[count];
  int64 low = 0, high = count - 1;
  while (low < high) {
    const int64 middle = (low + high + 1) / 2;
    if (bounds[middle] <= column) low = middle;
    else high = middle - 1;
  }
  const int64 width = bounds[low + 1] - bounds[low];
  out[n] = reinterpret_cast<const ELEMENT*>(table[low])[row * width + column - bounds[low]];
}

constexpr int MOST_LISTS = 4;

// Each number stands `repeats` times in a row, and then the whole list repeats.
struct List { const int64* numbers; int64 extent; uint32 repeats, count; };
struct Key { List lists[MOST_LISTS]; uint32 elements, count, inner, rank; };

// picked[outer, n, inner] is whole[outer, the lists' numbers at n, inner]; if it `writes`, the other
// way round. A number that is out of range sets `outside`, which may else be null.
extern "C" __global__ void pick(ELEMENT* picked, ELEMENT* whole, int32* outside, int64 writes,
                                const Key key) {
  const uint32 self = blockIdx.x * THREADS + threadIdx.x;
  if (self >= key.elements) return;
  const uint32 row = self / key.inner, n = row % key.count;
  int64 place = row / key.count;
#pragma unroll
  for (int i = 0; i < MOST_LISTS; ++i) {
    if (i == key.rank) break;
    const List list = key.lists[i];
    const int64 number = list.numbers[list.count == key.count ? n : n / list.repeats % list.count];
    if (number < -list.extent || number >= list.extent) {
      *outside = 1;
      return;
    }
    place = place * list.extent + (number < 0 ? number + list.extent : number);
  }
  ELEMENT* element = whole + place * key.inner + (self - row * key.inner);
  if (writes) *element = picked[self];
  else picked[self] = *element;
}
