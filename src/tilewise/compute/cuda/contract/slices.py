"""Cutting a contraction into smaller ones that run one after another."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tilewise.compute.backend import Buffer, Launch
from tilewise.compute.cuda.contract.indexing import MAX_AXES
from tilewise.compute.cuda.contract.route import Route
from tilewise.tables import Contraction, Dim
from tilewise.tables.build import make_contraction

# Positions are 32-bit numbers, padding included; offsets are 64-bit.
_MOST_POSITIONS = 2**30
_MOST_INDICES = MAX_AXES - 10  # cut indices and empty groups take axes too


def index_to_cut(table: Contraction) -> Dim | None:
    """The index to halve if the table is too large for one launch of our kernels."""
    outputs, sizes = table.batch + table.m + table.n, table.sizes
    crowded = len(outputs + table.k) > _MOST_INDICES
    if prod(sizes[:3]) > _MOST_POSITIONS or (crowded and outputs):
        return max(outputs, key=lambda dim: abs(dim.c))
    return table.k[0] if sizes[3] > _MOST_POSITIONS or crowded else None


def halves(table: Contraction, cut: Dim) -> list[Contraction]:
    """The table with each half of one index; the second half of a sum is added to the first."""
    middle, pieces = (cut.extent + 1) // 2, []
    for start, extent in ((0, middle), (middle, cut.extent - middle)):
        groups = [
            [dim._replace(extent=extent) if dim is cut else dim for dim in dims]
            for dims in (table.batch, table.m, table.n, table.k)
        ]
        a, b, c = (at + start * stride for at, stride in zip(table.offsets, cut[1:], strict=True))
        adds = table.accumulate or (start > 0 and cut.c == 0)
        flags = {"conj_a": table.conj_a, "conj_b": table.conj_b, "rounds": table.rounds}
        pieces.append(make_contraction(table.dtype, groups, (a, b, c), accumulate=adds, **flags))
    return pieces


def one_after_another(routes: Sequence[Route | None]) -> Route | None:
    """The routes of a table's pieces as one, if each piece has one."""
    if len(found := [route for route in routes if route]) < len(routes):
        return None
    return Route(sum(x.cycles for x in found), lambda: in_turn([x.build() for x in found]))


def in_turn(launches: Sequence[Launch]) -> Launch:
    """Launches on the same buffers, which share one workspace."""
    if len(launches) == 1:
        return launches[0]

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer) -> None:
        for launch in launches:
            launch.run(out, inputs, scalars, space)

    return Launch(
        run,
        f"{len(launches)} slices, the first with {launches[0].detail}",
        max(launch.workspace for launch in launches),
        sum(launch.nbytes for launch in launches),
    )
