// A cut pass, with a block of one warp for each node. kernel.py is the authority, and state.py and
// lookup.py describe the records.
//
// CUTS and LEAVES are the problem's max_cuts and max_leaves.

constexpr int MAX_LEAVES = 6, PAIRS = (CUTS + 1) * (CUTS + 1);
constexpr u32 INVERTED = NONE - 1, INPUT = NONE - 2;
constexpr i64 SIXTEENTHS = 16, MAX_FLOW = 1LL << 48, LATE = 1LL << 56, NO_MATCH = 1LL << 57;

struct alignas(16) Match {
    u32 area, shape, delays[MAX_LEAVES];
};

struct Pass {
    const u32* fanins;
    i64 inputs, max_leaves;
    // Lookup
    const u32* buckets;
    i64 mask;
    const u64* keys;
    const u32* spans;
    const Match* table;
    const u64* variables;
    i64 inverter_area, inverter_delay;
    // Cuts
    u8* sizes;
    u32* leaves;
    u64* truths;
    i64 max_cuts;
    // Literals
    u32 *matches, *operands, *arrivals;
    i64* flows;
    // Goal
    const u32 *required, *references;
    i64 area_first, may_keep;
};

struct Signal {
    i64 arrival, flow;
};

struct Cost {
    i64 primary, secondary;
    u32 match;
};

// Leaves ascend, and NONE fills the rest.
struct Shared {
    u32 fanin_leaves[2][CUTS + 1][LEAVES + 1], fanin_signatures[2][CUTS + 1];
    u64 fanin_truths[2][CUTS + 1];
    unsigned short pairs[PAIRS];
    // The candidates, in the order of their pairs.
    u32 leaves[PAIRS][LEAVES + 1], hashes[PAIRS], matches[PAIRS][2];
    u64 truths[PAIRS];
    i64 keys[PAIRS], secondaries[PAIRS];  // a key is the primary cost, then the number of leaves
    unsigned short ranking[CUTS];
};

__device__ __forceinline__ bool cheaper(const Cost& a, const Cost& b) {
    return a.primary < b.primary || (a.primary == b.primary && a.secondary < b.secondary);
}

__device__ __forceinline__ Signal signal_of(const Pass& p, u32 match, const u32* leaves) {
    const Match row = p.table[match];
    Signal signal{0, row.area};
#pragma unroll
    for (int k = 0; k < LEAVES; ++k)
        if (k < row.shape >> MAX_LEAVES) {
            const u32 operand = 2 * leaves[k] + (row.shape >> k & 1);
            signal.arrival = max(signal.arrival, i64(p.arrivals[operand]) + row.delays[k]);
            signal.flow += p.flows[operand];
        }
    return signal;
}

__device__ __forceinline__ Cost cost_of(const Pass& p, i64 required, Signal signal, u32 match) {
    if (signal.arrival >= NONE) return {NO_MATCH, 0, NONE};
    const i64 late = signal.arrival - required;
    const i64 primary = p.area_first ? signal.flow : signal.arrival;
    return {late > 0 ? LATE + late : primary, p.area_first ? signal.arrival : signal.flow, match};
}

__device__ __forceinline__ int find_span(const Pass& p, u64 function) {
    const u64 flipped = function & 1, key = function ^ -flipped;
    const u64 mixed = (key & NONE) * 0x2545F491 + (key >> 32) * 0x1B873593;
    const u64 bucket = ((mixed ^ mixed >> 32) & NONE) * 0x61C88647 >> 24 & p.mask;
    for (u32 slot = p.buckets[bucket]; slot < p.buckets[bucket + 1]; ++slot)
        if (p.keys[slot] == key) return 4 * slot + 2 * flipped;
    return -1;
}

// Where this thread's item goes if the warp appends the flagged ones to a list of `count`.
__device__ __forceinline__ int append(bool flagged, int& count) {
    const u32 flags = __ballot_sync(WARP, flagged);
    const int place = count + __popc(flags & ((1u << threadIdx.x) - 1));
    count += __popc(flags);
    return place;
}

// The fanin itself, then the cuts that it kept. Returns how many that makes.
__device__ __forceinline__ int load_cuts(const Pass& p, Shared& s, int side, u32 literal) {
    const int lane = threadIdx.x;
    const i64 place = i64(literal >> 1) * CUTS + lane - 1;
    const int size = lane == 0 ? 1 : lane <= CUTS ? p.sizes[place] : 0;
    if (size) {
        u32 signature = 0;
#pragma unroll
        for (int k = 0; k <= LEAVES; ++k) {
            u32 leaf = NONE;
            if (k < size) leaf = lane ? p.leaves[place * MAX_LEAVES + k] : literal >> 1;
            s.fanin_leaves[side][lane][k] = leaf;
            if (k < size) signature |= 1u << (leaf & 31);
        }
        s.fanin_signatures[side][lane] = signature;
        s.fanin_truths[side][lane] = (lane ? p.truths[place] : p.variables[0]) ^ -u64(literal & 1);
    }
    return __popc(__ballot_sync(WARP, size));
}

// A truth table with each leaf moved up to its place, which is a set bit of `places`.
__device__ __forceinline__ u64 stretch(const Pass& p, u64 truth, u32 places) {
    for (int leaf = __popc(places) - 1; leaf >= 0; --leaf) {
        const int place = 31 - __clz(places), shift = (1 << place) - (1 << leaf);
        if (place == leaf) break;
        const u64 moved = (truth >> shift ^ truth) & p.variables[leaf] & ~p.variables[place];
        truth ^= moved ^ moved << shift;
        places ^= 1u << place;
    }
    return truth;
}

// Lists the distinct unions with their truth tables, and returns their number.
__device__ __forceinline__ int enumerate(const Pass& p, Shared& s, int node) {
    const int lane = threadIdx.x;
    const int firsts = load_cuts(p, s, 0, p.fanins[2 * node]);
    const int seconds = load_cuts(p, s, 1, p.fanins[2 * node + 1]);
    __syncwarp();
    int pairs = 0, count = 0;
    for (int start = 0; start < firsts * seconds; start += 32) {
        const int i = (start + lane) / seconds, j = start + lane - i * seconds;
        const bool fits =
            i < firsts && __popc(s.fanin_signatures[0][i] | s.fanin_signatures[1][j]) <= LEAVES;
        const int place = append(fits, pairs);
        if (fits) s.pairs[place] = i << 8 | j;
    }
    __syncwarp();
    for (int start = 0; start < pairs; start += 32) {
        const int pair = start + lane < pairs ? s.pairs[start + lane] : 0;
        const u32 *a = s.fanin_leaves[0][pair >> 8], *b = s.fanin_leaves[1][pair & 255];
        u32 leaves[LEAVES], from_a = 0, from_b = 0, hash = 0;
#pragma unroll
        for (int k = 0; k < LEAVES; ++k) {
            const u32 x = *a, y = *b, leaf = leaves[k] = min(x, y);
            if (leaf != NONE && x == leaf) from_a |= 1 << k, ++a;
            if (leaf != NONE && y == leaf) from_b |= 1 << k, ++b;
            hash = hash * 0x9E3779B1 + leaf;
        }
        bool fresh = start + lane < pairs && *a == NONE && *b == NONE;
        // Of equal unions the first counts: first among this round's, then against earlier rounds'.
        u32 equal = __ballot_sync(WARP, fresh);
#pragma unroll
        for (int k = 0; k < LEAVES; ++k) equal &= __match_any_sync(WARP, leaves[k]);
        fresh = fresh && __ffs(equal) == lane + 1;
        for (int earlier = 0; earlier < count; ++earlier)
            if (s.hashes[earlier] == hash) {
                bool same = true;
#pragma unroll
                for (int k = 0; k < LEAVES; ++k) same &= s.leaves[earlier][k] == leaves[k];
                fresh &= !same;
            }
        __syncwarp();  // wide loads above may reach the places that are written below
        const int place = append(fresh, count);
        if (fresh) {
#pragma unroll
            for (int k = 0; k < LEAVES; ++k) s.leaves[place][k] = leaves[k];
            s.hashes[place] = hash;
            s.keys[place] = __popc(from_a | from_b);
            s.truths[place] = stretch(p, s.fanin_truths[0][pair >> 8], from_a)
                & stretch(p, s.fanin_truths[1][pair & 255], from_b);
        }
        __syncwarp();
    }
    return count;
}

// A thread for each polarity of each candidate finds its best match. Then the best cuts are ranked.
__device__ __forceinline__ void weigh(const Pass& p, Shared& s, i64 required, int count) {
    const int lane = threadIdx.x, polarity = lane & 1;
    for (int start = 0; start < count; start += 16) {
        const int cut = start + lane / 2, span = cut < count ? find_span(p, s.truths[cut]) : -1;
        Cost best{NO_MATCH, 0, NONE};
        if (span >= 0) {
            const u32* bounds = p.spans + (span ^ 2 * polarity);
            for (u32 match = bounds[0], end = bounds[1]; match < end; ++match) {
                const Cost cost = cost_of(p, required, signal_of(p, match, s.leaves[cut]), match);
                if (cheaper(cost, best)) best = cost;
            }
        }
        const Cost other{
            __shfl_xor_sync(WARP, best.primary, 1), __shfl_xor_sync(WARP, best.secondary, 1)};
        if (cut >= count) continue;
        s.matches[cut][polarity] = best.match;
        if (polarity) continue;
        if (cheaper(other, best)) best = other;
        s.keys[cut] |= best.primary << 3;
        s.secondaries[cut] = best.secondary;
    }
    __syncwarp();
    for (int cut = lane; cut < count; cut += 32) {
        const Cost own{s.keys[cut], s.secondaries[cut]};
        int rank = 0;
        for (int other = 0; other < count; ++other)
            rank += cheaper({s.keys[other], s.secondaries[other] - (other < cut)}, own);
        if (rank < CUTS) s.ranking[rank] = cut;
    }
    __syncwarp();
}

__device__ __forceinline__ void store_cuts(const Pass& p, const Shared& s, int node, int kept) {
    for (int item = threadIdx.x; item < CUTS * MAX_LEAVES; item += 32) {
        const int rank = item / MAX_LEAVES, k = item % MAX_LEAVES;
        const u32 leaf = rank < kept && k < LEAVES ? s.leaves[s.ranking[rank]][k] : NONE;
        p.leaves[i64(node) * CUTS * MAX_LEAVES + item] = leaf == NONE ? 0 : leaf;
    }
    if (const int rank = threadIdx.x; rank < CUTS) {
        p.sizes[i64(node) * CUTS + rank] = rank < kept ? s.keys[s.ranking[rank]] & 7 : 0;
        p.truths[i64(node) * CUTS + rank] = rank < kept ? s.truths[s.ranking[rank]] : 0;
    }
}

// Even threads work on the plain polarity and odd ones on the negated, two for each kept cut.
__device__ __forceinline__ void map_node(const Pass& p, Shared& s, int node) {
    const int lane = threadIdx.x, polarity = lane & 1, literal = 2 * node + polarity;
    const i64 required = p.required[literal];
    u32 leaves[LEAVES] = {};
    Signal signal{NONE, 0};
    Cost best{NO_MATCH, 0, NONE};
    int winner = polarity;
    if (node < p.inputs) {
        if (!polarity) signal = {0, 0}, best.match = INPUT;
    } else {
        const int count = enumerate(p, s, node), kept = min(count, CUTS);
        weigh(p, s, required, count);
        store_cuts(p, s, node, kept);
        if (lane / 2 < kept) {
            const int cut = s.ranking[lane / 2];
#pragma unroll
            for (int k = 0; k < LEAVES; ++k) leaves[k] = s.leaves[cut][k];
            if (const u32 match = s.matches[cut][polarity]; match != NONE)
                best = cost_of(p, required, signal = signal_of(p, match, leaves), match);
        }
        winner = lane;
        for (int step = 2; step < 2 * CUTS; step *= 2) {
            const Cost other{
                __shfl_xor_sync(WARP, best.primary, step),
                __shfl_xor_sync(WARP, best.secondary, step),
                __shfl_xor_sync(WARP, best.match, step)};
            const int rival = __shfl_xor_sync(WARP, winner, step);
            const bool ahead =
                other.match == best.match ? rival < winner : other.match < best.match;
            if (cheaper(other, best) || (!cheaper(best, other) && ahead))
                best = other, winner = rival;
        }
        winner = __shfl_sync(WARP, winner, polarity);
        if (lane == winner && p.may_keep && best.primary > LATE && p.matches[literal] < INPUT) {
            const u32 previous = p.matches[literal];
            u32 old[LEAVES];
#pragma unroll
            for (int k = 0; k < LEAVES; ++k) old[k] = p.operands[literal * MAX_LEAVES + k] >> 1;
            const Signal kept_signal = signal_of(p, previous, old);
            if (const Cost cost = cost_of(p, required, kept_signal, previous);
                cost.primary < best.primary) {
                best = cost, signal = kept_signal;
#pragma unroll
                for (int k = 0; k < LEAVES; ++k) leaves[k] = old[k];
            }
        }
    }

    // The two winners let one polarity invert the other if that is cheaper.
    const int partner = __shfl_sync(WARP, winner, polarity ^ 1);
    const Signal via{
        __shfl_sync(WARP, signal.arrival, partner) + p.inverter_delay,
        __shfl_sync(WARP, signal.flow, partner) + p.inverter_area};
    const Cost direct = cost_of(p, required, signal, 0);
    const bool gains = cheaper(cost_of(p, required, via, 0), direct), late = direct.primary > LATE;
    const int other = __shfl_sync(WARP, gains + 2 * late, partner);
    if (lane != winner) return;
    const bool inverts = gains && (polarity ? late || !(other & 1) : other != 3);
    const u32 shape = !inverts && best.match < INPUT ? p.table[best.match].shape : 0;
    if (inverts) signal = via;
    p.matches[literal] = inverts ? INVERTED : best.match;
#pragma unroll
    for (int k = 0; k < MAX_LEAVES; ++k) {
        const u32 operand = 2 * leaves[k < LEAVES ? k : 0] + (shape >> k & 1);
        p.operands[literal * MAX_LEAVES + k] =
            k < shape >> MAX_LEAVES ? operand : inverts && !k ? literal ^ 1 : 0;
    }
    p.arrivals[literal] = signal.arrival;
    p.flows[literal] = min(i64(u64(signal.flow) * SIXTEENTHS / p.references[literal]), MAX_FLOW);
}

extern "C" __global__ void __launch_bounds__(32, 32)
cut_pass(const Pass p, const Schedule schedule, int begin, int end, int ordered) {
    __shared__ Shared s;
    sweep<1>(schedule, begin, end, ordered, [&](int node, int) { map_node(p, s, node); });
}
