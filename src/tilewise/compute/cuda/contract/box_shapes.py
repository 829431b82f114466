"""The shape of the box kernel's work: a range of each index, and the warps that share it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.indexing import C
from tilewise.dtypes import DType, is_half
from tilewise.tables import Contraction

COPIERS = 128
MOST_STAGES, MOST_SHEETS = 8, 2
BULK_BYTES = 256  # in the shortest run that the copy engine moves
STATIC_BYTES = 2048  # of shared memory
BATCH, M, N, K = range(4)  # the groups of indices


class Warp(NamedTuple):
    """The sums that a warp holds."""

    rows: int  # a multiple of 16, or of 8 in a complex type
    columns: int  # a multiple of 8
    matrices: int = 1
    team: int = 8  # warps that multiply

    def writers(self, dtype: DType) -> int:
        """Threads that write the result; there are more where the sums leave registers for them."""
        words = 1 if is_half(dtype) else 4 if dtype.kind == "c" else 2
        registers = self.rows * self.columns * self.matrices * words // 32
        few, many = {1: (64, 96), 2: (48, 96), 4: (48, 80)}[words]
        return 128 * (1 + (registers <= few) + (registers <= many and self.team == 8))

    def counts(self, dtype: DType, swapped: bool) -> tuple[int, ...]:
        """Its positions of the batch, m and n; its reads of four terms; writers; and the team."""
        rows, columns, matrices, team = self
        sides = (columns, rows) if swapped else (rows, columns)
        return matrices, *sides, matrices * (rows + columns) // 8, self.writers(dtype), team

    def threads(self, dtype: DType) -> int:
        return 32 * self.team + COPIERS + self.writers(dtype)

    def code(self, dtype: DType, stored: DType) -> Code:
        return Code.of(
            "contract_box.cu",
            "contract_box",
            ELEMENT=c_type(dtype),
            STORED=c_type(stored),
            MI=self.rows // 8,
            NI=self.columns // 8,
            ZI=self.matrices,
            WORKERS=32 * self.team,
            WRITERS=self.writers(dtype),
        )


class Box(NamedTuple):
    warp: Warp
    swapped: bool  # whether B gives the warps their rows
    edges: tuple[int, ...]  # of the table's batch, m, n and k indices
    parts: int  # of the sum
    shares: bool  # whether the result's sheet lies over the operands' stages

    def __str__(self) -> str:
        rows, columns = self.warp[:2]
        return f"boxes of {'×'.join(map(str, self.edges))}, {rows}×{columns} sums in a warp"


# Twelve warps hide each other's waits better than eight, which can hold more sums.
# fmt: off
_SINGLE = (
    (64, 32), (48, 40), (32, 56), (64, 8), (16, 8), (32, 16, 4), (16, 8, 4), (48, 24, 1, 12),
    (32, 32, 1, 12), (16, 56, 1, 12), (32, 24, 1, 12), (16, 40, 1, 12), (16, 24, 1, 12),
)
_DOUBLE = (*_SINGLE, (48, 32), (32, 40, 1, 12))
_COMPLEX = (
    (32, 32), (24, 40), (16, 56), (24, 32), (16, 24), (64, 8), (8, 8), (16, 16, 4), (8, 16, 4),
    (24, 24, 1, 12), (16, 32, 1, 12), (8, 40, 1, 12), (16, 16, 1, 12),
)
_HALF = (
    (64, 64), (48, 56), (64, 32), (32, 48), (32, 16), (64, 8), (32, 32, 4), (48, 48, 1, 12),
    (16, 32, 1, 12), (16, 16, 2, 12),
)
# fmt: on


def warps(dtype: DType) -> list[Warp]:
    """All that are ever compiled for a type."""
    real = {2: _HALF, 4: _SINGLE}.get(dtype.itemsize, _DOUBLE)
    return [Warp(*shape) for shape in (_COMPLEX if dtype.kind == "c" else real)]


def round_terms(dtype: DType) -> int:
    """The terms that the tensor cores add at once."""
    return 16 if is_half(dtype) else 4


def ends_run(groups: Sequence[int], stride: int, itemsize: int) -> bool:
    """Whether a run ends before the last of these indices, which has this stride.

    If that begins a second group, all lines of a fragment may else start in the same few banks.
    """
    *before, own = groups
    begins = len(set(before)) == 1 and own != before[0]
    return begins and stride * itemsize % max(64, 8 * itemsize) == 0


def is_bulk(table: Contraction, slot: int, itemsize: int, run: Any, even: Any) -> Any:
    """Whether the copy engine moves runs of so many bytes, given one box or arrays of them.

    It writes only what threads would write in narrow pieces, and it cannot add to what is there.
    """
    if slot != C:
        return run >= BULK_BYTES
    return (run >= BULK_BYTES) & np.logical_not(even | (itemsize > 4 or table.accumulate))


def share_out(room: Any, stage: Any, sheet: Any, shares: Any) -> tuple[Any, Any]:
    """How many stages and sheets there is room for, given one box or arrays of them."""
    sheets = np.where(np.logical_not(shares) & (room >= 4 * stage + 2 * sheet), MOST_SHEETS, 1)
    stages = (room - np.where(shares, 0, sheets * sheet)) // stage
    return np.where(sheet <= room, np.minimum(stages, MOST_STAGES), 0), sheets
