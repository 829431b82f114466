// Moves of elements by index. Macros: ELEMENT, of which only the size counts; INDEX; THREADS.
#include "types.cuh"

using T = ELEMENT;

#define FOR_EACH(i, count)                                              \
  for (int64 i = int64(blockIdx.x) * THREADS + threadIdx.x; i < count; \
       i += int64(gridDim.x) * THREADS)

extern "C" __global__ void gather(T* out, const T* source, const INDEX* picks, int64 count,
                                  int64 width) {
  FOR_EACH(i, count) {
    const int64 row = width == 1 ? i : i / width;
    out[i] = source[picks[row] * width + (i - row * width)];
  }
}

extern "C" __global__ void clear(T* out, int64 count) {
  FOR_EACH(i, count) out[i] = T{};
}

extern "C" __global__ void scatter(T* out, const T* source, const INDEX* places, int64 count) {
  FOR_EACH(i, count) out[places[i]] = source[i];
}
