"""The shape of the box kernel's work: a range of each index, and the warps that share it."""

from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.dtypes import DType, is_half

WARPS = 8  # that multiply
COPIERS = 128
MOST_STAGES, MOST_SHEETS = 8, 2
STATIC_BYTES = 2048  # of shared memory
BATCH, M, N, K = range(4)  # the groups of indices


class Warp(NamedTuple):
    """The sums that a warp holds."""

    rows: int  # a multiple of 16, or of 8 in a complex type
    columns: int  # a multiple of 8
    matrices: int = 1

    def writers(self, dtype: DType) -> int:
        """Threads that write the result; there are more where the sums leave registers for them."""
        words = 1 if is_half(dtype) else 4 if dtype.kind == "c" else 2
        registers = self.rows * self.columns * self.matrices * words // 32
        few, many = {1: (64, 96), 2: (48, 96), 4: (48, 80)}[words]
        return 384 if registers <= few else 256 if registers <= many else 128

    def counts(self, dtype: DType, swapped: bool) -> tuple[int, ...]:
        """Its positions of the batch, m and n; its reads of four terms; and the block's writers."""
        rows, columns, matrices = self
        sides = (columns, rows) if swapped else (rows, columns)
        return matrices, *sides, matrices * (rows + columns) // 8, self.writers(dtype)

    def threads(self, dtype: DType) -> int:
        return 32 * WARPS + COPIERS + self.writers(dtype)

    def code(self, dtype: DType, stored: DType) -> Code:
        return Code.of(
            "contract_box.cu",
            "contract_box",
            ELEMENT=c_type(dtype),
            STORED=c_type(stored),
            MI=self.rows // 8,
            NI=self.columns // 8,
            ZI=self.matrices,
            WRITERS=self.writers(dtype),
        )


class Box(NamedTuple):
    warp: Warp
    swapped: bool  # whether B gives the warps their rows
    edges: tuple[int, ...]  # of the table's batch, m, n and k indices
    parts: int  # of the sum
    shares: bool  # whether the result's sheet lies over the operands' stages

    def __str__(self) -> str:
        rows, columns, _ = self.warp
        return f"boxes of {'×'.join(map(str, self.edges))}, {rows}×{columns} sums in a warp"


# fmt: off
_REAL = (
    (64, 32), (48, 40), (32, 56), (48, 32), (32, 40), (32, 32), (32, 24), (16, 48), (32, 16),
    (16, 24), (64, 8), (16, 8), (32, 16, 4), (16, 8, 4),
)
_COMPLEX = (
    (32, 32), (24, 40), (16, 56), (24, 32), (16, 40), (24, 24), (16, 32), (16, 24), (16, 16),
    (64, 8), (8, 32), (8, 8), (16, 16, 4), (8, 16, 4),
)
_HALF = (
    (64, 64), (48, 56), (64, 32), (32, 48), (32, 32), (16, 32), (32, 16), (64, 8), (16, 8),
    (32, 32, 2), (32, 32, 4), (16, 16, 4),
)
# fmt: on


def warps(dtype: DType) -> list[Warp]:
    """All that are ever compiled for a type."""
    shapes = _HALF if is_half(dtype) else _COMPLEX if dtype.kind == "c" else _REAL
    return [Warp(*shape) for shape in shapes]


def round_terms(dtype: DType) -> int:
    """The terms that the tensor cores add at once."""
    return 16 if is_half(dtype) else 4


def share_out(room: Any, stage: Any, sheet: Any, shares: Any) -> tuple[Any, Any]:
    """How many stages and sheets there is room for, given one box or arrays of them."""
    sheets = np.where(np.logical_not(shares) & (room >= 4 * stage + 2 * sheet), MOST_SHEETS, 1)
    stages = (room - np.where(shares, 0, sheets * sheet)) // stage
    return np.where(sheet <= room, np.minimum(stages, MOST_STAGES), 0), sheets
