"""Dense operands that are spread over ranks, each of which holds the sparse ones whole.

Such an operand is cut along one axis into a packed slab for each rank, which the kernels can read.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from tilewise.comm.alike import checksum
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType
from tilewise.runtime.replicas import require_alike
from tilewise.runtime.tensor import Home, Spread, Tensor, allocate
from tilewise.storage.compressed import room
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import Points
from tilewise.structure.axis import Axis, Tiling, bounds_of
from tilewise.structure.distribution import spread_layout
from tilewise.structure.layout import dense_layout
from tilewise.structure.partition import even_cuts
from tilewise.tensors.local import together


def require_same_leaves(leaves: Sequence[Tensor | Entries]) -> None:
    """If an operand is spread, each rank uses its own copy of the others, so those must agree."""
    comm = next((x.comm for x in leaves if isinstance(x, Tensor) and x.comm is not None), None)
    if comm is None:
        return
    for number, leaf in enumerate(leaves, 1):
        what = f"operand {number}, which is not spread"
        if isinstance(leaf, Entries):
            crc = leaf.points.remember("checksum", partial(checksum, [leaf.points.keys]))
            comm.agree(f"the places of the entries of {what}", f"{crc}{leaf.indices}".encode())
            require_alike(comm, leaf.values, what)
        elif leaf.spread is None and leaf.buffer.nbytes:  # a mask may have no values
            require_alike(comm, leaf, what)


def slabs(
    spread: Spread, backend: Backend, shape: Sequence[int], axis: int, dtype: DType
) -> Tensor:
    """An uninitialised tensor with elements, whose tile ``r`` along ``axis`` is on rank ``r``."""
    sizes = np.diff(even_cuts(shape[axis], min(spread.comm.size, shape[axis]))).tolist()
    tiling, home = _cut(spread, shape, axis, sizes)
    share = prod(shape) // shape[axis] * max(sizes) * dtype.itemsize
    room.require(share, "a rank's slab of a dense operand")
    return room.counted(allocate(backend, dense_layout(tiling), dtype, home), share)


def times_slabs(
    entries: Entries, factor: Tensor, axis: int, shared: Sequence[int], kept: Sequence[int]
) -> Tensor:
    """``entries.times_dense``, where each rank multiplies its own columns of the factor."""
    assert factor.spread is not None
    sizes, rest = factor.layout.tiling[axis].sizes, factor.layout.shape[len(shared) :]
    shape = (*entries.points.extents(entries.axes(kept)), *rest)
    with together(factor.home, "a sparse product"):
        own = entries.times_dense(_own_slab(factor, axis), shared, kept)
    return _joined(own, factor.spread, shape, axis + len(kept) - len(shared), sizes)


def times_by_rows(
    entries: Entries, factor: Tensor, spread: Spread, shared: Sequence[int], kept: Sequence[int]
) -> Tensor:
    """``entries.times_dense``, where each rank takes rows with an equal share of the entries."""
    order, comm = entries.order_with(kept), spread.comm
    turned, picks = entries.points.permuted(entries.axes(order))
    points = turned or entries.points
    shape = (*points.shape[: len(kept)], *factor.layout.shape[len(shared) :])

    def share() -> tuple[list[int], Points, slice]:
        step, count = prod(points.shape[1:]), min(comm.size, shape[0])
        firsts = points.keys[np.arange(1, count) * len(points) // count] // step
        cuts = np.unique([0, *firsts, shape[0]])
        low, high = cuts[np.minimum([comm.rank, comm.rank + 1], len(cuts) - 1)].tolist()
        span = slice(*points.keys.searchsorted([low * step, high * step]).tolist())
        mine = Points((high - low, *points.shape[1:]), points.keys[span] - low * step)
        return np.diff(cuts).tolist(), mine, span

    with together(Home(comm, None), "a sparse product"):
        sizes, mine, span = points.remember(("share", comm.rank, comm.size), share)
        if picks is None:
            values = dense.window_on(entries.values, span)
        else:
            values = dense.gathered(entries.values, picks, (), span)
        product = Entries(mine, order, values).times_dense(factor, shared, kept)
    return _joined(product, spread, shape, 0, sizes)


def gathered_from_slabs(
    source: Tensor, picks: Indices, row: Sequence[int], window: slice
) -> Tensor:
    """``values.gathered`` of a tensor cut along its first axis. Only the picked rows travel."""
    assert source.spread is not None
    first, comm = source.layout.tiling[0], source.spread.comm
    starts = bounds_of(first) * (source.layout.elements // first.extent // prod(row))
    rows = picks.host[window].astype(np.int64)
    owners = np.searchsorted(starts, rows, side="right") - 1
    with together(source.home, "a sparse gather"):
        mine = rows[owners == comm.rank] - starts[min(comm.rank, len(first))]
        own = dense.gathered(_own_slab(source, 0), Indices(mine, picks.bound), row)
    counts = np.bincount(owners, minlength=len(first)).tolist()
    by_owner = dense.whole(_joined(own, source.spread, (len(rows), *row), 0, counts))
    return dense.gathered(
        by_owner, Indices(owners.argsort(kind="stable").argsort(), len(rows)), row
    )


def _cut(
    spread: Spread, shape: Sequence[int], axis: int, sizes: Sequence[int]
) -> tuple[Tiling, Home]:
    tiling = tuple(Axis(sizes if n == axis else [extent]) for n, extent in enumerate(shape))
    return tiling, Home(spread.comm, ("cyclic", tuple(map(len, tiling))))


def _own_slab(tensor: Tensor, axis: int) -> Tensor:
    assert tensor.comm is not None
    shape, sizes = list(tensor.layout.shape), tensor.layout.tiling[axis].sizes
    shape[axis] = sum(sizes[tensor.comm.rank : tensor.comm.rank + 1])
    return dense.shaped(tensor.backend, tensor.buffer, shape, tensor.dtype)


def _joined(
    own: Tensor, spread: Spread, shape: Sequence[int], axis: int, sizes: Sequence[int]
) -> Tensor:
    """The spread tensor of which each rank gives its slab."""
    tiling, home = _cut(spread, shape, axis, sizes)
    layout = spread_layout(dense_layout(tiling), home.distribution, home.comm.size)
    joined = Tensor(own.backend, own.buffer, layout, own.dtype, spread=Spread(home, tiling))
    # All ranks count the same, so that they refuse the same steps and cut the same windows.
    return room.counted(
        joined, prod(shape) // max(shape[axis], 1) * max(sizes) * own.dtype.itemsize
    )
