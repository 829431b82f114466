// Contractions with too little reuse to fill a block's tile: matrix by vector, dot products, stacks
// of tiny matrices. Each output element gets a few threads, which read global memory directly.
// Macros: ELEMENT; STORED, the type of C; PRODUCT, without which B is ignored and A holds the parts
// of a split sum.
#include "contract_index.cuh"
#include "contract_terms.cuh"

constexpr int THREADS = 256;

struct Shape {
  Group out, k;
  Divisor blocks;    // in each part of the sum
  int64 part_bytes;  // from one part to the next
  uint32 part_terms;
  uint32 lane_bits;   // log2 of the threads that share an element
  uint32 lane_shift;  // and of the distance between them: 0, or that which puts elements together
  uint32 flags;
  Axis axes[MAX_AXES];
};

template <int N>
DEVICE Total add_terms(const Shape& shape, const char* a, const char* b, uint32 k, uint32 end) {
  Position at[N];
  locate(shape.axes, shape.k, k, 1 << shape.lane_bits, at);
  T x[N], y[N];
#pragma unroll
  for (int i = 0; i < N; i++) {
    const bool counts = at[i].exists && k + (i << shape.lane_bits) < end;
    x[i] = counts ? *reinterpret_cast<const T*>(a + at[i].offsets[0]) : T{};
    y[i] = counts && PRODUCT ? *reinterpret_cast<const T*>(b + at[i].offsets[1]) : T{};
  }
  if (PRODUCT) return dot(x, y, shape.flags);
  Total sum{};
#pragma unroll
  for (int i = 0; i < N; i++) sum = plus(sum, cast<Total>(x[i]));
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    contract_thin(char* c, const char* a, const char* b, Out alpha,
                  const __grid_constant__ Shape shape) {
  __shared__ Total shared[THREADS];
  const uint32 lanes = 1 << shape.lane_bits, elements = THREADS >> shape.lane_bits;
  const uint32 lane = threadIdx.x >> shape.lane_shift & (lanes - 1);
  const uint32 element =
      shape.lane_shift ? threadIdx.x & (elements - 1) : threadIdx.x >> shape.lane_bits;
  uint32 part = blockIdx.x;
  const uint32 block = shape.blocks.take_digit(part);
  const Position at = locate(shape.axes, shape.out, block * elements + element);
  if (PRODUCT) release_next_kernel();
  else wait_for_previous_kernel();

  Total sum{};
  if (at.exists) {
    a += at.offsets[0], b += at.offsets[1];
    const uint32 first = part * shape.part_terms, end = min(first + shape.part_terms, shape.k.size);
    constexpr int MANY = sizeof(T) == 16 ? 4 : 8;
    uint32 k = first + lane;
#pragma unroll 1
    for (; k + MANY / 2 * lanes < end; k += MANY * lanes) {
      sum = plus(sum, add_terms<MANY>(shape, a, b, k, end));
    }
    if (k + lanes < end) sum = plus(sum, add_terms<MANY / 2>(shape, a, b, k, end));
    else if (k < end) sum = plus(sum, add_terms<1>(shape, a, b, k, end));
  }
  sum = add_lanes(sum, shared, lane, lanes, shape.lane_shift);
  if (at.exists && lane == 0) {
    STORED* to = reinterpret_cast<STORED*>(c + at.offsets[2] + part * shape.part_bytes);
    write_sum(to, sum, alpha, shape.flags);
  }
}
