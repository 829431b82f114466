// Each row of the result is that row of every part, end to end. Macros: ELEMENT, THREADS.
#include "types.cuh"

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
