"""Other forms of a dense contraction: sliced, or with a tensor moved to a workspace."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.tables import Contraction, Dim
from tilewise.tables.build import make_contraction

A, B, C = 1, 2, 3  # positions of the strides in a Dim
UNIT = Dim(1, 0, 0, 0)
GROUPS = ("batch", "m", "n", "k")
MEMBERS = {A: ("batch", "m", "k"), B: ("batch", "k", "n"), C: ("batch", "m", "n")}


def dims_of(table: Contraction, tensor: int) -> list[Dim]:
    return [dim for group in MEMBERS[tensor] for dim in getattr(table, group)]


def tensor_sizes(table: Contraction) -> dict[int, int]:
    batch, m, n, k = table.sizes
    return {A: batch * m * k, B: batch * k * n, C: batch * m * n}


def sliced(table: Contraction, group: str, position: int, start: int, stop: int) -> Contraction:
    """The part with one index of a group between ``start`` and ``stop``."""
    dims = list(getattr(table, group))
    a, b, c = (
        at + start * step for at, step in zip(table.offsets, dims[position][1:], strict=True)
    )
    dims[position] = dims[position]._replace(extent=stop - start)
    changes: dict[str, Any] = {group: tuple(dims)}
    accumulate = table.accumulate or (group == "k" and start > 0)
    return _simplified(replace(table, offsets=(a, b, c), accumulate=accumulate, **changes))


def relocated(table: Contraction, tensor: int, offset: int) -> tuple[Contraction, Boxes]:
    """The table with one tensor dense and row-major at ``offset``, and that tensor as a box.

    The box's two operands are its old place and its new one.
    """
    changes: dict[str, Any] = {}
    axes, stride = [(1, 0, 0)], 1
    for group in MEMBERS[tensor][::-1]:
        dims = []
        for dim in getattr(table, group)[::-1]:
            dims.append(dim._replace(**{Dim._fields[tensor]: stride}))
            axes.append((dim.extent, dim[tensor], stride))
            stride *= dim.extent
        changes[group] = tuple(dims[::-1])
    a, b, c = (offset if n == tensor else old for n, old in enumerate(table.offsets, 1))
    columns = np.array([axes[:0:-1] or axes], np.int64)
    box = Boxes(columns[..., 0], np.array([[table.offsets[tensor - 1], offset]]), columns[..., 1:])
    accumulate = table.accumulate and tensor != C
    return _simplified(replace(table, offsets=(a, b, c), accumulate=accumulate, **changes)), box


def _simplified(table: Contraction) -> Contraction:
    flags = {name: getattr(table, name) for name in ("conj_a", "conj_b", "accumulate")}
    groups = [getattr(table, group) for group in GROUPS]
    return make_contraction(table.dtype, groups, table.offsets, **flags)
