"""Reading cell libraries in the genlib format."""

import re
from dataclasses import dataclass, replace

from tilewise import InvalidError, TooLargeError
from tilewise.errors import within_limits
from tilewise.logic.cuts.lookup import MAX_LEAVES, VARIABLES
from tilewise.logic.mapping.files import FileName, as_text, reading
from tilewise.logic.mapping.formula import truth_table, variables_of
from tilewise.logic.timing.problem import NEGATIVE, NON_UNATE, POSITIVE
from tilewise.text import quoted

MAX_BYTES, MAX_CELLS, MAX_NUMBER = 1 << 24, 1 << 16, 1e15
_PHASES = {"INV": NEGATIVE, "NONINV": POSITIVE, "UNKNOWN": NON_UNATE}
_PIN_FIELDS = (
    *("input load", "maximum load"),
    *("rise block delay", "rise fanout delay", "fall block delay", "fall fanout delay"),
)
_LATCH_FIELDS = {"PIN": 8, "SEQ": 3, "CONTROL": 7, "CONSTRAINT": 3}
_ENDS = ("", ".END")
_WORD = re.compile(r"[\s;]*+([^\s;]*+)")
_FUNCTION = re.compile(r"\s*+([^\s=;]++)\s*+=([^;]*+);")
_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_KEYWORD = re.compile(r"\s(?:PIN|GATE)\s")


@dataclass(frozen=True)
class Pin:
    """An input of a cell.

    Attributes:
        name: Its name.
        kind: The kind of its timing arc: ``POSITIVE``, ``NEGATIVE`` or ``NON_UNATE``.
        rise: Its block delay to a rising output.
        fall: Its block delay to a falling output.
    """

    name: str
    kind: int
    rise: float
    fall: float


@dataclass(frozen=True)
class Cell:
    """A gate of a library.

    Attributes:
        name: Its name.
        area: Its area.
        output: The name of its output.
        pins: Its inputs.
        function: A truth table of 64 bits, in which pin k is variable k.
    """

    name: str
    area: float
    output: str
    pins: tuple[Pin, ...]
    function: int


@dataclass(frozen=True)
class Library:
    """A library of gates, as ``read_genlib`` returns it.

    Attributes:
        cells: The cells that can be used.
        ignored: The names of latches, and of cells with several outputs or over six inputs.
    """

    cells: tuple[Cell, ...]
    ignored: tuple[str, ...]


@within_limits("read_genlib")
def read_genlib(path: FileName) -> Library:
    """Read a library of gates in the genlib format.

    Args:
        path: The file, which may be gzipped.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("cells.genlib").write_text("GATE inv 1 O=!a; PIN * INV 1 999 0.9 0 0.9 0")
        >>> [cell.name for cell in tw.logic.read_genlib("cells.genlib").cells]
        ['inv']
    """
    with reading(path, MAX_BYTES) as data:
        reader = _Reader(re.sub(r"#[^\n]*", "", as_text(data)).replace("\\\n", " \n"))
        try:
            library = reader.library()
        except InvalidError as error:
            raise InvalidError(f"line {reader.line}: {error}") from None
        if not library.cells and not library.ignored:
            raise InvalidError("it holds no GATE")
    return library


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._position, self._blamed = text, 0, 0

    @property
    def line(self) -> int:
        return 1 + self._text.count("\n", 0, self._blamed)

    def library(self) -> Library:
        if control := _CONTROL.search(self._text):
            self._blamed = control.start()
            raise InvalidError(f"a genlib file is text, but this one holds {control[0]!r}")
        cells: dict[str, Cell] = {}
        ignored: dict[str, None] = {}
        while self._peek().upper() not in _ENDS:
            word = self._word("GATE")
            if word.upper() not in ("GATE", "LATCH"):
                raise InvalidError(f"expected GATE, not {quoted(word)}")
            start, name = self._blamed, self._word("the gate's name")
            cell = self._gate(name, is_latch=word.upper() == "LATCH")
            earlier = cells.setdefault(name, cell) if cell else None
            if len(cells) > MAX_CELLS:
                raise TooLargeError(f"the library has more than {MAX_CELLS:,} cells, the limit")
            if not cell or not earlier or earlier.output != cell.output:
                ignored[name] = None
            elif earlier != cell:
                self._blamed = start
                raise InvalidError(f"gate {quoted(name)} is defined twice, and differently")
        if later := _KEYWORD.search(self._text, self._position):
            self._blamed = later.start() + 1
            raise InvalidError("a gate follows '.end', where the library ends; remove one of them")
        usable = (cell for name, cell in cells.items() if name not in ignored)
        return Library(tuple(usable), tuple(ignored))

    def _gate(self, name: str, is_latch: bool) -> Cell | None:
        gate = f"gate {quoted(name)}"
        area = self._number(f"the area of {gate}")
        function = _FUNCTION.match(self._text, self._position)
        if not function or _KEYWORD.search(function[2]):
            raise InvalidError(f"{gate} needs a function such as 'O=a*b;', with its semicolon")
        start, self._position = self._blamed, function.end()
        if is_latch:
            while (keyword := self._peek().upper()) in _LATCH_FIELDS:
                for _ in range(1 + _LATCH_FIELDS[keyword]):
                    self._word(f"the rest of {keyword}")
            return None
        given: dict[str, Pin] = {}
        while self._peek().upper() == "PIN":
            pin = self._pin(gate)
            other = given.get(pin.name, pin)  # a pin with several arcs counts as its slowest
            kind = pin.kind if pin.kind == other.kind else NON_UNATE
            given[pin.name] = Pin(
                pin.name, kind, max(pin.rise, other.rise), max(pin.fall, other.fall)
            )
        if (after := self._peek()).upper() not in (*_ENDS, "GATE", "LATCH"):
            raise InvalidError(f"expected PIN or GATE, not {quoted(self._word(after))}")

        self._blamed = start
        used = dict.fromkeys(variables_of(function[2]))
        names = list(used if "*" in given else given)
        tables = dict.fromkeys(used, 0) | dict(zip(names, VARIABLES.tolist(), strict=False))
        truth = truth_table(function[2], tables)
        if missing := [each for each in used if each not in given and "*" not in given]:
            raise InvalidError(f"{gate} has no PIN line for its input {quoted(missing[0])}")
        if extra := [each for each in given if each not in used and each != "*"]:
            raise InvalidError(f"{gate} has a PIN {quoted(extra[0])} that its function lacks")
        if function[1] in used:
            raise InvalidError(f"{gate} has {quoted(function[1])} as both output and input")
        pins = tuple(replace(given.get(each) or given["*"], name=each) for each in names)
        return Cell(name, area, function[1], pins, truth) if len(pins) <= MAX_LEAVES else None

    def _pin(self, gate: str) -> Pin:
        self._word("PIN")
        name = self._word(f"the name of a pin of {gate}")
        where = f"pin {quoted(name)} of {gate}"
        phase = self._word(f"the phase of {where}")
        if phase.upper() not in _PHASES:
            raise InvalidError(f"{where} must be INV, NONINV or UNKNOWN, not {quoted(phase)}")
        numbers = [self._number(f"the {each} of {where}", "block" in each) for each in _PIN_FIELDS]
        return Pin(name, _PHASES[phase.upper()], numbers[2], numbers[4])

    def _number(self, what: str, used: bool = True) -> float:
        word = self._word(what)
        if not _NUMBER.fullmatch(word):
            raise InvalidError(f"expected {what}, a number such as 1.5, not {quoted(word)}")
        if used and not 0 <= float(word) <= MAX_NUMBER:
            raise InvalidError(f"{what} must be from 0 to {MAX_NUMBER:g}, not {quoted(word)}")
        return float(word)

    def _peek(self) -> str:
        found = _WORD.match(self._text, self._position)
        return found[1] if found else ""

    def _word(self, what: str) -> str:
        found = _WORD.match(self._text, self._position)
        if not found or not found[1]:
            raise InvalidError(f"the file ends where {what} should be")
        self._blamed, self._position = found.span(1)
        return found[1]
