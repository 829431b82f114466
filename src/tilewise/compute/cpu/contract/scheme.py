"""How the packing kernel uses the caches: the size of its blocks, and how each operand arrives."""

from math import ceil
from typing import Literal, NamedTuple, TypeAlias

from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.machine import Machine
from tilewise.tables import Contraction

# A block is read as it is packed, or prefetched during the product before it. A shared operand has
# been packed already, by all threads together.
Supply: TypeAlias = Literal["read", "prefetched", "shared"]

_NARROW = 400  # with fewer rows or columns than this, waiting for packing's reads would show
_WIDEST = 2304  # bytes of a row of C in one block
_LEAST_HELD = 96  # rows or columns that take long enough for the next thin block to arrive
_LEAST_DEPTH = 128  # below this, blocks are better shaped for writing C
_ROOMY = 1 << 20  # bytes of the second cache
_THIN_ROWS = 32
_THIN_TILES = 2


class Budget(NamedTuple):
    """The most rows, columns and terms in a block."""

    m: int
    n: int
    k: int


class Scheme(NamedTuple):
    budget: Budget
    a: Supply
    b: Supply
    holds_b: bool = False  # whether a task has one block of columns, which stays as rows pass


def scheme_for(machine: Machine, table: Contraction, shape: Shape, threads: int) -> Scheme:
    _, m, n, k = table.sizes
    size = shape.dtype.itemsize
    room = machine.level2 // (ceil(k / ceil(k / shape.depth)) * size)  # rows or columns
    narrow = min(m, n) < _NARROW
    large = min(m, n) >= _LEAST_HELD and k >= _LEAST_DEPTH and max(m, n) * k * size > machine.level2
    # One thread with a small cache does better to pack A once, and keep it in the third.
    if large and (threads > 1 or machine.level2 >= _ROOMY):
        return _thin_blocks(machine, table, shape, threads, room)
    supply: Supply = "prefetched" if narrow else "read"
    if not narrow or m > n > 0.75 * room:
        budget = Budget(min(6 * room, 4096), min(room // 2, _WIDEST // size), shape.depth)
        return Scheme(budget, supply, supply)
    # The second cache holds the short side, a block of the long one, and the next such block.
    long_side = max(min(room // 5, 1024), 2 * shape.columns)
    block = max(m, n) if max(m, n) <= 2 * long_side else long_side
    rows, columns = (m, block) if m <= n else (block, n)
    return Scheme(Budget(rows, columns, shape.depth), supply, supply)


def _thin_blocks(
    machine: Machine, table: Contraction, shape: Shape, threads: int, room: int
) -> Scheme:
    """One operand's block stays in the second cache, and the other passes in thin blocks.

    These are packed straight from that cache, several times faster than large ones.
    """
    batch, m, n, k = table.sizes
    short, long = sorted((m, n))
    held: Supply = "prefetched" if short < _NARROW else "read"
    # Otherwise every task would pack the whole short side again.
    repacked = threads > 1 and k > shape.depth and 4 * short <= long <= 4 * short * threads
    if repacked and short < _NARROW and batch == 1:
        held = "shared"
    if m < min(n, _NARROW):
        return Scheme(Budget(m, _THIN_TILES * shape.columns, shape.depth), held, "prefetched")
    widest = max(int(machine.held_share * room), shape.columns)
    columns = n if n < min(_NARROW, 0.75 * room) else widest
    rows = _THIN_ROWS * min(len(table.m), 2)  # a box of several indices needs room for its runs
    return Scheme(Budget(rows, columns, shape.depth), "prefetched", held, holds_b=True)
