// Operands laid out anew for the tensor cores. Mirrors panel_layout.py. Macro: ELEMENT.
//
// A matrix is a row of steps of EDGE terms, and a step a column of square cells of EDGE lines. A
// line holds the terms of one row, or in a turned operand one term of all the cell's rows. So the
// rows of any tile are contiguous in each step. Terms beyond the sum are zero; rows beyond the
// matrix hold anything. Places count chunks of 16 bytes.
#pragma once
#include "contract_index.cuh"
#include "contract_ptx.cuh"

constexpr int EDGE = is_half<T> ? 64 : 8;
constexpr int LINE_BYTES = EDGE * sizeof(T), CELL_BYTES = EDGE * LINE_BYTES;
constexpr int LINE_CHUNKS = LINE_BYTES / 16;

// A line's chunks are permuted by an exclusive or with this. A fragment then lies in different
// banks, whichever way its cell is turned.
DEVICE uint32 swizzle(uint32 line) {
  if constexpr (is_half<T>) return line % 8;
  else if constexpr (sizeof(T) == 4) return line / 4 % 2;
  else return line & 2 | line % 2 * 4 * (sizeof(T) == 16);
}
