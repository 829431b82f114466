// A strided contraction in one pass. Shapes and strides are arguments, so one variant serves all.
#include "contract_block.cuh"
#include "contract_index.cuh"
#include "contract_store.cuh"

struct Shape {
  Group batch, m, n, k;
  Divisor band, row_blocks, bands, batches;  // the digits of a block's number; the last is its part
  int64 part_bytes;                          // from one part of a split sum to the next
  uint32 part_terms, c_along_rows, c_shift, flags;
  Axis axes[MAX_AXES];
};

// The places of the summed index are worked out CHUNK at a time, a step before they are needed.
constexpr int CHUNK = most(COPIERS, BK * ceil_pow2(STAGES));

struct Tables {
  Target target;
  int64 a_rows[BM], b_rows[BN];
  const char *a_columns[2 * CHUNK], *b_columns[2 * CHUNK];
};

struct Source {
  const int64* row_offsets;
  const char* const* columns;
  uint32 rows;

  DEVICE int64 row(uint32 r, int R) const { return row_offsets[r + R]; }
  DEVICE const char* column(uint32 k, int K) const { return columns[k + K]; }
};

struct Feed {
  const Shape& shape;
  Tables& tables;
  const char *a, *b;
  const int a_mode, b_mode;
  const uint32 rows, columns, first, terms;
  uint32 done = 0;

  DEVICE void look_ahead() {
    for (uint32 k = done + threadIdx.x - FIRST_COPIER; k < done + CHUNK; k += COPIERS) {
      const Position at = locate(shape.axes, shape.k, first + k);
      tables.a_columns[k % (2 * CHUNK)] = at.exists ? a + at.offsets[0] : nullptr;
      tables.b_columns[k % (2 * CHUNK)] = at.exists ? b + at.offsets[1] : nullptr;
    }
  }

  DEVICE uint32 fill(char* memory, uint32 stage) {
    const uint32 slot = done % (2 * CHUNK), left = terms - done;
    const Source of_a{tables.a_rows, tables.a_columns + slot, rows};
    const Source of_b{tables.b_rows, tables.b_columns + slot, columns};
    fill_stage<BM>(memory, stage, of_a, a_mode);
    fill_stage<BN>(memory, stage + A_ELEMENTS, of_b, b_mode);
    done += BK;
    if (done % CHUNK == 0 && done < terms) look_ahead();
    return min(left, uint32(BK));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    contract_direct(char* c, const char* a, const char* b, Out alpha, int a_mode, int b_mode,
                    const __grid_constant__ Shape shape) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Tables tables;
  release_next_kernel();

  // Blocks go down a band of columns, so that those that run together share operands in L2.
  uint32 part = blockIdx.x;
  const uint32 in_band = shape.band.take_digit(part);
  const uint32 top = shape.row_blocks.take_digit(part) * BM;
  const uint32 left = (shape.bands.take_digit(part) * shape.band.value + in_band) * BN;
  const Position base = locate(shape.axes, shape.batch, shape.batches.take_digit(part));
  if (left >= shape.n.size) return;

  const uint32 row_shift = shape.c_along_rows ? shape.c_shift : 0;
  for (uint32 i = threadIdx.x; i < BM + BN; i += THREADS) {
    const bool is_row = i < BM;
    const uint32 index = is_row ? top + i : left + i - BM;
    const Position at = locate(shape.axes, is_row ? shape.m : shape.n, index);
    const int64 in_c = at.exists ? at.offsets[2] : MISSING;
    if (is_row) {
      tables.a_rows[i] = at.exists ? at.offsets[0] : 0;
      tables.target.rows[regroup<BM>(i, row_shift)] = in_c;
    } else {
      tables.b_rows[i - BM] = at.exists ? at.offsets[1] : 0;
      tables.target.columns[regroup<BN>(i - BM, shape.c_shift - row_shift)] = in_c;
    }
  }
  const uint32 first = part * shape.part_terms, terms = min(shape.part_terms, shape.k.size - first);
  const uint32 rows = min(shape.m.size - top, uint32(BM));
  const uint32 columns = min(shape.n.size - left, uint32(BN));
  a += base.offsets[0], b += base.offsets[1];
  Feed feed{shape, tables, a, b, a_mode, b_mode, rows, columns, first, terms};
  if (int(threadIdx.x) >= FIRST_COPIER) feed.look_ahead();

  const Storing how{c + base.offsets[2] + part * shape.part_bytes, alpha, shape.flags,
                    shape.c_along_rows != 0, shape.c_shift};
  run_block(feed, ceil_div(terms, BK), memory, how.flags,
            [&](const Warp& warp) { store_sums(warp, memory, tables.target, how); });
}
