"""A plan: tables in order, the buffers that each uses, and where scratch lies."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.nodes import Operand
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout
from tilewise.tables import Table

ALIGNMENT = 256
LARGE_BYTES = 4 << 20  # of scratch that is worth making smaller
# Buffers are numbered: the target, then the operands, then scratch.
TARGET = 0


class Step(NamedTuple):
    table: Table
    out: Operand
    inputs: tuple[Operand, ...]
    scalars: tuple[Coefficient, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]
    layout: Layout  # of the result
    dtype: DType
    in_place: bool  # if not, the result needs a buffer of its own
    first_scratch: int = 0  # the number of the first scratch buffer
    scratch: tuple[tuple[int, int], ...] = ()  # start and bytes of each, in one arena
    names: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()  # by which each product is spread over ranks

    @property
    def arena(self) -> int:
        return arena_bytes(self.scratch)


@dataclass
class Schedule:
    """Collects steps, and hands out scratch."""

    first_scratch: int
    steps: list[Step] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def scratch(self, dtype: DType, blocks: Blocks, elements: int | None = None) -> Operand:
        elements = blocks.pattern.elements if elements is None else elements
        self.sizes.append(elements * dtype.itemsize)
        return Operand(dtype, (), self.first_scratch + len(self.sizes) - 1, blocks)

    def _lives(self) -> dict[int, tuple[int, int]]:
        """The first and the last step of each buffer, numbered from the first scratch."""
        lives: dict[int, tuple[int, int]] = {}
        for time, step in enumerate(self.steps):
            for operand in (step.out, *step.inputs):
                number = operand.slot - self.first_scratch
                lives[number] = (lives.get(number, (time, time))[0], time)
        return lives

    def borrow_result(self, nbytes: int) -> None:
        """Move the largest scratch that dies before a new result is begun into its buffer."""
        if sum(self.sizes) < LARGE_BYTES:
            return
        lives = self._lives()
        begun, _ = lives.get(TARGET - self.first_scratch, (0, 0))
        early = [n for n, (_, dies) in lives.items() if n >= 0 and dies < begun]
        if not (fitting := [n for n in early if self.sizes[n] <= nbytes]):
            return
        slot = self.first_scratch + max(fitting, key=self.sizes.__getitem__)

        def moved(operand: Operand) -> Operand:
            return replace(operand, slot=TARGET) if operand.slot == slot else operand

        for time, (table, out, inputs, scalars) in enumerate(self.steps[:begun]):
            self.steps[time] = Step(table, moved(out), tuple(map(moved, inputs)), scalars)

    def arena(self) -> tuple[tuple[int, int], ...]:
        """Places for the scratch, such that buffers whose lives do not overlap share memory."""
        lives = {number: life for number, life in self._lives().items() if number >= 0}
        placed: dict[int, tuple[int, int]] = {}
        in_use: list[list[tuple[int, int]]] = [[] for _ in self.steps]
        begun: list[list[tuple[int, int]]] = [[] for _ in self.steps]
        for number in sorted(lives, key=lambda n: -self.sizes[n]):
            born, dies = lives[number]
            taken = {place for places in begun[born : dies + 1] for place in places}
            taken.update(in_use[born])
            placed[number] = (_first_gap(taken, self.sizes[number]), self.sizes[number])
            for places in (begun[born], *in_use[born : dies + 1]):
                places.append(placed[number])
        return tuple(placed.get(number, (0, 0)) for number in range(len(self.sizes)))


def arena_bytes(places: Iterable[tuple[int, int]]) -> int:
    return max((start + aligned(nbytes) for start, nbytes in places), default=0)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _first_gap(taken: Iterable[tuple[int, int]], nbytes: int) -> int:
    position = 0
    for start, size in sorted(taken):
        if position + nbytes <= start:
            break
        position = max(position, start + aligned(size))
    return position
