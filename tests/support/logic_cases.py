"""Generated graphs, libraries and files for the tests of tilewise.logic."""

import itertools

import numpy as np

import tilewise as tw
from tilewise import logic

# Name, area, genlib formula, and the same in Python. The first is the inverter.
CELLS = [
    ("inv", 1, "!a", lambda a: not a),
    ("buf", 2, "a", lambda a: a),
    ("nand2", 2, "!(a*b)", lambda a, b: not (a and b)),
    ("nor2", 2, "!(a+b)", lambda a, b: not (a or b)),
    ("and2", 3, "a*b", lambda a, b: a and b),
    ("andnot", 3, "a*!b", lambda a, b: a and not b),
    ("xor2", 5, "a*!b+!a*b", lambda a, b: a != b),
    ("nand3", 3, "!(a*b*c)", lambda a, b, c: not (a and b and c)),
    ("aoi21", 3, "!(a*b+c)", lambda a, b, c: not ((a and b) or c)),
    ("mux", 5, "a*!c+b*c", lambda a, b, c: b if c else a),
    ("oai22", 4, "!((a+b)*(c+d))", lambda a, b, c, d: not ((a or b) and (c or d))),
    ("zero", 0, "CONST0", lambda: False),
    ("one", 0, "CONST1", lambda: True),
]
WIDE_CELLS = [
    ("and5", 6, "a*b*c*d*e", lambda a, b, c, d, e: a and b and c and d and e),
    ("and6", 6, "a*b*c*d*e*f", lambda a, b, c, d, e, f: a and b and c and d and e and f),
]


class CancelsAfter(tw.compute.CancelToken):
    def __init__(self, checks):
        super().__init__()
        self.checks = checks

    def check(self):
        self.checks -= 1
        if self.checks < 0:
            self.cancel()
        super().check()


def pin_names(function):
    return function.__code__.co_varnames


def random_library(rng, cells=CELLS, symmetric=False):
    """Genlib text, and for each cell its area, function, and pins' (phase, rise, fall)."""
    text, facts = "", {}
    for name, area, formula, function in cells:
        text += f"GATE {name} {area} O={formula};\n"
        pins = {}
        for pin in pin_names(function):
            rise, fall = rng.integers(8, 24, 2) / 10
            phase = "INV" if formula[0] == "!" else "UNKNOWN" if "!" in formula else "NONINV"
            pins[pin] = (phase, rise, rise if symmetric else fall)
            text += "  PIN {} {} 1 999 {} 0.2 {} 0.3\n".format(pin, *pins[pin])
        facts[name] = (area, function, pins)
    return text, facts


def random_graph(rng, widths, reach=2):
    """Levels, and fanins drawn from the nearest nodes of the last few levels."""
    levels = np.cumsum([0, *widths])
    fanins = [np.zeros((0, 2), np.int64)]
    for level in range(1, len(widths)):
        low, high = min(levels[max(level - reach, 0)], levels[level] - 1), levels[level]
        centres = rng.integers(0, high - low, (widths[level], 1)) // 8 * 8
        nodes = low + (centres + rng.integers(0, 8, (widths[level], 2))) % (high - low)
        fanins.append(2 * nodes + rng.integers(0, 2, nodes.shape))
    return levels, np.concatenate(fanins)


def cut_problem(rng, widths, cells=CELLS, **options):
    """Costs are small, so that ties are common. Wide cells get a sample of their wirings."""
    rows = []
    for number, (*_, function) in enumerate(cells):
        count = len(pin_names(function))
        orders = list(itertools.permutations(range(count)))[:: 1 if count < 5 else 10**count]
        for order, negated in itertools.product(orders, range(1 << count)):
            literals = [2 * leaf + (negated >> pin & 1) for pin, leaf in enumerate(order)]
            values = [
                function(*((row >> (literal >> 1) ^ literal) & 1 for literal in literals))
                for row in range(1 << count)
            ] * (64 >> count)
            truth = sum(1 << row for row in range(64) if values[row])
            rows.append((truth, number, sum(x << 4 * pin for pin, x in enumerate(literals))))
    truths, numbers, wiring = zip(*sorted(rows), strict=True)
    return logic.CutProblem(
        *random_graph(rng, widths),
        functions=np.array([(truth & 0xFFFFFFFF, truth >> 32) for truth in truths], np.uint32),
        cells=np.array(numbers, np.uint32),
        wiring=np.array(wiring, np.uint32),
        pins=np.array([len(pin_names(cell[3])) for cell in cells], np.uint32),
        areas=np.array([16 * cell[1] for cell in cells], np.uint32),
        delays=rng.integers(1, 4, (len(cells), 6), np.uint32),
        **{"inverter": 0, **options},
    )


def random_table(rng, axes):
    """Gentle slopes keep transitions bounded, and narrow axes force extrapolation."""
    variables = rng.permutation(["transition", "load", "related_load"])[:axes].tolist()
    points = [0.1 + np.cumsum(rng.uniform(0.1, 0.3, rng.integers(1, 5))) for _ in variables]
    values = rng.uniform(0.2, 0.7) + rng.uniform(0, 0.02, [len(each) for each in points])
    return logic.Table(values, list(zip(variables, points, strict=True)))


def random_arcs(rng, levels, targets, tables, carries):
    count, firsts = len(targets), levels[np.searchsorted(levels, targets, side="right") - 1]
    return logic.Arcs(
        sources=np.maximum(firsts - rng.geometric(0.1, count), 0),
        kinds=rng.integers(0, 4, count),
        tables=rng.integers(0, tables, (count, 4)),
        delays=rng.integers(0, 3, count) / 4,
        carries=np.where(rng.random(count) < 0.2, rng.integers(0, carries, count), -1),
        related=rng.integers(0, levels[-1], count),
    )


def random_arrivals(rng, count, tags):
    arrivals = rng.integers(0, 3, (count, tags, 2, 2)) / 4
    return np.where(rng.random(arrivals.shape) < 0.3, [[np.inf], [-np.inf]], arrivals)


def timing_problem(rng, widths, tags=3):
    levels = np.cumsum([0, *widths])
    inner = np.arange(widths[0], levels[-1])
    targets = np.repeat(inner, rng.integers(1, 4, len(inner)))
    tables = [random_table(rng, axes) for axes in (0, 1, 1, 2, 2, 2, 3, 3)]
    windows = [(-np.inf, np.inf), (1.0, 2.5), (0.5, np.inf)]
    carries = [
        [logic.Carry(*rng.integers(0, tags, 2), rng.uniform(-1, 1), *w) for w in windows[:count]]
        for count in (0, 1, 3, 3)
    ]
    return logic.TimingProblem(
        levels,
        targets,
        random_arcs(rng, levels, targets, len(tables), len(carries)),
        tables,
        carries,
        tags,
        loads=rng.uniform(0, 1.2, (levels[-1], 2)),
        arrivals=random_arrivals(rng, widths[0], tags),
        transitions=rng.uniform(0, 1.2, (widths[0], 2, 2)),
    )


def random_circuit(rng, inputs, gates, outputs):
    """AIGER's gates and outputs, with constants, repeats and gates that nothing reads."""
    rows = []
    for node in range(1 + inputs, 1 + inputs + gates):
        pair = 2 * rng.choice(range(max(node - 12, node > 2), node), 2, False) + (
            rng.random(2) < 0.6
        )
        if rng.random() < 0.04:
            pair[1] = rng.choice([0, 1, pair[0], pair[0] ^ 1])
        rows.append(sorted(pair.tolist(), reverse=True))
    return inputs, rows, rng.integers(0, 2 * (1 + inputs + gates), outputs).tolist()


def ascii_aiger(inputs, gates, outputs, symbols=""):
    lines = [
        f"aag {inputs + len(gates)} {inputs} 0 {len(outputs)} {len(gates)}",
        *range(2, 2 * inputs + 2, 2),
        *outputs,
        *(f"{2 * node} {a} {b}" for node, (a, b) in enumerate(gates, inputs + 1)),
    ]
    return ("".join(f"{line}\n" for line in lines) + symbols).encode()


def binary_aiger(inputs, gates, outputs, symbols=""):
    header = f"aig {inputs + len(gates)} {inputs} 0 {len(outputs)} {len(gates)}"
    data = bytearray("".join(f"{line}\n" for line in (header, *outputs)).encode())
    for node, (a, b) in enumerate(gates, inputs + 1):
        for difference in (2 * node - a, a - b):
            while difference > 127:
                data.append(difference & 127 | 128)
                difference >>= 7
            data.append(difference)
    return bytes(data) + symbols.encode()
