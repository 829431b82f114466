"""Reading circuits in the AIGER format, ASCII or binary."""

import re

import numpy as np

from tilewise import InvalidError
from tilewise.disk import as_path
from tilewise.errors import within_limits
from tilewise.logic.arrays import MAX_NODES, Longs, at_most, require
from tilewise.logic.mapping.circuit import Circuit, CycleError, levelise
from tilewise.logic.mapping.files import FileName, as_text, reading
from tilewise.text import quoted

MAX_PORTS, MAX_BYTES = 1 << 22, 1 << 30
_HEADER = re.compile(rb"\s*+(a[ai]g)((?:[ \t]++[0-9]{1,18}+){5,9})[ \t]*+(\r?\n)")
_SYMBOL = re.compile(rb"\s*+([ilob])([0-9]{1,10})(?:[ \t]([^\n]*+))?(?:\n|\Z)")
_END = re.compile(rb"[\s\0]*+(?:c|\Z)")
_BLANK = re.compile(rb"\s*")


@within_limits("read_aiger")
def read_aiger(path: FileName) -> Circuit:
    r"""Read a circuit in the ASCII or the binary AIGER format, which are told apart by content.

    Args:
        path: The file, which may be gzipped.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("and.aag").write_text("aag 3 2 0 1 1\n2\n4\n6\n6 2 4\n")
        >>> tw.logic.read_aiger("and.aag").fanins.tolist()
        [[2, 4]]
    """
    with reading(path, MAX_BYTES) as data:
        return _parse(data, as_path(path).name.partition(".")[0])


class _Cursor:
    def __init__(self, data: bytes, position: int) -> None:
        self.data, self.position = data, position

    def rows(self, count: int, width: int, what: str, optional: bool = False) -> Longs:
        """Lines of ``width`` numbers each. With ``optional`` one more may follow, by default 0."""
        numbers = rb"[ \t]++".join([rb"[0-9]{1,18}+"] * width)
        line = rb"\s*+" + numbers + rb"(?:[ \t]++[0-9]{1,18}+)?+" * optional + rb"[ \t]*+(?:\n|\Z)"
        block = re.compile(rb"(?:%s){0,%d}+" % (line, count)).match(self.data, self.position)
        assert block is not None
        self.position, text = block.end(), block[0]
        if optional:
            text = re.sub(rb"(?m)^[^0-9\n]*+(%s)[ \t]*+$" % numbers, rb"\1 0", text)
        rows = np.fromstring(text, np.int64, sep=" ").reshape(-1, width + optional)
        if len(rows) < count:
            form = "one number" if width == 1 else f"{width} numbers"
            form += " and perhaps an initial value" * optional
            raise self.unexpected(f"{what} {len(rows) + 1} of {count}, as {form}")
        return rows

    def unexpected(self, expected: str) -> InvalidError:
        blank = _BLANK.match(self.data, self.position)
        start = blank.end() if blank else self.position
        if start == len(self.data):
            return InvalidError(f"the file ends too soon; expected {expected}")
        found = quoted(_string(self.data[start : start + 200].partition(b"\n")[0]))
        line = 1 + self.data.count(b"\n", 0, start)
        return InvalidError(f"line {line}: expected {expected}, not {found}")


def _string(data: bytes) -> str:
    """Names in any encoding survive: writing restores their bytes."""
    return data.decode("utf-8", "surrogateescape")


def _parse(data: bytes, name: str) -> Circuit:
    if data.startswith(b"aig2"):
        raise InvalidError("this is ABC's own compact form; write it by write_aiger without -c")
    if is_text := not data.startswith(b"aig"):
        data = as_text(data).encode("utf-8", "surrogateescape")
    elif b"\n" not in data:
        data += b"\n"
    if not (header := _HEADER.match(data)):
        raise _Cursor(data, 0).unexpected("an AIGER header, 'aag M I L O A' or 'aig M I L O A'")
    largest, inputs, latches, outputs, ands, bad, *properties = [*map(int, header[2].split()), 0]
    if any(properties):
        raise InvalidError("constraints, justice and fairness properties cannot be mapped")
    sources = inputs + latches
    at_most(1 + sources + ands, MAX_NODES, "nodes")
    at_most(largest, MAX_NODES, "variables")
    at_most(max(inputs, outputs + bad) + latches, MAX_PORTS, "inputs or outputs, with the latches")
    binary = header[1] == b"aig"
    if largest < sources + ands or (binary and largest > sources + ands):
        raise InvalidError(f"the header has M = {largest}, but I + L + A = {sources + ands}")
    if binary and (header[3] != b"\n" or is_text):
        raise InvalidError("this binary file was saved or copied as text, which damages its gates")

    cursor = _Cursor(data, header.end())
    if binary:
        rows = cursor.rows(latches, 1, "latch", optional=True)
        defined, (following, initial) = 2 * np.arange(1, sources + 1), rows.T
    else:
        defined = cursor.rows(inputs, 1, "input")[:, 0]
        present, following, initial = cursor.rows(latches, 2, "latch", optional=True).T
        defined = np.append(defined, present)
    require(
        (initial < 2) | (initial == defined[inputs:]),
        lambda k: f"latch {k} starts as {initial[k]}; it must be 0, 1, or its own literal for none",
    )
    literals = cursor.rows(outputs + bad, 1, "output")[:, 0]
    _check_range(literals, largest, "output")
    _check_range(following, largest, "the next value of latch")
    literals = np.append(literals, following)
    if binary:
        gates = _binary_gates(cursor, sources, ands)
    else:
        rows = cursor.rows(ands, 3, "AND gate")
        defined = np.append(defined, rows[:, 0])
        gates, literals = _renumber(defined, rows[:, 1:], literals, largest)
    input_names, output_names = _symbols(cursor, inputs, latches, outputs, bad)
    try:
        graph = levelise(sources, gates.astype(np.uint32), literals.astype(np.uint32))
    except CycleError as cycle:
        gate = defined[sources + cycle.args[0]]
        raise InvalidError(f"the AND gate {gate} depends on itself, through a cycle") from None
    for array in graph:
        array.flags.writeable = False
    return Circuit(name, *graph, input_names, output_names, tuple(initial.clip(max=2).tolist()))


def _check_range(literals: Longs, largest: int, what: str) -> None:
    require(
        literals >> 1 <= largest,
        lambda k: f"{what} {k} is the literal {literals[k]}, past the header's M = {largest}",
    )


def _binary_gates(cursor: _Cursor, inputs: int, count: int) -> Longs:
    """Each gate is two differences, in groups of seven bits with the lowest first."""
    if not count:
        return np.zeros((0, 2), np.int64)
    stream = np.frombuffer(cursor.data, np.uint8)[cursor.position :][: 10 * count]
    ends = np.flatnonzero(stream < 128)[: 2 * count] + 1
    lengths = np.diff(ends, prepend=0)
    require(lengths <= 5, lambda k: f"AND gate {k // 2 + 1} is damaged: a number is too long")
    if len(ends) < 2 * count:
        raise InvalidError(f"the file ends within AND gate {len(ends) // 2 + 1} of {count}")
    cursor.position += int(ends[-1])
    differences = stream[ends - 1].astype(np.int64)
    for back in range(2, int(lengths.max()) + 1):
        longer = np.flatnonzero(lengths >= back)
        differences[longer] = differences[longer] << 7 | stream[ends[longer] - back] & 127
    own = 2 * (inputs + 1 + np.arange(count))[:, None]
    gates: Longs = own - np.cumsum(differences.reshape(-1, 2), axis=1)
    require(
        (gates >= 0) & (gates < own),
        lambda k: f"AND gate {k + 1} is damaged: its inputs would be {gates[k].tolist()}",
    )
    return gates


def _renumber(defined: Longs, gates: Longs, outputs: Longs, largest: int) -> tuple[Longs, Longs]:
    """Number the variables in the order of their definitions, as a binary file does."""
    require(
        (defined & 1 == 0) & (defined > 0) & (defined <= 2 * largest),
        lambda k: (
            f"an input, latch or gate is named {defined[k]}; it must be even, 2 to {2 * largest}"
        ),
    )
    literals = np.append(0, defined)
    order = np.argsort(literals, kind="stable")
    known = literals[order]
    require(known[1:] != known[:-1], lambda k: f"the literal {known[k]} is defined twice")
    used = np.append(gates, outputs)
    found = np.minimum(np.searchsorted(known, used & -2), len(known) - 1)
    require(known[found] == used & -2, lambda k: f"the literal {used[k]} is used but not defined")
    renumbered = 2 * order[found] + (used & 1)
    return renumbered[: gates.size].reshape(-1, 2), renumbered[gates.size :]


def _symbols(
    cursor: _Cursor, inputs: int, latches: int, outputs: int, bad: int
) -> tuple[dict[int, str], dict[int, str]]:
    """Bad-state properties count as further outputs, and latches as further inputs."""
    ins: dict[int, str] = {}
    outs: dict[int, str] = {}
    kinds = {
        b"i": (ins, 0, inputs),
        b"l": (ins, inputs, latches),
        b"o": (outs, 0, outputs),
        b"b": (outs, outputs, bad),
    }
    while symbol := _SYMBOL.match(cursor.data, cursor.position):
        (names, offset, count), number = kinds[symbol[1]], int(symbol[2])
        if number >= count or offset + number in names:
            raise cursor.unexpected("one name each for the header's inputs, latches and outputs")
        if name := _string(symbol[3] or b"").strip():
            names[offset + number] = name
        cursor.position = symbol.end()
    if not _END.match(cursor.data, cursor.position):
        raise cursor.unexpected("a name such as 'i0 a', or 'c', after the header's count of gates")
    return ins, outs
