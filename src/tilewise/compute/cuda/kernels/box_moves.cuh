// How the box kernel moves runs between global and shared memory. Long runs go through the
// copy engine, which leaves the path to shared memory to the workers. Short ones go in pieces.
#pragma once
#include "box_warp.cuh"
#include "hopper.cuh"

constexpr int SECTOR = 32, BATCH = 4;
constexpr bool BULK_STORES = sizeof(Stored) <= 4;  // wider elements go as fast one by one

// What a tensor has of its last 16 bytes. An asynchronous copy would touch them all.
DEVICE void copy_end(char* to, uint64 from, uint64 end) {
#pragma unroll 1
  for (; from < end; from += 2, to += 2) {
    *reinterpret_cast<uint16*>(to) = *reinterpret_cast<const uint16*>(from);
  }
  __threadfence_block();
  fence_for_copies();
}

// Starts to copy a box, and returns where its first element will lie. Copies are of the aligned 16
// bytes around elements. Of those that two threads have, the first takes them.
DEVICE uint32 copy_runs(char* memory, uint32 stage, const T* tensor, uint32 corner, const Runs& runs,
                       Share share, Barrier& filled) {
  const T* box = tensor + uint32(corner + runs.origin);
  const uint32 start = stage + uint32(uint64(box)) % SECTOR;
  const uint32 offset = min(16 * share.lane, runs.last), apart = offset + 16 - 16 * share.lane;
  const uint64 own = uint64(box) + offset, end = uint64(tensor + runs.elements);
  const uint32 to = shared_address(memory) + start + offset;
  auto copy_piece = [&](Run run, auto copy_bytes) {
    const uint64 from = own + uint64(run.global) * sizeof(T);
    const uint32 place = to + run.shared;  // which is as far from alignment as `from`
    copy_bytes(place & ~15u, from & ~15ull, (place & (PADDING << FLAG_SHIFT | 15)) < apart);
  };
  if (runs.bulk) {
    uint32 total = 0;
    share.for_each<2>(memory, runs, [&](const Run(&batch)[2]) {
#pragma unroll 1
      for (int i = 0; i < 2; i++) {
        const Run run = i ? batch[1] : batch[0];
        if (run.shared & PADDING << FLAG_SHIFT) break;
        const uint64 first = own + uint64(run.global) * sizeof(T), from = first & ~15ull;
        const uint64 beyond = (first + runs.last | 15) + 1;
        const uint32 bytes = min(beyond, end & ~15ull) - from;
        char* place = memory + (start + run.shared & ~15u);
        copy_bulk(place, reinterpret_cast<const void*>(from), bytes, filled), total += bytes;
        if (beyond > end) copy_end(place + bytes, from + bytes, end);
      }
    });
    total = __reduce_add_sync(~0u, total);
    if (threadIdx.x % 32 == 0) filled.expect(total);
  } else if (corner + runs.origin < runs.careful) {
    share.for_each<BATCH>(memory, runs, [&](const Run(&batch)[BATCH]) {
#pragma unroll
      for (int i = 0; i < BATCH; i++) copy_piece(batch[i], [](auto... all) { copy_16(all...); });
    });
  } else {
    auto carefully = [&](uint32 place, uint64 from, bool wanted) {
      copy_16(place, from, wanted && end - from >= 16);
      if (wanted && end - from < 16) copy_end(memory + (place - shared_address(memory)), from, end);
    };
    share.for_each<2>(memory, runs, [&](const Run(&batch)[2]) {
      copy_piece(batch[0], carefully), copy_piece(batch[1], carefully);
    });
  }
  return start;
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

// For the copy engine, a sheet lies as far from alignment as its box.
DEVICE uint32 sheet_shift(const Shape& shape, const Stored* box) {
  return BULK_STORES && shape.c.bulk ? uint64(box) % 16 : 0;
}

// Writes whole runs, but for the `skipped` bytes at their starts.
DEVICE void write_in_bulk(const char* memory, uint32 sheet, Stored* box, const Runs& runs,
                          Share share, uint32 flags, uint32 skipped) {
  share.for_each<2>(memory, runs, [&](const Run(&batch)[2]) {
#pragma unroll 1
    for (int i = 0; i < 2; i++) {
      const Run run = i ? batch[1] : batch[0];
      if (run.shared & flags) continue;
      char* to = reinterpret_cast<char*>(box + run.global) + skipped;
      const char* from = memory + sheet + run.shared % (1 << FLAG_SHIFT) + skipped;
      uint32 left = runs.last - skipped;
      auto take = [&](auto word, bool wanted) {
        using Word = decltype(word);
        if (sizeof(Word) < sizeof(Stored) || !wanted || left < sizeof(Word)) return;
        *reinterpret_cast<Word*>(to) = *reinterpret_cast<const Word*>(from);
        to += sizeof(Word), from += sizeof(Word), left -= sizeof(Word);
      };
      take(uint16(), uint64(to) & 2), take(uint32(), uint64(to) & 4), take(uint64(), uint64(to) & 8);
      if (const uint32 bytes = left & ~15u) store_bulk(to, from, bytes), to += bytes, from += bytes;
      left %= 16;
      take(uint64(), true), take(uint32(), true), take(uint16(), true);
    }
  });
  wait_for_bulk_stores();
}

DEVICE void write_box(const Shape& shape, const char* memory, uint32 sheet, Stored* box,
                      uint32 flags, Share share) {
  constexpr int WIDE = 16 / sizeof(Stored);
  constexpr bool CAN_ADD = !is_half<Stored>;
  const uint32 overlapping = flags & shape.run_flag ? shape.overlapping : 0;
  flags |= PADDING | (share.lane > shape.c.last ? PAST_END : 0);
  flags = (flags | (share.lane < overlapping ? OVERLAPS : 0)) << FLAG_SHIFT;
  const bool narrow = WIDE > 1 && !shape.wide;
  if (BULK_STORES && shape.c.bulk) {
    write_in_bulk(memory, sheet + sheet_shift(shape, box), box, shape.c, share, flags, overlapping);
  } else if (CAN_ADD && shape.flags & ACCUMULATE) {
    if (narrow) write_runs<1, CAN_ADD>(memory, sheet, box, shape.c, share, flags);
    else write_runs<WIDE, CAN_ADD>(memory, sheet, box, shape.c, share, flags);
  } else {
    if (narrow) write_runs<1, false>(memory, sheet, box, shape.c, share, flags);
    else write_runs<WIDE, false>(memory, sheet, box, shape.c, share, flags);
  }
}
