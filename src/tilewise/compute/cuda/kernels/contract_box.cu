// A strided contraction in boxes: ranges of every index, chosen so that each tensor has long
// contiguous runs in them. All boxes have one shape, so the host lists their runs beforehand.
//
// A block stays on its multiprocessor and takes box after box. Four warps copy the operands' runs
// into a ring of stages, where they keep their order and their alignment. Eight multiply, and lay
// the sums out on a sheet in the order of C. The others write the sheet's runs.
// Macros: ELEMENT; STORED, the type of C; MI, NI, ZI (a warp's sums); WRITERS (threads).
#include "box_warp.cuh"
#include "hopper.cuh"

constexpr int WORKERS = 256, COPIERS = 128, THREADS = WORKERS + COPIERS + WRITERS;
constexpr int SECTOR = 32, BATCH = 4;
constexpr int FEW = 56;  // registers of a thread that does not multiply
constexpr int REGISTERS = 65536 / THREADS / 8 * 8 * THREADS;
constexpr int MANY = (REGISTERS - FEW * (THREADS - WORKERS)) / WORKERS / 8 * 8;

struct alignas(16) Header {
  Term start;
  Terms terms;
};

struct Shared {
  Barrier filled[MOST_STAGES], emptied[MOST_STAGES], laid[MOST_SHEETS], written[MOST_SHEETS];
  Header headers[MOST_STAGES];
};

struct Job {
  uint32 box, part, first, end;  // the last two are steps

  DEVICE Job(const Shape& shape, uint32 number) : part(number) {
    box = shape.boxes.take_digit(part);
    first = part * shape.part_steps.value, end = min(first + shape.part_steps.value, shape.steps);
  }
};

// Starts to copy a box, and returns where its first element will lie. A thread copies the aligned
// 16 bytes around one element, unless its neighbour does.
DEVICE uint32 copy_runs(char* memory, uint32 stage, const T* tensor, uint32 corner,
                        const Runs& runs, Share share) {
  const T* box = tensor + uint32(corner + runs.origin);
  const uint32 start = stage + uint32(uint64(box)) % SECTOR;
  const uint32 offset = min(16 * share.lane, runs.last), apart = offset + 16 - 16 * share.lane;
  const uint64 own = uint64(box) + offset;
  const uint32 to = shared_address(memory) + start + offset;
  auto copy_piece = [&](Run run, auto copy_bytes) {
    const uint64 from = own + uint64(run.global) * sizeof(T);
    const uint32 place = to + run.shared;  // which is as far from alignment as `from`
    copy_bytes(place & ~15u, from & ~15ull, (place & (PADDING << FLAG_SHIFT | 15)) < apart);
  };
  if (corner + runs.origin < runs.careful) {
    share.for_each<BATCH>(memory, runs, [&](const Run(&batch)[BATCH]) {
#pragma unroll
      for (int i = 0; i < BATCH; i++) copy_piece(batch[i], [](auto... all) { copy_16(all...); });
    });
  } else {
    auto carefully = [&](uint32 place, uint64 from, bool wanted) {
      const uint64 left = uint64(tensor + runs.elements) - from;
      copy_16(place, from, wanted && left >= 16);
      if (!wanted || left >= 16) return;
      // An asynchronous copy would touch all 16 bytes, even if it were told to take fewer.
      uint16* to = reinterpret_cast<uint16*>(memory + (place - shared_address(memory)));
#pragma unroll 1
      for (uint32 i = 0; i < left / 2; i++) to[i] = reinterpret_cast<const uint16*>(from)[i];
      __threadfence_block();
    };
    share.for_each<2>(memory, runs, [&](const Run(&batch)[2]) {
      copy_piece(batch[0], carefully), copy_piece(batch[1], carefully);
    });
  }
  return start;
}

DEVICE void copy(const Shape& shape, Shared& shared, char* memory, const T* a, const T* b) {
  const Share of_a(shape.a, threadIdx.x - WORKERS), of_b(shape.b, threadIdx.x - WORKERS);
  Corner corners;
  uint32 done = 0, known = -32;  // of this block's steps, as if all parts were equally long
  Turn ring, sheet;
  for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
    const Job job(shape, number);
    if (shape.shares) shared.written[0].wait(sheet.parity ^ 1);
    for (uint32 now = done; now < done + job.end - job.first; now++, ring.advance(shape.stages)) {
      if (now - known >= 32) {
        uint32 turn = (known = now) + threadIdx.x % 32;
        const uint32 step = shape.part_steps.take_digit(turn);
        const Job later(shape, blockIdx.x + turn * gridDim.x);
        corners = corner_of(shape, memory, later.box, later.first + step);
      }
      const Corner corner = of_lane(corners, now - known);
      const uint32 stage = shape.table_bytes + ring.stage * shape.stage_bytes;
      Barrier& filled = shared.filled[ring.stage];
      shared.emptied[ring.stage].wait(ring.parity ^ 1);
      const Term start{
          copy_runs(memory, stage, a, corner.offsets[0], shape.a, of_a),
          copy_runs(memory, stage + shape.b_start, b, corner.offsets[1], shape.b, of_b)};
      filled.arrive_after_copies();
      if (threadIdx.x == WORKERS) {
        shared.headers[ring.stage] = {start, shape.terms[corner.flags % 4]};
        filled.arrive();
      }
    }
    done += shape.part_steps.value, sheet.advance(1);
  }
  wait_for_all_copies();
}

DEVICE void multiply(const Shape& shape, Shared& shared, char* memory, Out alpha) {
  Warp warp(memory, shape);
  Turn ring, sheet;
  for (uint32 number = blockIdx.x; number < shape.jobs; number += gridDim.x) {
    const Job job(shape, number);
    warp.clear();
#pragma unroll 1
    for (uint32 left = job.end - job.first; left > 0; left--, ring.advance(shape.stages)) {
      shared.filled[ring.stage].wait(ring.parity);
      const Header header = shared.headers[ring.stage];
      warp.add_stage(header.start, header.terms);
      shared.emptied[ring.stage].arrive();
    }
    warp.scale(alpha);
    if (shape.shares) meet_some(32 * shape.warps);
    shared.written[sheet.stage].wait(sheet.parity ^ 1);
    warp.fill_sheet(shape.sheet_start + sheet.stage * shape.sheet_bytes);
    shared.laid[sheet.stage].arrive();
    sheet.advance(shape.sheets);
  }
}

// Writes a sheet, N elements at a time.
template <int N, bool ADD>
DEVICE void write_runs(const char* memory, uint32 sheet, Stored* box, const Runs& runs, Share share,
                       uint32 flags) {
  using Piece = Pack<Stored, N>;
  char* own = reinterpret_cast<char*>(box) + sizeof(Piece) * share.lane;
  sheet += sizeof(Piece) * share.lane;
  // As many as registers allow.
  constexpr int RUNS = sizeof(Piece) <= 4 && !ADD ? 2 * BATCH : BATCH;
  constexpr int AT_ONCE = ADD && sizeof(Piece) == 16 ? RUNS / 2 : RUNS;
  share.for_each<RUNS>(memory, runs, [&](const Run(&batch)[RUNS]) {
#pragma unroll
    for (int first = 0; first < RUNS; first += AT_ONCE) {
      Piece values[AT_ONCE], old[AT_ONCE];
      auto place = [&](int i) {
        return reinterpret_cast<Piece*>(own + uint64(batch[first + i].global) * sizeof(Stored));
      };
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const uint32 from = sheet + batch[first + i].shared % (1 << FLAG_SHIFT);
        values[i] = *reinterpret_cast<const Piece*>(memory + from);
        old[i] = ADD && !(batch[first + i].shared & flags) ? *place(i) : Piece{};
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
#pragma unroll
        for (int j = 0; j < N; j++) {
          if constexpr (ADD) values[i].at[j] = old[i].at[j] + values[i].at[j];
        }
        if (!(batch[first + i].shared & flags)) store_whole(place(i), values[i]);
      }
    }
  });
}

DEVICE void write(const Shape& shape, Shared& shared, const char* memory, Stored* c) {
  constexpr int WIDE = 16 / sizeof(Stored);
  constexpr bool CAN_ADD = !is_half<Stored>;
  const Share share(shape.c, threadIdx.x - WORKERS - COPIERS);
  Turn ring;
  Corner corners;
  for (uint32 number = blockIdx.x, done = 0; number < shape.jobs; number += gridDim.x, done++) {
    if (done % 32 == 0) {
      const Job later(shape, number + threadIdx.x % 32 * gridDim.x);
      corners = corner_of(shape, memory, later.box, 0);
    }
    const Job job(shape, number);
    const Corner corner = of_lane(corners, done % 32);
    Stored* box = c + uint32(shape.c.origin + corner.offsets[2]);
    box += uint64(job.part) * shape.part_elements;
    const uint32 sheet = shape.sheet_start + ring.stage * shape.sheet_bytes;
    uint32 flags = corner.flags | PADDING | (share.lane > shape.c.last ? PAST_END : 0);
    if (corner.flags & shape.run_flag && share.lane < shape.overlapping) flags |= OVERLAPS;
    flags <<= FLAG_SHIFT;
    shared.laid[ring.stage].wait(ring.parity);
    const bool narrow = WIDE > 1 && !shape.wide;
    if (CAN_ADD && shape.flags & ACCUMULATE) {
      if (narrow) write_runs<1, CAN_ADD>(memory, sheet, box, shape.c, share, flags);
      else write_runs<WIDE, CAN_ADD>(memory, sheet, box, shape.c, share, flags);
    } else {
      if (narrow) write_runs<1, false>(memory, sheet, box, shape.c, share, flags);
      else write_runs<WIDE, false>(memory, sheet, box, shape.c, share, flags);
    }
    shared.written[ring.stage].arrive();
    ring.advance(shape.sheets);
  }
}

// If `wanted` is not null, the kernel does nothing unless an earlier one has set that word.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    contract_box(Stored* c, const T* a, const T* b, const uint4* tables, const uint32* wanted,
                 Out alpha, const __grid_constant__ Shape shape) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Shared shared;
  for (uint32 i = threadIdx.x; i < shape.table_bytes / 16; i += THREADS) {
    reinterpret_cast<uint4*>(memory)[i] = tables[i];
  }
  if (threadIdx.x < MOST_STAGES) {
    shared.filled[threadIdx.x].reset(COPIERS + 1);
    shared.emptied[threadIdx.x].reset(32 * shape.warps);
  }
  if (threadIdx.x < MOST_SHEETS) {
    shared.laid[threadIdx.x].reset(32 * shape.warps);
    shared.written[threadIdx.x].reset(WRITERS);
  }
  if (threadIdx.x == 0) *reinterpret_cast<uint4*>(memory + shape.zero) = {};
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  if (wanted && !*wanted) return;

  if (threadIdx.x < WORKERS) {
    set_register_count<MANY, true>();
    if (threadIdx.x / 32 < shape.warps) multiply(shape, shared, memory, alpha);
  } else {
    set_register_count<FEW, false>();
    if (threadIdx.x < WORKERS + COPIERS) copy(shape, shared, memory, a, b);
    else write(shape, shared, memory, c);
  }
}
