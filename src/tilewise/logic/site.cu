// What stands before each task's source: running levels in order, and moving rows.

using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 NONE = 0xFFFFFFFF;
constexpr u32 WARP = 0xFFFFFFFF;
constexpr int TALLIES = 4, SLOTS = 64;
constexpr int DRAWN = 0, FINISHED = 32;  // counters, on different cache lines

struct Task {
    i64 begin, end, after;
};

struct Schedule {
    const Task* tasks;
    u32* counters;
    u64* tallies;
};

// Calls work(first, last) on ranges of at most NODES nodes, with all threads of a block.
//
// If `ordered`, begin and end count tasks. Blocks draw those in order, so a block only ever waits
// for blocks that are already running; a lone block needs no fence, and so keeps its cache.
// Otherwise they bound the nodes of one level.
template <int NODES, class Work>
__device__ __forceinline__ void sweep(
    const Schedule& schedule, int begin, int end, bool ordered, Work work
) {
    __shared__ int drawn;
    const bool alone = gridDim.x == 1;
    int next = begin;
    do {
        int first = begin + blockIdx.x * NODES, last = min(first + NODES, end);
        if (ordered) {
            if (threadIdx.x == 0 && !alone) {
                drawn = begin + atomicAdd(schedule.counters + DRAWN, 1u);
                if (drawn < end) {
                    const i64 after = schedule.tasks[drawn].after - schedule.tasks[begin].begin;
                    const volatile u32* finished = schedule.counters + FINISHED;
                    while (*finished < after) {}
                    __threadfence();
                }
            }
            __syncthreads();
            const int task = alone ? next++ : drawn;
            if (task >= end) return;
            first = schedule.tasks[task].begin, last = schedule.tasks[task].end;
        }
        work(first, last);
        if (ordered && !alone) {
            __syncthreads();
            if (threadIdx.x == 0) {
                __threadfence();
                atomicAdd(schedule.counters + FINISHED, u32(last - first));
            }
        }
    } while (ordered);
}

// Adds up a number from each thread of a warp.
__device__ __forceinline__ void tally(const Schedule& schedule, int which, int amount) {
    for (int step = 16; step; step /= 2) amount += __shfl_xor_sync(WARP, amount, step);
    if (threadIdx.x % 32 == 0 && amount)
        atomicAdd(schedule.tallies + blockIdx.x % SLOTS * TALLIES + which, u64(amount));
}

extern "C" __global__ void move_rows(
    u8* table, const i64* rows, u8* packed, i64 bytes, int row_bytes, int inwards
) {
    const i64 byte = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (byte >= bytes) return;
    u8& there = table[rows[byte / row_bytes] * row_bytes + byte % row_bytes];
    if (inwards)
        there = packed[byte];
    else
        packed[byte] = there;
}
