"""Running values and positions of extremes of packed arrays on a card.

CuPy's own would give other bits on each run, or miss a NaN. These are to be called within the back
end's ``library_calls``.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tilewise.compute.backend import Buffer
from tilewise.compute.cuda.boxes import power_above
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.compute.cuda.portable import AllocatingGpu, Plain
from tilewise.dtypes import DType, arithmetic_type
from tilewise.tables.elementwise import ReduceOp

_THREADS, _ITEMS, _WARP = 256, 8, 32
# Lines are cut into parts until there are this many blocks. It is no property of the card, so that
# all cards round alike.
_BLOCKS, _LEAST_ROUNDS = 1024, 4
_SIGNATURES = {"scan": ("P", "P", "P", "8q"), "find": ("P", "P", "P", "P", "8q")}


class Lines(NamedTuple):
    """A packed array as three axes, of which the middle one is worked along."""

    outer: int
    length: int
    inner: int

    @classmethod
    def of(cls, shape: Sequence[int], axis: int | None) -> "Lines":
        if axis is None:
            return cls(1, prod(shape), 1)
        return cls(prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]))


def scanned(
    gpu: AllocatingGpu, op: ReduceOp, source: Buffer, own: DType, dtype: DType, lines: Lines
) -> Buffer:
    """The running sums or products, in ``dtype``."""
    launch, fields, parts = _prepared(gpu, "scan", op, own, dtype, lines, False)
    out, carries = gpu.allocate(prod(lines) * dtype.itemsize), None
    if parts.length > 1:
        totals = gpu.allocate(prod(parts) * dtype.itemsize)
        launch(0, totals.address, source.address, *fields)
        carries = scanned(gpu, op, totals, dtype, dtype, parts)
    launch(out.address, _address(carries), source.address, *fields)
    return out


def first_extremes(
    gpu: AllocatingGpu, op: ReduceOp, source: Buffer, own: DType, lines: Lines, skips_nan: bool
) -> Buffer:
    """The position of each line's first extreme, or -1 if it has only NaN and that is skipped."""
    dtype, given = arithmetic_type(own), None
    while True:
        launch, fields, lines = _prepared(gpu, "find", op, own, dtype, lines, skips_nan)
        positions = gpu.allocate(prod(lines) * 8)
        values = gpu.allocate(prod(lines) * dtype.itemsize) if lines.length > 1 else None
        launch(positions.address, _address(values), source.address, _address(given), *fields)
        if values is None:
            return positions
        source, own, given = values, dtype, positions


def _address(buffer: Buffer | None) -> int:
    return 0 if buffer is None else buffer.address


@lru_cache(256)
def _prepared(
    gpu: AllocatingGpu,
    entry: str,
    op: ReduceOp,
    own: DType,
    dtype: DType,
    lines: Lines,
    skips_nan: bool,
) -> tuple[Launcher, tuple[int, ...], Lines]:
    """The launch, its last parameter, and the array that has one element for each part."""
    lanes_x = min(power_above(lines.inner), _WARP)
    lanes_y = min(power_above(lines.length / _ITEMS), _THREADS // lanes_x)
    strips, teams = -(-lines.inner // lanes_x), _THREADS // (lanes_x * lanes_y)
    rounds = -(-lines.length // (span := lanes_y * _ITEMS))
    wanted = max(_BLOCKS * teams // (lines.outer * strips), 1)
    part_length = span * min(max(-(-rounds // wanted), _LEAST_ROUNDS), rounds)
    parts = -(-lines.length // part_length)
    code = Code.of(
        "lines.cu",
        entry,
        SOURCE=c_type(own),
        RESULT=c_type(dtype),
        COMBINE=op.upper(),
        THREADS=_THREADS,
        ITEMS=_ITEMS,
        FINDS=entry == "find",
        SKIPS_NAN=skips_nan,
    )
    grid = Grid(-(-lines.outer * parts * strips // teams), _THREADS)
    launch = Plain(gpu).launcher(code, grid, _SIGNATURES[entry])
    shifts = (lanes_x.bit_length() - 1, lanes_y.bit_length() - 1)
    return launch, (*lines, part_length, parts, strips, *shifts), lines._replace(length=parts)
