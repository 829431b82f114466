"""The few shapes of block that are ever compiled, and what a block of each costs."""

from functools import cache
from typing import NamedTuple

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code
from tilewise.compute.cuda.contract.route import (
    LINE,
    WIDE_BYTES,
    element_macro,
    round_up,
    uses_float64_tensor_cores,
)
from tilewise.compute.cuda.gpu import Grid
from tilewise.dtypes import COMPLEX128, FLOAT64, DType, arithmetic_type

# The bits of an operand's mode, as in ``contract_stage.cuh``.
ALONG_ROWS, WIDE_COPIES = 1, 2
_COPIERS = 128


class Block(NamedTuple):
    rows: int
    columns: int
    depth: int  # terms in a stage
    warp_rows: int
    warp_columns: int
    stages: int
    resident: int  # blocks on a multiprocessor
    helped: bool = False  # whether four warps do nothing but copy
    tensor: bool = True
    stays: bool = False  # whether it takes job after job of a grouped product
    members: int = 0  # if not 0, its jobs are bundles of so many outputs
    loads: int = (
        0  # if not 0, it is one warp without stages, and a lane has so many doubles in flight
    )

    @property
    def threads(self) -> int:
        warps = self.rows // self.warp_rows * (self.columns // self.warp_columns)
        return 32 * warps + _COPIERS * self.helped

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns}" + " unstaged" * bool(self.loads)

    def code(self, entry: str, dtype: DType, **more: int) -> Code:
        return Code.of(
            f"{entry}.cu",
            entry,
            ELEMENT=element_macro(dtype),
            BM=self.rows,
            BN=self.columns,
            BK=self.depth,
            WM=self.warp_rows,
            WN=self.warp_columns,
            STAGES=self.stages,
            RESIDENT=self.resident,
            HELPED=self.helped,
            TENSOR=self.tensor,
            **more,
        )

    def stage_bytes(self, dtype: DType) -> int:
        """The shared memory of all its stages. With bundles, each holds one operand."""
        line = LINE // dtype.itemsize if self.tensor else 16
        edges = round_up(self.rows, line) + round_up(self.columns, line) * (not self.members)
        return self.stages * edges * self.depth * dtype.itemsize

    def grid(self, blocks: int, dtype: DType) -> Grid:
        """The direct kernel's shared memory holds the stages and then, either way up, the sums."""
        sides = (self.rows, self.columns), (self.columns, self.rows)
        sheet = max(((fast + fast // 16 + 2) // 4 * 4 + 2) * slow for fast, slow in sides)
        shared = max(self.stage_bytes(dtype), sheet * arithmetic_type(dtype).itemsize)
        return Grid(blocks, self.threads, shared)

    def wide(self, dtype: DType) -> int:
        """Elements in its widest copy."""
        return WIDE_BYTES // dtype.itemsize if self.tensor else 1


def _blocks(
    depth: int, *shapes: tuple[int, int, int, int, int, int], helped: int
) -> tuple[Block, ...]:
    """Shapes are a block's edges, a warp's, stages and residents; the first few are helped."""
    return tuple(
        Block(rows, columns, depth, warp_rows, warp_columns, stages, resident, number < helped)
        for number, (rows, columns, warp_rows, warp_columns, stages, resident) in enumerate(shapes)
    )


# Whole wavefronts of 64 threads, since the portable kernels use these too.
_PLAIN = (
    Block(64, 32, 16, 32, 16, 2, 2, tensor=False),
    Block(16, 16, 16, 16, 8, 2, 8, tensor=False),
)
# fmt: off
_REAL = _blocks(
    16, (128, 64, 64, 32, 3, 2), (128, 72, 32, 72, 3, 2), (64, 64, 32, 32, 3, 4),
    (128, 48, 32, 48, 2, 3), (256, 32, 64, 32, 2, 2), (128, 8, 32, 8, 3, 4),
    (32, 32, 32, 32, 2, 11), (16, 16, 16, 16, 3, 16), helped=2,
)
_SINGLE = _blocks(
    32, (128, 64, 64, 32, 3, 2), (64, 64, 32, 32, 2, 4), (128, 48, 32, 48, 2, 3),
    (128, 32, 32, 32, 2, 4), (128, 8, 32, 8, 2, 4), (32, 32, 32, 32, 2, 11),
    (16, 16, 16, 16, 2, 11), helped=1,
)
_COMPLEX = _blocks(
    16, (64, 64, 32, 32, 3, 2), (64, 72, 16, 72, 2, 2), (64, 48, 16, 48, 2, 2),
    (64, 32, 16, 32, 2, 3), (128, 24, 32, 24, 2, 2), (64, 8, 16, 8, 2, 4),
    (32, 32, 16, 32, 2, 6), (16, 16, 16, 16, 2, 11), helped=1,
)
# fmt: on
# Blocks for grouped products alone, in place of the menu's of their size and above.
_GROUPED = {
    FLOAT64: (
        Block(128, 128, 32, 64, 32, 3, 1, helped=True, stays=True),
        Block(64, 64, 32, 32, 32, 3, 2, helped=True, stays=True),
        Block(32, 32, 32, 16, 32, 2, 6),
    ),
    COMPLEX128: (Block(128, 64, 16, 32, 32, 4, 1, helped=True, stays=True),),
}
# Small tiles go to single warps.
_UNSTAGED = {
    "f": (Block(32, 24, 16, 32, 24, 0, 20, loads=14), Block(16, 16, 16, 16, 16, 0, 32, loads=12)),
    "c": (Block(16, 16, 16, 16, 16, 0, 16, loads=32),),
}
# What runs the whole tiles of such a block instead, where they are many. A member takes 16 or 64 of
# a thread's registers, and with more members the kernel would spill.
_BUNDLING = {
    _GROUPED[FLOAT64][1]: Block(64, 64, 32, 32, 32, 6, 2, helped=True, stays=True, members=1),
    _GROUPED[FLOAT64][2]: Block(32, 32, 32, 16, 16, 13, 2, helped=True, stays=True, members=7),
}


@cache
def menu(card: Card, dtype: DType) -> tuple[Block, ...]:
    """The blocks for a type on a card. All have one depth, and none is wider than it is tall."""
    if not uses_float64_tensor_cores(card, dtype):
        return _PLAIN
    blocks = _COMPLEX if dtype.kind == "c" else _SINGLE if dtype.itemsize == 4 else _REAL
    return tuple(block for block in blocks if _suits(card, block))


def _suits(card: Card, block: Block) -> bool:
    """Before Hopper, copiers cannot hand over their registers."""
    return card.capability >= (9, 0) or not block.helped


def grouped_menu(card: Card, dtype: DType) -> tuple[Block, ...]:
    """Tiles of any shape meet in one table, so fewer blocks serve, in fewer launches."""
    first, *rest = menu(card, dtype)
    own = _GROUPED.get(dtype, ()) if first.helped else ()
    passing = (first, *(block for block in rest if block.rows == block.columns))
    staged = (*own, *(b for b in passing if not own or b.rows < own[-1].rows))
    if not first.tensor:
        return staged
    unstaged = (block._replace(depth=first.depth) for block in _UNSTAGED[dtype.kind])
    return (*(block for block in staged if block.rows > 16), *unstaged)


def bundling(block: Block | None, dtype: DType) -> Block | None:
    """The block that can take this one's outputs in bundles. Both have one depth."""
    return _BUNDLING.get(block) if block and dtype == FLOAT64 else None


def describe(block: Block) -> str:
    unit = "on the float64 tensor cores" if block.tensor else "in plain arithmetic"
    return f"{block} blocks {unit}"
