// Operands laid out anew for the tensor cores. Mirrors panel_layout.py. Macro: ELEMENT.
//
// A matrix is a row of steps of EDGE terms, and a step a column of square cells of EDGE lines. A
// line holds the terms of one row, or in a turned operand one term of all the cell's rows. So the
// rows of any tile are contiguous in each step. Terms beyond the sum are zero; rows beyond the
// matrix hold anything. A cell of real parts is followed by that of the imaginary ones. Places
// count chunks of 16 bytes.
#pragma once
#include "contract_ptx.cuh"

using Real = Either<is_complex<T>, Either<sizeof(T) == 8, float, double>, T>;
constexpr int EDGE = is_half<T> ? 64 : 8, PARTS = sizeof(T) / sizeof(Real);
constexpr int LINE_BYTES = EDGE * sizeof(Real), CELL_BYTES = EDGE * LINE_BYTES;
constexpr int LINE_CHUNKS = LINE_BYTES / 16;

// A line's chunks are permuted by an exclusive or with this. A fragment then lies in different
// banks, whichever way its cell is turned.
DEVICE uint32 swizzle(uint32 line) {
  return is_half<T> ? line % 8 : sizeof(Real) == 4 ? line / 4 % 2 : line & 2;
}
