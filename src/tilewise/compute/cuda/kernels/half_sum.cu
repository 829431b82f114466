// One part of the sum behind one tile of C, for 16-bit floats of type ELEMENT on Hopper.
//
// One thread keeps STAGES steps of 64 terms in flight by bulk copies, and two warpgroups multiply.
// A and B are rank-5 tensors: inner k and m (or n), whichever is contiguous first; middle k; outer
// k; the stack. A_ALONG_M and B_ALONG_N say that k is not the contiguous one. With SPLIT all blocks
// must run at once: they end by adding up each other's parts.
#include "half_finish.cuh"
#include "hopper.cuh"

constexpr int DEPTH = 64, LINE_BYTES = 128, RUN = 32;
constexpr int HALF_PANEL_BYTES = 64 * LINE_BYTES, PANEL_BYTES = EDGE * LINE_BYTES;
constexpr int STAGE_BYTES = (1 + PANELS) * PANEL_BYTES;

struct Position { int inner, middle, outer; };

// Copies 128 rows by 64 terms.
template <bool ALONG_ROWS>
DEVICE void copy_panel(uint32 to, const TensorMap& map, Barrier& done, int row, Position k,
                       int stack) {
  if constexpr (ALONG_ROWS) {
    copy_box(to, map, done, row, k.inner * DEPTH, k.middle, k.outer, stack);
    copy_box(to + HALF_PANEL_BYTES, map, done, row + 64, k.inner * DEPTH, k.middle, k.outer, stack);
  } else {
    copy_box(to, map, done, k.inner * DEPTH, row, k.middle, k.outer, stack);
  }
}

// The 16 terms of a panel that start at `term`.
template <bool ALONG_ROWS> DEVICE uint64 slice(uint32 panel, int term) {
  return ALONG_ROWS ? matrix_descriptor(panel + term * LINE_BYTES, HALF_PANEL_BYTES)
                    : matrix_descriptor(panel + term * 2, 0);
}

extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 32, 1)
half_sum(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const Problem p,
         float* c, float4* workspace, float alpha, uint64 token) {
  extern __shared__ char dynamic[];
  __shared__ Barrier filled[STAGES], emptied[STAGES];
  const uint32 stages = (shared_address(dynamic) + 1023) / 1024 * 1024;  // as the swizzle needs

  // Neighbouring blocks take the same terms, so what they share is read from memory once.
  const int tile_number = blockIdx.x % p.tiles, part = blockIdx.x / p.tiles;
  const Tile tile(p, tile_number);
  const int begin = int64(p.steps) * part / p.parts, end = int64(p.steps) * (part + 1) / p.parts;

  if (threadIdx.x == MULTIPLIERS) {
    prefetch(a);
    prefetch(b);
    for (int stage = 0; stage < STAGES; ++stage) {
      filled[stage].reset(1);
      emptied[stage].reset(MULTIPLIERS / 32);
    }
    fence_for_copies();
  }
  __syncthreads();

  Turn ring;
  if (threadIdx.x >= MULTIPLIERS) {
    if (threadIdx.x != MULTIPLIERS) return;
    const int rest = begin / p.steps_inner;
    Position k = {begin % p.steps_inner, rest % p.steps_middle, rest / p.steps_middle};
    for (int step = begin; step < end; ++step, ring.advance(STAGES)) {
      emptied[ring.stage].wait(ring.parity ^ 1);
      Barrier& done = filled[ring.stage];
      done.arrive_expecting(STAGE_BYTES);
      const uint32 to = stages + ring.stage * STAGE_BYTES;
      copy_panel<A_ALONG_M>(to, a, done, tile.row, k, tile.stack * p.a_stacked);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        copy_panel<B_ALONG_N>(to + (1 + panel) * PANEL_BYTES, b, done, tile.column + panel * EDGE,
                              k, tile.stack * p.b_stacked);
      }
      if (++k.inner == p.steps_inner) k.inner = 0, ++k.middle;
      if (k.middle == p.steps_middle) k.middle = 0, ++k.outer;
    }
  } else {
    float sums[PANELS][64] = {}, settled[64] = {};
    for (int step = begin; step < end; ++step, ring.advance(STAGES)) {
      filled[ring.stage].wait(ring.parity);
      const uint32 from = stages + ring.stage * STAGE_BYTES;
      const uint32 own_rows = from + threadIdx.x / 128 * HALF_PANEL_BYTES;
      for (auto& panel : sums) pin(panel);
      begin_products();
#pragma unroll
      for (int term = 0; term < DEPTH; term += 16) {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          multiply_add<ELEMENT, A_ALONG_M, B_ALONG_N>(
              sums[panel], slice<A_ALONG_M>(own_rows, term),
              slice<B_ALONG_N>(from + (1 + panel) * PANEL_BYTES, term));
        }
      }
      commit_products();
      // The other warpgroup keeps the tensor cores busy meanwhile.
      wait_for_products<0>();
      for (auto& panel : sums) pin(panel);
      if (threadIdx.x % 32 == 0) emptied[ring.stage].arrive();
      // Tensor cores truncate as they add, so where registers allow their runs are kept short.
      if (PANELS == 1 && ((step - begin) % RUN == RUN - 1 || step == end - 1)) {
#pragma unroll
        for (int i = 0; i < 64; ++i) settled[i] += sums[0][i], sums[0][i] = 0;
      }
    }

    // The workspace holds the parts of each tile, and then a flag for each of them.
    float4* tile_parts = workspace + int64(tile_number) * p.parts * QUADS;
#pragma unroll
    for (int quad = 0; quad < QUADS_PER_THREAD; ++quad) {
      const float* own = (PANELS == 1 ? settled : sums[quad / 16]) + quad % 16 * 4;
      const float4 four = make_float4(own[0], own[1], own[2], own[3]);
      if (SPLIT) tile_parts[part * QUADS + quad * MULTIPLIERS + threadIdx.x] = four;
      else store_quad(p, c, alpha, tile, threadIdx.x, quad, four);
    }
    if (SPLIT) {
      uint64* flags = reinterpret_cast<uint64*>(workspace + gridDim.x * QUADS);
      meet(flags + tile_number * p.parts, part, p.parts, token);
      finish_share(p, c, alpha, tile, tile_parts, part);
    }
  }
}
