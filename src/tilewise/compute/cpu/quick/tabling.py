"""Has the compiled planner write a statement's tables, which any back end can run."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.cpu.quick import words
from tilewise.compute.cpu.quick.encoding import (
    Compiled,
    Encoder,
    Limits,
    PairKernels,
    gathering_formulas,
)
from tilewise.compute.cpu.quick.listing import STACK
from tilewise.compute.cpu.workspaces import Workspace
from tilewise.tables import GroupedContraction, Map, Matrices, Placement
from tilewise.tables.build import make_map
from tilewise.tables.elementwise import Ints
from tilewise.tables.recipe import Elementwise, Formula, Pair, Recipe

# A large card needs about as long for so much work as the general planner does to plan it.
_LIMITS = Limits(terms=1 << 36, nbytes=1 << 32, lists_tables=True)


class Place(NamedTuple):
    slot: int  # among the arena, the result and the operands
    start: int  # in the arena
    nbytes: int  # that it takes there
    indices: tuple[int, ...]


class Listed(NamedTuple):
    table: Map | GroupedContraction
    places: list[Place]  # of the output and of each input
    scalars: Sequence[Any]  # none for a product, whose α is 1


class Tables(NamedTuple):
    steps: list[Listed]
    result: bytes | None  # the table of its layout; None if the target keeps its own
    elements: int


class Tabler(Encoder[Tables]):
    def __init__(self, recipe: Recipe) -> None:
        self._maps: dict[int, Formula] = {}  # by the numbers that stand for their kernels
        super().__init__(recipe, _LIMITS)

    def _read(self, space: Workspace, head: tuple[int, ...]) -> Tables:
        memory = np.asarray(space.words)
        records, result = (
            memory[start + 1 :][: memory[start]]
            for start in (head[words.RECORDS], head[words.RESULT_TABLE])
        )
        steps = list(self._steps(memory, iter(records.tolist())))
        return Tables(
            steps, None if head[words.IN_PLACE] else result.tobytes(), head[words.ELEMENTS]
        )

    def _steps(self, memory: Ints, records: Iterator[int]) -> Iterator[Listed]:
        """The records are those of ``boxes.list_map`` and ``listing.list_product``."""

        def place() -> Place:
            slot, start, nbytes, rank = islice(records, 4)
            return Place(slot, start, nbytes, tuple(islice(records, rank)))

        copies: set[Place] = set()
        for kernel in records:
            if kernel:
                program, reads, scalars = self._maps[kernel]
                places = [place() for _ in range(1 + len(reads))]
                rank, start, stop = islice(records, 3)
                boxes = memory[start:stop].reshape(-1, 1 + len(places), 1 + rank)
                out, *inputs = (Placement(x[:, 0], x[:, 1:]) for x in boxes.swapaxes(0, 1)[1:])
                copies.add(places[0])
                yield Listed(make_map(program, boxes[:, 0, 1:], out, inputs), places, scalars)
                continue
            step, places = self.recipe.steps[next(records)], [place() for _ in range(3)]
            assert isinstance(step, Pair)
            first, pairs, *stacks = (memory[a:b] for a, b in pairwise(islice(records, 6)))
            c, a, b = map(_matrices, stacks)
            copies.update(places[: step.ends])
            gathered = sum([x.nbytes for x in places if x in copies])
            pair_a, pair_b = pairs.astype(np.int32).reshape(2, -1)
            head = step.dtype, *step.conj, False
            table = GroupedContraction(*head, a, b, c, first.copy(), pair_a, pair_b, gathered)
            yield Listed(table, places, ())

    def _compiled(self, step: Elementwise | Pair, formula: Formula) -> Compiled:
        self._maps[id(formula)] = formula
        return Compiled(id(formula), 0, 0, 0, formula.reads)

    def _pair_kernels(self, number: int, step: Pair, is_wanted: bool = False) -> PairKernels:
        plain, negated = (self._compiled(step, own) for own in gathering_formulas(step.dtype))
        return PairKernels(plain, negated)


def _matrices(stacks: Ints) -> Matrices:
    """Column by column in memory, since that is how the back ends read them."""
    columns = stacks.reshape(-1, STACK).T.copy()
    return Matrices(columns[0], columns[1:4].T, columns[4:].T)
