// Single precision on the bfloat16 tensor cores. A float is exactly the sum of three bfloat16
// pieces, and six of the nine products of pieces reach its last bit. Mirrors pieces.py.
//
// A complex product is a real one. B's parts are its terms, two by two, and each row of A stands
// for the rows (re, -im) and (im, re).
#pragma once
#include "contract_index.cuh"
#include "contract_ptx.cuh"

constexpr int PARTS = is_complex<T> ? 2 : 1;
constexpr int EDGE = 128, DEPTH = 64;  // of a real tile, and real terms in a step
constexpr int ROWS = EDGE / PARTS, TERMS = DEPTH / PARTS, WORKERS = 256;
// A step of A holds floats in the order in which threads take them. One of B holds a panel for each
// piece, of swizzled lines.
constexpr int A_BYTES = ROWS * TERMS * sizeof(T), A_QUADS = A_BYTES / 16 / WORKERS;
constexpr int LINE_BYTES = 2 * DEPTH, PANEL_BYTES = EDGE * LINE_BYTES, B_BYTES = 3 * PANEL_BYTES;

struct Shape {
  Group batch, m, n, k;
  Divisor batches, down, across, steps;
  uint32 along_rows[2];  // whether A, and B, has its neighbours along m or n
  uint32 batch_first;    // whether they are in other matrices
  uint32 flags;
  Axis axes[MAX_AXES];
};

struct Workspace {
  uint32* unfit;  // set if some element is out of range
  char *a, *b;    // by matrix, tile and step
};

// The pieces of two floats, largest first.
DEVICE void split(float first, float second, uint32 (&pieces)[3]) {
#pragma unroll
  for (uint32& pair : pieces) {
    pair = to_bfloat16_pair(first, second);
    first -= __uint_as_float(pair << 16), second -= __uint_as_float(pair & 0xffff0000);
  }
}
