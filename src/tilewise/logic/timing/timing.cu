// Timing propagation, with a thread for each bound and edge of a node. kernel.py is the authority:
// every sum here is made in the same order, and the file is compiled without fused multiply-add.
//
// TAGS is the number of tags. REAL is the type in which tables are held and interpolated. Delays
// are summed in double either way, or errors would grow with the depth of the graph.

constexpr int NODES = 32;
enum { WIRE, POSITIVE, NEGATIVE, NON_UNATE };
enum { RECOMPUTED, CHANGED, ARCS, OVERFLOWED };

struct alignas(16) Arc {
    int source, kind, carries, related, tables[4];
};

struct Axis {
    int points, variable;
};

struct alignas(16) Header {
    int start, axes;
    Axis axis[3];
};

struct Graph {
    const int* arc_starts;
    const Arc* arcs;
    const double *delays, *loads;
    i64 starts, tags;
};

struct Times {
    double *arrivals, *transitions;
    int *arrival_causes, *transition_causes;
};

struct Pass {
    Graph graph;
    // FlatTables
    const Header* headers;
    const REAL* data;
    // FlatCarries
    const int *carry_starts, *carry_tags;
    const double* carry_times;
    Times times;
    // Cone
    u8* stale;
    const int *fanout_starts, *fanouts;
    i64 everything;
};

struct Trace {
    Graph graph;
    Times times;
    i64 place;
    i64* steps;
    double* arrivals;
};

struct Inputs {
    REAL transition, load, related_load;
};

struct Position {
    int interval;
    REAL fraction;
};

__device__ __forceinline__ Position locate(const REAL* points, Axis axis, const Inputs& in) {
    const REAL x =
        axis.variable == 0 ? in.transition : axis.variable == 1 ? in.load : in.related_load;
    int interval = 0;
    for (int k = 1; k < axis.points - 1; ++k) interval += __ldg(points + k) <= x;
    const REAL low = __ldg(points + interval);
    return {interval, (x - low) / (__ldg(points + interval + 1) - low)};
}

__device__ __forceinline__ REAL mix(REAL low, REAL high, REAL fraction) {
    return low + fraction * (high - low);
}

__device__ __forceinline__ REAL line(const REAL* values, REAL u) {
    return mix(__ldg(values), __ldg(values + 1), u);
}

__device__ __forceinline__ REAL plane(const REAL* values, int stride, REAL u, REAL v) {
    return mix(line(values, v), line(values + stride, v), u);
}

__device__ __forceinline__ REAL look_up(const Pass& p, int table, const Inputs& in) {
    const Header header = p.headers[table];
    const REAL* data = p.data + header.start;
    const int m = header.axis[1].points, n = header.axis[2].points;
    if (header.axes == 0) return __ldg(data);
    const auto [i, u] = locate(data, header.axis[0], in);
    data += header.axis[0].points;
    if (header.axes == 1) return line(data + i, u);
    const auto [j, v] = locate(data, header.axis[1], in);
    if (header.axes == 2) return plane(data + m + i * m + j, m, u, v);
    const auto [k, w] = locate(data + m, header.axis[2], in);
    const REAL* corner = data + m + n + (i * m + j) * n + k;
    return mix(plane(corner, n, v, w), plane(corner + m * n, n, v, w), u);
}

__device__ __forceinline__ bool beats(double time, double best, int late) {
    return late ? time > best : time < best;
}

// Recomputes one bound of one edge. Returns 1 if a time changed, and 2 if one overflowed.
__device__ __forceinline__ int propagate(const Pass& p, i64 node, int late, int edge) {
    const Graph& graph = p.graph;
    const Times& times = p.times;
    const double infinity = __longlong_as_double(0x7FF0000000000000);
    const double absent = late ? -infinity : infinity, load = graph.loads[2 * node + edge];
    double best[TAGS], transition = absent;
    int causes[TAGS], transition_cause = -1;
    for (int tag = 0; tag < TAGS; ++tag) best[tag] = absent, causes[tag] = -1;
    bool finite = true;
    for (int number = graph.arc_starts[node]; number < graph.arc_starts[node + 1]; ++number) {
        const Arc arc = graph.arcs[number];
        const bool carried = arc.carries >= 0;
        const int first = carried ? p.carry_starts[arc.carries] : 0;
        const int last = carried ? p.carry_starts[arc.carries + 1] : TAGS;
        const int lowest = arc.kind == NON_UNATE ? 0 : edge ^ (arc.kind == NEGATIVE);
        for (int before = lowest; before <= (arc.kind == NON_UNATE ? 1 : lowest); ++before) {
            double delay = graph.delays[number];
            double slew = times.transitions[4 * arc.source + 2 * late + before];
            if (arc.kind != WIRE) {
                const double related = arc.related >= 0 ? graph.loads[2 * arc.related + edge] : 0;
                const Inputs in{REAL(slew), REAL(load), REAL(related)};
                delay += look_up(p, edge ? arc.tables[1] : arc.tables[0], in);
                slew = look_up(p, edge ? arc.tables[3] : arc.tables[2], in);
            }
            finite &= fabs(slew) < infinity;
            if (beats(slew, transition, late))
                transition = slew, transition_cause = number * TAGS * 2 + before;
            const double* arrivals = times.arrivals + 4LL * TAGS * arc.source + 2 * late + before;
            for (int carry = first; carry < last; ++carry) {
                const int tag = TAGS == 1 ? 0 : carried ? p.carry_tags[2 * carry] : carry;
                const int into = TAGS == 1 ? 0 : carried ? p.carry_tags[2 * carry + 1] : carry;
                double time = arrivals[4 * tag];
                if (time == absent) continue;
                if (carried) {
                    const double* window = p.carry_times + 3 * carry;
                    time = fmin(fmax(time + window[0], window[1]), window[2]);
                }
                time += delay;
                finite &= fabs(time) < infinity;
                if (beats(time, best[into], late))
                    best[into] = time, causes[into] = (number * TAGS + tag) * 2 + before;
            }
        }
    }
    const int corner = 2 * late + edge;
    bool changed = transition != times.transitions[4 * node + corner];
    times.transitions[4 * node + corner] = finite ? transition : infinity - infinity;
    times.transition_causes[4 * node + corner] = transition_cause;
    for (int tag = 0; tag < TAGS; ++tag) {
        const i64 place = 4 * (node * TAGS + tag) + corner;
        changed |= best[tag] != times.arrivals[place];
        times.arrivals[place] = best[tag], times.arrival_causes[place] = causes[tag];
    }
    return finite ? changed : 2;
}

extern "C" __global__ void __launch_bounds__(4 * NODES)
timing_pass(const Pass p, const Schedule schedule, int begin, int end, int ordered) {
    int recomputed = 0, changed = 0, arcs = 0, overflowed = 0;
    sweep<NODES>(schedule, begin, end, ordered, [&](int first, int last) {
        const int node = first + threadIdx.x / 4, corner = threadIdx.x % 4;
        const bool stale = node < last && (p.everything || p.stale[node]);
        const bool inner = stale && node >= p.graph.starts;
        int outcome = inner ? propagate(p, node, corner >> 1, corner & 1) : stale;
        __syncwarp();  // all four have read the flag before one clears it
        outcome |= __shfl_xor_sync(WARP, outcome, 1);
        outcome |= __shfl_xor_sync(WARP, outcome, 2);
        if (stale && !corner) p.stale[node] = 0;
        if (inner && !corner) {
            recomputed += 1, changed += outcome & 1, overflowed += outcome >> 1;
            arcs += p.graph.arc_starts[node + 1] - p.graph.arc_starts[node];
        }
        if (outcome && !p.everything)
            for (int k = p.fanout_starts[node] + corner; k < p.fanout_starts[node + 1]; k += 4)
                p.stale[p.fanouts[k]] = 1;
    });
    tally(schedule, RECOMPUTED, recomputed);
    tally(schedule, CHANGED, changed);
    tally(schedule, ARCS, arcs);
    tally(schedule, OVERFLOWED, overflowed);
}

extern "C" __global__ void trace_path(const Trace trace) {
    for (i64 place = trace.place, step = 0;; ++step) {
        const int cause = trace.times.arrival_causes[place];
        const int arc = cause < 0 ? -1 : (cause >> 1) / TAGS;
        trace.steps[2 * step] = place, trace.steps[2 * step + 1] = arc;
        trace.arrivals[step] = trace.times.arrivals[place];
        if (arc < 0) return;
        const i64 source = trace.graph.arcs[arc].source;
        place = 4 * (source * TAGS + (cause >> 1) % TAGS) + (place & 2) + (cause & 1);
    }
}
