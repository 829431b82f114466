// Multiplies what panels_pack.cu has laid out, into a C of any strides. Mirrors panels.py.
//
// A block stays and takes tile after tile. One thread copies into a ring of stages, eight warps
// multiply and lay their sums on a sheet, and the other warps write that along C's own order.
#include "panels_sums.cuh"

constexpr int WRITERS = 224, THREADS = WORKERS + WRITERS + 32, MOST_EDGE = 256;

struct Source { uint32 start, matrix, step, rows; };  // places, and the rows that a step holds

struct Shape {
  Group batch, sides[2];  // the offsets are those in C, in elements
  Source sources[2];
  uint32 edges[2], counts[2];  // of the tiles, down and across
  uint32 band, batch_band;     // so many columns of tiles run together, and so many matrices
  uint32 jobs, steps, part_steps, part_elements;
  Room room;
  // A warp writes `head` pieces along the fast side by `together` positions of the other. If C goes
  // on along the other side after each `period` of the fast one, heads start with those.
  uint32 fast, together, period, wide, flags;
  Divisor head;
  Axis axes[MAX_AXES];
};

// Numbers go down a band of columns, and then down the next. Returns the row and the column.
DEVICE uint2 in_bands(uint32 number, uint32 down, uint32 across, uint32 band) {
  const uint32 left = number / (band * down) * band, width = min(across - left, band);
  number -= left * down;
  return {number / width, left + number % width};
}

struct Job {
  uint32 part, matrix, first[2], sizes[2], steps;

  DEVICE Job(const Shape& shape, uint32 number) {
    const uint32 tiles = shape.counts[0] * shape.counts[1], in_part = tiles * shape.batch.size;
    part = number / in_part;
    const uint2 own = in_bands(number - part * in_part, tiles, shape.batch.size, shape.batch_band);
    const uint2 tile = in_bands(own.x, shape.counts[0], shape.counts[1], shape.band);
    matrix = own.y, first[0] = tile.x * shape.edges[0], first[1] = tile.y * shape.edges[1];
#pragma unroll
    for (int i = 0; i < 2; i++) sizes[i] = min(shape.sides[i].size - first[i], shape.edges[i]);
    steps = min(shape.steps - part * shape.part_steps, shape.part_steps);
  }
};

DEVICE void copy(const Shape& shape, Barriers& barriers, char* memory, const uint4* panels) {
  const Room& room = shape.room;
  Turn ring;
  for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
    const Job job(shape, number);
    uint32 places[2], bytes[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const Source source = shape.sources[i];
      places[i] = source.start + job.matrix * source.matrix + job.first[i] * PARTS * LINE_CHUNKS +
                  job.part * shape.part_steps * source.step;
      bytes[i] = min(source.rows - job.first[i], shape.edges[i]) * PARTS * LINE_BYTES;
    }
#pragma unroll 1
    for (int left = job.steps, count; left > 0; left -= count, ring.advance(room.stages)) {
      Barrier& filled = barriers.filled[ring.stage];
      count = STAGE_STEPS - left % STAGE_STEPS;  // an odd step comes first
      barriers.emptied[ring.stage].wait(ring.parity ^ 1);
      filled.arrive_expecting(count * (bytes[0] + bytes[1]));
      char* to = memory + ring.stage * STAGE_STEPS * room.step;
      for (int step = 0; step < count; step++, to += room.step) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
          copy_bulk(to + i * room.b_start, panels + places[i], bytes[i], filled);
          places[i] += shape.sources[i].step;
        }
      }
    }
  }
}

// A tile's positions along one side: their offsets in C, and their distance on the sheet.
struct Side {
  const int32* offsets;
  uint32 size, step;
};

// Writes a sheet, N elements at a time. A lane keeps a few positions of the slow side while it goes
// along the fast one. Those beyond the edge repeat its first, so that they need no test.
template <int N, bool ADD>
DEVICE void write_sheet(const Shape& shape, const char* sheet, Stored* c, uint32 matrix, Side fast,
                        Side slow, int phase) {
  using Piece = Pack<Stored, N>;
  constexpr int AT_ONCE = least(5, (ADD ? 32 : 48) / sizeof(Piece));
  constexpr int ALONG = sizeof(Piece) <= 4 && !ADD ? 2 : 1;
  uint32 top = threadIdx.x % 32;
  const int lane = shape.head.take_digit(top), apart = N * shape.head.value;
  if (top >= shape.together) return;
  top += (threadIdx.x - WORKERS) / 32 * AT_ONCE * shape.together;
#pragma unroll 1
  for (; top < slow.size; top += WRITERS / 32 * AT_ONCE * shape.together) {
    uint32 offsets[AT_ONCE], lines[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const uint32 y = top + i * shape.together < slow.size ? top + i * shape.together : top;
      offsets[i] = matrix + slow.offsets[y], lines[i] = y * slow.step;
    }
#pragma unroll 1
    for (int first = N * lane - phase; first < int(fast.size); first += ALONG * apart) {
      Piece values[ALONG][AT_ONCE];
      uint32 starts[ALONG];
      auto exists = [&](int j) { return uint32(first + j * apart) < fast.size; };
      auto place = [&](int j, int i) {
        return reinterpret_cast<Piece*>(c + int32(starts[j] + offsets[i]));
      };
#pragma unroll
      for (int j = 0; j < ALONG; j++) {
        const uint32 x = exists(j) ? first + j * apart : 0;
        starts[j] = fast.offsets[x];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          values[j][i] = *reinterpret_cast<const Piece*>(sheet + (lines[i] + x * fast.step));
        }
      }
#pragma unroll
      for (int j = 0; j < ALONG; j++) {
        if (!exists(j)) continue;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          if constexpr (ADD) values[j][i].at[0] = place(j, i)->at[0] + values[j][i].at[0];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) store_whole(place(j, i), values[j][i]);
      }
    }
  }
}

// The same where the fast side has long runs, each of a `period`. Writing part of a sector is slow,
// so the lanes start each run at the sector that it starts in.
template <int N, bool ADD>
DEVICE void write_runs(const Shape& shape, const char* sheet, Stored* c, uint32 matrix, Side fast,
                       Side slow, int phase) {
  using Piece = Pack<Stored, N>;
  constexpr int AT_ONCE = least(5, (ADD ? 32 : 48) / sizeof(Piece));
  constexpr int ALONG = sizeof(Piece) <= 4 && !ADD ? 2 : 1;
  const uint32 own = (threadIdx.x - WORKERS) / 32 * AT_ONCE;
#pragma unroll 1
  for (int start = 0, end = shape.period - phase; start < fast.size; start = end, end += shape.period) {
    const uint32 length = min(uint32(end), fast.size) - start, first = matrix + fast.offsets[start];
#pragma unroll 1
    for (uint32 top = own; top < slow.size; top += WRITERS / 32 * AT_ONCE) {
      uint32 offsets[AT_ONCE], lines[AT_ONCE], places[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const uint32 y = top + i < slow.size ? top + i : top;
        offsets[i] = first + slow.offsets[y], lines[i] = y * slow.step + start * fast.step;
        const uint32 early = (uint32(uint64(c)) / sizeof(Stored) + offsets[i]) % (32 / sizeof(Stored));
        places[i] = N * (threadIdx.x % 32) - (N == 1) * early;
      }
#pragma unroll 1
      for (uint32 done = 0; done < length + (N == 1) * (32 / sizeof(Stored) - 1); done += ALONG * 32 * N) {
        Piece values[ALONG * AT_ONCE];
        auto x = [&](int i) { return places[i / ALONG] + done + i % ALONG * 32 * N; };
        auto to = [&](int i) { return reinterpret_cast<Piece*>(c + int32(offsets[i / ALONG] + x(i))); };
#pragma unroll
        for (int i = 0; i < ALONG * AT_ONCE; i++) {
          const uint32 from = lines[i / ALONG] + min(x(i), length - N) * fast.step;
          values[i] = *reinterpret_cast<const Piece*>(sheet + from);
          if constexpr (ADD) {
            if (x(i) < length) values[i].at[0] = to(i)->at[0] + values[i].at[0];
          }
        }
#pragma unroll
        for (int i = 0; i < ALONG * AT_ONCE; i++) {
          if (x(i) < length) store_whole(to(i), values[i]);
        }
      }
    }
  }
}

DEVICE void write(const Shape& shape, Barriers& barriers, const char* sheet, Stored* c) {
  constexpr int WIDE = 16 / sizeof(Stored);
  __shared__ int32 tables[2][2][MOST_EDGE];  // for every other tile, and for each side
  const bool wide = is_half<Stored> && shape.wide && uint64(c) % 16 == 0;
  Turn turn, table;
  for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
    const Job job(shape, number);
    auto& offsets = tables[table.stage];
#pragma unroll 1
    for (uint32 i = threadIdx.x - WORKERS; i < job.sizes[0] + job.sizes[1]; i += WRITERS) {
      const bool across = i >= job.sizes[0];
      const uint32 own = i - across * job.sizes[0], first = across ? job.first[1] : job.first[0];
      offsets[across][own] = locate(shape.axes, shape.sides[across], first + own).offsets[2];
    }
    const uint32 matrix =
        locate(shape.axes, shape.batch, job.matrix).offsets[2] + job.part * shape.part_elements;
    auto side = [&](uint32 across) {
      return Side{offsets[across], across ? job.sizes[1] : job.sizes[0], shape.room.steps[across]};
    };
    const Side fast = side(shape.fast), slow = side(!shape.fast);
    const int phase = (shape.fast ? job.first[1] : job.first[0]) % shape.period;
    meet<1, WRITERS>();
    barriers.laid.wait(turn.parity);
#ifdef NO_WRITE
    if (shape.jobs) {} else
#endif
    if (!shape.together && !wide) {
      if (!is_half<Stored> && shape.flags & ACCUMULATE) write_runs<1, !is_half<Stored>>(shape, sheet, c, matrix, fast, slow, phase);
      else write_runs<1, false>(shape, sheet, c, matrix, fast, slow, phase);
    } else if constexpr (is_half<Stored>) {
      if (wide) write_sheet<WIDE, false>(shape, sheet, c, matrix, fast, slow, phase);
      else write_sheet<1, false>(shape, sheet, c, matrix, fast, slow, phase);
    } else if (shape.flags & ACCUMULATE) {
      write_sheet<1, !is_half<Stored>>(shape, sheet, c, matrix, fast, slow, phase);
    } else write_sheet<1, false>(shape, sheet, c, matrix, fast, slow, phase);
    barriers.written.arrive();
    turn.advance(1), table.advance(2);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    panels_multiply(Stored* c, const uint4* panels, Out alpha,
                    const __grid_constant__ Shape shape) {
  extern __shared__ char dynamic[];
  __shared__ Barriers barriers;
  char* memory = dynamic + -shared_address(dynamic) % 1024;  // as the swizzle needs
  if (threadIdx.x < MOST_STAGES) {
    barriers.filled[threadIdx.x].reset(1), barriers.emptied[threadIdx.x].reset(WORKERS / 32);
  }
  if (threadIdx.x == 0) barriers.laid.reset(WORKERS), barriers.written.reset(WRITERS);
  fence_for_copies();
  __syncthreads();
  release_next_kernel();

  // The others touch global memory only after the one that copies, so it waits for all.
  if (threadIdx.x < WORKERS) {
    set_register_count<184, true>();
    Worker worker{shape.room, barriers, memory, alpha};
    for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
      const Job job(shape, number);
      multiply_tile(worker, job.sizes[0], job.sizes[1], job.steps);
    }
  } else {
    set_register_count<72, false>();
    if (threadIdx.x < WORKERS + WRITERS) write(shape, barriers, memory + shape.room.sheet, c);
    else if (threadIdx.x == THREADS - 1) {
      wait_for_previous_kernel();
      copy(shape, barriers, memory, panels);
    }
  }
}
