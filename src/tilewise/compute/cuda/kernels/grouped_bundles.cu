// Small outputs in bundles of up to MEMBERS, whose sums all stay in one block's registers. A tile
// of A is then fetched once for the whole bundle, which matters since L2 cannot feed the tensor
// cores with two small tiles for each product. Blocks stay, and take bundle after bundle.
// With one member it still gains on grouped_stream.cu, since its copiers never wait for each other
// within a job.
// Macros: MEMBERS; A_MODE and B_MODE (ALONG_ROWS or not); and those of contract_block.cuh.
#include "grouped_feed.cuh"
#include "grouped_ring.cuh"
#include "grouped_store.cuh"

static_assert(BM == BN && is_same<T, double> && STAGES >= 4);

// The use of a stage is OF_A for BK terms of a tile of A, a member's number for those of a tile of
// B, and PLACES for where the members go, which ends a bundle. A stage's note is the use of the one
// after it, so that workers need not wait for a note; or END, when the bundles have run out.
constexpr uint32 OF_A = MEMBERS, PLACES = MEMBERS + 1, END = MEMBERS + 2;

// Mirrors bundles.py.
struct alignas(8) Fetch {
  int tile;
  uint16 step;
  uint8 use, next;
};

struct Bundles {
  const int* first;    // of each one's fetches
  const int* members;  // MEMBERS outputs of each, or -1
  const Fetch* fetches;
  uint32 count;
};

// A fetch, with its tile looked up; strides in bytes.
struct alignas(16) Order {
  const char* start;
  int64 row_stride, column_stride;
  uint16 rows, terms, mode, next;
};

DEVICE Order order_of(const Work& work, Fetch fetch) {
  const bool of_a = fetch.use == OF_A;
  const Stack stack = (of_a ? work.a : work.b)[fetch.tile];
  const int64 done = fetch.step * BK, terms = min(stack.columns - done, int64(BK));
  const T* start = (of_a ? work.a_data : work.b_data) + stack.offset + done * stack.column_stride;
  const uint32 mode = copy_mode(stack, start, stack.rows, of_a ? A_MODE : B_MODE);
  constexpr int64 SIZE = sizeof(T);
  return {reinterpret_cast<const char*>(start), stack.row_stride * SIZE, stack.column_stride * SIZE,
          uint16(stack.rows), uint16(terms), uint16(mode), fetch.next};
}

// Each of the four warps of copiers fills every fourth stage by itself.
struct Copier {
  Ring<uint32>& ring;
  char* memory;
  Turn turn;

  template <class Fill> DEVICE void send(uint32 note, Fill fill) {
    ring.empty[turn.stage].wait(turn.parity ^ 1);
    fill(turn.stage * A_ELEMENTS);
    ring.full[turn.stage].arrive_after_copies();
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      ring.notes[turn.stage] = note;
      ring.full[turn.stage].arrive();
    }
    turn.advance(STAGES, 4);
  }

  DEVICE void send(const Order& order) {
    send(order.next, [&](uint32 start) {
      const Source source(order.start, order.row_stride, order.column_stride, order.rows,
                          order.terms);
      fill_stage<BM, 32>(memory, start, source, order.mode);
    });
  }
};

// `taken` counts the bundles after the blocks' first ones. Who gets which changes no result.
DEVICE void copy_bundles(const Work& work, const Bundles& bundles, Ring<uint32>& ring,
                         char* memory, uint32* taken) {
  __shared__ Order orders[4][32];
  __shared__ Place places[4][MEMBERS];
  __shared__ uint32 next[2];
  const uint32 warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  Copier copier{ring, memory, {warp}};
  uint32 skipped = warp;  // of a bundle's stages, before this warp's first
  for (uint32 number = blockIdx.x, round = 0; number < bundles.count; round ^= 1) {
    uint32 ticket = 0;
    if (threadIdx.x == THREADS - 1) ticket = gridDim.x + atomicAdd(taken, 1);
    const int end = bundles.first[number + 1];
    int at = bundles.first[number] + skipped;
    // The stage after the last fetch brings the places of the members.
    const bool ends = (end - at) % 4 == 0;
    skipped = (at - end - 1) & 3;
    if (ends && lane < MEMBERS) {
      const int output = bundles.members[number * MEMBERS + lane];
      places[warp][lane] = output < 0 ? Place{} : place_of(work, Job{output});
    }
    for (; at < end; at += 4 * 32) {
      if (at + 4 * lane < end) orders[warp][lane] = order_of(work, bundles.fetches[at + 4 * lane]);
      __syncwarp();
#pragma unroll 1
      for (int i = 0; i < 32 && at + 4 * i < end; i++) copier.send(Order(orders[warp][i]));
    }
    if (ends) {
      __syncwarp();
      copier.send(OF_A, [&](uint32 start) {
        Place* to = reinterpret_cast<Place*>(memory + start * sizeof(T));
        for (int i = 0; lane == 0 && i < MEMBERS; i++) to[i] = places[warp][i];
      });
    }
    if (threadIdx.x == THREADS - 1) next[round] = ticket;
    meet<1, COPIERS>();
    number = next[round];
  }
  if (skipped == 0) copier.send(END, [](uint32) {});
  close_copy_group();
  wait_for_copy_groups<0>();
}

struct Sums {
  double at[MI][NI][4] = {};

  DEVICE double sum(int m, int n, int i) const { return at[m][n][i]; }
};

// Calls `act` with one of the members, by halving: registers cannot be indexed.
template <int FIRST = 0, int COUNT = MEMBERS, class Act>
DEVICE void with_member(Sums (&members)[MEMBERS], uint32 which, Act act) {
  if constexpr (COUNT == 1) act(members[FIRST]);
  else if (which < FIRST + COUNT / 2) with_member<FIRST, COUNT / 2>(members, which, act);
  else with_member<FIRST + COUNT / 2, COUNT - COUNT / 2>(members, which, act);
}

DEVICE void multiply_bundles(Ring<uint32>& ring, char* memory, Out alpha, uint32 flags) {
  constexpr int KI = BK / 8;
  const Lane lane;
  Cursor at_a(lane.top + lane.g, lane.t, A_MODE), at_b(lane.left + lane.g, lane.t, B_MODE);
  at_a.at = pinned(at_a.at), at_b.at = pinned(at_b.at);
  Turn turn;
  uint32 next;
  auto receive = [&] {
    ring.full[turn.stage].wait(turn.parity);
    next = ring.notes[turn.stage];
    return turn.stage * A_ELEMENTS;
  };
  auto release = [&] {
    ring.empty[turn.stage].arrive();
    turn.advance(STAGES);
  };
  for (uint32 start = receive(); next != END; start = receive()) {
    Sums members[MEMBERS];
    uint32 use;
#pragma unroll 1
    do {
      Warp::Stored<4> a[KI][MI];
#pragma unroll
      for (int i = 0; i < KI * MI; i++) {
        a[i / MI][i % MI] = Warp::read_a(memory, at_a.moved(start), i % MI, i / MI * 8);
      }
      release();
      use = next;
#pragma unroll 1
      do {
        const Cursor from_b = at_b.moved(receive());
        Warp::Stored<2> b[KI][NI];
#pragma unroll
        for (int i = 0; i < KI * NI; i++) {
          b[i / NI][i % NI] = Warp::read_b(memory, from_b, i % NI, i / NI * 8);
        }
        release();
        with_member(members, use, [&](Sums& sums) {
#pragma unroll
          for (int i = 0; i < KI * MI * NI; i++) {
            const int k = i / (MI * NI), m = i / NI % MI, n = i % NI;
            tensor_multiply(sums.at[m][n], a[k][m].at, b[k][n].at);
          }
        });
        use = next;
      } while (use < OF_A);
      start = receive();
    } while (use == OF_A);
    const Place* places = reinterpret_cast<Place*>(memory + start * sizeof(T));
#pragma unroll
    for (int i = 0; i < MEMBERS; i++) store_fragments(members[i], places[i], alpha, flags);
    release();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_bundles(const __grid_constant__ Work work, Out alpha,
                    const __grid_constant__ Bundles bundles, uint32* taken) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Ring<uint32> ring;
  release_next_kernel();
  ring.open(32 + 1, WORKERS);
  if (threadIdx.x >= WORKERS) {
    give_registers();
    copy_bundles(work, bundles, ring, memory, taken);
  } else {
    take_registers();
    multiply_bundles(*settled(&ring), settled(memory), alpha, work.flags);
  }
  end_in_order();
}
