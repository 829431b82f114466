"""What tilewise.logic must compute, written straight from the manual in plain Python."""

import itertools
import math
from collections import defaultdict
from functools import cache

import numpy as np
from scipy.interpolate import RegularGridInterpolator

from tilewise import logic
from tilewise.logic import INPUT, INVERTED, NONE

NEVER = ((2, 0), 0)


@cache
def _widened(truth, places):
    rows = (sum((row >> place & 1) << k for k, place in enumerate(places)) for row in range(64))
    return sum((truth >> narrow & 1) << row for row, narrow in enumerate(rows))


class CutOracle:
    def __init__(self, problem):
        self.problem, self.table = problem, defaultdict(list)
        for row, (low, high) in enumerate(problem.functions.tolist()):
            self.table[low | high << 32].append(row)
        self.inputs, self.nodes = problem.levels[1], problem.levels[-1]
        self.choices = None

    def run(self, primary, required=None, references=None):
        fanouts = np.bincount(self.problem.fanins.ravel() // 2, minlength=self.nodes)
        default = np.repeat(16 * np.maximum(fanouts, 1), 2)
        references = (default if references is None else references).ravel().tolist()
        self.primary, self.required = primary, required
        previous = self.choices if required is not None else None
        self.cuts, self.choices, self.arrivals, self.flows = [], [], [], []
        for node in range(self.nodes):
            self.cuts.append([] if node < self.inputs else self._best_cuts(node))
            both = [self._direct(2 * node + polarity, previous) for polarity in (0, 1)]
            for literal, (choice, arrival, flow) in enumerate(self._invert(node, both), 2 * node):
                self.choices.append(choice)
                self.arrivals.append(arrival)
                self.flows.append(16 * flow // references[literal])
        return self._outputs()

    def _cost(self, literal, arrival, flow):
        if arrival >= NONE:
            return NEVER
        first, second = (arrival, flow) if self.primary == "delay" else (flow, arrival)
        late = 0 if self.required is None else arrival - int(self.required.flat[literal])
        return (1, late) if late > 0 else (0, first), second

    def _match(self, literal, row, leaves):
        p, cell = self.problem, self.problem.cells[row]
        wires = [int(p.wiring[row]) >> 4 * pin & 15 for pin in range(p.pins[cell])]
        operands = [2 * leaves[wire // 2] + wire % 2 for wire in wires]
        times = (self.arrivals[x] + int(p.delays[cell, pin]) for pin, x in enumerate(operands))
        arrival = max(times, default=0)
        flow = int(p.areas[cell]) + sum(self.flows[x] for x in operands)
        return self._cost(literal, arrival, flow), row, (sorted(operands), arrival, flow)

    def _matches(self, literal, leaves, truth):
        rows = self.table[truth ^ (2**64 - 1) * (literal % 2)]
        return [self._match(literal, row, leaves) for row in rows]

    def _best_cuts(self, node):
        sides = []
        for literal in self.problem.fanins[node - self.inputs].tolist():
            own = ((literal // 2,), 0xAAAAAAAAAAAAAAAA)
            flip = (2**64 - 1) * (literal % 2)
            sides.append([(cut, truth ^ flip) for cut, truth in [own, *self.cuts[literal // 2]]])
        unions = {}
        for pair in itertools.product(*sides):
            leaves = tuple(sorted({*pair[0][0], *pair[1][0]}))
            if len(leaves) <= self.problem.max_leaves and leaves not in unions:
                a, b = (_widened(truth, tuple(map(leaves.index, cut))) for cut, truth in pair)
                unions[leaves] = a & b

        def key(cut):
            matches = self._matches(2 * node, *cut) + self._matches(2 * node + 1, *cut)
            first, second = min((match[0] for match in matches), default=NEVER)
            return first, len(cut[0]), second

        return sorted(unions.items(), key=key)[: self.problem.max_cuts]

    def _direct(self, literal, previous):
        if literal < 2 * self.inputs and literal % 2 == 0:
            return (INPUT, []), 0, 0
        matches = [m for cut in self.cuts[literal // 2] for m in self._matches(literal, *cut)]
        best = min(matches, key=lambda match: match[:2], default=(NEVER,))
        if previous and best[0][0][0] and previous[literal][0] < INPUT:
            row, operands = previous[literal]
            kept = self._match(literal, row, [operand // 2 for operand in operands])
            best = kept if kept[0][0] < best[0][0] else best
        if best[0] == NEVER:
            return (NONE, []), NONE, 0
        return (best[1], best[2][0]), *best[2][1:]

    def _invert(self, node, both):
        p, gains = self.problem, []
        for polarity in (0, 1) if p.inverter is not None else ():
            literal, (_, arrival, flow) = 2 * node + polarity, both[1 - polarity]
            via = (arrival + int(p.delays[p.inverter, 0]), flow + int(p.areas[p.inverter]))
            direct = self._cost(literal, *both[polarity][1:])
            if self._cost(literal, *via) < direct:
                gains.append((direct[0][0], polarity, ((INVERTED, [literal ^ 1]), *via)))
        if gains:
            _, polarity, both[polarity] = max(gains)
        return both

    def _outputs(self):
        shape = (self.nodes, self.problem.max_cuts)
        sizes, truths = np.zeros(shape, np.uint8), np.zeros(shape, np.uint64)
        leaves = np.zeros((*shape, 6), np.uint32)
        for node, cuts in enumerate(self.cuts):
            for rank, (cut, truth) in enumerate(cuts):
                sizes[node, rank], truths[node, rank] = len(cut), truth
                leaves[node, rank, : len(cut)] = cut
        operands = [[*operands, *[0] * 6][:6] for _, operands in self.choices]
        return {
            "cut_sizes": sizes,
            "cut_leaves": leaves,
            "cut_truths": truths,
            "matches": np.reshape([match for match, _ in self.choices], (-1, 2)),
            "operands": np.reshape(operands, (-1, 2, 6)),
            "arrivals": np.reshape(self.arrivals, (-1, 2)),
            "flows": np.reshape(self.flows, (-1, 2)),
        }


def _interpolator(table):
    axes = [(variable, points) for variable, points in table.axes if len(points) > 1]
    values = np.squeeze(table.values)
    if not axes:
        return lambda _: float(values)
    grid = RegularGridInterpolator(
        [p for _, p in axes], values, bounds_error=False, fill_value=None
    )
    return lambda inputs: grid([inputs[variable] for variable, _ in axes]).item()


def timing_oracle(problem):
    """The four outputs, with SciPy's interpolation."""
    p, arcs, starts, nodes = problem, problem.arcs, problem.levels[1], problem.levels[-1]
    tables = [_interpolator(table) for table in p.tables]
    arrivals = np.zeros((nodes, p.tags, 2, 2)) + np.array([[np.inf], [-np.inf]])
    transitions = arrivals[:, 0].copy()
    arrivals[:starts], transitions[:starts] = p.arrivals, p.transitions
    causes, slew_causes = np.full((*arrivals.shape, 3), -1), np.full((nodes, 2, 2, 3), -1)
    corners = itertools.product(enumerate(p.targets), (0, 1), (0, 1), (0, 1))
    for (arc, node), bound, edge, before in corners:
        source, kind, sign = arcs.sources[arc], arcs.kinds[arc], 2 * bound - 1
        if kind != logic.NON_UNATE and (before != edge) != (kind == logic.NEGATIVE):
            continue
        delay, slew = arcs.delays[arc], transitions[source, bound, before]
        if kind != logic.WIRE:
            load, related = p.loads[[node, arcs.related[arc]], edge]
            inputs = {"transition": slew, "load": load, "related_load": related}
            delay += tables[arcs.tables[arc, edge]](inputs)
            slew = tables[arcs.tables[arc, 2 + edge]](inputs)
        if sign * slew > sign * transitions[node, bound, edge]:
            transitions[node, bound, edge], slew_causes[node, bound, edge] = slew, (arc, 0, before)
        unchanged = [logic.Carry(tag, tag) for tag in range(p.tags)]
        for carry in p.carries[arcs.carries[arc]] if arcs.carries[arc] >= 0 else unchanged:
            if math.isfinite(time := arrivals[source, carry.source, bound, before]):
                time = np.clip(time + carry.shift, carry.opens, carry.closes) + delay
                place = (node, carry.target, bound, edge)
                if sign * time > sign * arrivals[place]:
                    arrivals[place], causes[place] = time, (arc, carry.source, before)
    return {
        "arrivals": arrivals,
        "transitions": transitions,
        "arrival_predecessors": causes,
        "transition_predecessors": slew_causes,
    }


def every_assignment(inputs):
    return [np.arange(1 << inputs) >> k & 1 == 1 for k in range(inputs)]


def simulate_gates(values, gates):
    """Each literal's values, given those of the nodes before the gates."""
    literals = [each for value in values for each in (value, ~value)]
    for a, b in gates:
        literals += [literals[a] & literals[b], ~(literals[a] & literals[b])]
    return literals


def simulate_aiger(inputs, gates, outputs):
    literals = simulate_gates([np.zeros(1 << inputs, bool), *every_assignment(inputs)], gates)
    return [literals[output].tolist() for output in outputs]


def simulate_blif(text, facts):
    """The names of the ports, the outputs' values on every assignment, the area and the delay."""
    lines = [line.partition("#")[0].split() for line in text.replace("\\\n", "").splitlines()]
    assert lines[0][0] == ".model" and len(lines[0]) == 2 and lines[-1] == [".end"]
    assert all(line[0] in (".inputs", ".outputs", ".gate") for line in lines[1:-1])
    inputs, outputs = (
        [name for line in lines if line[0] == command for name in line[1:]]
        for command in (".inputs", ".outputs")
    )
    assert len(set(inputs)) == len(inputs) and len(set(outputs)) == len(outputs)
    values = dict(zip(inputs, every_assignment(len(inputs)), strict=True))
    times, area, unread = dict.fromkeys(inputs, (0.0, 0.0)), 0, set()
    for _, cell, *connections in (line for line in lines if line[0] == ".gate"):
        nets = dict(connection.split("=") for connection in connections)
        size, function, pins = facts[cell]
        out = nets.pop("O")
        assert out not in values and nets.keys() == pins.keys()
        table = np.array([function(*row) for row in itertools.product((0, 1), repeat=len(pins))])
        rows = np.zeros(1 << len(inputs), int)
        rise = fall = 0.0
        for pin, (phase, up, down) in pins.items():
            rows, before = 2 * rows + values[nets[pin]], times[nets[pin]]
            before = {"NONINV": before, "INV": before[::-1], "UNKNOWN": [max(before)] * 2}[phase]
            rise, fall = max(rise, before[0] + up), max(fall, before[1] + down)
        values[out], times[out], area = table.astype(bool)[rows], (rise, fall), area + size
        unread = unread - set(nets.values()) | {out}
    assert unread <= set(outputs)
    delay = max((max(times[name]) for name in outputs), default=0.0)
    return (inputs, outputs), [values[name].tolist() for name in outputs], area, delay
