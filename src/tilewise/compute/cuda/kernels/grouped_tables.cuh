// The tables of a grouped contraction. Mirrors jobs.py.
#pragma once
#include "contract_terms.cuh"

// A stack of matrices. Those of B are listed transposed, so that k runs along the columns of both.
struct alignas(16) Stack {
  int64 offset, batch_stride, row_stride, column_stride;  // in elements
  int64 rows, columns;
};

// One block's work: a piece of one output, and a stretch of its sum.
struct alignas(16) Job {
  int output;         // in `c`, which lists the parts of split sums after the true outputs
  int batch;          // for the thin kernel, the number of matrices in the stack
  int top, left;      // for the thin kernel, the first element and log2 of the threads for each
  int pair, end;      // of the pairs
  int skipped, steps; // steps of the first pair that are another job's, and steps in all
};

struct Work {
  char *out, *workspace;
  const T *a_data, *b_data;
  const Stack *a, *b, *c;
  const int *pair_a, *pair_b;
  const Job* jobs;
  int outputs;
  uint32 flags;
};

// The launches of one product write different elements and so may overlap. The last block of each
// outlasts the launch before it, so that they still end in order.
DEVICE void end_in_order() {
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}
