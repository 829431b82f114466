// Copies between the boxes of an array and the matrices of its sectors, an element to a thread.
// The tables are those of `copy_boxes` in _native.py, but that a matrix has its whole address.

enum { FIRST, OFFSET, SECTOR, ROW, COLUMN, EXTENTS };

struct Word { REAL parts[1 + COMPLEX]; };

extern "C" __global__ void copy_boxes(Word* memory, const long long* boxes, long long count,
                                      long long elements, int rank, int split, int gathers) {
  const int width = EXTENTS + 2 * rank;
  const long long* matrices = boxes + count * width;
  const long long threads = (long long)gridDim.x * blockDim.x;
  for (long long n = (long long)blockIdx.x * blockDim.x + threadIdx.x; n < elements; n += threads) {
    long long low = 0, high = count - 1;
    while (low < high) {
      const long long middle = (low + high + 1) / 2;
      if (boxes[middle * width + FIRST] <= n) low = middle; else high = middle - 1;
    }
    const long long* box = boxes + low * width;
    const long long* matrix = matrices + 3 * box[SECTOR];
    long long rest = n - box[FIRST], here = box[OFFSET], step = matrix[2];
    long long there = matrix[0] + box[ROW] * matrix[1] + box[COLUMN] * matrix[2];
    for (int axis = rank - 1; axis >= 0; axis--) {
      if (axis == split - 1) step = matrix[1];
      const long long extent = box[EXTENTS + axis], index = rest % extent;
      here += index * box[EXTENTS + rank + axis];
      there += index * step;
      rest /= extent;
      step *= extent;
    }
    if (gathers) *(Word*)there = memory[here]; else memory[here] = *(Word*)there;
  }
}
